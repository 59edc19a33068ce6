//! A policy in plain words. `code` marks up the user's own text for wherever it is shown.
//!
//! It is shared with the command, and can change in any release.

use std::net::IpAddr;
use std::time::Duration;

use tower_quota::{
    Algorithm, Allowance, Case, Condition, CountBytes, Dialect, Key, Limit, Period, Policy,
    Settings, When, Wildcard,
};

use crate::text::{bytes, counted, list, number, span};

pub type Code = fn(&str) -> String;

/// Such as "minute" or "15 minutes".
pub fn period(limit: &Limit) -> String {
    match limit.period() {
        Period::Seconds(seconds) => {
            let span = span(Duration::from_secs(seconds.into()));
            span.strip_prefix("1 ").map_or(span.clone(), str::to_owned)
        }
        Period::Month => "calendar month".to_owned(),
        Period::Quarter => "calendar quarter".to_owned(),
        Period::Year => "calendar year".to_owned(),
        Period::Lifetime => "lifetime".to_owned(),
        _ => "moment".to_owned(),
    }
}

/// A number in the policy's unit, which is named only for bytes.
pub fn quantity(policy: &Policy, count: u64) -> String {
    if policy.count_bytes.is_some() { bytes(count) } else { number(count) }
}

/// Whose bytes it counts, such as "uploads".
pub fn bodies(policy: &Policy) -> Option<&'static str> {
    policy.count_bytes.map(|counted| match (counted.has_request(), counted.has_response()) {
        (true, true) => "uploads and downloads",
        (true, false) => "uploads",
        (false, _) => "downloads",
    })
}

/// Such as "120 requests per minute".
pub fn amount(policy: &Policy, limit: &Limit) -> String {
    let unit = match policy.unit.as_deref() {
        _ if limit.is_unlimited() && policy.count_bytes.is_some() => "bytes",
        Some(unit) => unit,
        None if limit.count() == 1 => "request",
        None => "requests",
    };
    let count = quantity(policy, limit.count());
    let all = bodies(policy)
        .map_or_else(|| format!("{count} {unit}"), |bodies| format!("{count} of {bodies}"));
    match limit.period() {
        _ if limit.is_blocked() => allowance(policy, Allowance::Blocked),
        _ if policy.is_adaptive() => {
            let ceiling = policy.ceiling().map(|_| format!(" and at most {count}"));
            format!(
                "as many requests at once as the service can take{}",
                ceiling.unwrap_or_default()
            )
        }
        Period::AtOnce => format!("{all} at once"),
        _ if limit.is_unlimited() => {
            format!("any number of {unit} (counted by the {})", period(limit))
        }
        Period::Lifetime => format!("{all} in all"),
        _ if limit.burst() == limit.count()
            && !(policy.passes_burst() && limit.period().months().is_none()) =>
        {
            format!("{all} per {}", period(limit))
        }
        _ => format!("{all} per {} (burst {})", period(limit), quantity(policy, limit.burst())),
    }
}

pub fn allowance(policy: &Policy, allowance: Allowance) -> String {
    match allowance {
        Allowance::Limited(limit) => amount(policy, &limit),
        Allowance::Blocked => "refused with 403".to_owned(),
        other => other.to_string(),
    }
}

/// Such as "IPv4 /24 or IPv6 /48", if the policy sets a prefix.
pub fn subnet(policy: &Policy) -> Option<String> {
    let (v4, v6) = (policy.ipv4_prefix.filter(|&bits| bits < 32), policy.ipv6_prefix);
    v4.or(v6).map(|_| {
        let v4 = v4.map_or("address".to_owned(), |bits| format!("/{bits}"));
        format!("IPv4 {v4} or IPv6 {}", v6.map_or("prefix".to_owned(), |bits| format!("/{bits}")))
    })
}

/// An address of a key, with its prefix if the policy sets one.
pub fn address(policy: &Policy, address: IpAddr) -> String {
    let bits = if address.is_ipv4() { policy.ipv4_prefix } else { policy.ipv6_prefix };
    bits.map_or(address.to_string(), |bits| format!("{address}/{bits}"))
}

/// Such as "each tenant and route".
pub fn sharers(policy: &Policy) -> String {
    let name = |part: &Key| match part {
        Key::Ip => subnet(policy).unwrap_or_else(|| "address".to_owned()),
        Key::Manual => "key that a handler gives".to_owned(),
        other => other.name().to_owned(),
    };
    match list(policy.key.iter().filter(|part| **part != Key::Global).map(name), "and") {
        parts if parts.is_empty() => "all callers together".to_owned(),
        parts => format!("each {parts}"),
    }
}

/// How an adaptive policy chooses among callers, as the end of a sentence.
pub fn fairness(policy: &Policy) -> String {
    match policy.key == [Key::Global] {
        true => String::new(),
        false => format!(", with a fair share for {}", sharers(policy)),
    }
}

/// Such as "POST and PUT requests to /orders".
pub fn requests(methods: &[http::Method], paths: &[String], code: Code) -> String {
    let methods = if methods.is_empty() { "all".to_owned() } else { list(methods, "and") };
    match list(paths.iter().map(|path| code(path)), "or") {
        paths if paths.is_empty() => format!("{methods} requests"),
        paths => format!("{methods} requests to {paths}"),
    }
}

pub fn condition((name, condition): &(String, Condition), code: Code) -> String {
    let (plain, is_negated) = condition.without_negation();
    let (is, matches) = if is_negated { ("is not", "does not match") } else { ("is", "matches") };
    let any = |texts: Vec<String>| list(texts.iter().map(|text| code(text)), "or");
    match plain {
        Condition::Present => {
            format!("{name} is {}", if is_negated { "absent" } else { "present" })
        }
        Condition::OneOf(ranges) if Key::from(&**name) == Key::Ip => {
            format!("the address {is} in {}", any(ranges.clone()))
        }
        Condition::OneOf(values) => format!("{name} {is} {}", any(values.clone())),
        Condition::Matches(values) => {
            let (literals, wildcards): (Vec<_>, Vec<_>) =
                values.iter().partition(|value| value.as_literal().is_some());
            let parts = [(is, literals), (matches, wildcards)]
                .into_iter()
                .filter(|(_, values)| !values.is_empty());
            let words = |(verb, values): (_, Vec<&Wildcard>)| {
                format!("{verb} {}", any(values.iter().map(ToString::to_string).collect()))
            };
            format!("{name} {}", list(parts.map(words), if is_negated { "and" } else { "or" }))
        }
        Condition::Secret(secret) => {
            let variable = secret.variable().map(|variable| format!(" in {}", code(variable)));
            format!("{name} {is} the secret{}", variable.unwrap_or_default())
        }
        other => format!("{name} {is} {other:?}"),
    }
}

pub fn applies_to(policy: &Policy, code: Code) -> String {
    if policy.key == [Key::Manual] {
        return "the operations whose handlers check it".to_owned();
    }
    requests(&policy.methods, &policy.paths, code) + &provided(&policy.when, code)
}

/// Such as " where page is present, or where after is present".
pub fn provided(when: &When, code: Code) -> String {
    let alternative = |all: &Vec<_>| {
        format!(" where {}", list(all.iter().map(|one| condition(one, code)), "and"))
    };
    when.alternatives().iter().map(alternative).collect::<Vec<_>>().join(", or")
}

pub fn case<T>(case: &Case<T>, code: Code) -> String {
    requests(&case.methods, &case.paths, code) + &provided(&case.when, code)
}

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

/// The most that the algorithm really lets through.
pub fn worst_case(policy: &Policy) -> String {
    let limit = policy.effective_limit();
    let (count, capacity, period) = (limit.count(), policy.capacity(&limit), period(&limit));
    let number = |count| quantity(policy, count);
    let (twice, all) = (number(2 * count), number(count));
    let worst = match policy.effective_algorithm() {
        _ if limit.is_unlimited() => return "it only counts, so anything".to_owned(),
        _ if limit.period() == Period::Lifetime => format!("{all} at once, and nothing after that"),
        Algorithm::LeakyBucket if policy.passes_burst() => format!(
            "{} at once, then {all} per {period}, evenly spaced, with {} more in the queue",
            number(limit.burst()),
            number(capacity - limit.burst())
        ),
        Algorithm::TokenBucket if policy.lease => format!(
            "{} at once, and the shares that other instances took in the last second",
            number(capacity)
        ),
        Algorithm::TokenBucket => format!(
            "{} at once, and {} in its first {period}",
            number(capacity),
            number(capacity + count - 1)
        ),
        Algorithm::LeakyBucket => format!(
            "{all} per {period}, evenly spaced, with {} more in the queue",
            number(capacity - 1)
        ),
        Algorithm::FixedWindow => {
            format!("{twice} in a moment: {all} just before a window ends and {all} just after")
        }
        Algorithm::SlidingWindow => {
            format!("{all} at once, and {} within the next {period}", number(2 * count - 1))
        }
        Algorithm::SlidingLog => format!("{all} at once, and never more within any {period}"),
        Algorithm::Concurrency => format!("{all} in flight, at any rate"),
        Algorithm::Adaptive => {
            "a surge runs unchecked until its first requests are answered late".to_owned()
        }
        _ => format!("{} at once", number(capacity)),
    };
    match policy.count_bytes.is_some_and(CountBytes::has_response) {
        true => worst + ", and the rest of any response that has begun",
        false => worst,
    }
}

/// Each header of a dialect, and what it says.
pub fn headers(dialect: Dialect) -> Vec<(&'static str, &'static str)> {
    const POLICY: (&str, &str) = (
        "RateLimit-Policy",
        "each limit that applied, with your quota `q` for each `w` seconds, and its unit `qu` unless that is requests.",
    );
    const LIMIT: &str = "your quota under the tightest limit.";
    const REMAINING: &str = "how much of that quota you can spend now.";
    match dialect {
        Dialect::Draft11 => vec![
            POLICY,
            (
                "RateLimit",
                "where you stand, tightest limit first. Spend at most `r` in the next `t` seconds; if `r` is too little for a request, wait `t` seconds.",
            ),
        ],
        Dialect::Draft12 => vec![
            POLICY,
            (
                "RateLimit",
                "where you stand, tightest limit first. Spend at most `a` in the next `w` seconds; if `a` is too little for a request, wait `w` seconds. `c` is this request's cost, unless it is 1.",
            ),
        ],
        Dialect::Draft6 => vec![
            ("RateLimit-Limit", LIMIT),
            ("RateLimit-Remaining", REMAINING),
            ("RateLimit-Reset", "the seconds that this has to last, or until there is more."),
            ("RateLimit-Policy", "that quota, and its period `w` in seconds."),
        ],
        _ => vec![
            ("X-RateLimit-Limit", LIMIT),
            ("X-RateLimit-Remaining", REMAINING),
            (
                "X-RateLimit-Reset",
                "the Unix time until which this has to last, or at which there is more.",
            ),
        ],
    }
}

/// What a bearer token needs for its claims to count.
pub fn tokens(jwt: &tower_quota::Jwt) -> String {
    let keys = match (&jwt.jwks_file, &jwt.jwks_url) {
        (Some(path), _) => format!("a key in {}", path.display()),
        (None, Some(url)) => format!("a key from {url}"),
        (None, None) => match jwt.secret.as_ref().and_then(|secret| secret.variable()) {
            Some(variable) => format!("the secret in {variable}"),
            None => "a secret".to_owned(),
        },
    };
    let algorithm = jwt.algorithm.as_ref().map(|name| format!(" with {name}")).unwrap_or_default();
    let claims = [("issuer", &jwt.issuer), ("audience", &jwt.audience)]
        .into_iter()
        .filter(|(_, values)| !values.is_empty())
        .map(|(claim, values)| format!("the {claim} {}", list(values, "or")));
    list(std::iter::once(format!("a signature by {keys}{algorithm}")).chain(claims), "and")
}
