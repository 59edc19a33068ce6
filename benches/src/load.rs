//! Open-loop load over real sockets: requests leave on schedule, however slow the server is.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// A path and a tenant. The first two are each a tenth of the capacity.
const KINDS: [(&str, &str); 3] = [("/checkout", "big"), ("/", "quiet"), ("/", "big")];

#[derive(Clone, Copy)]
pub(crate) struct Sent {
    /// Seconds since the start.
    pub(crate) at: f64,
    /// An index into `KINDS`.
    pub(crate) kind: usize,
    /// The seconds until a 200 that came in time.
    pub(crate) served: Option<f64>,
}

type Idle = Arc<Mutex<Vec<TcpStream>>>;

/// Who sends the load.
#[derive(Clone, Copy)]
pub(crate) struct Callers {
    /// Each gives up after this long, and closes its connection.
    pub(crate) patience: Duration,
    /// So many tenants share the load of the big one.
    pub(crate) tenants: u32,
}

/// Sends each of `stretches`: its seconds, and its load as a multiple of `capacity`.
pub(crate) async fn offer(
    server: SocketAddr,
    capacity: f64,
    stretches: &[(f64, f64)],
    callers: Callers,
) -> Vec<Sent> {
    let (mut random, mut tasks, idle) =
        (fastrand::Rng::with_seed(1), JoinSet::new(), Idle::default());
    let (start, mut at, mut end) = (Instant::now(), 0.0, 0.0);
    for &(seconds, load) in stretches {
        end += seconds;
        while at < end {
            tokio::time::sleep_until((start + Duration::from_secs_f64(at)).into()).await;
            let (kind, idle) = (((random.f64() * load * 10.0) as usize).min(2), Arc::clone(&idle));
            let (path, name) = KINDS[kind];
            let tenant = format!(
                "{name}{}",
                if name == "big" { tasks.len() as u32 % callers.tenants } else { 0 }
            );
            tasks.spawn(async move {
                let left = Instant::now();
                let answer =
                    tokio::time::timeout(callers.patience, request(server, (path, &tenant), idle))
                        .await;
                Sent {
                    at,
                    kind,
                    served: matches!(answer, Ok(Ok(true))).then(|| left.elapsed().as_secs_f64()),
                }
            });
            at -= (1.0 - random.f64()).ln() / (load * capacity);
        }
    }
    tasks.join_all().await
}

/// Returns whether the status was 200. Every answer is short enough to come in one piece.
async fn request(
    server: SocketAddr,
    (path, tenant): (&str, &str),
    idle: Idle,
) -> std::io::Result<bool> {
    let kept = idle.lock().expect("no task panics").pop();
    let mut stream = match kept {
        Some(stream) => stream,
        None => TcpStream::connect(server).await?,
    };
    stream
        .write_all(
            format!("GET {path} HTTP/1.1\r\nhost: bench\r\nx-tenant: {tenant}\r\n\r\n").as_bytes(),
        )
        .await?;
    let mut answer = [0; 2048];
    let length = stream.read(&mut answer).await?;
    idle.lock().expect("no task panics").push(stream);
    Ok(answer[..length].starts_with(b"HTTP/1.1 200"))
}

/// The 99th percentile of the times of those that were served, in milliseconds.
pub(crate) fn p99<'a>(sent: impl Iterator<Item = &'a Sent>) -> Option<f64> {
    let mut times: Vec<_> = sent.filter_map(|sent| sent.served).collect();
    times.sort_by(f64::total_cmp);
    times.get(times.len() * 99 / 100).map(|seconds| 1000.0 * seconds)
}
