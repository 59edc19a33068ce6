//! Comparing which requests two settings reach, and how much two limits admit.

use http::Method;
use tower_quota::{Condition, Exemption, Limit, Period, Policy, Settings, When, Wildcard};

/// Whether the pattern `wide` matches every path that `narrow` does. In doubt it does not.
fn pattern_covers(wide: &str, narrow: &str) -> bool {
    let mut narrow = narrow.split('/');
    for segment in wide.split('/') {
        match (segment, narrow.next()) {
            (rest, Some(other)) if rest.starts_with("{*") => {
                let (suffix, last) = (
                    rest.split_once('}').map_or("", |(_, suffix)| suffix),
                    narrow.next_back().unwrap_or(other),
                );
                return !other.is_empty()
                    && last
                        .strip_suffix(suffix)
                        .is_some_and(|stem| suffix.is_empty() || !stem.is_empty());
            }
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
pub(crate) fn all_within<T: PartialEq>(
    wide: &[T],
    narrow: &[T],
    covers: impl Fn(&T, &T) -> bool,
) -> bool {
    wide.is_empty()
        || wide == narrow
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
    routes_cover((&wide.paths, &wide.methods), (&narrow.paths, &narrow.methods))
        && when_covers(&wide.when, &narrow.when)
}

fn when_covers(wide: &When, narrow: &When) -> bool {
    all_within(wide.alternatives(), narrow.alternatives(), |wide, narrow| {
        wide.iter().all(|(name, wanted)| {
            let mut given = narrow.iter().filter(|(other, _)| other.eq_ignore_ascii_case(name));
            given.any(|(_, given)| match (wanted.without_negation(), given.without_negation()) {
                ((wanted, false), (given, false)) => condition_covers(name, wanted, given),
                ((unwanted, true), (excluded, true)) => condition_covers(name, excluded, unwanted),
                _ => false,
            })
        })
    })
}

/// Whether every value that meets `narrow` meets `wide`. Neither is negated.
fn condition_covers(name: &str, wide: &Condition, narrow: &Condition) -> bool {
    let values = |condition: &Condition| match condition {
        Condition::OneOf(values) => Some(values.iter().map(Wildcard::literal).collect()),
        Condition::Matches(values) => Some(values.clone()),
        _ => None,
    };
    if let (Some(wide), Some(narrow)) = (wide.ranges(name), narrow.ranges(name)) {
        return all_within(&wide, &narrow, |wide, narrow| wide.contains(narrow));
    }
    match (values(wide), values(narrow)) {
        // Only a wildcard of `wide` can match a star in the text of `narrow`, and it matches whatever that stands for.
        (Some(wide), Some(narrow)) => all_within(&wide, &narrow, |wide, narrow| {
            wide == narrow || wide.as_literal().is_none() && wide.matches(&narrow.to_string())
        }),
        _ => *wide == Condition::Present || wide == narrow,
    }
}

/// Whether addresses that share a key under `narrow` also do under `wide`.
pub(crate) fn prefixes_cover(wide: (&Policy, &Settings), narrow: (&Policy, &Settings)) -> bool {
    let [wide, narrow] =
        [wide, narrow].map(|(policy, file)| policy.effective_prefixes(&file.client_ip));
    wide.0 <= narrow.0 && wide.1 <= narrow.1
}

pub(crate) fn exempts_all_of(exemption: &Exemption, policy: &Policy, settings: &Settings) -> bool {
    let paths: Vec<_> =
        exemption.paths.iter().filter(|path| !Exemption::is_by_suffix(path)).cloned().collect();
    exemption.ips.is_empty()
        && paths.is_empty() == exemption.paths.is_empty()
        && when_covers(&exemption.when, &policy.when)
        && exemption.lifts(policy, settings)
        && routes_cover((&paths, &exemption.methods), (&policy.paths, &policy.methods))
}

/// An exemption that goes by a suffix lifts less than one that names the same file.
pub(crate) fn exempt_path_covers(wide: &str, narrow: &str) -> bool {
    pattern_covers(wide, narrow)
        && (Exemption::is_by_suffix(narrow) || !Exemption::is_by_suffix(wide))
}

pub(crate) fn exemption_covers_but_for_paths(wide: &Exemption, narrow: &Exemption) -> bool {
    routes_cover((&[], &wide.methods), (&[], &narrow.methods))
        && when_covers(&wide.when, &narrow.when)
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
