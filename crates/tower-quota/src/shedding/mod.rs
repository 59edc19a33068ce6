//! Adaptive policies. They attach at one seam, [`Shedding::enter`], after the store has admitted a request.

mod processor;
mod shedder;

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;
use tower_quota_core::internal::overload::Arrival;
use tower_quota_core::{Answer, Clock, Outcome};

pub(crate) use self::shedder::Shedders;
use self::shedder::{Seated, Shedder};
use crate::matching::{Charges, Head};
use crate::policies::ActivePolicy;

/// The adaptive policies of one version, each in the place of its index.
pub(crate) struct Shedding(Vec<Option<Arc<Shedder>>>);

/// What a request asks of adaptive policies, each with its index.
#[derive(Default)]
pub(crate) struct Arrivals(Box<[(usize, Arrival)]>);

/// A request's seat under each adaptive policy.
pub(crate) type Seats = SmallVec<[Seated; 1]>;

impl Arrivals {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn policies(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|&(policy, _)| policy)
    }

    pub(crate) fn has(&self, policy: usize) -> bool {
        self.0.iter().any(|&(other, _)| other == policy)
    }
}

impl Shedding {
    /// `None` if no policy is adaptive.
    pub(crate) fn open(
        shedders: &Shedders,
        policies: &[Arc<ActivePolicy>],
        clock: &Arc<dyn Clock>,
    ) -> Option<Arc<Self>> {
        let open = |policy: &Arc<ActivePolicy>| {
            policy.definition.is_adaptive().then(|| shedders.open(policy, clock))
        };
        let all: Vec<_> = policies.iter().map(open).collect();
        all.iter().any(Option::is_some).then(|| Arc::new(Self(all)))
    }

    /// How many more requests would start at once, if the policy is adaptive.
    pub(crate) fn peek(&self, policy: usize) -> Option<Outcome> {
        self.0[policy].as_ref().map(|shedder| shedder.peek())
    }

    /// Takes out the charges under adaptive policies, since no store is asked about them. A request that a
    /// handler makes `has_seat` already, and would otherwise wait for its own handler.
    pub(crate) fn split_off(
        &self,
        charges: &mut Charges,
        route: u64,
        has_seat: impl Fn(usize) -> bool,
    ) -> Arrivals {
        let (mut arrivals, mut may_wait) = (SmallVec::<[_; 2]>::new(), false);
        charges.retain(|charge| {
            let Some(shedder) = &self.0[charge.policy] else { return true };
            if !has_seat(charge.policy) {
                arrivals.push((
                    charge.policy,
                    Arrival { key: charge.key.0[0], route, priority: charge.priority },
                ));
                may_wait |= shedder.is_limiting();
            }
            false
        });
        // The charges of a request that may yet be shed must not start a block.
        for charge in charges {
            charge.refundable |= may_wait;
        }
        Arrivals(arrivals[..].into())
    }

    /// The seam: takes a seat under each policy, or names the one that has shed the request.
    pub(crate) fn enter(self: &Arc<Self>, arrivals: &Arrivals) -> Answer<Result<Seats, usize>> {
        self.take_seats(&arrivals.0, Seats::new())
    }

    fn take_seats(
        self: &Arc<Self>,
        arrivals: &[(usize, Arrival)],
        mut seats: Seats,
    ) -> Answer<Result<Seats, usize>> {
        for (index, &(policy, arrival)) in arrivals.iter().enumerate() {
            let Some(shedder) = &self.0[policy] else { continue };
            match shedder.arrive(arrival) {
                Answer::Ready(Some(seat)) => seats.push(seat),
                Answer::Ready(None) => return Answer::Ready(Err(policy)),
                Answer::Pending(seat) => {
                    let (this, rest) = (Arc::clone(self), arrivals[index + 1..].to_vec());
                    return Answer::Pending(Box::pin(async move {
                        seats.push(seat.await.ok_or(policy)?);
                        this.take_seats(&rest, seats).await
                    }));
                }
            }
        }
        Answer::Ready(Ok(seats))
    }
}

/// A number for the kind of request: its method, and its route or else its path without ids.
pub(crate) fn route_of(request: Head<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(request.method.as_str().as_bytes());
    #[cfg(feature = "axum")]
    if let Some(route) = request.extensions.get::<axum::extract::MatchedPath>()
        && !crate::syntax::pattern::has_rest(route.as_str())
    {
        hasher.write(route.as_str().as_bytes());
        return hasher.finish();
    }
    for segment in request.uri.path().as_bytes().split(|&byte| byte == b'/').take(6) {
        let is_id =
            segment.len() == 1 || segment.iter().filter(|byte| byte.is_ascii_digit()).count() > 1;
        if !is_id {
            hasher.write(segment);
        }
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use http::Request;

    use super::*;

    #[test]
    fn requests_are_of_one_kind_if_they_differ_only_in_ids() {
        let kind = |line: &str| {
            let (method, path) = line.split_once(' ').unwrap();
            route_of(Head::of(&Request::builder().method(method).uri(path).body(()).unwrap()))
        };
        for (other, is_same) in [
            ("GET /v1/orders/7", true),
            ("GET /v1/orders/a1b2?page=2", true),
            ("PUT /v1/orders/42", false),
            ("GET /v2/orders/42", false),
            ("GET /v1/reports/42", false),
        ] {
            assert_eq!(kind("GET /v1/orders/42") == kind(other), is_same, "{other}");
        }
    }

    #[cfg(feature = "axum")]
    #[tokio::test]
    async fn a_route_is_one_kind_unless_it_catches_all() {
        use tower::ServiceExt;

        let name = async |request: axum::extract::Request| route_of(Head::of(&request)).to_string();
        let router = ["/users/{name}", "/teams/{name}", "/files/{*rest}"]
            .into_iter()
            .fold(axum::Router::new(), |router, path| router.route(path, axum::routing::get(name)));
        let kind = async |path| {
            let response = router.clone().oneshot(Request::get(path).body(String::new()).unwrap());
            axum::body::to_bytes(response.await.unwrap().into_body(), 99).await.unwrap()
        };
        assert_eq!(kind("/users/ann").await, kind("/users/bob").await);
        assert_ne!(kind("/users/ann").await, kind("/teams/ann").await);
        assert_ne!(kind("/files/small").await, kind("/files/large").await);
    }
}
