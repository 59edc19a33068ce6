//! What a policy's settings come to, with the defaults filled in.

use std::time::Duration;

use tower_quota_core::{Algorithm, Limit, MAX_COUNT, Micros, Period, Rule};
use tower_quota_wire::{CONCURRENT_REQUESTS, CONTENT_BYTES, REQUESTS};

use super::allowance::Allowance;
use super::definition::Policy;
use super::key::{Key, PLAN};
use super::mode::Mode;
use super::requests::ClientIp;
use super::settings::Settings;
use super::when::Condition;
use crate::syntax::spelling::any_case;
use crate::syntax::word;

impl Policy {
    /// The algorithm that is set, or else the one that the other settings imply.
    pub fn effective_algorithm(&self) -> Algorithm {
        let is_fixed = self.is_metered() || self.timezone.is_some();
        let usual = if is_fixed { Algorithm::FixedWindow } else { Algorithm::default() };
        self.algorithm.unwrap_or_else(|| usual.for_limit(&self.limit))
    }

    /// Whether it has `meter`, which a limit that only counts implies.
    pub fn is_metered(&self) -> bool {
        self.meter || self.limit.is_unlimited()
    }

    /// Whether the store keeps a list of its callers.
    pub fn lists_callers(&self) -> bool {
        self.is_metered() || !self.label.is_empty()
    }

    /// For how many days the ledger keeps a day's usage: `wanted`, or the most that two of its periods in a
    /// row can take if that is more. New dates can make a month nearly twice as long.
    pub fn days_kept(&self, wanted: Duration) -> u32 {
        let days = |span: Micros| span.0.div_ceil(Micros::DAY.0) as u32;
        let two_periods = |limit: Limit| match limit.period() {
            // A lifetime is not read from the ledger, which only has to list its callers.
            Period::Month | Period::Lifetime => 93,
            period @ (Period::Quarter | Period::Year) => 3 * (days(period.longest()) - 1),
            period => 2 * days(period.length()).max(1) + days(period.sliver()),
        };
        self.limits().map(two_periods).fold(days(wanted.into()), u32::max)
    }

    /// The limit with its burst.
    pub fn effective_limit(&self) -> Limit {
        self.burst.and_then(|burst| self.limit.with_burst(burst).ok()).unwrap_or(self.limit)
    }

    /// Whether it is a leaky bucket that lets a burst through with no delay. Each of its limits then has one, which
    /// is its count by default.
    pub fn passes_burst(&self) -> bool {
        let has_burst = self.burst.is_some() || self.limit.burst() != self.limit.count();
        has_burst && self.effective_algorithm() == Algorithm::LeakyBucket
    }

    /// The longest time in its queue, or zero if it has none.
    pub fn effective_max_wait(&self) -> Duration {
        let queues =
            matches!(self.effective_algorithm(), Algorithm::LeakyBucket | Algorithm::Adaptive)
                || self.waits_for_refunds();
        self.max_wait.unwrap_or(if queues { Duration::from_secs(1) } else { Duration::ZERO })
    }

    /// Whether a request waits if refunds of the charges in flight could still make room for it.
    pub(crate) fn waits_for_refunds(&self) -> bool {
        !self.count_statuses.is_empty() && self.effective_algorithm() != Algorithm::LeakyBucket
    }

    /// What its `plans` give the callers on `plan`, in any letter case.
    pub fn allowance_of_plan(&self, plan: &str) -> Option<Allowance> {
        let is_same = |name: &String| any_case(name.as_bytes()) == any_case(plan.as_bytes());
        self.plans.iter().find(|(name, _)| is_same(name)).map(|(_, &allowance)| allowance)
    }

    /// The most requests that wait for one key's slots or refunds.
    pub fn effective_max_queue(&self) -> u64 {
        if self.is_adaptive() {
            return self.max_queue.unwrap_or(10_000);
        }
        let largest = self.limits().map(|limit| limit.count()).max().unwrap_or(0);
        self.max_queue.unwrap_or((10 * largest).max(1000))
    }

    /// How many leading bits of an IPv4 and of an IPv6 address make one caller.
    pub fn effective_prefixes(&self, client_ip: &ClientIp) -> (u8, u8) {
        (self.ipv4_prefix.unwrap_or(32), self.ipv6_prefix.unwrap_or(client_ip.ipv6_prefix))
    }

    /// The price of a request that nothing else prices.
    pub fn effective_cost(&self) -> u64 {
        self.cost.unwrap_or(1)
    }

    /// The unit that the headers show.
    pub fn effective_unit(&self) -> &str {
        match self.unit.as_deref() {
            _ if self.is_concurrency() => CONCURRENT_REQUESTS,
            _ if self.count_bytes.is_some() => CONTENT_BYTES,
            Some(unit) if !unit.eq_ignore_ascii_case(REQUESTS) => unit,
            _ => REQUESTS,
        }
    }

    /// The `reason` of its refusals.
    pub fn effective_reason(&self) -> String {
        self.reason.clone().unwrap_or_else(|| {
            if self.is_adaptive() {
                return "overloaded".to_owned();
            }
            if self.only_blocks() {
                return "blocked".to_owned();
            }
            let parts: Vec<_> = self.key.iter().map(|part| word::canonical(part.name())).collect();
            parts.join("-") + if self.is_concurrency() { "-concurrency" } else { "-rate" }
        })
    }

    /// The `title` of its refusals.
    pub fn effective_title(&self) -> &str {
        self.title.as_deref().unwrap_or(if self.is_adaptive() {
            "Temporarily reduced capacity"
        } else if self.only_blocks() {
            "Forbidden"
        } else {
            "Quota exceeded"
        })
    }

    /// The `detail` of its refusals.
    pub fn effective_detail(&self) -> &str {
        self.detail_under(self.limit.period() == Period::Lifetime)
    }

    /// The same for a caller whose own limit may be another.
    pub(crate) fn detail_under(&self, is_lifetime: bool) -> &str {
        self.detail.as_deref().unwrap_or(if is_lifetime {
            "The quota is spent, and does not renew. Sending the request again will not help."
        } else if self.is_adaptive() {
            "The service is overloaded. Send the request again after the time in Retry-After."
        } else if self.only_blocks() {
            "This request is not allowed. Sending it again will not help."
        } else if self.is_concurrency() {
            "Too many requests are in progress. Send this one again when one has finished."
        } else {
            "The quota is spent. Send the request again after the time in Retry-After."
        })
    }

    /// The most that an idle caller with `limit` can spend at once.
    pub fn capacity(&self, limit: &Limit) -> u64 {
        self.rule_for_capacity().capacity(limit)
    }

    /// How much of that a leaky bucket lets through with no delay.
    pub fn leaky_burst(&self, limit: &Limit) -> u64 {
        self.rule_for_capacity().at_once(limit)
    }

    /// A rule with only the settings that a capacity depends on.
    fn rule_for_capacity(&self) -> Rule {
        let mut rule = Rule::new("", self.effective_algorithm());
        rule.max_wait = self.effective_max_wait().into();
        rule.passes_burst = self.passes_burst();
        rule
    }

    /// The policy's own limit unless it is `blocked`, then those of its plans and overrides.
    pub fn limits(&self) -> impl Iterator<Item = Limit> {
        let others = self.plans.values().chain(self.overrides.0.values());
        [self.effective_limit().into()]
            .into_iter()
            .chain(others.copied())
            .filter_map(Allowance::limit)
    }

    /// Whether it sheds load under a limit that it finds by itself.
    pub fn is_adaptive(&self) -> bool {
        self.algorithm == Some(Algorithm::Adaptive)
    }

    /// The most requests in flight that an adaptive policy allows, if it has been given a limit.
    pub fn ceiling(&self) -> Option<u64> {
        Some(self.limit.count()).filter(|&count| self.is_adaptive() && count < MAX_COUNT)
    }

    /// Every condition that it has: its own, and those of its prices and priorities.
    pub fn conditions(&self) -> impl Iterator<Item = &(String, Condition)> {
        let cases = self
            .costs
            .iter()
            .map(|case| &case.when)
            .chain(self.priorities.iter().map(|case| &case.when));
        [&self.when].into_iter().chain(cases).flat_map(|when| when.conditions())
    }

    /// Whether it is `blocked`, and no plan or override has a limit. Its `reason`, `title` and `detail` are then those of its 403.
    pub fn only_blocks(&self) -> bool {
        self.limits().next().is_none()
    }

    /// The names in its key and its conditions, and that of the plan if it has plans.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let conditions = self.conditions().map(|(name, _)| name.as_str());
        let plan = (!self.plans.is_empty()).then_some(PLAN);
        self.key.iter().map(Key::name).chain(conditions).chain(plan)
    }

    /// Whether it is `blocked` for some requests only, so that its 403 says nothing of a caller.
    pub fn blocks_some_requests(&self) -> bool {
        self.limit.is_blocked()
            && !(self.when.is_empty() && self.paths.is_empty() && self.methods.is_empty())
    }

    /// What a store is told of it. Two policies share their spending if their rules have one
    /// [identity](Rule::identity).
    pub fn rule(&self, settings: &Settings) -> Rule {
        let mut rule = Rule::new(&self.name, self.effective_algorithm());
        rule.key = word::canonical(&self.key.iter().map(Key::name).collect::<Vec<_>>().join(","));
        if !self.waits_for_refunds() {
            rule.max_wait = self.effective_max_wait().into();
        }
        rule.max_queue = self.effective_max_queue();
        rule.expects_refunds = !self.count_statuses.is_empty() || self.lease;
        rule.timezone = self.timezone.clone();
        rule.keeps_previous = self.is_metered();
        rule.leases = self.lease;
        rule.block_for = self.block_for.unwrap_or_default().into();
        rule.later_blocks = self.later_blocks.iter().map(|&block| block.into()).collect();
        rule.forget_after = self.effective_forget_after().into();
        rule.passes_burst = self.passes_burst();
        rule.shadow = self.mode != Mode::Enforce;
        rule.max_keys = settings.max_keys;
        rule.local = self.local;
        rule.on_failure = self.on_failure.unwrap_or(settings.on_failure);
        rule
    }

    pub(crate) fn is_concurrency(&self) -> bool {
        self.effective_algorithm().counts_in_flight()
    }
}
