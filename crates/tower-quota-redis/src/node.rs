//! A connection to one server.
//!
//! The `redis` crate's own reconnecting and cluster clients wait outside any timeout and send a
//! command again after a lost connection, which could charge twice. So this uses plain connections.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisResult,
};

use crate::health::Failure;
use crate::script::Invocation;

pub(crate) struct Node {
    pub(crate) address: ConnectionAddr,
    connection: MultiplexedConnection,
    /// The breaker. A node that has failed is never used again; a new connection replaces it.
    failed: AtomicBool,
}

impl Node {
    pub(crate) async fn connect(info: ConnectionInfo, patience: Duration) -> Result<Self, Failure> {
        let address = info.addr().clone();
        if matches!(address, ConnectionAddr::TcpTls { .. }) {
            // rustls panics without a provider. This fails, harmlessly, if the app has chosen one.
            #[allow(
                deprecated,
                reason = "the other provider needs a large C build; an app can install it"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        let client = Client::open(info.set_tcp_settings(tcp))?;
        let options =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection =
            within(patience, client.get_multiplexed_async_connection_with_config(&options)).await?;
        Ok(Self { address, connection, failed: AtomicBool::new(false) })
    }

    pub(crate) fn is_usable(&self) -> bool {
        !self.failed.load(Relaxed)
    }

    /// Opens the breaker. Returns whether it was closed.
    pub(crate) fn fail(&self) -> bool {
        !self.failed.swap(true, Relaxed)
    }

    /// Sends a command of the supervisor's. A failure opens the breaker.
    pub(crate) async fn ask<T: FromRedisValue>(
        &self,
        command: &Cmd,
        patience: Duration,
    ) -> Result<T, Failure> {
        within(patience, command.query_async(&mut self.connection.clone()))
            .await
            .inspect_err(|_| _ = self.fail())
    }

    /// Runs the script. `asking` is for a slot that is on its way to this node.
    pub(crate) async fn run(&self, invocation: &Invocation, asking: bool) -> RedisResult<Vec<u8>> {
        let mut connection = self.connection.clone();
        if asking {
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(invocation.command(true));
            let answer =
                connection.send_packed_commands(&both, 1, 1).await?.pop().unwrap_or_default();
            return Ok(redis::from_redis_value(answer.extract_error()?)?);
        }
        match invocation.command(false).query_async(&mut connection).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                invocation.command(true).query_async(&mut connection).await
            }
            answer => answer,
        }
    }
}

async fn within<T>(
    patience: Duration,
    work: impl Future<Output = RedisResult<T>>,
) -> Result<T, Failure> {
    Ok(tokio::time::timeout(patience, work).await.map_err(|_| Failure::timeout())??)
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
