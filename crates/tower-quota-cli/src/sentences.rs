//! What the support commands say, whether they have read the store or asked a server's admin.

use serde_json::json;
use tower_quota::Order;

use crate::text::printable;

pub(crate) const SERVERS_FOLLOW: &str = "Running servers follow within a second.";
pub(crate) const NEVER_SEEN: &str =
    "The store has never seen this caller, or not lately. Check how it is spelt.\n";
pub(crate) const NO_ORDERS: &str = "No grant, override or ban is in force.\n";
pub(crate) const STANDING_IN_MEMORY: &str =
    "Its standing is in each server's memory; to see it, give a server's admin with --url.\n";

/// What `why` has found under one policy.
pub(crate) struct Finding {
    pub(crate) policy: String,
    pub(crate) caller: String,
    pub(crate) is_refused: bool,
    pub(crate) is_plan_known: bool,
    /// Its spending is in a server's memory, and was not read.
    pub(crate) is_hidden: bool,
    pub(crate) lines: String,
}

pub(crate) fn why(findings: &[Finding]) -> String {
    let any = |is_so: fn(&Finding) -> bool| findings.iter().any(is_so);
    let mut text = String::from(if findings.is_empty() {
        "These values give a key under no policy, or are a fingerprint that none has seen.\n"
    } else if any(|finding| finding.is_refused) {
        ""
    } else if any(|finding| !finding.is_plan_known) {
        "Whether this caller is refused depends on its plan.\n\n"
    } else if any(|finding| finding.is_hidden) {
        "No policy that can be read from here refuses this caller now.\n\n"
    } else {
        "No policy refuses this caller now.\n\n"
    });
    for Finding { policy, caller, is_refused, lines, .. } in findings {
        let verdict = if *is_refused { " refuses" } else { ":" };
        text += &(printable(&format!("{policy}{verdict} {caller}")) + "\n");
        text.extend(lines.lines().map(|line| format!("  {line}\n")));
    }
    text
}

/// Whether `list` shows an order of `policy`, if it was asked for `only` one policy's.
pub(crate) fn is_listed(policy: &str, only: Option<&str>) -> bool {
    policy == Order::EVERYWHERE || only.is_none_or(|only| only.eq_ignore_ascii_case(policy))
}

pub(crate) fn order_line(policy: &str, caller: &str, terms: &str) -> String {
    let line = match policy {
        Order::EVERYWHERE => terms.to_owned(),
        _ => format!("{policy}: {caller}: {terms}"),
    };
    printable(&line) + "\n"
}

pub(crate) fn mode(name: &str) -> String {
    format!("The mode is {name}.\n")
}

pub(crate) fn banned_everywhere(is_json: bool) -> String {
    match is_json {
        true => format!("{:#}\n", json!({ "banned": true })),
        false => format!("Banned everywhere. {SERVERS_FOLLOW}\n"),
    }
}

/// `left` has a line for each ban that still applies, since an address may be in a banned range as well.
pub(crate) fn unbanned_everywhere(is_json: bool, was_lifted: bool, left: &[String]) -> String {
    if is_json {
        return format!("{:#}\n", json!({ "lifted": was_lifted, "banned": !left.is_empty() }));
    }
    let mut text = match was_lifted {
        true => format!("The ban is lifted. {SERVERS_FOLLOW}\n"),
        false => "There was no ban everywhere of exactly this value.\n".to_owned(),
    };
    text.extend(left.iter().map(|line| format!("Still in force: {line}")));
    text
}
