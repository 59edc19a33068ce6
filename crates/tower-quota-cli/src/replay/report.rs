//! The result of a replay, which the table, the JSON and the page all show.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use tower_quota::store::Micros;
use tower_quota::{Mode, Policy, Settings};
use tower_quota_describe::short_limit;

use super::callers::Counts;
use super::tally::Tally;
use super::timeline::Timeline;
use super::warnings;
use crate::log::{Found, Summary};

#[derive(Serialize)]
pub(super) struct Report {
    /// Why the figures may be wrong.
    pub(super) warnings: Vec<String>,
    pub(super) formats: Vec<Found>,
    pub(super) requests: u64,
    /// Each counts once, however many policies refuse it.
    pub(super) refused: u64,
    pub(super) reasons: BTreeMap<String, u64>,
    pub(super) skipped_lines: u64,
    pub(super) first_skipped: Vec<String>,
    pub(super) from: Option<String>,
    pub(super) to: Option<String>,
    #[serde(serialize_with = "by_name")]
    pub(super) policies: Vec<PolicyReport>,
    #[serde(skip)]
    pub(super) timeline: Timeline,
    #[serde(skip)]
    pub(super) has_fractions: bool,
}

#[derive(Serialize)]
pub(super) struct PolicyReport {
    #[serde(skip)]
    pub(super) policy: Policy,
    limit: String,
    pub(super) shadow: bool,
    simulated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) not_simulated: Option<String>,
    /// Absent, rather than zero, for a policy that was not simulated.
    #[serde(flatten)]
    pub(super) figures: Option<Figures>,
}

#[derive(Serialize)]
pub(super) struct Figures {
    pub(super) matched: u64,
    pub(super) refused: u64,
    pub(super) callers: u64,
    pub(super) callers_affected: u64,
    pub(super) hardest_hit: Vec<Hit>,
    /// The lowest count that leaves this share of callers untouched.
    pub(super) limit_for_99: Option<u64>,
    pub(super) limit_for_99_9: Option<u64>,
    /// How many callers have each lowest count of their own.
    #[serde(skip)]
    pub(super) peaks: BTreeMap<u64, u64>,
}

/// A policy's callers, with the names of those who were hit hardest.
pub(super) type Named = (Counts, Vec<Hit>);

#[derive(Serialize)]
pub(super) struct Hit {
    pub(super) caller: String,
    pub(super) requests: u64,
    pub(super) refused: u64,
}

fn by_name<S: Serializer>(policies: &[PolicyReport], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(policies.iter().map(|report| (&report.policy.name, report)))
}

pub(super) fn date(time: Micros) -> String {
    Timestamp::from_second((time.0 / Micros::SECOND.0) as i64).unwrap_or(Timestamp::MAX).to_string()
}

impl Report {
    pub(super) fn new(
        settings: &Settings,
        tally: Tally,
        counts: Vec<Named>,
        mut left_out: BTreeMap<String, String>,
        logs: Summary,
    ) -> Self {
        // The simulated policies are in the file's order.
        let mut counts = counts.into_iter();
        let policy = |policy: &Policy| {
            let not_simulated = left_out.remove(&policy.name);
            let own = if not_simulated.is_none() { counts.next() } else { None };
            let figures = own.map(|(counts, hits)| Figures::new(policy, counts, hits));
            PolicyReport {
                limit: policy.limit.to_string(),
                shadow: policy.mode == Mode::Shadow,
                simulated: figures.is_some(),
                not_simulated,
                policy: policy.clone(),
                figures,
            }
        };
        Self {
            warnings: warnings::of(settings, &tally, &logs),
            first_skipped: logs.first_skipped(),
            formats: logs.found,
            policies: settings.policies.iter().map(policy).collect(),
            requests: tally.requests,
            refused: tally.refused,
            skipped_lines: logs.skipped,
            from: (tally.requests > 0).then(|| date(tally.first)),
            to: (tally.requests > 0).then(|| date(tally.current.time)),
            reasons: tally.reasons,
            has_fractions: logs.has_fractions,
            timeline: tally.timeline,
        }
    }

    pub(super) fn simulated(&self) -> impl Iterator<Item = (&PolicyReport, &Figures)> {
        self.policies.iter().filter_map(|one| Some((one, one.figures.as_ref()?)))
    }
}

impl PolicyReport {
    /// The policy's limit with another count.
    pub(super) fn with_count(&self, count: Option<u64>) -> String {
        let limit = count.and_then(|count| self.policy.limit.with_count(count).ok());
        limit.map_or("-".to_owned(), |limit| short_limit(&self.policy, limit))
    }
}

impl Figures {
    fn new(policy: &Policy, mut counts: Counts, hardest_hit: Vec<Hit>) -> Self {
        let callers: u64 = counts.peaks.values().sum();
        // No limit would have let a blocked request in.
        if policy.limit.is_blocked() {
            counts.peaks.clear();
        }
        let leaving = |per_mille: u64| {
            let mut so_far = 0;
            let enough = |(_, count): &(&u64, &u64)| {
                so_far += **count;
                so_far >= (callers * per_mille).div_ceil(1000)
            };
            counts.peaks.iter().find(enough).map(|(peak, _)| *peak)
        };
        Self {
            matched: counts.matched,
            refused: counts.refused,
            callers,
            callers_affected: counts.affected,
            hardest_hit,
            limit_for_99: leaving(990),
            limit_for_99_9: leaving(999),
            peaks: counts.peaks,
        }
    }
}
