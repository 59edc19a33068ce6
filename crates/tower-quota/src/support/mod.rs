//! What support and billing ask of a [`Limiter`]: orders, where a caller stands, and usage. No request comes here.

mod general;
mod known_caller;
mod orders;
mod pages;
mod report;
mod reset;
mod standing;
mod values;
mod why;

use std::ops::Deref;
use std::sync::Arc;

use tower_quota_core::{KeyPart, Micros};

pub use self::known_caller::LimitSource;
pub use self::orders::Noted;
pub use self::pages::{Cursor, DailyUsage, Page};
pub use self::report::Usage;
use crate::limiter::{Compiled, Limiter, LimiterError};
use crate::matching::Label;
use crate::policies::ActivePolicy;
use crate::usage::Book;

/// One version of the policies, kept for as long as a question takes.
struct Snapshot(Arc<Compiled>);

impl Snapshot {
    fn of(limiter: &Limiter) -> Self {
        Self(limiter.compiled())
    }

    /// With the orders loaded, and the modes as they are switched.
    async fn switched(limiter: &Limiter) -> Result<Self, LimiterError> {
        limiter.compiled().orders.load().await?;
        Ok(Self(limiter.switched()))
    }

    fn utc(&self) -> Micros {
        self.shared.clock.now().utc
    }

    fn label(&self, policy: &ActivePolicy, key: &[KeyPart<'_>]) -> Label {
        Label::new(policy, key, &*self.counters)
    }

    /// One of the two books that a policy can have, to read what it has written there earlier.
    fn former_book(&self, policy: &ActivePolicy, is_metered: bool) -> Book {
        Book::new(&self.books.keeper, self.source.settings(), policy, is_metered).without_import()
    }
}

impl Deref for Snapshot {
    type Target = Compiled;

    fn deref(&self) -> &Compiled {
        &self.0
    }
}
