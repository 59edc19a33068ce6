//! What every example starts with.

use std::env;
use std::path::{Path, PathBuf};

use tokio::net::TcpListener;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

/// Any error, for `main` to print.
pub type Error = Box<dyn std::error::Error>;

/// The policy file named on the command line, or else `default` in the examples' own folder.
pub fn policy_file(default: &str) -> PathBuf {
    let bundled = || Path::new(env!("CARGO_MANIFEST_DIR")).join("policies").join(default);
    env::args_os().nth(1).map_or_else(bundled, PathBuf::from)
}

/// Turns logging on and listens on 127.0.0.1, at the port in `PORT` or else 3000.
pub async fn listen() -> Result<TcpListener, Error> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    listen_beside(0).await
}

/// Listens `offset` ports further up, or on any free one if `PORT` is 0.
pub async fn listen_beside(offset: u16) -> Result<TcpListener, Error> {
    let port: u16 = env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener =
        TcpListener::bind(("127.0.0.1", if port == 0 { 0 } else { port.saturating_add(offset) }))
            .await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}

/// Completes on Ctrl-C, or on the `SIGTERM` that stops a container. A server that then returns from `main`
/// saves the last moment's spending, which being killed would lose.
pub fn stop() -> impl Future<Output = ()> {
    // It listens from now on, and not only from its first poll.
    #[cfg(unix)]
    let terminate = signal(SignalKind::terminate());
    async move {
        #[cfg(unix)]
        if let Ok(mut terminate) = terminate {
            return tokio::select! { _ = terminate.recv() => {} _ = tokio::signal::ctrl_c() => {} };
        }
        drop(tokio::signal::ctrl_c().await);
    }
}
