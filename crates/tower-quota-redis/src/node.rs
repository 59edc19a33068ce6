//! A connection to one server.
//!
//! The `redis` crate's own reconnecting and cluster clients wait outside any timeout and send a
//! command again after a lost connection, which could charge twice. So this uses plain connections.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisResult,
};

use crate::config::RedisConfig;
use crate::health::Failure;
use crate::script::Invocation;
use crate::tls::{FixedHostResolver, is_address};

pub(crate) struct Node {
    pub(crate) address: ConnectionAddr,
    connection: MultiplexedConnection,
    /// A node that has failed is never used again; a new connection replaces it.
    failed: AtomicBool,
    answers: AtomicU64,
}

impl Node {
    /// `hostname` is what a node of a cluster calls itself.
    pub(crate) async fn connect(
        info: &ConnectionInfo,
        hostname: Option<&str>,
        config: &RedisConfig,
    ) -> Result<Self, Failure> {
        let address = info.addr().clone();
        let info = info.clone().set_tcp_settings(info.tcp_settings().clone().set_nodelay(true));
        // A Redis proxy closes the connection at the `CLIENT` command that would name the library.
        let info =
            info.clone().set_redis_settings(info.redis_settings().clone().set_skip_set_lib_name());
        let options =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let open = async {
            let ConnectionAddr::TcpTls { host, port, .. } = &address else {
                return Ok(Client::open(info)?
                    .get_multiplexed_async_connection_with_config(&options)
                    .await?);
            };
            // rustls panics without a provider. This fails, harmlessly, if the app has chosen one.
            #[allow(
                deprecated,
                reason = "the other provider needs a large C build; an app can install it"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let certificates = config.tls.read().map_err(Failure::Other)?;
            let (options, mut failure) =
                (options.set_dns_resolver(FixedHostResolver(host.clone())), Failure::timeout());
            for name in certificate_names(host, hostname, config) {
                let client =
                    Client::build_with_tls(sibling(&info, name, *port), certificates.clone())?;
                match client
                    .get_multiplexed_async_connection_with_config(&options)
                    .await
                    .map_err(Failure::from)
                {
                    Err(other @ Failure::Other(_)) => failure = other,
                    connected => return connected,
                }
            }
            Err(failure)
        };
        let connection =
            unless_stalled(config.patience(), || 0, open).await.ok_or_else(Failure::timeout)??;
        Ok(Self { address, connection, failed: false.into(), answers: 0.into() })
    }

    pub(crate) fn is_usable(&self) -> bool {
        !self.failed.load(Relaxed)
    }

    /// Marks it as failed. Returns whether this is its first failure.
    pub(crate) fn fail(&self) -> bool {
        !self.failed.swap(true, Relaxed)
    }

    /// Sends a command of the supervisor's. The outer error is silence for as long as `patience`.
    pub(crate) async fn ask<T: FromRedisValue>(
        &self,
        command: &Cmd,
        patience: Duration,
    ) -> Result<RedisResult<T>, Failure> {
        self.answer(patience, command.query_async(&mut self.connection.clone())).await
    }

    /// `asking` is for a slot that is on its way to this node.
    pub(crate) async fn run<T: FromRedisValue>(
        &self,
        invocation: &Invocation,
        asking: bool,
        patience: Duration,
    ) -> Result<RedisResult<T>, Failure> {
        let mut connection = self.connection.clone();
        if asking {
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(invocation.with_source());
            let answers =
                self.answer(patience, connection.send_packed_commands(&both, 1, 1)).await?;
            let last =
                answers.and_then(|mut answers| answers.pop().unwrap_or_default().extract_error());
            return Ok(last.and_then(|answer| Ok(redis::from_redis_value(answer)?)));
        }
        match self.answer(patience, invocation.command.query_async(&mut connection)).await? {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                self.ask(&invocation.with_source(), patience).await
            }
            answer => Ok(answer),
        }
    }

    /// A server that is answering earlier commands is busy with us, not down.
    async fn answer<T>(
        &self,
        patience: Duration,
        command: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let answer = unless_stalled(patience, || self.answers.load(Relaxed), command).await;
        let answer = answer.ok_or_else(Failure::timeout)?;
        self.answers.fetch_add(1, Relaxed);
        Ok(answer)
    }
}

/// Waits for `work` until `progress` has stood still for `patience`.
///
/// The time is counted in ten steps, and a step that ends late counts only once. Between two steps
/// the runtime has run every other task and read its sockets. So a paused or swamped process never
/// takes its own delay for the server's.
pub(crate) async fn unless_stalled<T>(
    patience: Duration,
    progress: impl Fn() -> u64,
    work: impl Future<Output = T>,
) -> Option<T> {
    let steps = patience.as_millis().clamp(1, 10) as u32;
    let (mut work, mut seen, mut left) = (pin!(work), progress(), steps);
    while left > 0 {
        if let Ok(result) = tokio::time::timeout(patience / steps, &mut work).await {
            return Some(result);
        }
        let latest = progress();
        left = if latest == seen { left - 1 } else { steps };
        seen = latest;
    }
    None
}

/// The names that the certificate of the server at `host` may have, the likeliest first.
fn certificate_names<'a>(
    host: &'a str,
    hostname: Option<&'a str>,
    config: &'a RedisConfig,
) -> Vec<&'a str> {
    if let Some(name) = &config.tls.server_name {
        return vec![name];
    }
    let configured = config.seeds.iter().map(|seed| host_or("", seed.addr()));
    let names =
        hostname.into_iter().chain(configured).filter(|name| is_address(host) && !is_address(name));
    names.chain([host]).collect()
}

/// How to reach `host` and `port` with the scheme and credentials of `seed`.
pub(crate) fn sibling(seed: &ConnectionInfo, host: &str, port: u16) -> ConnectionInfo {
    let host = host.trim_matches(['[', ']']).to_owned();
    seed.clone().set_addr(match seed.addr() {
        ConnectionAddr::TcpTls { .. } => {
            ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
        }
        _ => ConnectionAddr::Tcp(host, port),
    })
}

/// The host that an answer from `address` means when it leaves the host out.
pub(crate) fn host_or<'a>(named: &'a str, address: &'a ConnectionAddr) -> &'a str {
    match address {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } if named.is_empty() => {
            host
        }
        _ => named,
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn patience_lasts_for_as_long_as_there_is_progress() {
        for (busy_seconds, result) in [(9, Some(())), (2, None)] {
            let start = Instant::now();
            let progress = || start.elapsed().as_secs().min(busy_seconds);
            let work = sleep(Duration::from_secs(9));
            assert_eq!(unless_stalled(Duration::from_secs(2), progress, work).await, result);
        }
    }
}
