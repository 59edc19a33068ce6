use std::time::Duration;

use futures_util::future::join_all;
use tower_quota_client::{Budget, Cost, Job, OnFailure, Pacer, RedisConfig, RedisStore, Why};
use tower_quota_tests::api::{get, one};
use tower_quota_tests::redis::{Redis, free_port};
use tower_quota_tests::server::eventually;

use crate::network::{Network, response};

fn budget(limit: &str) -> Budget {
    Budget::new(limit.parse().unwrap())
}

fn with(budget: Budget) -> Pacer {
    Pacer::builder().budget(budget).build()
}

fn silent() -> Network {
    Network::to_script(|_, _| response(200, "", ""))
}

fn shared(url: &str) -> RedisStore {
    RedisStore::new(RedisConfig::url(url).unwrap().with_timeout(Duration::from_secs(30)).unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_budget_is_no_policy_in_the_metrics() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    assert_eq!(silent().send(&with(budget("100/min")), &get("/")).await.1, None);
    assert_eq!(recorder.handle().render(), "");
}

#[tokio::test(start_paused = true)]
async fn a_budget_keeps_its_margin_in_every_period() {
    let network = silent().with_latency(1, 1);
    network.load(&with(budget("100/min").margin(20)), 64, 300, |_| get("/")).await;
    let times = network.times();
    assert!(
        times.len() == 400 && times.windows(81).all(|run| run[80] - run[0] > 59.99),
        "{}",
        times.len()
    );
}

#[tokio::test(start_paused = true)]
async fn failing_fast_gives_the_reset_time_and_sends_nothing() {
    let (network, pacer) = (silent(), with(budget("1000/min").unit("tokens").fail_fast()));
    let send =
        async |tokens| network.send(&pacer, &get("/").with(Cost::new("tokens", tokens))).await.1;
    assert_eq!(send(600).await, None);
    tokio::time::sleep(Duration::from_secs(15)).await;
    let spent = send(600).await.unwrap();
    assert_eq!(
        (spent.why, spent.reset, spent.remaining, spent.attempts),
        (Why::BudgetSpent, Some(Duration::from_secs(45)), Some(400), 0)
    );
    assert_eq!(send(1001).await.unwrap().why, Why::CostExceedsBudget);
    assert_eq!((send(400).await, network.times().len()), (None, 2));
}

#[tokio::test(start_paused = true)]
async fn a_runaway_job_spends_its_share_and_holds_up_no_other() {
    let (network, pacer) = (silent().with_latency(1, 1), with(budget("100/min").job_share(25)));
    let other = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        join_all(
            (0..25).map(async |_| network.send(&pacer, &get("/").with(Job::new("report"))).await),
        )
        .await;
        network.elapsed()
    };
    let ((), done) =
        tokio::join!(network.load(&pacer, 200, 50, |_| get("/").with(Job::new("runaway"))), other);
    assert!(done < 5.1 && network.times().len() == 50);
}

#[tokio::test(start_paused = true)]
async fn a_plain_number_caps_the_requests_in_flight() {
    let network = silent().with_latency(50, 50);
    network.load(&with(budget("4")), 64, 10, |_| get("/")).await;
    assert!((390..=400).contains(&network.times().len()), "{}", network.times().len());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn four_clients_with_one_budget_in_redis_are_never_refused() {
    let (server, network) = (Redis::start(), Network::to_layer(&one("limit = '100/s'")));
    let job = async |_| {
        let pacer = with(budget("100/s").margin(20).store(shared(&server.url())));
        join_all((0..80).map(async |_| assert_eq!(network.send(&pacer, &get("/")).await.1, None)))
            .await;
    };
    join_all((0..4).map(job)).await;
    assert_eq!((network.count(200), network.count(429)), (320, 0));
    assert!(network.elapsed() >= 3.0);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn one_process_s_refusal_pauses_the_others() {
    let server = Redis::start();
    let network = Network::to_script(|n, _| {
        if n == 0 { response(429, "retry-after: 1800", "") } else { response(200, "", "") }
    });
    let [first, second] = [(); 2].map(|()| with(budget("100/s").store(shared(&server.url()))));
    network.send(&first, &get("/").header("x-api-key", "secret")).await;
    let paused = async || {
        network
            .send(&second, &get("/").header("x-api-key", "secret"))
            .await
            .1
            .and_then(|gave_up| gave_up.reset)
    };
    eventually("the pause is shared", async || paused().await > Some(Duration::from_secs(1700)))
        .await;
    assert_eq!(network.send(&second, &get("/").header("x-api-key", "other")).await.1, None);
}

#[tokio::test]
async fn on_failure_decides_while_redis_is_down() {
    for (on_failure, expected) in [
        (OnFailure::Local, [None, Some(Why::BudgetSpent)]),
        (OnFailure::Open, [None, None]),
        (OnFailure::Closed, [Some(Why::BudgetUnavailable); 2]),
    ] {
        let store = shared(&format!("redis://127.0.0.1:{}", free_port()));
        let (network, pacer) =
            (silent(), with(budget("1/day").fail_fast().store(store).on_failure(on_failure)));
        assert_eq!(
            join_all([(); 2].map(async |()| {
                network.send(&pacer, &get("/")).await.1.map(|gave_up| gave_up.why)
            }))
            .await,
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn with_a_budget_an_exhausted_search_still_stalls_no_other_call() {
    let network = Network::to_layer(&one("limit = '1/min'; paths = '/search'"));
    let (pacer, search) = (with(budget("100/s")), get("/search"));
    network.send(&Pacer::default(), &search).await;
    let other = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        (network.send(&pacer, &get("/orders")).await, network.elapsed()).1
    };
    assert!(tokio::join!(network.send(&pacer, &search), other).1 < 2.0);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn what_a_budget_spends_in_an_outage_is_shared_afterwards() {
    use tower_quota::Store;
    use tower_quota_tests::proxy::{Fault, Proxy};

    let server = Redis::start();
    let proxy = Proxy::to(server.port);
    let url = format!(
        "http://{}/",
        tower_quota_tests::server::serve(axum::Router::new().fallback(async || ())).await
    );
    let sent = async |store: RedisStore, times| {
        let pacer = Pacer::builder()
            .budget(Budget::new("5/hour".parse().unwrap()).fail_fast().store(store))
            .build();
        let client = reqwest_middleware::ClientBuilder::new(tower_quota_tests::server::client())
            .with(pacer)
            .build();
        let mut sent = 0;
        for _ in 0..times {
            sent += usize::from(client.get(&url).send().await.is_ok());
        }
        sent
    };
    let cut_off = shared(&proxy.url());
    proxy.set(Fault::Refuse);
    assert_eq!(sent(cut_off.clone(), 3).await, 3);
    proxy.set(Fault::None);
    tower_quota_tests::server::eventually("it is written", async || cut_off.flush().await.is_ok())
        .await;
    assert_eq!(sent(shared(&server.url()), 9).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_that_never_renews_is_not_waited_for() {
    let (network, pacer) = (silent(), with(budget("1/lifetime")));
    assert_eq!(network.send(&pacer, &get("/")).await.1, None);
    let gave_up = network.send(&pacer, &get("/")).await.1.unwrap();
    assert_eq!((gave_up.why, gave_up.reset, network.times().len()), (Why::BudgetSpent, None, 1));
}
