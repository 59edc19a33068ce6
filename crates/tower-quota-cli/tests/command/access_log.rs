//! An access log from `tracing` that `tower-quota replay` reads with no option. The manual links here, for
//! readers to copy it.
//!
//! It needs tower-http's feature `trace`, tracing-subscriber's feature `json`, and a server that gives the peer's
//! address. The log has each query, and lacks the requests whose callers left before the response.
//!
//! To replay a policy by tenant, add `tenant = field::Empty` to the span, call
//! `Span::current().record("tenant", ..)` where you authenticate, and pass `--field tenant=tenant`.

use std::fs::File;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use tower_http::LatencyUnit;
use tower_http::trace::{DefaultOnResponse, TraceLayer};
use tracing::{Level, Span, field, info_span};

pub(crate) fn log_json_to(file: File) {
    tracing_subscriber::fmt().json().with_writer(file).init();
}

/// Call this last, so that the log also has the requests that other layers refuse.
pub(crate) fn with_access_log(app: Router) -> Router {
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
