//! The JSON API. `openapi.json` describes it, and a test holds the two together.
//!
//! It uses only the limiter's public methods, so an app can do whatever the admin does.

mod body;
mod changes;
mod questions;
mod views;

use std::sync::Arc;
use std::time::SystemTime;

use http::StatusCode;
use tower_quota::{Limiter, Policy, Settings};

use self::changes::Action;
pub(crate) use self::changes::Author;
use self::questions::Question;
use self::views::View;
use crate::failure::Failure;
use crate::names::Names;
use crate::statistics::Statistics;

pub(crate) struct Api {
    pub(crate) limiter: Limiter,
    pub(crate) statistics: Arc<Statistics>,
    pub(crate) names: Arc<Names>,
    pub(crate) instance: String,
}

pub(crate) enum Endpoint {
    Document,
    /// A GET.
    View(View),
    /// It changes nothing, and is a POST only so that no caller's value is in a URL.
    Question(Question),
    Change(Action),
}

impl Endpoint {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "openapi.json" => Self::Document,
            "policies" => Self::View(View::Policies),
            "traffic" => Self::View(View::Traffic),
            "callers" => Self::View(View::Callers),
            "refusals" => Self::View(View::Refusals),
            "orders" => Self::View(View::Orders),
            "why" => Self::Question(Question::Why),
            "status" => Self::Question(Question::Status),
            "usage" => Self::Question(Question::Usage),
            _ => Self::Change(Action::named(name)?),
        })
    }
}

impl Api {
    /// Whose the policy's spending is.
    fn scope_of(&self, policy: &Policy) -> &'static str {
        if policy.local || policy.is_adaptive() { INSTANCE } else { self.scope_of_store() }
    }

    fn scope_of_store(&self) -> &'static str {
        if self.limiter.may_be_shared() { "fleet" } else { INSTANCE }
    }
}

const INSTANCE: &str = "instance";

fn find<'a>(settings: &'a Settings, name: &str) -> Result<&'a Policy, Failure> {
    settings.find(name).ok_or_else(|| {
        let names: Vec<_> = settings.policies.iter().map(|policy| &*policy.name).collect();
        let message = format!("there is no policy {name:?}; there are: {}", names.join(", "));
        Failure::new(StatusCode::NOT_FOUND, message)
    })
}

/// RFC 3339 in UTC, to the second.
fn time(time: SystemTime) -> String {
    format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX))
}
