//! The result of a replay, which the table, the JSON and the page all show.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use tower_quota::store::Micros;
use tower_quota::{Limit, Mode, Policy, Settings};

use super::tally::{Counts, Tally, Timeline};
use crate::log::Skipped;

const HARDEST_HIT: usize = 5;

#[derive(Serialize)]
pub(super) struct Report {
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
    /// Each caller's own lowest count, in order.
    #[serde(skip)]
    pub(super) peaks: Vec<u64>,
}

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
        mut left_out: BTreeMap<String, String>,
        skipped: Skipped,
    ) -> Self {
        let policy = |policy: &Policy| {
            let figures =
                tally.policies.iter().find(|counts| counts.name == policy.name).map(Figures::new);
            PolicyReport {
                limit: policy.limit.to_string(),
                shadow: policy.mode == Mode::Shadow,
                simulated: figures.is_some(),
                not_simulated: left_out.remove(&policy.name),
                policy: policy.clone(),
                figures,
            }
        };
        Self {
            policies: settings.policies.iter().map(policy).collect(),
            requests: tally.requests,
            refused: tally.refused,
            skipped_lines: skipped.count,
            first_skipped: skipped.first,
            from: (tally.requests > 0).then(|| date(tally.first)),
            to: (tally.requests > 0).then(|| date(tally.current.time)),
            reasons: tally.reasons,
            timeline: tally.timeline,
        }
    }
}

impl PolicyReport {
    /// The policy's limit with another count.
    pub(super) fn with_count(&self, count: Option<u64>) -> String {
        count
            .and_then(|count| self.policy.limit.with_count(count).ok())
            .as_ref()
            .map_or("-".to_owned(), Limit::to_string)
    }
}

impl Figures {
    fn new(counts: &Counts) -> Self {
        let mut hit: Vec<_> = counts.callers.iter().filter(|caller| caller.refused > 0).collect();
        hit.sort_by_key(|caller| Reverse(caller.refused));
        let mut peaks: Vec<_> =
            counts.callers.iter().map(|caller| caller.peak.count.max(1)).collect();
        peaks.sort_unstable();
        let leaving = |per_mille: usize| {
            (peaks.len() * per_mille).div_ceil(1000).checked_sub(1).map(|index| peaks[index])
        };
        let named = |caller: &&super::tally::Caller| Hit {
            caller: caller.label.as_deref().unwrap_or_default().to_owned(),
            requests: caller.requests,
            refused: caller.refused,
        };
        Self {
            matched: counts.callers.iter().map(|caller| caller.requests).sum(),
            refused: hit.iter().map(|caller| caller.refused).sum(),
            callers: peaks.len() as u64,
            callers_affected: hit.len() as u64,
            hardest_hit: hit.iter().take(HARDEST_HIT).map(named).collect(),
            limit_for_99: leaving(990),
            limit_for_99_9: leaving(999),
            peaks,
        }
    }
}
