//! A policy in plain words. `code` marks up the user's own text for wherever it is shown.
//!
//! It is shared with the command, and can change in any release.

mod requests;
mod terms;

use std::net::IpAddr;
use std::time::Duration;

use tower_quota::{Algorithm, Allowance, CountBytes, Key, Limit, Period, Policy};

pub use self::requests::{applies_to, case, condition, provided, requests};
pub use self::terms::{bookkeeping, terms};
use crate::text::{bytes, list, number, span};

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
