//! From a request to the page's files or the API, and the headers of every response.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use axum::ServiceExt;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{ConnectInfo, OriginalUri};
use http::header::{ALLOW, CONTENT_TYPE, LOCATION, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use tokio::net::TcpListener;
use tower_quota::Limiter;
use tower_service::Service;

use crate::OPENAPI;
use crate::access::Guard;
use crate::api::{Api, Author, Endpoint};
use crate::builder::Builder;
use crate::failure::Failure;

const MAX_BODY: usize = 16 * 1024;
const BODY_TIME: Duration = Duration::from_secs(10);
const JSON: &str = "application/json";

macro_rules! script {
    ($name:literal) => {
        (
            concat!("/", $name),
            "text/javascript; charset=utf-8",
            include_str!(concat!("../page/", $name)),
        )
    };
}

/// These hold no figure, so they need no token, which a browser could not send with them.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../page/page.css")),
    script!("caller.js"),
    script!("changes.js"),
    script!("dom.js"),
    script!("lists.js"),
    script!("page.js"),
    script!("parts.js"),
    script!("policies.js"),
    script!("server.js"),
    script!("state.js"),
    script!("summary.js"),
    script!("words.js"),
];

const HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    // Under `no-referrer`, a browser may send `Origin: null` with the page's own POSTs.
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

/// The admin API and page, as a Tower service. Clones are cheap and share the statistics.
///
/// Mount it with axum's `nest_service`, or [`serve`](Self::serve) it.
#[derive(Clone)]
pub struct Admin(Arc<Inner>);

struct Inner {
    guard: Guard,
    api: Api,
}

impl Admin {
    /// Starts an admin for `limiter`. It needs a token or a check.
    pub fn builder(limiter: &Limiter) -> Builder {
        Builder::new(limiter.clone())
    }

    pub(crate) fn new(guard: Guard, api: Api) -> Self {
        Self(Arc::new(Inner { guard, api }))
    }

    /// Serves plain HTTP on a listener of its own, until the future is dropped. Anyone on the way can read the
    /// token, so keep to loopback, a private network or a tunnel.
    ///
    /// ```no_run
    /// # use tower_quota_admin::{Admin, random_token};
    /// # async fn run(limiter: tower_quota::Limiter) -> Result<(), Box<dyn std::error::Error>> {
    /// let admin = Admin::builder(&limiter).token(random_token()?).build()?;
    /// let listener = tokio::net::TcpListener::bind("127.0.0.1:3001").await?;
    /// println!("{}", admin.link(&format!("http://{}", listener.local_addr()?)));
    /// tokio::spawn(admin.serve(listener));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let service =
            ServiceExt::<Request<Body>>::into_make_service_with_connect_info::<SocketAddr>(self);
        axum::serve(listener, service).await
    }

    /// A link to the page at `url` that signs in with the first token. The token is in the fragment, which a
    /// browser never sends, but whoever has the link has the token.
    pub fn link(&self, url: &str) -> String {
        let page = format!("{}/", url.trim_end_matches('/'));
        match self.0.guard.tokens.first() {
            Some((token, _)) => {
                format!("{page}#token={}", utf8_percent_encode(token, NON_ALPHANUMERIC))
            }
            None => page,
        }
    }

    async fn respond(self, request: Parts, body: Body) -> Response<Body> {
        let mut response = self.route(&request, body).await.unwrap_or_else(failed);
        for (name, value) in HEADERS {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn route(&self, request: &Parts, body: Body) -> Result<Response<Body>, Failure> {
        let (Inner { guard, api }, path) = (&*self.0, request.uri.path());
        guard.require_known_host(request)?;
        let is_get = matches!(request.method, Method::GET | Method::HEAD);
        if let Some(&(_, content_type, text)) = FILES.iter().find(|(file, ..)| *file == path) {
            return Ok(match is_get {
                true => add_slash(request).unwrap_or_else(|| content(content_type, text)),
                false => wrong_method("GET"),
            });
        }
        let access = guard.admit(request).await?;
        let name = path.strip_prefix("/api/").unwrap_or_default();
        let unknown = || Failure::new(StatusCode::NOT_FOUND, "the admin has nothing at this path");
        let answer = match (Endpoint::named(name).ok_or_else(unknown)?, is_get) {
            (Endpoint::Document, true) => return Ok(content(JSON, OPENAPI)),
            (Endpoint::View(view), true) => api.view(view, request.uri.query(), &access).await?,
            (Endpoint::Document | Endpoint::View(_), false) => return Ok(wrong_method("GET")),
            _ if request.method != Method::POST => return Ok(wrong_method("POST")),
            (Endpoint::Question(question), _) => {
                api.answer(question, &read(request, body).await?).await?
            }
            (Endpoint::Change(_), _) if !access.may_write => {
                return Err(Failure::new(StatusCode::FORBIDDEN, "this role may only read"));
            }
            (Endpoint::Change(action), _) => {
                let peer = request.extensions.get().map(|&ConnectInfo::<SocketAddr>(peer)| peer);
                let (admin, body) = (self.clone(), read(request, body).await?);
                let author = Author { name: access.name, peer };
                // In a task of its own, a change is logged even if its client hangs up.
                let task =
                    tokio::spawn(async move { admin.0.api.change(action, &body, &author).await });
                let ended =
                    |_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "the change was cut short");
                task.await.map_err(ended)??
            }
        };
        Ok(content(JSON, answer.to_string()))
    }
}

/// No form can send this type, and no script of another origin can without a preflight, which is refused.
async fn read(request: &Parts, body: Body) -> Result<Bytes, Failure> {
    let content_type = request.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let essence = content_type.and_then(|text| text.split(';').next()).unwrap_or_default();
    if !essence.trim().eq_ignore_ascii_case(JSON) {
        let message = "send JSON, with `Content-Type: application/json`";
        return Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    match tokio::time::timeout(BODY_TIME, Limited::new(body, MAX_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 16 KiB"))
        }
        Ok(Err(error)) => Err(Failure::bad_request(format!("cannot read the body: {error}"))),
        Err(_) => Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took over 10 seconds")),
    }
}

/// The page's links are relative, so `/admin` has to become `/admin/`. The redirect is relative too, since a
/// proxy may have stripped a prefix.
fn add_slash(request: &Parts) -> Option<Response<Body>> {
    let OriginalUri(original) = request.extensions.get().filter(|_| request.uri.path() == "/")?;
    let last = original.path().rsplit('/').next().filter(|last| !last.is_empty())?;
    let response = Response::builder().status(StatusCode::TEMPORARY_REDIRECT);
    response.header(LOCATION, format!("./{last}/")).body(Body::empty()).ok()
}

fn content(content_type: &'static str, body: impl Into<Body>) -> Response<Body> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn failed(Failure { status, message }: Failure) -> Response<Body> {
    let mut response = content(JSON, json!({ "error": message }).to_string());
    *response.status_mut() = status;
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn wrong_method(allowed: &'static str) -> Response<Body> {
    let message = format!("this path takes only {allowed}");
    let mut response = failed(Failure::new(StatusCode::METHOD_NOT_ALLOWED, message));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

impl<B> Service<Request<B>> for Admin
where
    B: HttpBody<Data = Bytes, Error: Into<axum::BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (request, body) = request.into_parts();
        let response = self.clone().respond(request, Body::new(body));
        Box::pin(async { Ok(response.await) })
    }
}

/// Hides the tokens.
impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("instance", &self.0.api.instance).finish_non_exhaustive()
    }
}
