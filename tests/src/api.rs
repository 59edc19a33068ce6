//! The layer around a small service, on a manual clock and with no sockets.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::BodyExt;
use serde_json::Value;
use tower::{Layer, Service, service_fn};
use tower_quota::{
    Cost, Format, Identity, Limiter, ManualClock, MemoryStore, Policies, RateLimitLayer,
    ResponseBody, Settings,
};

/// A request under construction, from 192.0.2.1 unless told otherwise.
#[derive(Clone)]
pub struct Call(pub Request<()>);

pub fn call(method: &str, uri: &str) -> Call {
    Call(Request::builder().method(method).uri(uri).body(()).unwrap()).from("192.0.2.1")
}

pub fn get(uri: &str) -> Call {
    call("GET", uri)
}

impl Call {
    pub fn from(self, peer: &str) -> Self {
        self.with(SocketAddr::new(peer.parse().unwrap(), 4000))
    }

    pub fn without_peer(mut self) -> Self {
        self.0.extensions_mut().remove::<SocketAddr>();
        self
    }

    pub fn header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.0.headers_mut().append(name, value.as_ref().try_into().unwrap());
        self
    }

    pub fn with(mut self, extension: impl Clone + Send + Sync + 'static) -> Self {
        self.0.extensions_mut().insert(extension);
        self
    }

    pub fn tenant(self, tenant: &str) -> Self {
        self.with(Identity::new().with("tenant", tenant))
    }

    /// Has the service answer with this status.
    pub fn answered(self, status: u16) -> Self {
        self.with(StatusCode::from_u16(status).unwrap())
    }

    /// Has the service answer with this final price.
    pub fn settled_at(self, unit: &'static str, price: u64) -> Self {
        self.with(FinalPrice(Cost::new(unit, price)))
    }

    pub fn request(&self) -> Request<Body> {
        self.0.clone().map(|()| Body::empty())
    }
}

#[derive(Clone)]
struct FinalPrice(Cost);

/// Answers as the request's extensions say.
pub async fn handler(request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let mut response = Response::new(Body::from("ok"));
    *response.status_mut() = request.extensions().get().copied().unwrap_or_default();
    if let Some(FinalPrice(cost)) = request.extensions().get() {
        response.extensions_mut().insert(cost.clone());
    }
    Ok(response)
}

/// A file that says nothing of its store gets `file = false`, so that its periods can be long. With a
/// lifetime in it, the test has to give the store.
pub fn policies(toml: &str) -> Policies {
    if toml.contains("lifetime") && !toml.contains("store") {
        let text = format!("store.file = 'unused'\n{toml}");
        let settings = Settings::check_text(&text, Format::Toml, |_| None).unwrap();
        return settings.store_in_code().build().unwrap();
    }
    let choice = if toml.contains("store") { "" } else { "store.file = false\n" };
    format!("{choice}{toml}").parse().unwrap()
}

/// What the `biller` program serves under, in this time zone.
pub fn metered(zone: &str) -> Policies {
    let plans =
        "plans = { pro = '5000/month', hourly = '50/hour', top = 'unlimited', unpaid = 'blocked' }";
    let policy = one(&format!(
        "limit = '100/day'; key = 'tenant'; label = 'tenant'; meter = true; unit = 'tokens'; cost = 10; timezone = '{zone}'; {plans}"
    ));
    policies(&format!(
        "store = {{ file = false, max_keys = 20 }}\nidentity = {{ tenant = 'extension', plan = 'extension' }}\n{policy}"
    ))
}

/// One policy named `p` with these settings, separated by `;`.
pub fn one(settings: &str) -> String {
    policy("p", settings)
}

pub fn policy(name: &str, settings: &str) -> String {
    format!("[[policy]]\nname = '{name}'\n{}\n", settings.replace("; ", "\n"))
}

pub struct Api {
    pub clock: ManualClock,
    pub store: MemoryStore,
    pub layer: RateLimitLayer,
}

/// A request that has been decided, but whose handler runs only when it is polled.
pub struct InFlight(Pin<Box<dyn Future<Output = Response<ResponseBody<Body>>> + Send>>);

impl Api {
    pub fn new(toml: &str) -> Self {
        Self::with(policies(toml))
    }

    pub fn with(policies: Policies) -> Self {
        let clock = ManualClock::new();
        let store = MemoryStore::with_clock(std::sync::Arc::new(clock.clone()));
        let layer =
            Limiter::builder(policies).clock(clock.clone()).store(store.clone()).build().into();
        Self { clock, store, layer }
    }

    pub fn start(&self, call: &Call) -> InFlight {
        let future = self.layer.layer(service_fn(handler)).call(call.request());
        InFlight(Box::pin(future.map(Result::unwrap)))
    }

    pub fn send(&self, call: &Call) -> Reply {
        self.start(call).reply().expect("the request is queued")
    }

    pub fn status(&self, call: &Call) -> u16 {
        self.send(call).status
    }

    /// How many of `times` equal requests are admitted.
    pub fn admitted(&self, call: &Call, times: usize) -> usize {
        (0..times).filter(|_| self.status(call) != 429).count()
    }

    pub fn advance(&self, seconds: f64) {
        self.clock.advance(Duration::from_micros((seconds * 1e6).round() as u64));
    }

    pub fn reload(&self, toml: &str) {
        self.layer.limiter().reload(policies(toml)).unwrap();
    }
}

impl InFlight {
    /// The response with its body still open, or `None` while the request is queued.
    pub fn head(&mut self) -> Option<Response<ResponseBody<Body>>> {
        match self.0.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(response) => Some(response),
            Poll::Pending => None,
        }
    }

    pub fn reply(&mut self) -> Option<Reply> {
        self.head().map(|response| now(Reply::read(response)))
    }
}

/// The output of a future that has nothing to wait for.
pub fn now<T>(future: impl IntoFuture<Output = T>) -> T {
    future.into_future().now_or_never().expect("the future is pending")
}

/// Sends a request to any service that is always ready, such as a `Router`.
pub async fn send<S, B>(service: &S, call: &Call) -> Reply
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone,
    B: http_body::Body<Error: std::fmt::Debug>,
{
    Reply::read(tower::ServiceExt::oneshot(service.clone(), call.request()).await.unwrap()).await
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Reply {
    pub async fn read<B: http_body::Body<Error: std::fmt::Debug>>(response: Response<B>) -> Self {
        let (head, body) = response.into_parts();
        let body = String::from_utf8(body.collect().await.unwrap().to_bytes().to_vec()).unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, body }
    }

    /// Every line of a field as one list, or "" if there is none.
    pub fn field(&self, name: &str) -> String {
        let lines: Vec<_> =
            self.headers.get_all(name).iter().map(|line| line.to_str().unwrap()).collect();
        lines.join(", ")
    }

    pub fn retry_after(&self) -> u64 {
        self.field("retry-after").parse().unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The status, `reason` and `policy` of a refusal.
    pub fn why(&self) -> String {
        let json = self.json();
        format!(
            "{} {} {}",
            self.status,
            json["reason"].as_str().unwrap(),
            json["policy"].as_str().unwrap()
        )
    }

    /// Each item's name and two of its parameters, as the `sfv` crate reads them.
    pub fn items(&self, field: &str, parameters: [&str; 2]) -> Vec<(String, u64, u64)> {
        let list: sfv::List = sfv::Parser::new(&self.field(field)).parse().unwrap();
        let read = |entry: &sfv::ListEntry| {
            let sfv::ListEntry::Item(item) = entry else { panic!("an inner list") };
            let [a, b] = parameters.map(|name| {
                let value = item.params.get(sfv::key_ref(name)).unwrap();
                i64::from(value.as_integer().unwrap()) as u64
            });
            (item.bare_item.as_string().unwrap().as_str().to_owned(), a, b)
        };
        list.iter().map(read).collect()
    }
}
