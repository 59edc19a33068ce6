//! What a caller can say about a request, through its extensions.

use std::fmt;
use std::sync::Arc;

/// Whose quota a request spends, in place of its credential. Use it when several keys share one
/// quota, or when an opaque credential rotates or travels somewhere else.
#[derive(Clone)]
pub struct Partition(pub(crate) Arc<str>);

impl Partition {
    /// Requests to one origin with the same name are paced together.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

/// Hides the name, which may be a credential.
impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Partition(..)")
    }
}

/// The job that a request belongs to, for [`Budget::job_share`](crate::Budget::job_share).
#[derive(Clone, Debug)]
pub struct Job(pub(crate) Arc<str>);

impl Job {
    /// Requests with the same name share one cap.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

/// Marks a request as safe to send again, whatever its method.
#[derive(Clone, Copy, Debug)]
pub struct RetrySafe;
