use std::fmt;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

use crate::tls::RedisTls;

/// Where Redis is, and how to use it. `Debug` shows no password.
#[derive(Clone)]
pub struct RedisConfig {
    pub(crate) topology: Topology,
    pub(crate) seeds: Vec<ConnectionInfo>,
    /// The same with the sentinels' own credentials, if they have any.
    pub(crate) sentinels: Vec<ConnectionInfo>,
    pub(crate) tls: RedisTls,
    /// The URLs and credentials as given, to tell configurations apart: the parsed form cannot.
    given: Vec<String>,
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
    /// A password is empty.
    #[error("the password is empty")]
    Password,
    /// Sentinels' credentials were given with no sentinel.
    #[error("there are no sentinels to give this password to")]
    NoSentinel,
    /// TLS settings were given with a URL that does not use TLS.
    #[error("these settings need TLS; start each URL with rediss://")]
    NoTls,
    /// A certificate or a key cannot be used.
    #[error("{0}")]
    Certificate(String),
}

impl RedisConfig {
    /// One server, or a cluster that is found through it.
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
        let (seeds, tls) = (seeds.ok_or(RedisConfigError::Url)?, RedisTls::default());
        Ok(Self { topology, seeds, sentinels: Vec::new(), tls, given: urls, prefix, timeout })
    }

    /// The servers' password, in place of any in the URLs.
    pub fn with_password(mut self, password: &str) -> Result<Self, RedisConfigError> {
        self.seeds = with_login(self.seeds, None, password)?;
        self.given.push(format!("password {password}"));
        Ok(self)
    }

    /// The sentinels' own user and password. Those in the URLs are then the primary's alone.
    pub fn with_sentinel_login(
        mut self,
        username: Option<&str>,
        password: &str,
    ) -> Result<Self, RedisConfigError> {
        if !matches!(self.topology, Topology::Sentinel { .. }) {
            return Err(RedisConfigError::NoSentinel);
        }
        let anonymous = |seed: &ConnectionInfo| seed.clone().set_redis_settings(<_>::default());
        self.sentinels = with_login(self.seeds.iter().map(anonymous), username, password)?;
        self.given.push(format!("sentinel {username:?} {password}"));
        Ok(self)
    }

    /// A private authority, a client certificate or a server name. Every URL has to use TLS.
    pub fn with_tls(self, tls: RedisTls) -> Result<Self, RedisConfigError> {
        let secure =
            self.seeds.iter().all(|seed| matches!(seed.addr(), ConnectionAddr::TcpTls { .. }));
        if secure { Ok(Self { tls, ..self }) } else { Err(RedisConfigError::NoTls) }
    }

    /// Reads the files of [`with_tls`](Self::with_tls) now, to find a mistake before connecting.
    pub fn check_files(&self) -> Result<(), RedisConfigError> {
        self.tls.read().map(drop).map_err(RedisConfigError::Certificate)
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

    /// How long Redis may stay silent before that is an outage; 100 ms by default. Time in which
    /// this process was too busy to listen does not count. The first requests wait ten times as long,
    /// and at least a second, for the connection.
    pub fn with_timeout(self, timeout: Duration) -> Result<Self, RedisConfigError> {
        let sane = (Duration::from_millis(1)..=Duration::from_secs(60)).contains(&timeout);
        if sane { Ok(Self { timeout, ..self }) } else { Err(RedisConfigError::Timeout) }
    }

    /// Whether both lead to the same counters, as far as their addresses and prefixes show.
    pub fn is_same_store(&self, other: &Self) -> bool {
        let is_same = |one: &ConnectionInfo, other: &ConnectionInfo| {
            one.addr().to_string() == other.addr().to_string()
                && one.redis_settings().db() == other.redis_settings().db()
        };
        self.prefix == other.prefix
            && self.seeds.iter().any(|one| other.seeds.iter().any(|other| is_same(one, other)))
    }

    /// How long requests wait for a first connection, which takes several round trips.
    pub(crate) fn time_to_connect(&self) -> Duration {
        self.patience().max(10 * self.timeout)
    }

    /// How long work that no request waits for may take.
    pub(crate) fn patience(&self) -> Duration {
        self.timeout.max(Duration::from_secs(1))
    }
}

fn with_login(
    servers: impl IntoIterator<Item = ConnectionInfo>,
    username: Option<&str>,
    password: &str,
) -> Result<Vec<ConnectionInfo>, RedisConfigError> {
    if password.is_empty() {
        return Err(RedisConfigError::Password);
    }
    let log_in = |server: ConnectionInfo| {
        let mut settings = server.redis_settings().clone().set_password(password);
        if let Some(name) = username {
            settings = settings.set_username(name);
        }
        server.set_redis_settings(settings)
    };
    Ok(servers.into_iter().map(log_in).collect())
}

impl PartialEq for RedisConfig {
    fn eq(&self, other: &Self) -> bool {
        (&self.topology, &self.given, &self.tls, &self.prefix, self.timeout)
            == (&other.topology, &other.given, &other.tls, &other.prefix, other.timeout)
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
