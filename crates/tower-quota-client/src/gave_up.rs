use std::fmt;
use std::time::Duration;

/// Why a [`Pacer`](crate::Pacer) stopped.
///
/// If the server had answered, the caller gets that last response with this in its extensions.
/// If the request was never sent, this is the error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GaveUp {
    /// Which bound or rule stopped it.
    pub why: Why,
    /// The policy in the way, if the server names its policies.
    pub policy: Option<String>,
    /// The server's word for the refusal.
    pub reason: Option<String>,
    /// What was left of that policy's quota.
    pub remaining: Option<u64>,
    /// How long from now until another try could succeed.
    pub reset: Option<Duration>,
    /// How many times the request was sent.
    pub attempts: u32,
}

/// Which bound or rule stopped a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Why {
    /// It was sent as often as allowed.
    Attempts,
    /// Waiting on would take longer in all than allowed.
    Elapsed,
    /// A single wait would be longer than allowed.
    WaitTooLong,
    /// Too many of all requests have been retries of late.
    RetryBudget,
    /// Its method is not idempotent, and nothing says that it is safe to send again.
    NotIdempotent,
    /// Its body cannot be sent a second time.
    BodyNotReplayable,
    /// The server's refusal is not one that waiting helps with.
    ServerSaidNo,
    /// The caller's own budget is spent, and it fails fast or never renews.
    BudgetSpent,
    /// Its cost is more than the budget ever admits at once.
    CostExceedsBudget,
    /// The budget's store is down, and it fails closed.
    BudgetUnavailable,
}

#[cfg(feature = "reqwest")]
impl GaveUp {
    /// The `GaveUp` inside an error from a client that has a `Pacer`, if there is one.
    pub fn from_error(error: &reqwest_middleware::Error) -> Option<&Self> {
        match error {
            reqwest_middleware::Error::Middleware(error) => error.downcast_ref(),
            reqwest_middleware::Error::Reqwest(_) => None,
        }
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Attempts => "no attempt is left",
            Self::Elapsed => "the time allowed would run out",
            Self::WaitTooLong => "the wait is longer than allowed",
            Self::RetryBudget => "the retry budget is spent",
            Self::NotIdempotent => "the request is not known to be safe to send again",
            Self::BodyNotReplayable => "the body cannot be sent again",
            Self::ServerSaidNo => "waiting will not help",
            Self::BudgetSpent => "the caller's own budget is spent",
            Self::CostExceedsBudget => "the request costs more than the budget ever admits",
            Self::BudgetUnavailable => "the budget's store cannot be reached",
        })
    }
}

impl fmt::Display for GaveUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.attempts == 1 { "" } else { "s" };
        write!(f, "gave up after {} attempt{plural}: {}", self.attempts, self.why)?;
        if let Some(policy) = &self.policy {
            write!(f, "; policy {policy:?}")?;
        }
        if let Some(reason) = &self.reason {
            write!(f, "; reason {reason:?}")?;
        }
        if let Some(reset) = self.reset {
            write!(f, "; try again in {:.0} s", reset.as_secs_f64().ceil())?;
        }
        Ok(())
    }
}

impl std::error::Error for GaveUp {}
