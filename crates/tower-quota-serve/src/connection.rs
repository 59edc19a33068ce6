//! One connection, until it is closed, stalls, or the server stops.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::routes::Routes;

const MAX_HEAD: usize = 64 * 1024;
const TICK: Duration = Duration::from_secs(5);
const MAX_TICKS: u8 = 6;

/// For how many ticks the connection has waited for its peer. Unlike hyper's timer, this costs a request next to
/// nothing, and also ends a peer that reads no answers.
#[derive(Default)]
struct Idleness(AtomicU8);

impl Idleness {
    /// A request is being answered. Adding to this overflows, so no tick counts.
    const BUSY: u8 = u8::MAX;

    async fn too_long(&self) {
        let tick = |ticks: u8| ticks.checked_add(1);
        loop {
            sleep(TICK).await;
            if self.0.fetch_update(Relaxed, Relaxed, tick) == Ok(MAX_TICKS) {
                return;
            }
        }
    }
}

pub(crate) async fn converse(
    stream: TcpStream,
    peer: SocketAddr,
    routes: Arc<Routes>,
    mut closing: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    let idleness = Idleness::default();
    let service = service_fn(|request| {
        idleness.0.store(Idleness::BUSY, Relaxed);
        routes.respond(request, peer).map(|response| {
            idleness.0.store(0, Relaxed);
            Ok::<_, Infallible>(response)
        })
    });
    let mut connection = pin!(
        http1::Builder::new()
            .header_read_timeout(None)
            .max_buf_size(MAX_HEAD)
            .auto_date_header(false)
            // Answers are small, so copying one is cheaper than a vectored write.
            .writev(false)
            .serve_connection(TokioIo::new(stream), service)
    );
    // In this set they are polled only when they are woken, and not with each request.
    let mut interruptions = FuturesUnordered::from_iter([
        idleness.too_long().map(|()| false).left_future(),
        closing.changed().map(|_| true).right_future(),
    ]);
    let is_closing = tokio::select! {
        biased;
        _ = connection.as_mut() => false,
        is_closing = interruptions.select_next_some() => is_closing,
    };
    if is_closing {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
