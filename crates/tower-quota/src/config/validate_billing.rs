//! Validation of the settings for selling a quota, and of `lease`.

use http::header::{AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION};
use tower_quota_core::Algorithm;

use super::definition::Policy;
use super::error::{Checked, Place};
use super::key::{Key, Source};
use super::settings::{Settings, StoreFile};
use crate::syntax::word::{self, quote};

pub(super) fn check_billing(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    let algorithm = policy.effective_algorithm();
    place.setting("meter").require(
        !policy.meter || !algorithm.counts_in_flight(),
        format_args!(
            "{algorithm} has no usage to bill by; drop `algorithm`, and give the limit a period"
        ),
    )?;
    let has_dates = policy.limits().any(|limit| {
        limit.period().is_dated() && algorithm.for_limit(&limit) == Algorithm::FixedWindow
    });
    place.setting("timezone").require(
        policy.timezone.is_none() || has_dates || policy.is_metered(),
        "a time zone aligns fixed windows of days, weeks or months, and the days of `meter`; this policy has neither; drop this setting",
    )?;
    check_label(policy, settings, &place.setting("label"))?;

    let place = place.setting("thresholds");
    for (index, percent) in policy.thresholds.iter().enumerate() {
        place.require(
            !algorithm.counts_in_flight(),
            format_args!("{algorithm} has no quota to use up; drop this setting"),
        )?;
        place.require(
            policy.limits().any(|limit| !limit.is_unlimited()),
            "a threshold is a share of a limit, and this policy only counts; give it a limit and mode = \"shadow\"",
        )?;
        place.item(index).require(
            !policy.thresholds[..index].contains(percent),
            "this is there twice; drop one",
        )?;
    }
    Ok(())
}

fn check_label(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    for (index, part) in policy.label.iter().enumerate() {
        let (place, name) = (place.item(index), quote(part.name()));
        place.require(
            !policy.is_adaptive(),
            "an adaptive policy keeps nothing of its callers; drop this setting",
        )?;
        place.require(*part != Key::Global, "\"global\" has no value to keep; drop it")?;
        let parts: Vec<_> = policy.key.iter().map(Key::name).collect();
        place.require(
            parts.iter().any(|known| word::same(known, part.name())),
            format_args!("{name} is not a part of the key; {}", word::suggest(part.name(), &parts)),
        )?;
        let is_credential = match settings.source(part.name()) {
            Some(Source::Bearer | Source::Cookie(_)) => true,
            Some(Source::Header(header)) => {
                [AUTHORIZATION, PROXY_AUTHORIZATION, COOKIE].contains(header)
            }
            _ => false,
        };
        place.require(
            !is_credential,
            format_args!("{name} is a credential, which is never kept; leave it out to have it shown as a fingerprint"),
        )?;
    }
    Ok(())
}

pub(super) fn check_lease(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    if !policy.lease {
        return Ok(());
    }
    let obstacle = match policy.effective_algorithm() {
        Algorithm::TokenBucket | Algorithm::FixedWindow | Algorithm::SlidingWindow => None,
        Algorithm::LeakyBucket => Some(
            "a leaky bucket spaces out every request of the fleet, which shares cannot do; use token-bucket",
        ),
        Algorithm::SlidingLog => Some(
            "a sliding log needs the time of every request, which a share does not have; use sliding-window",
        ),
        _ => Some("only a rate can be paid for ahead; drop this setting"),
    };
    let lease = place.setting("lease");
    if let Some(obstacle) = obstacle {
        return Err(lease.error(obstacle));
    }
    lease.require(
        !policy.local,
        "a local policy is in memory already; drop this setting or `local`",
    )?;
    // `file = false` also stands for a store that is given in code.
    lease.require(
        settings.has_redis() || matches!(settings.file, StoreFile::Off | StoreFile::InCode),
        "a lease saves calls to Redis, and there is no [store.redis]; drop this setting",
    )?;
    lease.require(
        policy.block_for.is_none() || policy.count_statuses.is_empty(),
        "a lockout has to count each failure as it happens; drop this setting",
    )
}
