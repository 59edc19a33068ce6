//! The slots and refundable charges that this process holds. Redis forgets each unless it is
//! renewed, which is how those of a process that has died are freed.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::job::{Job, Operation};
use crate::keys::Target;

/// Redis drops a hold after five seconds, so several renewals can be missed.
const RENEWAL: Duration = Duration::from_secs(1);

/// By the request's ticket and the policy.
#[derive(Default)]
pub(crate) struct Holds(HashMap<(u64, u64), Hold>);

struct Hold {
    charge: Target,
    /// `None` for a slot that was taken in an outage, until Redis has been told of it.
    due: Option<Instant>,
}

impl Holds {
    pub(crate) fn hold(&mut self, ticket: u64, charge: Target, redis_knows: bool) {
        let due = redis_knows.then(|| Instant::now() + RENEWAL);
        self.0.insert((ticket, charge.policy.id), Hold { charge, due });
    }

    /// Returns whether Redis may know of the ticket.
    pub(crate) fn release(&mut self, ticket: u64, charge: &Target) -> bool {
        self.0.remove(&(ticket, charge.policy.id)).is_none_or(|hold| hold.due.is_some())
    }

    /// The renewals that are due, among those that `can_send`.
    pub(crate) fn renewals(
        &mut self,
        can_send: impl Fn(&Target) -> bool,
    ) -> impl Iterator<Item = Job> {
        let now = Instant::now();
        let due = self.0.iter_mut().filter(move |(_, hold)| {
            hold.due.is_none_or(|due| due <= now) && can_send(&hold.charge)
        });
        due.map(move |(&(ticket, _), hold)| {
            hold.due = Some(now + RENEWAL);
            Job::new(Operation::Renew(ticket), vec![hold.charge.clone()], u64::MAX)
        })
    }
}
