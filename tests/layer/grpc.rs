use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::body::Body;
use axum::response::IntoResponse;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::util::{BoxCloneSyncService, MapResponse};
use tower::{Layer, ServiceExt};
use tower_quota::{Limiter, MemoryStore, RateLimitLayer};
use tower_quota_tests::api::{Api, Reply, call, now, one, policies};
use tower_quota_tests::remote::{Link, Remote};
use tower_quota_tests::server::listen;

async fn health_client(api: &Api) -> HealthClient<Channel> {
    let ((listener, address), (_, service)) =
        (listen().await, tonic_health::server::health_reporter());
    tokio::spawn(
        Server::builder()
            .layer(api.layer.clone())
            .add_service(service)
            .serve_with_incoming(TcpIncoming::from(listener)),
    );
    HealthClient::new(Endpoint::new(format!("http://{address}")).unwrap().connect().await.unwrap())
}

#[tokio::test]
async fn a_tonic_client_sees_resource_exhausted_with_the_fields() {
    let api = Api::new(&one("limit = '1/min'; paths = '/grpc.health.v1.Health/{method}'"));
    let mut client = health_client(&api).await;
    let admitted = client.check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(admitted.metadata().get("ratelimit").unwrap(), r#""p";r=0;t=60"#);
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::ResourceExhausted, "ip-rate (policy p)"));
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "60000");
    assert_eq!(status.metadata().get("ratelimit-policy").unwrap(), r#""p";q=1;w=60"#);

    let from_a_handler =
        tonic::Status::from(now(api.layer.limiter().check("p", "127.0.0.1")).unwrap_err());
    assert_eq!(
        (from_a_handler.code(), from_a_handler.message()),
        (status.code(), status.message())
    );
}

#[tokio::test]
async fn counted_statuses_see_through_grpcs_200() {
    let api = Api::new(&one("limit = '1/min'; count_statuses = 404"));
    let mut client = health_client(&api).await;
    let mut codes = Vec::new();
    for service in ["", "", "absent", ""] {
        codes.push(
            client
                .check(HealthCheckRequest { service: service.into() })
                .await
                .map_or_else(|status| status.code(), |_| Code::Ok),
        );
    }
    assert_eq!(codes, [Code::Ok, Code::Ok, Code::NotFound, Code::ResourceExhausted]);
}

#[test]
fn every_refusal_is_trailers_only_in_the_requests_own_flavour() {
    let api = Api::new(&format!(
        "identity.k = 'bearer'\n{}",
        one("limit = '1/366d'; key = ['k', 'ip']; missing = 'reject'")
    ));
    let grpc = |content_type| call("POST", "/").header("content-type", content_type);
    let known = grpc("application/grpc-web+proto").header("authorization", "Bearer a");
    api.send(&known);
    for (call, expected) in [
        (known.clone(), ["application/grpc-web", "8", "2147483647"]),
        (grpc("application/grpc+proto"), ["application/grpc", "3", "-1"]),
        (known.without_peer(), ["application/grpc-web", "13", "-1"]),
    ] {
        let reply = api.send(&call);
        assert_eq!((reply.status, &*reply.body), (200, ""));
        assert_eq!(
            ["content-type", "grpc-status", "grpc-retry-pushback-ms"].map(|name| reply.field(name)),
            expected
        );
    }
    assert_eq!(api.status(&grpc("application/grpcx")), 400);
}

#[tokio::test]
async fn each_method_of_a_tonic_service_is_a_route_and_made_up_ones_share_one() {
    for position in ["around the server", "with paths", "on the router", "nested"] {
        let paths =
            if position == "with paths" { "paths = '/grpc.health.v1.Health/{method}'" } else { "" };
        let api = Api::new(&one(&format!("limit = '1/min'; key = 'route'; {paths}")));
        let (_reporter, service) = tonic_health::server::health_reporter();
        let routes = tonic::service::Routes::new(service).into_axum_router();
        let (app, prefix) = match position {
            "on the router" => (BoxCloneSyncService::new(routes.layer(api.layer.clone())), ""),
            "nested" => (
                BoxCloneSyncService::new(
                    Router::new().nest_service("/rpc", routes).layer(api.layer.clone()),
                ),
                "/rpc",
            ),
            _ => (
                BoxCloneSyncService::new(MapResponse::new(
                    api.layer.layer(routes),
                    IntoResponse::into_response,
                )),
                "",
            ),
        };
        let mut codes = Vec::new();
        for method in ["Check", "Watch", "Check", "Watch", "A", "B", "C"] {
            let uri = format!("{prefix}/grpc.health.v1.Health/{method}");
            let head = call("POST", &uri).header("content-type", "application/grpc").0;
            let response =
                app.clone().oneshot(head.map(|()| Body::from(vec![0; 5]))).await.unwrap();
            codes.push(
                response
                    .headers()
                    .get("grpc-status")
                    .map_or("0", |code| code.to_str().unwrap())
                    .to_owned(),
            );
        }
        assert_eq!(codes, ["0", "0", "8", "8", "12", "8", "8"], "{position}");
        assert_eq!(api.store.keys(), 3);
    }
}

/// The replies to calls of these methods of the health service, through a remote store.
async fn replies<const N: usize>(settings: &str, methods: [&str; N]) -> Vec<Reply> {
    let link = Arc::<Link>::default();
    link.is_slow.store(true, Relaxed);
    let limiter = Limiter::builder(policies(&one(&format!("key = 'route'; {settings}"))));
    let layer = RateLimitLayer::from(limiter.store(Remote(MemoryStore::new(), link)).build());
    let (_reporter, service) = tonic_health::server::health_reporter();
    let app = tonic::service::Routes::new(service).into_axum_router().layer(layer);
    let mut replies = Vec::new();
    for method in methods {
        let uri = format!("/grpc.health.v1.Health/{method}");
        let head = call("POST", &uri).header("content-type", "application/grpc").0;
        let response = app.clone().oneshot(head.map(|()| Body::from(vec![0; 5]))).await.unwrap();
        replies.push(Reply::read(response.map(|_| Body::empty())).await);
    }
    replies
}

#[tokio::test]
async fn the_first_call_of_a_method_is_billed_to_that_method() {
    let api = Api::new(&one("limit = '9/day'; key = 'route'; meter = true; label = 'route'"));
    let (_reporter, service) = tonic_health::server::health_reporter();
    let app = tonic::service::Routes::new(service).into_axum_router().layer(api.layer.clone());
    for _ in 0..2 {
        let head = call("POST", "/grpc.health.v1.Health/Check");
        let head = head.header("content-type", "application/grpc").0;
        app.clone().oneshot(head.map(|()| Body::from(vec![0; 5]))).await.unwrap();
    }
    let all = api.layer.limiter().all_usage("p").await.unwrap();
    let rows: Vec<_> = all
        .iter()
        .map(|row| (row.caller.to_string(), row.standing.as_ref().unwrap().used))
        .collect();
    assert_eq!(rows, [("route=/grpc.health.v1.Health/Check".to_owned(), 2)]);
}

#[tokio::test(start_paused = true)]
async fn the_first_call_of_a_method_shows_and_spends_that_methods_own_quota() {
    let reply = replies("limit = '5/day'", ["A", "B", "Check"]).await.remove(2);
    assert_eq!(reply.items("ratelimit", ["r", "t"])[0].1, 4);

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    replies("limit = '1/day'; mode = 'shadow'", ["A", "Check", "Check"]).await;
    assert!(recorder.handle().render().contains("outcome=\"shadow-refused\"} 1\n"));
}
