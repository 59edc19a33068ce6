//! Comparing which requests two settings reach, and how much two limits admit.

use http::Method;
use tower_quota::{Condition, Exemption, Key, Limit, Period, Policy, Settings};

/// Whether the pattern `wide` matches every path that `narrow` does. In doubt it does not.
fn pattern_covers(wide: &str, narrow: &str) -> bool {
    let mut narrow = narrow.split('/');
    for segment in wide.split('/') {
        match (segment, narrow.next()) {
            (rest, Some(other)) if rest.starts_with("{*") => return !other.is_empty(),
            (segment, Some(other)) if segment == other => {}
            (one, Some(other))
                if one.starts_with('{')
                    && one.ends_with('}')
                    && !other.is_empty()
                    && !other.contains("{*") => {}
            _ => return false,
        }
    }
    narrow.next().is_none()
}

/// An empty list stands for all.
pub(crate) fn all_within<T>(wide: &[T], narrow: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
    wide.is_empty()
        || !narrow.is_empty()
            && narrow.iter().all(|narrow| wide.iter().any(|wide| covers(wide, narrow)))
}

fn routes_cover(wide: (&[String], &[Method]), narrow: (&[String], &[Method])) -> bool {
    all_within(wide.0, narrow.0, |wide, narrow| pattern_covers(wide, narrow))
        && all_within(wide.1, narrow.1, |wide, narrow| {
            wide == narrow || (wide, narrow) == (&Method::GET, &Method::HEAD)
        })
}

/// Whether `wide` applies to every request that `narrow` does.
pub(crate) fn policy_covers(wide: &Policy, narrow: &Policy) -> bool {
    let implied = |(name, wanted): &(String, Condition)| {
        narrow.when.iter().filter(|(other, _)| other == name).any(|(_, given)| {
            match (wanted, given) {
                (Condition::OneOf(wanted), Condition::OneOf(given)) => {
                    given.iter().all(|value| wanted.contains(value))
                }
                (Condition::Present, Condition::OneOf(_)) => true,
                _ => wanted == given,
            }
        })
    };
    routes_cover((&wide.paths, &wide.methods), (&narrow.paths, &narrow.methods))
        && all_within(&wide.address_ranges(), &narrow.address_ranges(), |wide, narrow| {
            wide.contains(narrow)
        })
        && wide.when.iter().filter(|(name, _)| Key::from(&**name) != Key::Ip).all(implied)
}

/// Whether addresses that share a key under `narrow` also do under `wide`.
pub(crate) fn prefixes_cover(wide: (&Policy, &Settings), narrow: (&Policy, &Settings)) -> bool {
    let [wide, narrow] =
        [wide, narrow].map(|(policy, file)| policy.effective_prefixes(&file.client_ip));
    wide.0 <= narrow.0 && wide.1 <= narrow.1
}

pub(crate) fn names(exemption: &Exemption, policy: &Policy) -> bool {
    exemption.policies.is_empty()
        || exemption.policies.iter().any(|name| name.eq_ignore_ascii_case(&policy.name))
}

pub(crate) fn exempts_all_of(exemption: &Exemption, policy: &Policy) -> bool {
    exemption.ips.is_empty()
        && names(exemption, policy)
        && routes_cover((&exemption.paths, &exemption.methods), (&policy.paths, &policy.methods))
}

pub(crate) fn exemption_covers(wide: &Exemption, narrow: &Exemption) -> bool {
    routes_cover((&wide.paths, &wide.methods), (&narrow.paths, &narrow.methods))
        && all_within(&wide.ips, &narrow.ips, |wide, narrow| wide.contains(narrow))
        && all_within(&wide.policies, &narrow.policies, |wide, narrow| {
            wide.eq_ignore_ascii_case(narrow)
        })
}

/// False only if no request can meet both.
pub(crate) fn exemptions_may_overlap(one: &Exemption, other: &Exemption) -> bool {
    let paths_overlap = |one: &String, other: &String| {
        let mut segments = one.split('/').zip(other.split('/'));
        segments.all(|(one, other)| one == other || one.contains('{') || other.contains('{'))
            && (one.matches('/').count() == other.matches('/').count()
                || one.contains("{*")
                || other.contains("{*"))
    };
    one.paths.is_empty()
        || other.paths.is_empty()
        || one.paths.iter().any(|one| other.paths.iter().any(|other| paths_overlap(one, other)))
}

/// The period in seconds, with a month at its mean length. 1 for a limit that has none.
pub(crate) fn seconds(limit: &Limit) -> u64 {
    match limit.period() {
        Period::AtOnce => 1,
        period => period
            .months()
            .map_or(period.longest().ceil_seconds(), |months| 2_629_746 * u64::from(months)),
    }
}

/// Whether `a` admits less than `b` in the long run.
pub(crate) fn is_slower(a: &Limit, b: &Limit) -> bool {
    let [a_ends, b_ends] = [a, b].map(|limit| limit.period() == Period::Lifetime);
    if a_ends != b_ends {
        return a_ends;
    }
    u128::from(a.count()) * u128::from(seconds(b)) < u128::from(b.count()) * u128::from(seconds(a))
}
