//! Policies that a layer can apply but this service cannot. They fail the start, and `Limiter::require`
//! holds each reload to the same.

use tower_quota::{CountBytes, Key, Missing, Policy, Priority, Settings, Source};
use tower_quota_wire::REQUESTS;

/// Says why the service would not start with these settings, if it would not.
pub fn check_settings(settings: &Settings) -> Result<(), String> {
    let counts_responses =
        |policy: &&Policy| policy.count_bytes.is_some_and(CountBytes::has_response);
    match settings.policies.iter().find(counts_responses) {
        Some(policy) => Err(format!(
            "the policy {:?} counts the bytes of responses, which this service never sees; \
             give it a `unit`, and settle each request with its `cost`",
            policy.name
        )),
        None => for_any_router(settings),
    }
}

/// Other routers serve `/login.css` from `/login`, so a caller could add a suffix to any route, and get an
/// exemption, a lower price or a higher priority.
fn for_any_router(settings: &Settings) -> Result<(), String> {
    let exempt = settings.exemptions.iter().flat_map(|exemption| &exemption.paths);
    let favoured = settings.policies.iter().flat_map(|policy| {
        let cheaper = policy.costs.iter().filter(|case| case.value < policy.effective_cost());
        let sooner = policy.priorities.iter().filter(|case| case.value > Priority::Normal);
        cheaper.flat_map(|case| &case.paths).chain(sooner.flat_map(|case| &case.paths))
    });
    let is_by_suffix_alone = |path: &&String| {
        let last = path.rsplit('/').next().unwrap_or_default();
        path.starts_with("/{") && last.contains('{') && !last.ends_with('}')
    };
    match exempt.chain(favoured).find(is_by_suffix_alone) {
        Some(path) => Err(format!(
            "the path {path:?} could exempt or favour any route, since other routers take a suffix for a format; \
             give it a literal prefix, like \"/static{path}\""
        )),
        None => Ok(()),
    }
}

/// `only` names the policies that `/auth` applies, unless it is empty. Their modes play no part, since those can be
/// switched.
pub(crate) fn for_proxies(settings: &Settings, only: &[String]) -> Result<(), String> {
    let is_applied = |policy: &&Policy| {
        policy.key != [Key::Manual]
            && (only.is_empty() || only.iter().any(|name| name.eq_ignore_ascii_case(&policy.name)))
    };
    let unfit = |policy: &Policy| {
        Some(format!("the policy {:?} {}", policy.name, obstacle(policy, settings)?))
    };
    let unfit: Vec<_> = settings.policies.iter().filter(is_applied).filter_map(unfit).collect();
    if unfit.is_empty() {
        return Ok(());
    }
    Err(format!(
        "a proxy cannot apply every policy: {}; name those that it should apply with `--only`",
        unfit.join("; ")
    ))
}

fn obstacle(policy: &Policy, settings: &Settings) -> Option<String> {
    let needs_ending = |what: &str| Some(format!("has to know how a request ends, for {what}"));
    let is_from_app = |name: &&str| settings.source(name) == Some(&Source::Extension);
    let unit = policy.effective_unit();
    if policy.effective_algorithm().counts_in_flight() {
        needs_ending(&format!("`{}`", policy.effective_algorithm()))
    } else if !policy.count_statuses.is_empty() {
        needs_ending("`count_statuses`")
    } else if policy.count_bytes.is_some() {
        Some("has `count_bytes`, and a proxy does not say how long a body is".to_owned())
    } else if unit != REQUESTS && policy.costs.is_empty() {
        needs_ending(&format!("its cost in {unit}, which no `costs` gives"))
    } else if policy.is_metered() {
        needs_ending("`meter`, which bills no 401")
    } else {
        // In the key, the address can stand in for it.
        let key = policy
            .key
            .iter()
            .map(Key::name)
            .filter(|_| matches!(policy.missing, None | Some(Missing::Reject)));
        let conditions = policy.conditions().map(|(name, _)| name.as_str());
        let name = key
            .chain(conditions)
            .chain((!policy.plans.is_empty()).then_some("plan"))
            .find(is_from_app)?;
        Some(format!("needs the `extension` identity {name:?}, which only an app can give"))
    }
}
