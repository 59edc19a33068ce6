//! Adaptive policies and priorities, through the layer. The engine has its own scenarios.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::{Request, Response};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Case, Identity, Policies, Policy, Priority, RateLimitLayer};
use tower_quota_tests::api::{Api, Call, Reply, call, get, one, policies, policy, send};
use tower_quota_tests::logs::Logs;

const ADAPTIVE: &str = "algorithm = 'adaptive'; key = 'tenant'; priorities = { paths = '/checkout', priority = 'critical' }";

type Service = BoxCloneSyncService<Request<Body>, Response<Body>, Infallible>;

/// Four connections and 20 ms a query: 200 requests a second.
fn database(file: &str) -> (RateLimitLayer, Service) {
    let (layer, connections) = (
        RateLimitLayer::new(policies(&format!("identity.tenant = 'extension'\n{file}"))),
        Arc::new(Semaphore::new(4)),
    );
    let query = service_fn(move |_| {
        let connections = Arc::clone(&connections);
        async move {
            let _connection = connections.acquire().await;
            sleep(Duration::from_millis(20)).await;
            Ok(Response::new(Body::empty()))
        }
    });
    (
        layer.clone(),
        BoxCloneSyncService::new(
            layer.layer(query).map_response(|response| response.map(Body::new)),
        ),
    )
}

/// Each reply with its time in milliseconds.
async fn offer(service: &Service, call: Call, per_second: u32, seconds: u32) -> Vec<(Reply, u128)> {
    let start = |n| {
        let (service, call) = (service.clone(), call.clone());
        tokio::spawn(async move {
            sleep(Duration::from_secs(1) * n / per_second).await;
            let start = Instant::now();
            (send(&service, &call).await, start.elapsed().as_millis())
        })
    };
    join_all((0..per_second * seconds).map(start)).await.into_iter().map(Result::unwrap).collect()
}

fn served(replies: &[(Reply, u128)]) -> usize {
    replies.iter().filter(|(reply, _)| reply.status == 200).count()
}

#[tokio::test(start_paused = true)]
async fn a_surge_is_shed_from_the_heaviest_caller_and_spends_no_quota() {
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().build_recorder());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let file = one(ADAPTIVE) + &policy("quota", "limit = '100000/month'; key = 'tenant'");
    let ((layer, service), big) = (database(&file), get("/").tenant("big"));
    let mut all = served(&offer(&service, big.clone(), 100, 2).await);
    assert_eq!(all, 200);

    let (heavy, critical, quiet, ()) = tokio::join!(
        offer(&service, big.clone(), 600, 8),
        offer(&service, get("/checkout").tenant("big"), 20, 8),
        offer(&service, get("/").tenant("quiet"), 20, 8),
        async {
            sleep(Duration::from_secs(4)).await;
            let file = format!("identity.tenant = 'extension'\n{file}");
            layer.limiter().reload(policies(&file)).unwrap();
        },
    );
    assert!(
        served(&critical) >= 159 && served(&quiet) >= 159,
        "{} {}",
        served(&critical),
        served(&quiet)
    );
    let settled = &heavy[1800..];
    assert!(
        served(settled) > 5 * 145 && settled.iter().all(|(_, time)| *time <= 80),
        "{}",
        served(settled)
    );
    all += served(&heavy) + served(&critical);
    assert_eq!(
        layer.limiter().status("quota", "big").await.unwrap().unwrap().remaining,
        100_000 - all as u64
    );

    let shed: Vec<_> =
        heavy.iter().map(|(reply, _)| reply).filter(|reply| reply.status != 200).collect();
    let (body, waits) =
        (shed[0].json(), [2, 3].map(|wait| shed.iter().any(|reply| reply.retry_after() == wait)));
    assert_eq!(
        (shed[0].why(), &body["retry_safe"], waits),
        ("503 overloaded p".to_owned(), &true.into(), [true; 2])
    );
    assert_eq!(
        body["type"],
        "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity"
    );
    assert_eq!(shed[0].field("ratelimit"), "");

    let metrics = recorder.handle().render();
    for line in [
        &format!(
            "tower_quota_shed_total{{policy=\"p\",priority=\"normal\"}} {}",
            shed.len() + 160 - served(&quiet)
        ),
        &format!(
            "tower_quota_refusals_total{{policy=\"p\",outcome=\"refused\",reason=\"overloaded\"}} {}",
            shed.len() + 160 - served(&quiet)
        ),
        "tower_quota_adaptive_limit{policy=\"p\"}",
        "tower_quota_in_flight{policy=\"p\"} 0",
        "tower_quota_queue_seconds_count{policy=\"p\"}",
    ] {
        assert!(metrics.contains(line), "{line}: {metrics}");
    }
    sleep(Duration::from_secs(3)).await;
    assert_eq!(
        ["is overloaded", "overload is over", "refused"].map(|text| logs.with(text).len()),
        [1, 1, 0]
    );
    assert_eq!(served(&offer(&service, big, 140, 3).await), 420);
}

#[tokio::test(start_paused = true)]
async fn in_shadow_mode_it_only_reports() {
    let (logs, (_, service)) =
        (Logs::capture(), database(&one(&format!("{ADAPTIVE}; mode = 'shadow'"))));
    offer(&service, get("/").tenant("a"), 100, 2).await;
    assert_eq!(served(&offer(&service, get("/").tenant("a"), 600, 3).await), 1800);
    assert!(logs.with("is overloaded")[0].contains("shadow=true"));
}

#[test]
fn a_ceiling_holds_and_its_queue_serves_by_priority_and_skips_those_who_have_gone() {
    let priorities = "priorities = [{ paths = '/checkout', priority = 'critical' }, { methods = 'PUT', priority = 'low' }]";
    for algorithm in ["'adaptive'", "'concurrency'; max_wait = '1s'"] {
        let api = Api::new(&one(&format!(
            "algorithm = {algorithm}; limit = 1; max_queue = 3; {priorities}"
        )));
        let mut running = api.start(&get("/"));
        let [mut low, mut normal, gone] =
            [call("PUT", "/"), get("/"), get("/checkout")].map(|call| api.start(&call));
        // The queue is full, so the lowest makes way. No spelling of a path raises a priority.
        let mut critical = api.start(&get("/checkout"));
        assert!(low.reply().unwrap().status >= 429, "{algorithm}");
        assert!(api.status(&get("/x/../checkout")) >= 429, "{algorithm}");
        drop(gone);
        assert!(normal.reply().is_none() && critical.reply().is_none());
        running.reply().unwrap();
        assert!(normal.reply().is_none(), "{algorithm}");
        assert_eq!([critical.reply().unwrap().status, normal.reply().unwrap().status], [200, 200]);
    }
}

#[test]
fn a_request_that_waits_too_long_is_shed_and_over_grpc_that_is_status_14() {
    let api = Api::new(&one("algorithm = 'adaptive'; limit = 1"));
    let _running = api.start(&get("/"));
    let mut waiting = api.start(&call("POST", "/a.B/C").header("content-type", "application/grpc"));
    api.advance(0.9);
    assert!(waiting.reply().is_none());
    api.advance(0.1);
    assert_eq!(waiting.reply().unwrap().field("grpc-status"), "14");
}

#[test]
fn a_priority_can_go_by_what_the_app_knows_of_the_caller() {
    let api = Api::new(&format!(
        "identity.plan = 'extension'\n{}",
        one("algorithm = 'adaptive'; priorities = { when = { plan = 'pro' }, priority = 'high' }")
    ));
    let priority =
        |call: Call| api.layer.limiter().explain(&call.request())[0].as_ref().unwrap().priority;
    assert_eq!(priority(get("/").with(Identity::new().with("plan", "pro"))), Priority::High);
    assert_eq!(
        priority(get("/").header("priority", "u=0").header("plan", "pro")),
        Priority::Normal
    );
}

#[test]
fn settings_that_cannot_work_say_why() {
    let by_header = "priorities = { when = { tier = 'gold' }, priority = 'high' }";
    for (settings, expected) in [
        ("algorithm = 'adaptive'; limit = '5/s'", "a ceiling on requests in flight"),
        ("algorithm = 'adaptive'; plans.pro = 5", "plan"),
        ("algorithm = 'adaptive'; max_wait = '0s'", "needs its queue"),
        (
            "algorithm = 'adaptive'; priorities = { priority = 'low' }",
            "`paths`, `methods` or `when`",
        ),
        (&format!("algorithm = 'adaptive'; {by_header}"), "could raise its own priority"),
        (
            "limit = '5/s'; priorities = { paths = '/a', priority = 'low' }",
            "token-bucket ignores this",
        ),
        (
            "limit = 5; algorithm = 'concurrency'; priorities = { paths = '/a', priority = 'low' }",
            "add `max_wait`",
        ),
    ] {
        let error = format!("identity.tier = 'header:x-tier'\n{}", one(settings))
            .parse::<Policies>()
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{settings}: {error}");
    }
}

#[test]
fn the_builder_says_the_same_as_the_file() {
    let built =
        Policy::adaptive("p").priorities([Case::new(Priority::Critical).paths(["/checkout"])]);
    let file = policies(&one(
        "algorithm = 'adaptive'; priorities = { paths = '/checkout', priority = 'critical' }",
    ));
    assert_eq!(file.settings().policies, [built]);
}

#[test]
fn a_request_that_a_handler_makes_needs_no_second_seat() {
    let api = Api::new(&one("algorithm = 'adaptive'; limit = 1"));
    let inner = api.layer.layer(service_fn(tower_quota_tests::api::handler));
    let twice = service_fn(move |request: Request<Body>| {
        let (inner, again) = (inner.clone(), Request::from_parts(request.into_parts().0, ()));
        async move {
            inner.clone().oneshot(again.clone().map(|()| Body::empty())).await?;
            inner.oneshot(again.map(|()| Body::empty())).await
        }
    });
    assert_eq!(tower_quota_tests::api::now(send(&api.layer.layer(twice), &get("/"))).status, 200);
}

#[test]
fn a_busy_processor_is_seen_although_only_one_handler_runs_at_a_time() {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let spin = async || {
        let start = std::time::Instant::now();
        while start.elapsed() < Duration::from_millis(2) {}
    };
    let app = axum::Router::new()
        .route("/", axum::routing::get(spin))
        .layer(RateLimitLayer::new(policies(&one("algorithm = 'adaptive'"))));
    let url = format!("http://{}/", runtime.block_on(tower_quota_tests::server::serve(app)));
    let callers = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = tower_quota_tests::server::client();
    let until_shed = || {
        Box::pin(async {
            for _ in 0..100 {
                if client.get(&url).send().await.unwrap().status() == 503 {
                    return Ok(());
                }
            }
            Err(())
        })
    };
    assert!(
        callers.block_on(futures_util::future::select_ok((0..100).map(|_| until_shed()))).is_ok()
    );
}

#[tokio::test(start_paused = true)]
async fn callers_who_each_wait_for_their_answer_can_overload_it_too() {
    let (_, service) = database(&one("algorithm = 'adaptive'"));
    let (start, slowest) = (Instant::now(), std::cell::Cell::new(Duration::ZERO));
    let caller = async |_| {
        while start.elapsed().as_secs() < 10 {
            let sent = Instant::now();
            match send(&service, &get("/")).await.status {
                200 if (sent - start).as_secs() >= 6 => {
                    slowest.set(slowest.get().max(sent.elapsed()))
                }
                200 => {}
                _ => sleep(Duration::from_millis(100)).await,
            }
        }
    };
    join_all((0..100).map(caller)).await;
    assert!(slowest.get() <= Duration::from_millis(80), "{slowest:?}");
}

#[tokio::test(start_paused = true)]
async fn the_capacity_is_found_from_the_permits_of_handlers_too() {
    let limiter = RateLimitLayer::new(policies(&one("algorithm = 'adaptive'"))).limiter();
    let connections = Arc::new(Semaphore::new(4));
    let service = Service::new(service_fn(move |request: Request<Body>| {
        let (permit, connections) = (limiter.admit(&request), Arc::clone(&connections));
        async move {
            let Ok(_permit) = permit.await else {
                return Ok(Response::builder().status(503).body(Body::empty()).unwrap());
            };
            let _connection = connections.acquire().await;
            sleep(Duration::from_millis(20)).await;
            Ok(Response::new(Body::empty()))
        }
    }));
    offer(&service, get("/"), 100, 2).await;
    let settled = &offer(&service, get("/"), 600, 6).await[1800..];
    assert!(served(settled) > 3 * 180 && settled.iter().all(|(_, time)| *time <= 80));
}

#[test]
fn a_request_that_waits_for_a_seat_starts_no_block_for_others() {
    let quota = policy("quota", "limit = '2/day'; block_for = '1h'");
    let api = Api::new(&(one("algorithm = 'adaptive'; limit = 1") + &quota));
    let (mut running, mut waiting) = (api.start(&get("/")), api.start(&get("/")));
    assert_eq!(api.status(&get("/")), 429);
    api.advance(1.0);
    assert_eq!([waiting.reply().unwrap().status, running.reply().unwrap().status], [503, 200]);
    assert_eq!(api.status(&get("/")), 200);
}

#[test]
fn a_seat_under_one_adaptive_policy_is_none_under_another() {
    let ceiling = |name| policy(name, "algorithm = 'adaptive'; limit = 1");
    let api = Api::new(&(ceiling("outer") + &ceiling("inner")));
    let [outer, inner] = ["outer", "inner"].map(|name| api.layer.only([name]).unwrap());
    let service = outer.layer(inner.layer(service_fn(tower_quota_tests::api::handler)));
    let taken =
        inner.layer(service_fn(|_| std::future::pending::<Result<Response<Body>, Infallible>>()));
    let call = get("/");
    let mut holder = Box::pin(send(&taken, &call));
    assert!(
        (&mut holder).now_or_never().is_none() && send(&service, &call).now_or_never().is_none()
    );
    drop(holder);
    assert_eq!(send(&service, &call).now_or_never().unwrap().status, 200);
}
