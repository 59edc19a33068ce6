//! `/auth`: the request that a proxy describes in its `X-Forwarded-` headers.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Empty, Full};
use tower_layer::Layer;
use tower_quota::{Limiter, LimiterError, PublicPath, RateLimitLayer, Refusal};
use tower_service::Service;

use crate::failure::Failure;
use crate::{Response, described, fitness};

const FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const STATUS: HeaderName = HeaderName::from_static("tower-quota-status");
const BODY: HeaderName = HeaderName::from_static("tower-quota-body");

pub(crate) struct ForwardAuth(RateLimitLayer);

/// Stands for the service behind the proxy.
#[derive(Clone)]
struct Allow;

impl<B> Service<Request<B>> for Allow {
    type Response = Response;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        ready(Ok(Response::default()))
    }
}

impl ForwardAuth {
    /// It applies the policies in `only`, or all if that is empty.
    pub(crate) fn new(limiter: &Limiter, only: Vec<String>) -> Result<Self, LimiterError> {
        let all = RateLimitLayer::from(limiter.clone());
        let layer = if only.is_empty() { all } else { all.only(&only)? };
        limiter.require(move |settings| fitness::for_proxies(settings, &only))?;
        Ok(Self(layer))
    }

    pub(crate) async fn decide(
        &self,
        request: Request<()>,
        peer: SocketAddr,
    ) -> Result<Response, Failure> {
        let request = original(request, peer)?.map(|()| Empty::<Bytes>::new());
        let Ok(response) = self.0.layer(Allow).call(request).await;
        let (mut head, _) = response.into_parts();
        Ok(match head.extensions.remove::<Refusal>() {
            // The layer refuses a gRPC call with a 200, which a proxy would take for an admission.
            Some(refusal) => refusal.into_http().map(Full::new),
            None => Response::from_parts(head, Full::default()),
        })
    }
}

/// Makes the proxy's request into the one that it asks about. The other headers are that one's already.
fn original(mut request: Request<()>, peer: SocketAddr) -> Result<Request<()>, Failure> {
    let headers = request.headers();
    let method = described::method(required(headers, &FORWARDED_METHOD)?);
    let method = method.map_err(|fix| Failure::field(FORWARDED_METHOD, fix))?;
    let uri = described::target(required(headers, &FORWARDED_URI)?);
    let uri = uri.map_err(|fix| Failure::field(FORWARDED_URI, fix))?;
    match only_line(headers, &FORWARDED_HOST)?.cloned() {
        Some(host) => request.headers_mut().insert(HOST, host),
        None => request.headers_mut().remove(HOST),
    };
    request.extensions_mut().insert(peer);
    request.extensions_mut().insert(PublicPath::new(uri.path()).for_any_router());
    (*request.method_mut(), *request.uri_mut()) = (method, uri);
    Ok(request)
}

/// With no method or path, the policies that go by them would be off in silence.
fn required<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<&'a [u8], Failure> {
    let line = only_line(headers, name)?.map(HeaderValue::as_bytes);
    line.ok_or_else(|| Failure::field(name, "the proxy has to set this header"))
}

fn only_line<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<Option<&'a HeaderValue>, Failure> {
    let mut lines = headers.get_all(name).into_iter();
    match (lines.next(), lines.next()) {
        (line, None) => Ok(line),
        _ => Err(Failure::field(name, "the proxy has to replace this header, not add to it")),
    }
}

/// nginx takes no status but 401 and 403 for a refusal, and reads no body. So both go in headers, from which its
/// configuration makes the refusal again.
pub(crate) fn for_nginx(response: Response) -> Response {
    if response.status().is_success() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let body = body.collect().now_or_never().map(|Ok(body)| body.to_bytes()).unwrap_or_default();
    // JSON leaves only this control character as it is.
    let body = String::from_utf8_lossy(&body).replace('\x7f', "\\u007f");
    head.headers.extend(HeaderValue::from_bytes(body.as_bytes()).map(|body| (BODY, body)));
    head.headers.insert(STATUS, head.status.as_u16().into());
    head.headers.remove(CONTENT_TYPE);
    head.status = StatusCode::FORBIDDEN;
    Response::from_parts(head, Full::default())
}
