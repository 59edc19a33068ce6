//! Loading a policy file, with its offending line if it fails.

use std::collections::BTreeSet;
use std::path::Path;

use tower_quota::{
    Condition, ConfigError, Limiter, LimiterBuilder, Missing, Policies, Policy, Settings, Source,
};

use crate::Error;

/// The commands that never connect need none of the variables that only the server has.
fn placeholder(_: &str) -> Option<String> {
    Some("rediss://long-enough-for-a-secret.invalid".to_owned())
}

/// For the commands that simulate or describe a file, which need not say where spending is kept.
pub(crate) fn offline(path: &Path) -> Result<Settings, Error> {
    Ok(Settings::read_file(path, placeholder).map_err(|error| with_line(&error))?)
}

/// As [`offline`], with the real values of those secrets of conditions and tokens that this process has.
pub(crate) fn with_secrets(path: &Path) -> Result<Settings, Error> {
    let settings = offline(path)?;
    let env = |name: &str| {
        let is_secret =
            secrets(&settings).chain(token_secret(&settings)).any(|variable| variable == name);
        std::env::var(name).ok().filter(|_| is_secret).or_else(|| placeholder(name))
    };
    Ok(Settings::read_file(path, env).map_err(|error| with_line(&error))?)
}

/// The variable that `[jwt]` names.
pub(crate) fn token_secret(settings: &Settings) -> Option<&str> {
    settings.jwt.as_ref()?.secret.as_ref()?.variable()
}

/// The variables that conditions name with `secret_env`.
pub(crate) fn secrets(settings: &Settings) -> impl Iterator<Item = &str> {
    let of_exemptions =
        settings.exemptions.iter().flat_map(|exemption| exemption.when.conditions());
    let all = settings.policies.iter().flat_map(Policy::conditions).chain(of_exemptions);
    let variables = all.filter_map(|(_, condition)| match condition.without_negation().0 {
        Condition::Secret(secret) => secret.variable(),
        _ => None,
    });
    variables.collect::<BTreeSet<_>>().into_iter()
}

/// The file `new`, as it will be read once it has replaced `old`, which may be in another folder.
pub(crate) fn in_place_of(old: &Path, new: &Path) -> Result<Settings, Error> {
    let settings =
        tower_quota::internal::read_file_as_if_in(new, old.parent().unwrap_or(old), &placeholder);
    Ok(settings.map_err(|error| with_line(&error))?)
}

/// Fails wherever a server would, short of opening what the file refers to.
pub(crate) fn for_check(path: &Path) -> Result<Settings, Error> {
    Ok(Settings::check_file(path, placeholder).map_err(|error| with_line(&error))?)
}

pub(crate) fn online(path: &Path) -> Result<Settings, Error> {
    Ok(Settings::read_file(path, |name| std::env::var(name).ok())
        .map_err(|error| with_line(&error))?)
}

/// A limiter that cannot reach the file's Redis or its store file.
pub(crate) fn in_memory(mut settings: Settings) -> Result<LimiterBuilder, Error> {
    settings.redis = None;
    for policy in &mut settings.policies {
        (policy.lease, policy.local) = (false, false);
    }
    // Memory lasts as long as a simulation does.
    Ok(Limiter::builder(settings.store_in_code().build()?))
}

/// For a server. It opens the store file.
pub(crate) fn for_serving(path: &Path) -> Result<Policies, Error> {
    Ok(Policies::from_file(path).map_err(|error| with_line(&error))?)
}

/// The same settings with no keys to load, where each claim is stated as an `extension` identity is.
pub(crate) fn with_stated_claims(mut settings: Settings) -> Settings {
    let written = settings.clone();
    let is_claim = |name: &str| matches!(written.source(name), Some(Source::Jwt(_)));
    for policy in &mut settings.policies {
        let uses_claim = policy.names().any(is_claim);
        policy.before_auth &= !uses_claim;
        if policy.key.iter().any(|part| is_claim(part.name())) {
            policy.missing.get_or_insert(Missing::Ip);
        }
    }
    for (_, source) in settings.identities.iter_mut().filter(|(name, _)| is_claim(name)) {
        *source = Source::Extension;
    }
    settings.jwt = None;
    settings
}

fn with_line(error: &ConfigError) -> String {
    let line = error.file().zip(error.line()).and_then(|(file, number)| {
        let text = std::fs::read_to_string(file).ok()?;
        let line = text
            .lines()
            .nth(number.checked_sub(1)?)?
            .trim_start_matches('\u{feff}')
            .replace('\t', "    ");
        // An override's key may be an API key.
        if line.to_ascii_lowercase().contains("overrides")
            || error.to_string().contains("overrides")
        {
            return None;
        }
        // From the first URL's scheme to the last "@" may be a password.
        let line = match line
            .split_once("://")
            .and_then(|(start, rest)| Some((start, rest.rsplit_once('@')?.1)))
        {
            Some((start, end)) => format!("{start}://***@{end}"),
            None => line,
        };
        let secret =
            line.to_ascii_lowercase().find("password").map(|start| start + "password".len());
        let line = secret.map_or(line.clone(), |end| format!("{}...", &line[..end]));
        Some(format!("\n{number:>5} | {}", line.chars().take(200).collect::<String>()))
    });
    format!("{error}{}", line.unwrap_or_default())
}
