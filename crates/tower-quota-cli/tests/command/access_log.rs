use std::fs::File;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use tower_http::LatencyUnit;
use tower_http::trace::{DefaultOnResponse, TraceLayer};
use tracing::{Level, Span, field, info_span};

pub fn log_json_to(file: File) {
    tracing_subscriber::fmt().json().with_writer(file).init();
}

/// Call this last, so that the log also has the requests that other layers refuse.
pub fn with_access_log(app: Router) -> Router {
    let on_response = DefaultOnResponse::new().level(Level::INFO).latency_unit(LatencyUnit::Micros);
    app.layer(TraceLayer::new_for_http().make_span_with(request_span).on_response(on_response))
}

fn request_span(request: &Request) -> Span {
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let forwarded = request.headers().get_all("x-forwarded-for").iter();
    let forwarded: Vec<_> = forwarded.map(|line| line.as_bytes()).collect();
    info_span!(
        "request",
        method = %request.method(),
        uri = %request.uri(),
        network.peer.address = peer.map(|peer| field::display(peer.ip())),
        "http.request.header.x-forwarded-for" = %String::from_utf8_lossy(&forwarded.join(&b',')),
    )
}
