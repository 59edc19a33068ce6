//! One request, from its first wait to its last answer.

mod answer;
mod log;
mod turn;

use std::hash::BuildHasher;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{Extensions, HeaderMap, HeaderValue, Method};
use tower_quota_core::{Charge, Clock, Cost, KeyPart, Micros, Receipt};
use tower_quota_wire::names::FIRST_METHOD;

pub(crate) use self::answer::{Next, ResponseHead};
pub(crate) use self::log::Waits;
use crate::content::Content;
use crate::credential::subject_of;
use crate::extension::{Job, Partition, RetrySafe};
use crate::gave_up::{GaveUp, Why};
use crate::pace::{Flight, Hold, Route};
use crate::pacer::{Pacer, Shared};
use crate::peer::{Peer, lock};

/// The headers other than `Authorization` that hold a credential: the usual one, Azure's, Google's
/// and BigCommerce's.
const API_KEYS: [&str; 4] = ["x-api-key", "api-key", "x-goog-api-key", "x-auth-token"];

/// The parts of a request that pacing goes by.
pub(crate) struct RequestHead<'a> {
    pub(crate) method: &'a Method,
    pub(crate) origin: String,
    pub(crate) path: &'a str,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) extensions: &'a Extensions,
    /// Empty unless all of it is in memory.
    pub(crate) body: &'a [u8],
    /// Tells apart the clients that share the pacer, where that is possible.
    pub(crate) client: Option<usize>,
}

pub(crate) fn origin(scheme: &str, host: &str, port: Option<u16>) -> String {
    let port = port.unwrap_or(if scheme == "https" { 443 } else { 80 });
    format!("{scheme}://{}:{port}", host.to_ascii_lowercase())
}

pub(crate) struct Call {
    shared: Arc<Shared>,
    peer: Arc<Peer>,
    origin: String,
    method: Method,
    /// A hash of the credential that a redirect to another origin still carries.
    credential_elsewhere: u64,
    route: Route,
    is_graphql: bool,
    /// The client that sent it, if it shows no credential: that client may add one later.
    anonymous_client: Option<usize>,
    cost: Option<Cost>,
    job: u64,
    /// The key of the pause on one object or endpoint that it waits for, or 0. Others do not wait behind it.
    paused_object: u64,
    repeatable: bool,
    /// What each attempt costs the budget, and those of its charges that the one under way has yet to end.
    charges: Vec<Charge>,
    open: Vec<(Charge, Receipt)>,
    deadline: Micros,
    attempts: u32,
    /// This request's own wait after a refusal.
    retry: Option<Hold>,
    flight: Option<Flight>,
    sent: bool,
}

impl Call {
    pub(crate) fn new(Pacer(shared): &Pacer, head: RequestHead<'_>) -> Self {
        let RequestHead { method, origin, path, headers, extensions, body, client } = head;
        let Content { model, is_graphql } = Content::of(path, headers, body);
        let header = |name| {
            KeyPart::Value(subject_of(headers.get(name).map_or(&[][..], |value| value.as_bytes())))
        };
        let api_key =
            API_KEYS.into_iter().find(|name| headers.contains_key(*name)).unwrap_or(API_KEYS[0]);
        let who = |authorization| match extensions.get::<Partition>() {
            Some(named) => vec![origin.as_str().into(), KeyPart::from(&*named.0)],
            None => vec![origin.as_str().into(), authorization, header(api_key)],
        };
        let (who, elsewhere) = (who(header(AUTHORIZATION.as_str())), who("".into()));
        let credential = shared.hasher.hash_one(&who[1..]);
        let (cost, job, now) =
            (extensions.get::<Cost>(), extensions.get::<Job>(), shared.clock.now().monotonic);
        let charges = shared.budget.as_ref().map_or_else(Vec::new, |budget| {
            let name = |path: String| match &model {
                Some(model) => format!("{method} {path} {model}"),
                None => format!("{method} {path}"),
            };
            let (object, endpoint) = (name(Route::object_of(path)), name(Route::pattern_of(path)));
            budget.charges(&who, [&object, &endpoint], job, cost)
        });
        Self {
            peer: shared.peers.get(shared.hasher.hash_one((&origin, credential)), now),
            method: method.clone(),
            credential_elsewhere: shared.hasher.hash_one(&elsewhere[1..]),
            charges,
            open: Vec::new(),
            route: Route::new(method.as_str(), path, model.as_deref(), &shared.hasher),
            is_graphql,
            anonymous_client: client.filter(|_| who[1..].iter().all(|part| *part == "".into())),
            cost: cost.cloned(),
            job: job.map_or(0, |job| shared.hasher.hash_one(&job.0)),
            paused_object: 0,
            repeatable: method.is_idempotent()
                || headers.contains_key("idempotency-key")
                || extensions.get::<RetrySafe>().is_some(),
            deadline: now + shared.bounds.elapsed,
            attempts: 0,
            retry: None,
            flight: None,
            sent: false,
            shared: Arc::clone(shared),
            origin,
        }
    }

    /// Has a request that is not safe to repeat name its method. After a 303 to the same URL,
    /// only the server can tell that what it refuses is no longer that request.
    pub(crate) fn label(&self, headers: &mut HeaderMap) {
        if !self.repeatable
            && let Ok(method) = HeaderValue::from_str(self.method.as_str())
        {
            let _ = headers.try_insert(FIRST_METHOD, method);
        }
    }

    fn now(&self) -> Micros {
        self.shared.clock.now().monotonic
    }

    fn end_attempt(&mut self) {
        self.sent = false;
        if let Some(budget) = &self.shared.budget {
            budget.release(&mut self.open);
        }
        self.peer.changed.notify_waiters();
    }

    fn give_up(&self, why: Why, hold: &Hold) -> GaveUp {
        let (policy, reason, reset) =
            (hold.policy.clone(), hold.reason.clone(), hold.reset(self.now()));
        tracing::warn!(
            target: "tower_quota_client",
            origin = self.origin, policy, reason, remaining = hold.remaining,
            reset = reset.map(|reset| reset.as_secs_f64()), attempts = self.attempts, "gave up: {why}",
        );
        GaveUp { why, policy, reason, remaining: hold.remaining, reset, attempts: self.attempts }
    }
}

/// The caller has gone, or the request has failed without an answer.
impl Drop for Call {
    fn drop(&mut self) {
        if let Some(flight) = self.flight.take() {
            lock(&self.peer.state).abandon(&flight, self.sent);
            self.end_attempt();
        }
    }
}
