//! The events that release 0.2 has fired, which must not fire again.

use std::time::Duration;

use tower_quota_core::{Charge, KeyHash, Limit, Micros, Period, Rule};

use super::counters::{EarlierCounters, side_rule};

impl EarlierCounters {
    /// Whether release 0.2 has fired the event `name` in the charge's open period. `hash` gives the key of a claim.
    pub(crate) fn has_fired(
        self,
        rule: &Rule,
        charge: &Charge,
        name: &str,
        now: Micros,
        hash: &dyn Fn(&str) -> KeyHash,
    ) -> impl Future<Output = bool> + Send + use<> {
        let (start, period) = (rule.window(charge, now).start, charge.limit.period());
        let dated = hash(&format!("{name}:{}", start.0));
        // Under `meter`, a claim had the first of these windows that was sure to outlast the period.
        let longest =
            if period == Period::Month { 80 * 86_400 } else { 2 * period.length().ceil_seconds() };
        let outlasts = |seconds: &u64| {
            (start.ceil_seconds() / seconds + 1) * seconds >= start.ceil_seconds() + longest
        };
        let longer = (90..=180).map(|eightieths| longest * eightieths / 80 + 1).find(outlasts);
        let longer = longer.and_then(|seconds| Limit::per(1, Duration::from_secs(seconds)).ok());
        let claims = vec![
            (hash(name), charge.limit),
            (dated, charge.limit),
            (dated, longer.unwrap_or(charge.limit)),
        ];
        let mut rule = side_rule(rule, "events");
        rule.local = self.is_local;
        async move {
            let claims = self.read(&rule, claims).await.unwrap_or_default();
            claims
                .values()
                .filter_map(|[_, current]| current.as_ref())
                .any(|claim| claim.spent > 0 && claim.end > now)
        }
    }
}
