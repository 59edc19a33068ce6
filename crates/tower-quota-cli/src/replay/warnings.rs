//! Signs that a replay's figures say little about the real traffic.

use std::collections::HashSet;

use tower_quota::{ClientIp, Key, Settings};

use super::needs::is_secret;
use super::tally::Tally;
use crate::log::Summary;
use crate::text::number;

pub(super) fn of(settings: &Settings, tally: &Tally, logs: &Summary) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(cause) = logs.usual_cause().filter(|_| logs.skipped > logs.requests) {
        let (skipped, all) = (number(logs.skipped), number(logs.skipped + logs.requests));
        warnings.push(format!(
            "Most lines could not be read ({skipped} of {all}). The usual cause: {cause}."
        ));
    }

    warnings.extend_from_slice(&logs.warnings);
    if logs.has_doubtful_events {
        warnings.push("The events that count as requests have different messages or no status, so some may be a handler's own. Keep only the one event that ends each request, or log with tower-http's DefaultOnResponse.".to_owned());
    }

    let is_ignored = 2 * logs.forwarded_but_ignored > logs.requests;
    let mend = match (&settings.client_ip.header, is_ignored) {
        (Some(header), true) if header != "x-forwarded-for" => {
            format!("The lines have X-Forwarded-For, but [client_ip] reads {header}. Log that header, or name a field with --field ip=PATH.")
        }
        (_, true) => "The lines have X-Forwarded-For, which counts only from a proxy that the policy file trusts. Set `trusted_proxies` under [client_ip]; the layer needs that too.".to_owned(),
        (_, false) if logs.found.first().is_some_and(|found| found.client_header.is_some()) => {
            "X-Forwarded-For leads no further. Check that the proxies add to it, and that [client_ip] covers them all.".to_owned()
        }
        (_, false) => "Log X-Forwarded-For and set `trusted_proxies` under [client_ip], or name the client's field with --field ip=PATH.".to_owned(),
    };
    let has_address_keys = settings.policies.iter().any(|policy| policy.key.contains(&Key::Ip));
    // Under each length of prefix, one address gives another key.
    let prefixes: HashSet<_> =
        settings.policies.iter().map(|policy| (policy.ipv4_prefix, policy.ipv6_prefix)).collect();
    let is_one = tally.addresses.len() <= prefixes.len() && tally.requests > 1;
    let private = tally.addresses.iter().filter(|(address, _)| ClientIp::is_private(*address));
    let are_few = tally.requests >= 50
        && 10 * private.map(|(_, keys)| keys).sum::<u64>() > 9 * tally.address_keys;
    match tally.addresses.iter().max() {
        Some(&(address, _)) if is_one && ClientIp::is_private(address) => {
            warnings.push(format!("All callers are one private address, {address}, which is probably a load balancer or a proxy. {mend}"));
        }
        _ if are_few => warnings.push(format!("Nearly all requests come from a few private addresses, which are probably load balancers or proxies. {mend}")),
        _ if is_ignored && has_address_keys => warnings
            .push(format!("Most requests are counted for a proxy, not for its clients. {mend}")),
        _ => {}
    }
    let mut of_exemptions =
        settings.exemptions.iter().flat_map(|exemption| exemption.when.conditions());
    if of_exemptions.any(|(_, condition)| is_secret(condition)) {
        warnings.push("An exemption goes by a secret, which no log shows, so the requests that had it are counted like any other.".to_owned());
    }
    if 4 * logs.long_requests > logs.requests {
        warnings.push("Many requests took over five minutes, so the duration may be in another unit. Give it with --field duration_ms=PATH or duration_us=PATH.".to_owned());
    }
    warnings
}
