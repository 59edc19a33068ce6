//! The adaptive policy under a surge, beside no limiter, the best fixed limit and other load shedders.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::{Router, routing::get};
use futures_util::FutureExt;
use http::StatusCode;
use little_loadshedder::{LoadShedLayer, LoadShedResponse};
use tokio::runtime::Builder;
use tokio::sync::Semaphore;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_quota::RateLimitLayer;
use tower_resilience_adaptive::{AdaptiveLimiterLayer, Aimd};

use crate::Error;
use crate::load::{Callers, Sent, offer, p99};
use crate::report::Report;

const ADAPTIVE: &str = "
    identity.tenant = 'header:x-tenant'
    [[policy]]
    name = 'overload'
    algorithm = 'adaptive'
    key = 'tenant'
    priorities = [{ paths = '/checkout', priority = 'critical' }]";
/// Seconds at half the capacity, then to settle after the surge begins, and then to measure.
const WARM: f64 = 2.0;
const SETTLE: f64 = 3.0;
const MEASURE: f64 = 5.0;
const CALLERS: Callers = Callers { patience: Duration::from_millis(500), tenants: 1 };

#[derive(Clone, Copy)]
enum Backend {
    /// Eight connections, and 20 ms for a query.
    Database,
    /// One thread, and 5 ms of work for a request.
    Processor,
    /// Eight connections, and 200 ms for a query, which ends when its caller goes.
    SlowDatabase,
}

#[derive(Clone, Copy)]
enum Shedder {
    None,
    Ours,
    Fixed(u64),
    AccVegas,
    AccGradient,
    Resilience,
    Little,
}

impl Backend {
    fn name(self) -> &'static str {
        ["database", "processor", "slow database"][self as usize]
    }

    fn time(self) -> Duration {
        Duration::from_millis([20, 5, 200][self as usize])
    }

    /// Requests a second. tokio's timer makes a query a millisecond longer.
    fn capacity(self) -> f64 {
        [8.0 / 0.021, 1.0 / 0.005, 8.0 / 0.201][self as usize]
    }

    fn router(self) -> Router {
        let connections = Arc::new(Semaphore::new(8));
        let handler = get(async move || match self {
            Self::Database => {
                let connection = connections.acquire_owned().await;
                // A query goes on although its caller has gone.
                let query = tokio::spawn(async move {
                    tokio::time::sleep(self.time()).await;
                    drop(connection);
                });
                drop(query.await);
            }
            Self::SlowDatabase => {
                let _connection = connections.acquire().await;
                tokio::time::sleep(self.time()).await;
            }
            Self::Processor => {
                let start = Instant::now();
                while start.elapsed() < self.time() {}
            }
        });
        Router::new().route("/", handler.clone()).route("/checkout", handler)
    }

    fn behind(self, shedder: Shedder) -> Result<Router, Error> {
        let app = self.router().with_state::<()>(());
        let ours =
            |file: &str| Ok::<_, Error>(self.router().layer(RateLimitLayer::new(file.parse()?)));
        Ok(match shedder {
            Shedder::None => app,
            Shedder::Ours => ours(ADAPTIVE)?,
            Shedder::Fixed(limit) => ours(&format!(
                "policy = {{ name = 'p', key = 'global', algorithm = 'concurrency', limit = {limit} }}"
            ))?,
            Shedder::AccVegas => shedding(
                tower_acc::ConcurrencyLimitLayer::new(tower_acc::Vegas::default()).layer(app),
            ),
            Shedder::AccGradient => shedding(
                tower_acc::ConcurrencyLimitLayer::new(tower_acc::Gradient2::default()).layer(app),
            ),
            Shedder::Resilience => {
                shedding(AdaptiveLimiterLayer::new(Aimd::builder().build()?).layer(app))
            }
            Shedder::Little => {
                let shed = LoadShedLayer::new(0.1, 3 * self.time()).layer(app);
                Router::new().fallback_service(ServiceExt::<Request>::map_response(
                    shed,
                    |response| match response {
                        LoadShedResponse::Inner(response) => response,
                        LoadShedResponse::Overload => {
                            StatusCode::SERVICE_UNAVAILABLE.into_response()
                        }
                    },
                ))
            }
        })
    }

    fn run(self, shedder: Shedder, stretches: &[(f64, f64)]) -> Result<Vec<Sent>, Error> {
        self.run_with(CALLERS, shedder, stretches)
    }

    /// The server has one thread and the callers another.
    fn run_with(
        self,
        who: Callers,
        shedder: Shedder,
        stretches: &[(f64, f64)],
    ) -> Result<Vec<Sent>, Error> {
        let server = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = server.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
        let address = listener.local_addr()?;
        server
            .spawn(axum::serve(listener, self.behind(shedder)?.into_make_service()).into_future());
        let callers = Builder::new_current_thread().enable_all().build()?;
        Ok(callers.block_on(offer(address, self.capacity(), stretches, who)))
    }

    /// The share of the capacity that was served in time, from `start` on for `seconds`.
    fn goodput(self, sent: &[Sent], start: f64, seconds: f64) -> f64 {
        let served = sent
            .iter()
            .filter(|sent| sent.served.is_some() && (start..start + seconds).contains(&sent.at));
        served.count() as f64 / seconds / self.capacity()
    }

    /// The lowest limit that is within a hundredth of the best goodput.
    fn best_fixed(self, load: f64) -> Result<u64, Error> {
        let limits = [[8, 10, 12, 16, 32], [1, 2, 4, 8, 32]][self as usize];
        let run = |limit| {
            Ok::<_, Error>((
                limit,
                self.goodput(&self.run(Shedder::Fixed(limit), &[(2.0, load)])?, 1.0, 1.0),
            ))
        };
        let results = limits.map(run).into_iter().collect::<Result<Vec<_>, _>>()?;
        let best = results.iter().map(|result| result.1).fold(0.0, f64::max);
        Ok(results.iter().find(|result| result.1 >= best - 0.01).map_or(1, |result| result.0))
    }
}

/// For a limiter that holds back `poll_ready`, which has to become a refusal.
fn shedding<S>(limited: S) -> Router
where
    S: Service<Request, Response = Response, Error: Into<tower::BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    let refuse = |result: Result<Response, _>| {
        Ok::<_, Infallible>(
            result.unwrap_or_else(|_| StatusCode::SERVICE_UNAVAILABLE.into_response()),
        )
    };
    let limited = ServiceBuilder::new().load_shed().service(limited);
    Router::new().fallback_service(tower::service_fn(move |request| {
        limited.clone().oneshot(request).map(refuse)
    }))
}

fn row(service: Backend, sent: &[Sent], start: f64) -> String {
    let measured = || sent.iter().filter(|sent| sent.at >= start);
    let served = |kind| {
        let of_kind = || measured().filter(|sent| sent.kind == kind);
        100.0 * of_kind().filter(|sent| sent.served.is_some()).count() as f64
            / of_kind().count() as f64
    };
    let p99 = p99(measured()).map_or("-".to_owned(), |p99| format!("{p99:.0} ms"));
    format!(
        "{:.0}% | {p99} | {:.0}% | {:.0}%",
        100.0 * service.goodput(sent, start, MEASURE),
        served(0),
        served(1)
    )
}

pub(crate) fn surge(report: &mut Report) -> Result<(), Error> {
    let mut rows = Vec::new();
    for service in [Backend::Database, Backend::Processor] {
        let unloaded = service.run(Shedder::None, &[(MEASURE, 0.3)])?;
        rows.push(format!(
            "{}, 0.3 ×, no limiter | {}",
            service.name(),
            row(service, &unloaded, 0.0)
        ));
        let healthy = service.run(Shedder::Ours, &[(4.0 * MEASURE, 0.7)])?;
        let failed = healthy.iter().filter(|sent| sent.served.is_none()).count();
        rows.push(format!(
            "{}, 0.7 ×, **adaptive**: {failed} of {} not served | {}",
            service.name(),
            healthy.len(),
            row(service, &healthy, 3.0 * MEASURE)
        ));
        for load in [3.0, 10.0] {
            let best = service.best_fixed(load)?;
            for (name, shedder) in [
                ("**adaptive**", Shedder::Ours),
                ("no limiter", Shedder::None),
                (&format!("best fixed limit, {best}"), Shedder::Fixed(best)),
                ("tower-acc, Vegas", Shedder::AccVegas),
                ("tower-acc, Gradient2", Shedder::AccGradient),
                ("tower-resilience-adaptive", Shedder::Resilience),
                ("little-loadshedder", Shedder::Little),
            ] {
                let sent = service.run(shedder, &[(WARM, 0.5), (SETTLE + MEASURE, load)])?;
                rows.push(format!(
                    "{}, {load} ×, {name} | {}",
                    service.name(),
                    row(service, &sent, WARM + SETTLE)
                ));
            }
        }
    }
    report.table_with_excerpt(
        "Service, load, limiter | goodput | p99 | critical served | quiet tenant served",
        &rows,
        |row| {
            let shown = ["database, 3 ×", "processor, 3 ×, **", "processor, 3 ×, no"];
            shown.iter().any(|start| row.starts_with(start))
        },
    )
}

/// A process that starts under three times its capacity.
pub(crate) fn cold_start(report: &mut Report) -> Result<(), Error> {
    let mut rows = Vec::new();
    for service in [Backend::SlowDatabase, Backend::Database] {
        let time = service.time().as_secs_f64();
        for (name, patience) in [("patient", 1000), ("give up after 5 handler times", 5)] {
            let callers = Callers { patience: patience * service.time(), tenants: 20 };
            let mut row = format!("{}, {name}", service.name());
            for shedder in [Shedder::Ours, Shedder::None] {
                let mut sent = service.run_with(callers, shedder, &[(75.0 * time, 3.0)])?;
                sent.retain(|sent| sent.served.is_some_and(|seconds| seconds <= 5.0 * time));
                let goodput = |start: u32, span: f64| {
                    service.goodput(&sent, f64::from(start) * time, span * time)
                };
                if let Shedder::Ours = shedder {
                    let reached =
                        (0..60).rev().take_while(|&start| goodput(start, 10.0) >= 0.8).last();
                    write!(
                        row,
                        " | {}",
                        reached.map_or("-".to_owned(), |start| start.to_string())
                    )?;
                }
                write!(row, " | {:.0}%", 100.0 * goodput(25, 50.0))?;
            }
            rows.push(row);
        }
    }
    report.table("Service, callers | handler times until 80% | goodput from 25 to 75 | the same with no limiter", &rows)
}

/// Plots what is served in time through a surge, with and without the policy.
pub(crate) fn plot(report: &mut Report) -> Result<(), Error> {
    const STEP: f64 = 0.25;
    let (service, mut body) = (Backend::Database, String::new());
    let (x, y) = (|seconds: f64| 60.0 + 40.0 * seconds, |share: f64| 240.0 - 150.0 * share);
    writeln!(body, r##"<rect x="{}" y="56" width="280" height="184" fill="#f3f5f7"/>"##, x(3.0))?;
    writeln!(
        body,
        r##"<text x="{}" y="72" text-anchor="middle" fill="#656d76">three times the capacity</text>"##,
        x(6.5)
    )?;
    for share in [0.0, 0.5, 1.0] {
        let y = y(share);
        writeln!(
            body,
            r##"<path d="M60 {y}H620" stroke="#d8dee4"/><text x="52" y="{}" text-anchor="end">{}%</text>"##,
            y + 4.0,
            100.0 * share
        )?;
    }
    (0..=14).step_by(2).try_for_each(|second| {
        writeln!(
            body,
            r#"<text x="{}" y="258" text-anchor="middle">{second} s</text>"#,
            x(second.into())
        )
    })?;
    for (name, shedder, colour, label) in [
        ("no limiter", Shedder::None, "#cf222e", 0.12),
        ("adaptive", Shedder::Ours, "#1f6feb", 0.8),
    ] {
        let sent = service.run(shedder, &[(3.0, 0.5), (7.0, 3.0), (4.0, 0.5)])?;
        let point = |step: u32| {
            let start = f64::from(step) * STEP;
            format!(
                "{:.0},{:.0} ",
                x(start + STEP / 2.0),
                y(service.goodput(&sent, start, STEP).min(1.22))
            )
        };
        writeln!(
            body,
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#,
            (0..56).map(point).collect::<String>()
        )?;
        writeln!(body, r#"<text x="{}" y="{}" fill="{colour}">{name}</text>"#, x(6.0), y(label))?;
    }
    report.picture(
        "overload.svg",
        "Requests answered within 500 ms, as a share of the database's capacity",
        &body,
        270,
    )
}
