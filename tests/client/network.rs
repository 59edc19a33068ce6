//! A network on tokio's paused clock.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Clock, Limiter, RateLimitLayer};
use tower_quota_client::{GaveUp, PaceBody, PaceLayer, Pacer, Why};
use tower_quota_core::{BoxFuture, Micros, Now, SystemClock};
use tower_quota_tests::api::{Call, Reply, handler, policies};

const START: u64 = 1_767_225_600;

/// Follows the paused clock from a fixed date, so that windows fall alike in every run.
#[derive(Debug)]
struct Simulated(SystemClock);

impl Clock for Simulated {
    fn now(&self) -> Now {
        let monotonic = self.0.now().monotonic;
        Now { monotonic, utc: Micros::from_seconds(START) + monotonic }
    }

    fn sleep_until(&self, deadline: Micros) -> BoxFuture<()> {
        self.0.sleep_until(deadline)
    }
}

/// One request as the server saw it.
#[derive(Clone, Debug)]
pub(crate) struct Hit {
    pub(crate) at: f64,
    pub(crate) status: u16,
}

#[derive(Clone)]
pub(crate) struct Network {
    server: BoxCloneSyncService<Request<Body>, Response<Body>, Infallible>,
    /// The range of the delay each way, in milliseconds.
    latency: (u64, u64),
    random: Arc<Mutex<fastrand::Rng>>,
    hits: Arc<Mutex<Vec<Hit>>>,
    start: Instant,
}

/// What a caller got: a reply, or none if nothing was sent, and the account if the pacer gave up.
pub(crate) type Got = (Option<Reply>, Option<GaveUp>);

impl Network {
    /// The real layer. A request's `Duration` extension is how long its handler takes.
    pub(crate) fn to_layer(file: &str) -> Self {
        let layer = RateLimitLayer::from(
            Limiter::builder(policies(file)).clock(Simulated(SystemClock::new())).build(),
        );
        let slow = service_fn(async |request: Request<Body>| {
            sleep(request.extensions().get().copied().unwrap_or_default()).await;
            handler(request).await
        });
        // As a real server does. A reset in Unix time is measured against it.
        let start = Instant::now();
        let dated = move |mut response: Response<Body>| {
            let now = jiff::Timestamp::from_second((START + start.elapsed().as_secs()) as i64);
            let date = now.unwrap().strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
            response.headers_mut().insert("date", date.parse().unwrap());
            response
        };
        let server = layer.layer(slow).map_response(move |response| dated(response.map(Body::new)));
        Self::new(BoxCloneSyncService::new(server), (5, 60))
    }

    /// A server that answers its n-th request, at once, as `script` says.
    pub(crate) fn to_script(
        script: impl Fn(usize, &Request<Body>) -> Response<Body> + Send + Sync + 'static,
    ) -> Self {
        let (script, count) = (Arc::new(script), Arc::new(Mutex::new(0..)));
        let serve = move |request| {
            std::future::ready(Ok(script(count.lock().unwrap().next().unwrap(), &request)))
        };
        Self::new(BoxCloneSyncService::new(service_fn(serve)), (0, 0))
    }

    fn new(
        server: BoxCloneSyncService<Request<Body>, Response<Body>, Infallible>,
        latency: (u64, u64),
    ) -> Self {
        Self {
            server,
            latency,
            random: Arc::new(Mutex::new(fastrand::Rng::with_seed(1))),
            hits: Arc::default(),
            start: Instant::now(),
        }
    }

    pub(crate) fn with_latency(self, least: u64, most: u64) -> Self {
        Self { latency: (least, most), ..self }
    }

    pub(crate) async fn send(&self, pacer: &Pacer, call: &Call) -> Got {
        self.send_request(pacer, call.request()).await
    }

    pub(crate) async fn send_request(&self, pacer: &Pacer, request: Request<Body>) -> Got {
        let network = self.clone();
        let wire = service_fn(move |request: Request<PaceBody<Body>>| {
            network.clone().carry(request.map(Body::new))
        });
        match PaceLayer::new(pacer.clone()).layer(wire).oneshot(request).await {
            Ok(response) => {
                let gave_up = response.extensions().get().cloned();
                (Some(Reply::read(response).await), gave_up)
            }
            Err(error) => (None, Some(*error.downcast().unwrap())),
        }
    }

    async fn carry(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let [there, back] = [(); 2].map(|()| {
            Duration::from_millis(self.random.lock().unwrap().u64(self.latency.0..=self.latency.1))
        });
        sleep(there).await;
        let response = self.server.clone().oneshot(request).await?;
        self.hits
            .lock()
            .unwrap()
            .push(Hit { at: self.elapsed(), status: response.status().as_u16() });
        sleep(back).await;
        Ok(response)
    }

    /// Has `tasks` tasks send one request after another for `seconds`. Nothing may be given up.
    pub(crate) async fn load(
        &self,
        pacer: &Pacer,
        tasks: usize,
        seconds: u64,
        call: impl Fn(usize) -> Call,
    ) {
        let (next, call) = (&Mutex::new(0..), &call);
        let task = async |_| {
            loop {
                let call = call(next.lock().unwrap().next().unwrap());
                assert_eq!(self.send(pacer, &call).await.1, None);
            }
        };
        let _ = tokio::time::timeout(Duration::from_secs(seconds), join_all((0..tasks).map(task)))
            .await;
    }

    pub(crate) fn elapsed(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub(crate) fn times(&self) -> Vec<f64> {
        self.hits.lock().unwrap().iter().map(|hit| hit.at).collect()
    }

    pub(crate) fn count(&self, status: u16) -> usize {
        self.hits.lock().unwrap().iter().filter(|hit| hit.status == status).count()
    }
}

/// `fields` holds one `name: value` to a line.
pub(crate) fn response(status: u16, fields: &str, body: impl Into<Body>) -> Response<Body> {
    let lines = fields.lines().filter_map(|line| line.trim().split_once(": "));
    lines
        .fold(Response::builder().status(status), |response, (name, value)| {
            response.header(name, value)
        })
        .body(body.into())
        .unwrap()
}

pub(crate) fn pacer() -> Pacer {
    Pacer::builder().seed(1).build()
}

/// A server that refuses its first request so, and admits the rest.
pub(crate) fn refuses_once(status: u16, fields: &'static str, body: &'static str) -> Network {
    Network::to_script(
        move |n, _| if n == 0 { response(status, fields, body) } else { response(200, "", "") },
    )
}

pub(crate) fn outcome((reply, gave_up): Got) -> (u16, Option<Why>) {
    (reply.map_or(0, |reply| reply.status), gave_up.map(|gave_up| gave_up.why))
}
