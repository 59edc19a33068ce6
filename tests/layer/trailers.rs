//! gRPC calls whose status comes at the end of the body.

use std::convert::Infallible;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::ResponseBody;
use tower_quota_tests::api::{Api, call, get, now, one};

const MESSAGE: &[u8] = b"\0\0\0\0\x02hi";

fn data(bytes: &[u8]) -> Frame<Bytes> {
    Frame::data(Bytes::copy_from_slice(bytes))
}

fn trailers(code: &str) -> Frame<Bytes> {
    Frame::trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.parse().unwrap())]))
}

/// The body of the response, or `None` if the call is refused.
fn start(
    api: &Api,
    flavour: &'static str,
    frames: fn() -> Vec<Frame<Bytes>>,
) -> Option<ResponseBody<Body>> {
    let answer = async |_| {
        let body = StreamBody::new(futures_util::stream::iter(
            frames().into_iter().map(Ok::<_, Infallible>),
        ));
        Response::builder().header("content-type", flavour).body(Body::new(body))
    };
    let request = call("POST", "/a.B/C").header("content-type", flavour).request();
    let response = now(api.layer.layer(service_fn(answer)).oneshot(request)).unwrap();
    (!response.headers().contains_key("grpc-status")).then(|| response.into_body())
}

fn admitted(flavour: &'static str, frames: fn() -> Vec<Frame<Bytes>>) -> usize {
    let api = Api::new(&one("limit = '2/min'; count_statuses = 401"));
    (0..5).filter_map(|_| start(&api, flavour, frames)).flat_map(|body| now(body.collect())).count()
}

#[test]
fn an_error_in_the_trailers_counts_as_its_status() {
    const GRPC: &str = "application/grpc";
    assert_eq!(admitted(GRPC, || vec![trailers("16")]), 2);
    assert_eq!(admitted(GRPC, || vec![data(MESSAGE), trailers("16")]), 2);
    assert_eq!(admitted(GRPC, || vec![data(MESSAGE), trailers("0")]), 5);
    assert_eq!(admitted(GRPC, || vec![trailers("5")]), 5);
}

#[test]
fn so_does_one_in_the_last_frame_of_grpc_web_however_that_is_cut() {
    const WEB: &str = "application/grpc-web";
    let cut =
        || [MESSAGE, b"\x80\0\0\0\x10grpc-status:16\r\n"].concat().chunks(3).map(data).collect();
    assert_eq!(admitted(WEB, cut), 2);
    assert_eq!(admitted(WEB, || vec![data(MESSAGE), data(b"\x80\0\0\0\x0fgrpc-status:0\r\n")]), 5);
    let text = || b"AAAAAAJoaQ==gAAAABBncnBjLXN0YXR1czoxNg0K".chunks(5).map(data).collect();
    assert_eq!(admitted("application/grpc-web-text", text), 2);
}

#[test]
fn a_stream_that_has_begun_well_holds_no_quota_for_failures() {
    let api = Api::new(&one("limit = '2/min'; count_statuses = 401"));
    let open = |_| {
        let mut body = start(&api, "application/grpc", || vec![data(MESSAGE), trailers("0")])?;
        now(body.frame())?.ok().map(|_| body)
    };
    assert_eq!((0..5).filter_map(open).collect::<Vec<_>>().len(), 5);
}

#[test]
fn only_a_post_is_refused_as_a_grpc_call() {
    let api = Api::new(&one("limit = '1/min'"));
    api.send(&get("/"));
    for (method, refusal) in [("GET", (429, "")), ("PUT", (429, "")), ("POST", (200, "8"))] {
        let reply = api.send(&call(method, "/").header("content-type", "application/grpc"));
        assert_eq!((reply.status, &*reply.field("grpc-status")), refusal, "{method}");
    }
}
