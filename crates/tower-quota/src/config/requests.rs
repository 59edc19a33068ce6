//! The tables of `[client_ip]` and `[[exempt]]`. Code fills them in by their fields.

use std::net::IpAddr;

use http::{HeaderName, Method};
use ipnet::IpNet;

use super::aspect::Breaks::{IfTighter, When};
use super::aspect::FileAspect;
use super::definition::Policy;
use super::key::Source;
use super::kind::{Count, Custom, List, NonEmpty, Optional, TEXT};
use super::read_when::WHEN;
use super::settings::Settings;
use super::table::{self, Section, settings};
use super::values::{HEADER, METHODS, PATHS, RANGE};
use super::when;
use crate::syntax::address;

settings! {
    /// How the client's address is found.
    ///
    /// If this says nothing of proxies and a peer on a private network sends a proxy's header, all of that peer's
    /// clients would share one quota. So a policy that needs the address answers 500, and logs the fix.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct ClientIp: FileAspect {
        /// The addresses or ranges whose header is believed. It is read from the right, up to the first address
        /// that is not in them. Whoever is in them can claim any address. In a file, an empty list says that there
        /// is no proxy.
        trusted_proxies: Vec<IpNet> = Vec::new(),
            kind: List(PROXY),
            diff: (Proxies, When(trusts_fewer)),
            builder: [none];

        /// In place of `trusted_proxies`: the client is this many entries from the right. It is safe only if the
        /// server cannot be reached except through the proxies. 0 says that there is no proxy.
        hops: Option<usize> = None,
            kind: Optional(Count(0, 64, "write a number from 1 to 64, or 0 if there is no proxy")),
            diff: (Proxies, When(reads_fewer_hops)),
            builder: [none];

        /// The one header that is read: `x-forwarded-for` by default, `forwarded`, or one that holds a single
        /// address. If it has no usable address, the request counts against the nearest proxy, and no exemption by
        /// address applies.
        header: Option<HeaderName> = None,
            kind: Optional(HEADER),
            default: "x-forwarded-for",
            diff: (Proxies, When(|old, new| old.has_proxy() && old.effective_header() != new.effective_header())),
            builder: [none];

        /// How much of an IPv6 address makes a caller; 56 by default. With more, one subscriber can
        /// rotate through many quotas.
        ipv6_prefix: u8 = 56,
            kind: Count(1, 128, "write a number from 1 to 128"),
            diff: (Ipv6Prefix, When(|old, new| new.ipv6_prefix < old.ipv6_prefix)),
            builder: [none];
    }
}

settings! {
    /// Requests that skip policies. One has to meet every condition that is not empty.
    #[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Exemption: FileAspect {
        /// Path patterns. A path with dot segments, repeated or trailing slashes or needless escapes is never
        /// exempt.
        ///
        /// A suffix such as `/{*rest}.css` does not exempt a path with `;`, or one that axum has routed to a
        /// parameter, as `/users/7.css` to `/users/{id}`. It lifts no ban everywhere, and no policy that is blocked
        /// or has `paths` of its own.
        paths: Vec<String> = Vec::new(),
            kind: PATHS,
            diff: (Exemptions, IfTighter),
            builder: [none];

        /// Methods, such as `OPTIONS`. `GET` covers `HEAD`.
        methods: Vec<Method> = Vec::new(),
            kind: METHODS,
            diff: (Exemptions, IfTighter),
            builder: [none];

        /// Addresses or ranges of clients.
        ips: Vec<IpNet> = Vec::new(),
            kind: NonEmpty(RANGE),
            diff: (Exemptions, IfTighter),
            builder: [none];

        /// Conditions that a caller cannot meet at will: on `ip`, on `extension` or `jwt` identities, or with a
        /// secret. With an `extension` identity, the exemption lifts no policy that has `before_auth`.
        when: when::When = when::When::default(),
            kind: WHEN,
            diff: (Exemptions, IfTighter),
            builder: [none];

        /// The policies that are skipped; all by default.
        policies: Vec<String> = Vec::new(),
            kind: NonEmpty(TEXT),
            diff: (Exemptions, IfTighter),
            builder: [none];
    }
}

/// A file that has an empty `trusted_proxies` says more than one that has none.
pub(super) const CLIENT_IP: Custom<ClientIp> = Custom {
    read: |field| {
        let mut read: ClientIp = table::read(field, &[])?;
        if field.get("trusted_proxies")?.is_some() && read.trusted_proxies.is_empty() {
            read.hops.get_or_insert(0);
        }
        Ok(read)
    },
    check: table::check,
    schema: || table::schema::<ClientIp>(&[]),
};

const PROXY: Custom<IpNet> = Custom {
    check: |range, place| {
        place.require(
            address::unmapped(*range).prefix_len() > 0,
            "trusting every address lets a caller claim any; list the proxies' ranges, or set `hops`",
        )
    },
    ..RANGE
};

/// The clients behind a proxy that is no longer trusted share its quota. That includes any move to `hops`, since a
/// file does not say how many proxies a request passes.
fn trusts_fewer(old: &ClientIp, new: &ClientIp) -> bool {
    let trusted = IpNet::aggregate(&new.trusted_proxies);
    !old.trusted_proxies.iter().all(|proxy| trusted.iter().any(|range| range.contains(proxy)))
}

/// Any move from `hops` to `trusted_proxies` counts, since those may leave a proxy out. With no proxy before, there
/// is none to leave out.
fn reads_fewer_hops(old: &ClientIp, new: &ClientIp) -> bool {
    new.hops < old.hops && (old.has_proxy() || !new.has_proxy())
}

impl ClientIp {
    /// Whether `address` is one that the internet cannot reach, so that as a peer it is probably a proxy.
    pub fn is_private(address: IpAddr) -> bool {
        address::is_private(address)
    }

    /// Reads an address as proxies write it: bare or in brackets, with or without a port or a zone.
    /// Without brackets, a short port looks like the last group of an IPv6 address, so say if the
    /// source `always_has_port`.
    pub fn parse_address(text: &str, always_has_port: bool) -> Option<IpAddr> {
        let whole = |text: &str| {
            text.parse().ok().or_else(|| text.split_once('%')?.0.parse().ok().map(IpAddr::V6))
        };
        let before_port = || whole(text.rsplit_once(':')?.0);
        let address = match text.strip_prefix('[') {
            Some(bracketed) => whole(bracketed.split_once(']')?.0),
            None if always_has_port => before_port().or_else(|| whole(text)),
            None => whole(text).or_else(before_port),
        };
        address.map(|address| address.to_canonical())
    }

    /// Whether the client's address is ever taken from a header.
    pub fn has_proxy(&self) -> bool {
        self.hops > Some(0) || !self.trusted_proxies.is_empty()
    }

    /// The header that is read, with the default filled in.
    pub fn effective_header(&self) -> HeaderName {
        self.header.clone().unwrap_or(HeaderName::from_static("x-forwarded-for"))
    }
}

impl Exemption {
    /// Whether it is for the policy with this name.
    pub fn names(&self, policy: &str) -> bool {
        self.policies.is_empty()
            || self.policies.iter().any(|name| name.eq_ignore_ascii_case(policy))
    }

    /// Whether it can lift `policy`. One that goes by the app's identities cannot, before authentication has set them.
    pub fn lifts(&self, policy: &Policy, settings: &Settings) -> bool {
        let is_from_app =
            |(name, _): &(String, _)| settings.source(name) == Some(&Source::Extension);
        self.names(&policy.name) && !(policy.before_auth && self.when.conditions().any(is_from_app))
    }

    /// Whether a path that [goes by a suffix](Self::is_by_suffix) can lift `policy`.
    pub fn suffix_lifts(policy: &Policy) -> bool {
        policy.paths.is_empty() && !policy.limit.is_blocked()
    }

    /// Whether one of its `paths` goes by a suffix at any depth, as `/{*rest}.css` does.
    pub fn is_by_suffix(path: &str) -> bool {
        path.contains("{*") && !path.ends_with('}')
    }
}

impl Default for ClientIp {
    fn default() -> Self {
        Self::defaults()
    }
}
