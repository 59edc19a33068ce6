//! What the admin and the decision service ask of their own tokens, and of `Host`.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr};

const SHORTEST_TOKEN: usize = 32;
const FEWEST_DISTINCT_CHARACTERS: usize = 6;

/// Whether a token can be sent in a header, and is not plainly easy to guess.
pub fn is_strong_token(token: &str) -> bool {
    token.len() >= SHORTEST_TOKEN
        && token.bytes().all(|byte| byte.is_ascii_graphic())
        && token.bytes().collect::<HashSet<_>>().len() >= FEWEST_DISTINCT_CHARACTERS
}

/// Whether a host, without its port, is an address or `localhost`. DNS rebinding needs a name that the attacker
/// controls, so those are always safe.
pub fn is_fixed_host(host: &str) -> bool {
    let bracketed = || host.strip_prefix('[')?.strip_suffix(']');
    host.parse::<Ipv4Addr>().is_ok()
        || bracketed().is_some_and(|host| host.parse::<Ipv6Addr>().is_ok())
        || host.eq_ignore_ascii_case("localhost")
}
