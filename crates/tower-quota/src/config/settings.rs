//! The top level of a policy file.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderName, Method};
use ipnet::IpNet;
use tower_quota_core::{DEFAULT_MAX_KEYS, OnFailure};
#[cfg(feature = "redis")]
use tower_quota_redis::RedisConfig;
use tower_quota_wire::{Dialect, QUOTA_EXCEEDED};

use super::definition::Policy;
use super::key::Source;
use crate::syntax::word;

/// Everything in a policy file, not yet validated: the builder of [`Policies`](crate::Policies).
///
/// ```
/// use tower_quota::{Limit, Policies, Policy, Source};
///
/// let policies = Policies::builder()
///     .identity("tenant", Source::Extension)
///     .policy(Policy::new("per-ip", Limit::per_minute(300)?).burst(50))
///     .policy(Policy::new("per-tenant", Limit::per_day(100_000)?).key(["tenant"]))
///     .build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
#[expect(missing_docs, reason = "each field is documented at its setter")]
pub struct Settings {
    pub problem_type: String,
    pub headers: Vec<Dialect>,
    pub client_ip: ClientIp,
    pub identities: Vec<(String, Source)>,
    pub max_keys: usize,
    pub keep_usage: Duration,
    pub file: StoreFile,
    #[cfg(feature = "redis")]
    pub redis: Option<RedisConfig>,
    pub on_failure: OnFailure,
    pub exemptions: Vec<Exemption>,
    pub policies: Vec<Policy>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            problem_type: QUOTA_EXCEEDED.to_owned(),
            headers: vec![Dialect::Draft11],
            client_ip: ClientIp::default(),
            identities: Vec::new(),
            max_keys: DEFAULT_MAX_KEYS,
            keep_usage: Duration::from_secs(400 * 86_400),
            file: StoreFile::Unset,
            #[cfg(feature = "redis")]
            redis: None,
            on_failure: OnFailure::Local,
            exemptions: Vec::new(),
            policies: Vec::new(),
        }
    }
}

impl Settings {
    /// The `type` of a 429's body; IANA's `quota-exceeded` by default.
    pub fn problem_type(self, uri: impl Into<String>) -> Self {
        Self { problem_type: uri.into(), ..self }
    }

    /// The dialects to write; draft 11 by default. With none, clients cannot pace themselves.
    pub fn headers(self, dialects: impl IntoIterator<Item = Dialect>) -> Self {
        Self { headers: dialects.into_iter().collect(), ..self }
    }

    /// How the client's address is found; it is the peer's by default.
    pub fn client_ip(self, client_ip: ClientIp) -> Self {
        Self { client_ip, ..self }
    }

    /// Declares a name for use in keys and conditions. The name `plan` selects from plans.
    pub fn identity(mut self, name: impl Into<String>, source: Source) -> Self {
        self.identities.push((name.into(), source));
        self
    }

    /// The keys kept in memory per policy; a million by default. Past it, the lightest callers'
    /// spending is forgotten.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// How long the ledger keeps a day's usage; 400 days by default, and never less than two of a policy's
    /// periods. Lowering it removes older usage for good.
    pub fn keep_usage(self, keep_usage: Duration) -> Self {
        Self { keep_usage, ..self }
    }

    /// Saves spending and blocks to this file, so that a restart keeps them. With Redis, the file
    /// is for `local` policies. [`build`](Self::build) opens it, or creates it.
    #[cfg(feature = "file")]
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: StoreFile::Path(path.into()), ..self }
    }

    /// Accepts that a restart forgets what is in memory, or says that a store is given in code.
    /// A period of more than a day is an error unless you call this, or set a file or Redis.
    pub fn no_file(self) -> Self {
        Self { file: StoreFile::Off, ..self }
    }

    /// Keeps spending in Redis, shared with every process that has the same settings. It is in
    /// memory by default.
    #[cfg(feature = "redis")]
    pub fn redis(self, redis: RedisConfig) -> Self {
        Self { redis: Some(redis), ..self }
    }

    /// What decides while Redis is down; by default this process carries on from what it last saw.
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure, ..self }
    }

    /// Adds an exemption.
    pub fn exempt(mut self, exemption: Exemption) -> Self {
        self.exemptions.push(exemption);
        self
    }

    /// Adds a policy. Every policy that matches a request applies to it.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policies.push(policy);
        self
    }

    /// The source of the identity `name`, if it is declared.
    pub fn source(&self, name: &str) -> Option<&Source> {
        self.identities.iter().find(|(known, _)| word::same(known, name)).map(|(_, source)| source)
    }

    /// The policy with this name, in any letter case.
    pub fn find(&self, name: &str) -> Option<&Policy> {
        self.policies.iter().find(|policy| policy.name.eq_ignore_ascii_case(name))
    }
}

/// The setting `store.file`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreFile {
    /// No choice has been made.
    Unset,
    /// `file = false`.
    Off,
    /// Where the file is.
    Path(PathBuf),
}

impl StoreFile {
    /// The path, if there is one.
    pub fn path(&self) -> Option<&PathBuf> {
        if let Self::Path(path) = self { Some(path) } else { None }
    }
}

/// How the client's address is found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientIp {
    /// The header is read only when the peer is in one of these, from the right, up to the first
    /// address that is not. Whoever is in them can claim any address.
    pub trusted_proxies: Vec<IpNet>,
    /// Instead: the client is this many entries from the right. Safe only if the server cannot be
    /// reached except through the proxies.
    pub hops: Option<usize>,
    /// The one header that is read; `x-forwarded-for` by default.
    pub header: Option<HeaderName>,
    /// How much of an IPv6 address makes a caller; 56 by default. With more, one subscriber can
    /// rotate through many quotas.
    pub ipv6_prefix: u8,
}

impl ClientIp {
    /// Whether `address` is one that the internet cannot reach, so that as a peer it is probably a proxy.
    pub fn is_private(address: IpAddr) -> bool {
        crate::syntax::address::is_private(address)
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
}

impl Default for ClientIp {
    fn default() -> Self {
        Self { trusted_proxies: Vec::new(), hops: None, header: None, ipv6_prefix: 56 }
    }
}

/// Requests that skip policies. One has to meet every condition that is not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exemption {
    /// Path patterns. A path with `..`, repeated or trailing slashes or needless escapes is never exempt.
    pub paths: Vec<String>,
    /// Methods.
    pub methods: Vec<Method>,
    /// Ranges of client addresses.
    pub ips: Vec<IpNet>,
    /// The policies that are skipped; all if empty.
    pub policies: Vec<String>,
}
