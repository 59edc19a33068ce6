//! Shutting down.

use std::net::SocketAddr;
use tokio::signal::unix::{SignalKind, signal};

async fn serve(listener: tokio::net::TcpListener, app: axum::Router) -> std::io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    };
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listener, service).with_graceful_shutdown(stop).await
}

#[tokio::test]
async fn sigterm_makes_the_server_return() {
    use tower_quota_tests::server::{client, listen};

    let (listener, address) = listen().await;
    let server = tokio::spawn(serve(listener, axum::Router::new()));
    // An answer shows that it listens for the signal.
    client().get(format!("http://{address}")).send().await.unwrap();
    crate::Folder::new("").shell(&format!("kill -TERM {}", std::process::id())).await;
    server.await.unwrap().unwrap();
}
