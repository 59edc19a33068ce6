//! From a request to its endpoint.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, BodyStream, LengthLimitError, Limited, StreamBody};
use hyper::body::Incoming;
use tokio::time::timeout;
use tower_quota::Limiter;

use crate::access::Guard;
use crate::failure::Failure;
use crate::fields::Fields;
use crate::forward_auth::{self, ForwardAuth};
use crate::permits::Permits;
use crate::{JSON, OPENAPI, Response, admit, check, content, ending};

const MAX_BODY: usize = 128 * 1024;
const BODY_TIME: Duration = Duration::from_secs(10);
const TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
const PROMETHEUS: HeaderValue =
    HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");

pub(crate) type Metrics = Box<dyn Fn() -> String + Send + Sync>;

pub(crate) struct Routes {
    pub(crate) limiter: Limiter,
    pub(crate) guard: Guard,
    pub(crate) permits: Permits,
    pub(crate) forward_auth: Option<ForwardAuth>,
    pub(crate) metrics: Option<Metrics>,
}

/// The endpoints that take JSON.
enum Call {
    Admit,
    Check,
    Settle,
    Renew,
}

impl Routes {
    pub(crate) async fn respond(&self, request: Request<Incoming>, peer: SocketAddr) -> Response {
        let answer = match request.uri().path() {
            "/v1/admit" => self.call(Call::Admit, request).await,
            "/v1/check" => self.call(Call::Check, request).await,
            "/v1/settle" => self.call(Call::Settle, request).await,
            "/v1/renew" => self.call(Call::Renew, request).await,
            path @ ("/auth" | "/auth/nginx") => {
                let is_for_nginx = path != "/auth";
                let response =
                    self.auth(request, peer).await.unwrap_or_else(Failure::into_response);
                return if is_for_nginx { forward_auth::for_nginx(response) } else { response };
            }
            _ => self.page(&request),
        };
        answer.unwrap_or_else(Failure::into_response)
    }

    async fn call(&self, call: Call, request: Request<Incoming>) -> Result<Response, Failure> {
        self.guard.admit_app(request.headers())?;
        if request.method() != Method::POST {
            return Err(Failure::wrong_method("POST"));
        }
        require_json(request.headers())?;
        let (Parts { mut headers, .. }, body) = request.into_parts();
        let body = read(body).await?;
        let (fields, Self { limiter, permits, .. }) = (Fields::of_body(&body)?, self);
        let answer = match call {
            Call::Admit => admit::admit(fields, limiter, permits).await,
            Call::Check => check::check(fields, limiter, permits).await,
            Call::Settle => Box::pin(ending::settle(fields, permits)).await,
            Call::Renew => ending::renew(fields, permits),
        };
        // hyper reads the next request into the answer's map, so one serves the whole connection.
        let mut response = Response::new(answer?.into());
        headers.clear();
        headers.insert(CONTENT_TYPE, JSON);
        *response.headers_mut() = headers;
        Ok(response)
    }

    async fn auth(
        &self,
        request: Request<Incoming>,
        peer: SocketAddr,
    ) -> Result<Response, Failure> {
        self.guard.admit_proxy(request.headers())?;
        let off = || Failure::new(StatusCode::NOT_FOUND, "this path needs `--forward-auth`");
        self.forward_auth.as_ref().ok_or_else(off)?.decide(request.map(drop), peer).await
    }

    fn page(&self, request: &Request<Incoming>) -> Result<Response, Failure> {
        let page = match (request.uri().path(), &self.metrics) {
            ("/healthz", _) if self.permits.is_draining() => {
                return Err(Failure::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the service is stopping",
                ));
            }
            ("/healthz", _) => content(TEXT, "ok\n"),
            ("/metrics", Some(render)) => {
                self.guard.admit_scraper(request.headers())?;
                content(PROMETHEUS, render())
            }
            ("/v1/openapi.json", _) => {
                self.guard.admit_app(request.headers())?;
                content(JSON, OPENAPI)
            }
            _ => {
                let detail = "there is nothing at this path; see /v1/openapi.json";
                return Err(Failure::new(StatusCode::NOT_FOUND, detail));
            }
        };
        match *request.method() {
            Method::GET | Method::HEAD => Ok(page),
            _ => Err(Failure::wrong_method("GET")),
        }
    }
}

/// No form can send this type, and no script of another origin can without a preflight, which is refused.
fn require_json(headers: &HeaderMap) -> Result<(), Failure> {
    let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    let essence = content_type.split(|&byte| byte == b';').next().unwrap_or_default();
    if essence.trim_ascii().eq_ignore_ascii_case(JSON.as_bytes()) {
        return Ok(());
    }
    Err(Failure::new(
        StatusCode::UNSUPPORTED_MEDIA_TYPE,
        "send JSON, with `Content-Type: application/json`",
    ))
}

async fn read(mut body: Incoming) -> Result<Bytes, Failure> {
    let too_large = || Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 128 KiB");
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    // Nearly every body has come whole with its head, and needs no timer.
    let first = body.frame().now_or_never().flatten();
    if let Some(Ok(frame)) = &first
        && let Some(whole) = frame.data_ref().filter(|_| body.is_end_stream())
    {
        return Ok(whole.clone());
    }
    let frames = StreamBody::new(stream::iter(first).chain(BodyStream::new(body)));
    match Box::pin(timeout(BODY_TIME, Limited::new(frames, MAX_BODY).collect())).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => {
            Err(Failure::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))
        }
        Err(_) => Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took over 10 seconds")),
    }
}
