//! Connections, from the listener to the drain.

use std::convert::Infallible;
use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tower_quota::{Limiter, LimiterError};

use crate::builder::Builder;
use crate::connection::converse;
use crate::routes::Routes;

const MAX_CONNECTIONS: usize = 10_000;
/// With the flush, this fits in the ten seconds that a container usually has to stop.
const DRAIN_TIME: Duration = Duration::from_secs(5);

/// The service, bound to its address.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    routes: Arc<Routes>,
}

impl Server {
    /// Starts a server for `limiter`.
    pub fn builder(limiter: &Limiter) -> Builder {
        Builder::new(limiter.clone())
    }

    pub(crate) fn new(listener: TcpListener, address: SocketAddr, routes: Routes) -> Self {
        Self { listener, address, routes: Arc::new(routes) }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `stop` completes. Then it gives out no new permit, and waits up to five seconds for the open ones
    /// and for requests under way. What is left ends as a hang-up, and the limiter is [flushed](Limiter::flush).
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), LimiterError> {
        let Self { listener, routes, .. } = self;
        let (mut connections, closing) = (JoinSet::new(), watch::Sender::new(()));
        // An app may need a new connection to settle, so the listener stays open meanwhile.
        let drained = async {
            stop.await;
            let deadline = Instant::now() + DRAIN_TIME;
            let _ = timeout_at(deadline, routes.permits.drain()).await;
            deadline
        };
        let deadline = tokio::select! {
            deadline = drained => deadline,
            never = accept(listener, &mut connections, &routes, &closing) => match never {},
            never = routes.permits.keep_expiring() => match never {},
        };

        closing.send_replace(());
        let _ =
            timeout_at(deadline, async { while connections.join_next().await.is_some() {} }).await;
        connections.shutdown().await;
        routes.permits.hang_up_all().await;
        routes.limiter.flush().await
    }
}

async fn accept(
    listener: TcpListener,
    connections: &mut JoinSet<()>,
    routes: &Arc<Routes>,
    closing: &watch::Sender<()>,
) -> Infallible {
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) if connections.len() >= MAX_CONNECTIONS => turn_away(stream),
            Ok((stream, peer)) => {
                connections.spawn(converse(stream, peer, Arc::clone(routes), closing.subscribe()));
            }
            // Usually the process is out of file descriptors, until some connection ends.
            Err(error) => {
                tracing::error!(target: "tower_quota::serve", cause = %error, "cannot accept a connection");
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

/// A new socket has room for this, so nothing waits.
fn turn_away(stream: TcpStream) {
    let answer =
        b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(answer));
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
