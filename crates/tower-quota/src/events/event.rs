use std::time::Duration;

use crate::extension::Standing;
use crate::matching::Label;

/// Something that has happened to a caller's quota. See [`on_event`](crate::LimiterBuilder::on_event).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The same on every instance, so that a copy can be dropped. While Redis is down, each instance
    /// may fire one.
    pub id: String,
    /// What has happened.
    pub kind: EventKind,
    /// To whom.
    pub caller: Label,
    /// Where the caller stands, and under which policy.
    pub standing: Standing,
}

/// What an [`Event`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// The caller has used this percentage of its limit, which is one of the policy's `thresholds`.
    /// For a bucket, that is of its capacity. It fires once in a period.
    Threshold(u16),
    /// Too little is left for another request. It fires once in a period, and again if the caller
    /// is given a higher limit and spends that too.
    Exhausted,
    /// The policy's `block_for` has begun, and lasts this long. A `"blocked"` plan or a ban has no event.
    Blocked(Duration),
}
