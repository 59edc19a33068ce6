//! Validation of `[[exempt]]`, which must give no caller a way to exempt itself.

use super::error::{Checked, Place};
use super::key::Key;
use super::requests::Exemption;
use super::settings::Settings;
use super::validate_matching::{check_when, forbid_forgeable};
use crate::syntax::path::Forms;
use crate::syntax::pattern::Pattern;
use crate::syntax::word::{self, quote};

pub(super) fn check_exemption(
    exemption: &Exemption,
    settings: &Settings,
    place: &Place,
) -> Checked {
    let Exemption { paths, methods, ips, when, policies } = exemption;
    place.require(
        !(paths.is_empty() && methods.is_empty() && ips.is_empty() && when.is_empty()),
        "this would exempt every request; give it `paths`, `methods`, `ips` or `when`",
    )?;
    for (index, path) in paths.iter().enumerate() {
        place.setting("paths").item(index).require(
            Forms::new(path).is_normal() && path.is_ascii(),
            format_args!(
                "only a normal path can be exempt, and {} is not; drop trailing slashes and escape only what a URL must",
                quote(path)
            ),
        )?;
    }
    let patterns: Vec<_> = paths.iter().filter_map(|text| Pattern::parse(text).ok()).collect();
    check_when(when, settings, &patterns, place)?;
    forbid_forgeable(when, settings, place, "exempt itself")?;
    for (index, name) in policies.iter().enumerate() {
        check_named(name, exemption, settings, &place.setting("policies").item(index))?;
    }
    Ok(())
}

fn check_named(name: &str, exemption: &Exemption, settings: &Settings, place: &Place) -> Checked {
    let Some(policy) = settings.find(name) else {
        let known: Vec<_> = settings.policies.iter().map(|policy| &*policy.name).collect();
        return Err(place.error(format_args!(
            "there is no policy {}; {}",
            quote(name),
            word::suggest(name, &known)
        )));
    };
    place.require(
        policy.key != [Key::Manual],
        "a manual policy never sees the request; drop it from this list",
    )?;
    place.require(
        Exemption::suffix_lifts(policy) || !exemption.paths.iter().any(|path| Exemption::is_by_suffix(path)),
        "a path with a suffix never lifts a policy that is blocked or has `paths` of its own; narrow those, or exempt a folder",
    )?;

    place.require(
        exemption.lifts(policy, settings),
        "this policy has `before_auth`, so it runs before there is an `extension` identity; go by `ip` or a secret",
    )
}
