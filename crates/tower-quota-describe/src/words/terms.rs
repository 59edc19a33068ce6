//! Whole sentences on a policy's settings beyond its limit.

use tower_quota::{Algorithm, CountBytes, Key, Limit, Period, Policy, Settings};

use super::{Code, case};
use crate::text::{counted, list, number, span};

/// Sentences on prices, refunds, queues, blocks and periods: all that a client may know.
pub fn terms(policy: &Policy, code: Code) -> Vec<String> {
    let mut terms = Vec::new();
    if policy.before_auth {
        terms.push("Requests that fail authentication count too.".to_owned());
    }
    if policy.count_bytes.is_some_and(CountBytes::has_request) {
        terms.push("A request's body counts at its Content-Length, or else as it arrives, and is then stopped at the limit.".to_owned());
    }
    if policy.count_bytes.is_some_and(CountBytes::has_response) {
        terms.push("A response's body counts in full, even past the limit.".to_owned());
    }
    for route in &policy.costs {
        terms.push(format!("The cost is {} for {}.", number(route.value), case(route, code)));
    }
    for entry in &policy.priorities {
        terms.push(format!("The priority is {} for {}.", entry.value.name(), case(entry, code)));
    }
    if policy.cost.is_some() || !policy.costs.is_empty() {
        let which = if policy.costs.is_empty() { "A request" } else { "Any other request" };
        let unless = if policy.unit.is_some() {
            ", unless the server prices it before or after the response"
        } else {
            ""
        };
        terms.push(format!("{which} costs {}{unless}.", number(policy.effective_cost())));
    }
    if !policy.count_statuses.is_empty() {
        let status = |range: &std::ops::RangeInclusive<u16>| match (range.start(), range.end()) {
            (start, end) if start == end => start.to_string(),
            (start, end) => format!("{start}-{end}"),
        };
        terms.push(format!(
            "Only responses with status {} count; others are refunded.",
            list(policy.count_statuses.iter().map(status), "or")
        ));
    }
    if policy.passes_burst() {
        terms.push("A burst passes at once, and further requests at the steady rate.".to_owned());
    }
    if !policy.effective_max_wait().is_zero() {
        terms.push(format!(
            "A request may wait up to {} for its turn.",
            span(policy.effective_max_wait())
        ));
    }
    terms.extend(
        policy
            .max_queue
            .map(|most| format!("The queue holds at most {}.", counted(most, "request"))),
    );
    terms.extend(blocks(policy));
    if policy.limits().any(|limit| limit.period() == Period::Lifetime) {
        terms.push("A lifetime's quota never renews: once it is spent, only a grant or another limit helps.".to_owned());
    }
    let is_fixed =
        |limit: &Limit| policy.effective_algorithm().for_limit(limit) == Algorithm::FixedWindow;
    if policy
        .limits()
        .any(|limit| is_fixed(&limit) && limit.period() == Period::Seconds(7 * 86_400))
    {
        terms.push("A week begins on Monday.".to_owned());
    }
    terms.extend(
        policy.timezone.as_ref().map(|zone| format!("Periods begin at midnight in {zone}.")),
    );
    if policy.lease {
        terms.push(LEASED.to_owned());
    }
    terms
}

fn blocks(policy: &Policy) -> Option<String> {
    let first =
        format!("A caller who is refused stays refused for at least {}", span(policy.block_for?));
    let Some((&last, between)) = policy.later_blocks.split_last() else { return Some(first + ".") };
    let between: String = between.iter().map(|&block| format!(" then {},", span(block))).collect();
    Some(format!(
        "{first} the first time,{between} and {} each time after that. Its offences are forgotten {} after its last block has ended.",
        span(last),
        span(policy.effective_forget_after())
    ))
}

const LEASED: &str = "Servers hold small shares of a busy caller's quota, so what the headers say is left is an estimate: \
    it can be up to a second old, and leaves out those shares. A request that is refused only because of them is told to wait a second.";

/// Sentences on what is kept and reported, which are the operator's business.
pub fn bookkeeping(policy: &Policy, settings: &Settings) -> Vec<String> {
    let mut sentences = Vec::new();
    if policy.is_metered() {
        sentences.push(format!(
            "Usage is metered, that of unlimited callers too, and each day's is kept for {} days.",
            number(policy.days_kept(settings.keep_usage).into())
        ));
    }
    if policy.lists_callers() {
        let names = list(policy.label.iter().map(Key::name), "and");
        sentences.push(format!(
            "Its callers are listed by {}.",
            if names.is_empty() { "fingerprint" } else { &names }
        ));
    }
    if !policy.thresholds.is_empty() {
        let percents = list(policy.thresholds.iter().map(|percent| format!("{percent}%")), "and");
        sentences.push(format!("An event fires at {percents} of a caller's limit."));
    }
    sentences
}
