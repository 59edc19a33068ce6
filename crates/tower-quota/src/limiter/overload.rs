//! A request's way through the adaptive policies that apply to it.

use std::hash::{DefaultHasher, Hasher};

use http::Request;
use tower_quota_core::Answer;
use tower_quota_core::overload::Arrival;

use super::admit::Decided;
use super::nested::Pass;
use super::permit::Permit;
use super::refusal::Refusal;
use super::shedder::Seated;

impl Pass {
    /// Moves the charges under adaptive policies to `arrivals`, since no store is asked about them.
    #[inline]
    pub(super) fn split_off_adaptive(&mut self, route: u64) {
        if !self.active.has_shedders {
            return;
        }
        let (mut charges, mut may_wait) = (std::mem::take(&mut self.charges), false);
        let mut arrivals = Vec::new();
        charges.retain(|charge| {
            let Some(shedder) = &self.active.policies[charge.policy].shedder else { return true };
            // A request that a handler makes would otherwise wait for the seat that its handler has.
            let has_seat = |outer: &Pass| {
                self.shares_limiter(outer)
                    && outer.arrivals.iter().any(|&(policy, _)| policy == charge.policy)
            };
            if !self.outers().any(has_seat) {
                arrivals.push((
                    charge.policy,
                    Arrival { key: charge.key.0[0], route, priority: charge.priority },
                ));
                may_wait |= shedder.is_limiting();
            }
            false
        });
        // The charges of a request that may yet be shed must not start a block.
        charges.iter_mut().for_each(|charge| charge.refundable |= may_wait);
        (self.charges, self.arrivals) = (charges, arrivals.into());
    }
}

/// A number for the kind of request: its method, and its route or else its path without ids.
pub(super) fn route_of<B>(request: &Request<B>) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(request.method().as_str().as_bytes());
    #[cfg(feature = "axum")]
    if let Some(route) = request.extensions().get::<axum::extract::MatchedPath>()
        && !route.as_str().contains("{*")
    {
        hasher.write(route.as_str().as_bytes());
        return hasher.finish();
    }
    let is_id = |segment: &&str| {
        segment.bytes().filter(u8::is_ascii_digit).count() > 1 || segment.len() == 1
    };
    request
        .uri()
        .path()
        .split('/')
        .take(6)
        .filter(|segment| !is_id(segment))
        .for_each(|segment| hasher.write(segment.as_bytes()));
    hasher.finish()
}

/// Takes a seat under each of the request's adaptive policies, from `first` on. Dropping the permit refunds its charges.
pub(super) fn pass_gates(mut permit: Permit, first: usize) -> Answer<Decided> {
    for index in first..permit.pass.arrivals.len() {
        let (policy, arrival) = permit.pass.arrivals[index];
        let Some(shedder) = &permit.pass.active.policies[policy].shedder else { continue };
        let take = move |permit: &mut Permit, seated: Option<Seated>| {
            permit.seats.push(seated.ok_or_else(|| Refusal::overloaded(&permit.pass, policy))?);
            Ok(())
        };
        match shedder.arrive(arrival) {
            Answer::Ready(seated) => {
                if let Err(refusal) = take(&mut permit, seated) {
                    return Answer::Ready(Err(refusal));
                }
            }
            Answer::Pending(seated) => {
                return Answer::Pending(Box::pin(async move {
                    take(&mut permit, seated.await)?;
                    pass_gates(permit, index + 1).await
                }));
            }
        }
    }
    Answer::Ready(Ok(permit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_of_one_kind_if_they_differ_only_in_ids() {
        let kind = |line: &str| {
            let (method, path) = line.split_once(' ').unwrap();
            route_of(&Request::builder().method(method).uri(path).body(()).unwrap())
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

        let name = async |request: axum::extract::Request| route_of(&request).to_string();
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
