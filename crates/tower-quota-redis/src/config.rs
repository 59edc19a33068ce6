use std::fmt;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

/// Where Redis is, and how to use it. `Debug` shows no password.
#[derive(Clone)]
pub struct RedisConfig {
    pub(crate) topology: Topology,
    pub(crate) seeds: Vec<ConnectionInfo>,
    /// For telling configurations apart, which the parsed form cannot.
    urls: Vec<String>,
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Topology {
    Standalone,
    Sentinel { master: String },
    Cluster,
}

/// Why a [`RedisConfig`] is not valid. It never repeats a URL.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RedisConfigError {
    /// A URL cannot be read, or none was given.
    #[error(
        "write a URL like \"redis://user:password@host:6379\", or rediss:// for TLS, with any \
         \"/\", \"?\", \"#\" or \"@\" in the password percent-encoded"
    )]
    Url,
    /// A cluster's URL selects a database.
    #[error("a cluster has only database 0; drop the number from the URL")]
    ClusterDatabase,
    /// The prefix could change which slot a key is in, or needs escaping.
    #[error("a prefix is 1 to 64 letters, digits, \".\", \"_\", \"-\" or \":\"")]
    Prefix,
    /// The timeout is out of range.
    #[error("the timeout is from 1ms to 1min")]
    Timeout,
}

impl RedisConfig {
    /// One server.
    pub fn url(url: &str) -> Result<Self, RedisConfigError> {
        Self::new(Topology::Standalone, [url])
    }

    /// A cluster, found through any of `urls`. The first one's credentials serve for every node.
    pub fn cluster(
        urls: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, RedisConfigError> {
        let config = Self::new(Topology::Cluster, urls)?;
        let numbered = config.seeds.iter().any(|seed| seed.redis_settings().db() != 0);
        if numbered { Err(RedisConfigError::ClusterDatabase) } else { Ok(config) }
    }

    /// The primary that the sentinels at `urls` call `master`. The first URL's credentials,
    /// database and scheme are the primary's. A sentinel is offered its own URL's credentials, and
    /// is asked without any if it has no use for them.
    pub fn sentinel(
        urls: impl IntoIterator<Item = impl Into<String>>,
        master: impl Into<String>,
    ) -> Result<Self, RedisConfigError> {
        Self::new(Topology::Sentinel { master: master.into() }, urls)
    }

    fn new(
        topology: Topology,
        urls: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, RedisConfigError> {
        let urls: Vec<String> = urls.into_iter().map(Into::into).collect();
        let parse = |url: &String| {
            // An "@" past the authority means that a password was cut short and read as the host.
            let cut = url
                .split_once("://")?
                .1
                .split_once(['/', '?', '#'])
                .is_some_and(|(_, tail)| tail.contains('@'));
            let info = url.as_str().into_connection_info().ok().filter(|_| !cut)?;
            (!matches!(info.addr(), ConnectionAddr::TcpTls { insecure: true, .. })).then_some(info)
        };
        let seeds =
            urls.iter().map(parse).collect::<Option<Vec<_>>>().filter(|seeds| !seeds.is_empty());
        let (prefix, timeout) = ("quota".to_owned(), Duration::from_millis(100));
        Ok(Self { topology, seeds: seeds.ok_or(RedisConfigError::Url)?, urls, prefix, timeout })
    }

    /// What every key starts with; `quota` by default. Services with the same prefix and policy
    /// names share their quotas.
    pub fn with_prefix(self, prefix: impl Into<String>) -> Result<Self, RedisConfigError> {
        let prefix = prefix.into();
        let plain =
            prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte));
        if plain && (1..=64).contains(&prefix.len()) {
            Ok(Self { prefix, ..self })
        } else {
            Err(RedisConfigError::Prefix)
        }
    }

    /// The longest that a decision waits for Redis, connecting included; 100 ms by default. Too
    /// short a one makes every slow moment an outage.
    pub fn with_timeout(self, timeout: Duration) -> Result<Self, RedisConfigError> {
        let sane = (Duration::from_millis(1)..=Duration::from_secs(60)).contains(&timeout);
        if sane { Ok(Self { timeout, ..self }) } else { Err(RedisConfigError::Timeout) }
    }

    /// How long work that no request waits for may take.
    pub(crate) fn patience(&self) -> Duration {
        self.timeout.max(Duration::from_secs(1))
    }
}

impl PartialEq for RedisConfig {
    fn eq(&self, other: &Self) -> bool {
        (&self.topology, &self.urls, &self.prefix, self.timeout)
            == (&other.topology, &other.urls, &other.prefix, other.timeout)
    }
}

impl fmt::Debug for RedisConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers: Vec<_> = self.seeds.iter().map(|seed| seed.addr().to_string()).collect();
        f.debug_struct("RedisConfig")
            .field("topology", &self.topology)
            .field("servers", &servers)
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .finish()
    }
}
