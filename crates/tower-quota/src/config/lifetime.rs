//! What a quota that never renews needs. Its counters are kept for good, so nobody may be able to make up keys.

use tower_quota_core::Period;

use super::definition::Policy;
use super::error::{Checked, Place};
use super::key::{Key, Missing, Source};
use super::settings::{Settings, StoreFile};
use crate::syntax::word::quote;

impl Policy {
    /// Why the policy cannot give a caller a lifetime limit, with the fix.
    pub(crate) fn obstacle_to_lifetimes(&self, settings: &Settings) -> Option<String> {
        self.forgeable_key(settings).map(|(_, why)| why).or_else(|| self.store_obstacle(settings))
    }

    /// The setting that lets callers make up keys, and what to say of it.
    fn forgeable_key(&self, settings: &Settings) -> Option<(&'static str, String)> {
        const WHY: &str = "a lifetime is counted for good, and a caller could start a new one";
        let can_be_forged = |part: &&Key| match part {
            Key::Identity(name) => settings.source(name).is_none_or(Source::can_be_forged),
            other => **other == Key::Ip,
        };
        if let Some(part) = self.key.iter().find(can_be_forged) {
            let part = quote(part.name());
            return Some((
                "key",
                format!(
                    "{WHY} with another {part}; go by an `extension` identity, a claim, or `manual`"
                ),
            ));
        }
        let is_claim = |part: &Key| matches!(settings.source(part.name()), Some(Source::Jwt(_)));
        let takes_address =
            self.missing.map_or(self.key.iter().any(is_claim), |missing| missing == Missing::Ip);
        takes_address.then(|| {
            (
                "missing",
                format!("{WHY} from each address; write \"skip\" or \"reject\" for `missing`"),
            )
        })
    }

    /// What to say if a restart would forget its counters.
    fn store_obstacle(&self, settings: &Settings) -> Option<String> {
        let lasts = match settings.file {
            StoreFile::Path(_) => true,
            StoreFile::InCode => !self.local,
            StoreFile::Unset | StoreFile::Off => settings.has_redis() && !self.local,
        };
        let fix = if self.local { "drop `local`" } else { "add [store.redis]" };
        (!lasts).then(|| {
            format!(
                "a lifetime would be kept only in memory, so each restart would renew it; set `store.file = \"quota.db\"` \
                 (feature `file`), {fix}, or call `Settings::store_in_code` for a store that is given in code"
            )
        })
    }

    pub(crate) fn gives_lifetimes(&self) -> bool {
        self.limits().any(|limit| limit.period() == Period::Lifetime)
    }
}

pub(super) fn check_lifetime(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    if !policy.gives_lifetimes() {
        return Ok(());
    }
    if let Some((setting, why)) = policy.forgeable_key(settings) {
        return Err(place.setting(setting).error(why));
    }
    place.setting("block_for").require(
        policy.block_for.is_none()
            || policy.limits().any(|limit| limit.period() != Period::Lifetime),
        "a spent lifetime stays refused, so it starts no block; drop this setting",
    )
}

/// This is apart from the rest, since a tool that only simulates the file needs no store.
pub(super) fn check_lifetime_store(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    match policy.store_obstacle(settings) {
        Some(why) if policy.gives_lifetimes() => Err(place.error(why)),
        _ => Ok(()),
    }
}
