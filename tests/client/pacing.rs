//! The client and the real layer as a pair.

use std::time::Duration;

use futures_util::future::join_all;
use tower_quota_client::{Cost, Pacer, Partition, Why};
use tower_quota_tests::api::{call, get, one, policy};
use tower_quota_tests::model::RATE_ALGORITHMS;

use crate::network::{Network, pacer, response};

const LIMITS: [(&str, usize, u64); 2] = [("100/10s", 100, 10), ("120/min", 120, 60)];

#[tokio::test(start_paused = true)]
async fn sixty_four_tasks_draw_no_refusal_and_use_nearly_all_of_the_quota() {
    for algorithm in RATE_ALGORITHMS {
        for ((limit, count, seconds), distinct) in
            LIMITS.into_iter().zip([false, true]).chain([(LIMITS[0], true)])
        {
            let network =
                Network::to_layer(&one(&format!("limit = '{limit}'; algorithm = '{algorithm}'")));
            network
                .load(&pacer(), 64, 20 * seconds, |n| {
                    get(&format!("/orders/{}", if distinct { n } else { 0 }))
                })
                .await;
            // A token bucket allows its burst on top of its rate.
            let allowed = if algorithm.name() == "token-bucket" { 21 * count } else { 20 * count };
            let (used, least) = (
                network.count(200) as f64 / allowed as f64,
                if algorithm.name() == "sliding-window" { 0.90 } else { 0.95 },
            );
            println!(
                "{algorithm} {limit}: {:.1}% used, {} refused",
                100.0 * used,
                network.count(429)
            );
            assert!(network.count(429) == 0 && used >= least, "{algorithm} {limit}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn layered_policies_and_a_slow_uneven_network_draw_no_refusal() {
    let file = policy("burst", "limit = '20/s'; burst = 5")
        + &policy("steady", "limit = '300/min'; algorithm = 'sliding-log'")
        + &policy("writes", "limit = '30/min'; algorithm = 'fixed-window'; methods = 'PUT'");
    let network = Network::to_layer(&file).with_latency(1, 400);
    network.load(&pacer(), 64, 600, |n| call(if n % 10 == 0 { "PUT" } else { "GET" }, "/")).await;
    assert!(
        network.count(429) == 0 && network.count(200) > 1500,
        "{} {}",
        network.count(429),
        network.count(200)
    );
}

#[tokio::test(start_paused = true)]
async fn four_clients_that_share_a_key_all_finish_with_few_refusals() {
    for algorithm in RATE_ALGORITHMS {
        for (limit, count, seconds) in LIMITS {
            let network =
                Network::to_layer(&one(&format!("limit = '{limit}'; algorithm = '{algorithm}'")));
            let job = async |seed| {
                let pacer = Pacer::builder().seed(seed).build();
                let task = async |_| {
                    for _ in 0..count / 10 {
                        assert_eq!(
                            network.send(&pacer, &get("/")).await.1,
                            None,
                            "{algorithm} {limit}"
                        );
                    }
                };
                join_all((0..16).map(task)).await;
            };
            join_all((0..4).map(job)).await;
            let refused = network.count(429) as f64 / network.times().len() as f64;
            let windows = network.elapsed() / seconds as f64;
            println!(
                "{algorithm} {limit}: {:.1}% refused, 6.4 windows' worth in {windows:.1}",
                100.0 * refused
            );
            assert!(refused < 0.10 && windows < 12.0, "{algorithm} {limit}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_api_without_fields_is_not_slowed() {
    let (network, pacer) =
        (Network::to_script(|_, _| response(200, "", "")).with_latency(50, 50), pacer());
    network.send(&pacer, &get("/")).await;
    join_all((0..500).map(async |n| network.send(&pacer, &get(&format!("/route{n}"))).await)).await;
    assert_eq!(network.elapsed(), 0.2);
}

#[tokio::test(start_paused = true)]
async fn a_slow_first_request_holds_the_others_for_a_second_at_most() {
    let (network, pacer) = (Network::to_layer(&one("limit = '100/s'")).with_latency(0, 0), pacer());
    let (slow, quick) = (get("/").with(Duration::from_secs(30)), get("/"));
    tokio::join!(
        network.send(&pacer, &slow),
        join_all((0..9).map(|_| network.send(&pacer, &quick)))
    );
    assert_eq!(network.times()[8], 1.0);
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_search_stalls_no_other_call() {
    let file = policy("all", "limit = '1000/min'")
        + &policy("search", "limit = '3/min'; paths = '/search/{kind}'");
    let (network, pacer) = (Network::to_layer(&file), pacer());
    let searches = join_all(
        ["code", "issues", "code", "users", "code"]
            .map(async |kind| network.send(&pacer, &get(&format!("/search/{kind}"))).await),
    );
    let others = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        join_all(
            (0..50).map(async |n| network.send(&pacer, &get(&format!("/users/name{n}"))).await),
        )
        .await;
        network.elapsed()
    };
    assert!(tokio::join!(searches, others).1 < 3.0);
    assert!(network.count(429) == 0 && network.elapsed() > 40.0);
}

#[tokio::test(start_paused = true)]
async fn one_busy_object_stalls_no_other() {
    for limit in ["limit = '2/min'", "limit = 1; algorithm = 'concurrency'"] {
        let file = format!(
            "identity.order = 'path:id'\n{}",
            one(&format!("key = 'order'; paths = '/orders/{{id}}'; {limit}"))
        );
        let (network, pacer) = (Network::to_layer(&file), pacer());
        network.send(&pacer, &get("/orders/1")).await;
        let busy = get("/orders/1").with(Duration::from_secs(10));
        let others = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            join_all(
                (2..30).map(async |n| network.send(&pacer, &get(&format!("/orders/{n}"))).await),
            )
            .await;
            network.elapsed()
        };
        let (_, done) = tokio::join!(join_all((0..3).map(|_| network.send(&pacer, &busy))), others);
        assert!(done < 3.0 && network.count(429) == 0, "{limit}: {done} {}", network.count(429));
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_one_at_once_that_turns_out_to_be_shared_is_kept() {
    let network = Network::to_layer(&one("limit = 1; algorithm = 'concurrency'"));
    network
        .load(&pacer(), 8, 60, |n| get(&format!("/orders/{n}")).with(Duration::from_millis(200)))
        .await;
    assert!(
        network.count(429) <= 8 && network.count(200) > 180,
        "{} {}",
        network.count(429),
        network.count(200)
    );
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_refusal_lowers_the_number_in_flight_and_not_the_rate() {
    for (headers, most_refused) in [("['draft-11']", 0), ("[]", 60)] {
        let network = Network::to_layer(&format!(
            "headers = {headers}\n{}",
            one("limit = 5; algorithm = 'concurrency'")
        ))
        .with_latency(1, 1);
        network.load(&pacer(), 32, 60, |_| get("/").with(Duration::from_millis(100))).await;
        assert!(
            network.count(429) <= most_refused && network.count(200) > 2700,
            "{headers}: {} {}",
            network.count(429),
            network.count(200)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_on_the_request_prices_it() {
    let network = Network::to_layer(&one("limit = '10000/min'; unit = 'tokens'; cost = 1"));
    network
        .load(&pacer(), 16, 600, |n| get("/").with(Cost::new("tokens", [100, 1900][n % 2])))
        .await;
    assert!(
        network.count(429) == 0 && network.count(200) >= 104,
        "{} {}",
        network.count(429),
        network.count(200)
    );
}

#[tokio::test(start_paused = true)]
async fn a_price_that_the_caller_does_not_give_is_learnt() {
    for (headers, unit, most_refused) in
        [("draft-12", "requests", 0), ("draft-11", "points", 0), ("draft-11", "requests", 10)]
    {
        let network = Network::to_layer(&format!(
            "headers = '{headers}'\n{}",
            one(&format!("limit = '100/10s'; cost = 7; unit = '{unit}'"))
        ));
        network.load(&pacer(), 16, 200, |_| get("/")).await;
        assert!(
            network.count(429) <= most_refused && network.count(200) > 270,
            "{headers} {unit}: {} {}",
            network.count(429),
            network.count(200)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn draft_6_paces_too() {
    let network = Network::to_layer(&format!("headers = 'draft-6'\n{}", one("limit = '100/10s'")));
    network.load(&pacer(), 64, 100, |_| get("/")).await;
    assert!(network.count(429) == 0 && network.count(200) > 1045);
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_refills_gradually_is_not_waited_out_in_full() {
    let fields = "x-ratelimit-limit-requests: 60\nx-ratelimit-remaining-requests: 0\nx-ratelimit-reset-requests: 1m0s";
    let (network, pacer) = (Network::to_script(move |_, _| response(200, fields, "")), pacer());
    join_all([(); 3].map(async |()| network.send(&pacer, &get("/")).await)).await;
    assert_eq!(network.times(), [0.0, 1.0, 2.0]);
}

#[tokio::test(start_paused = true)]
async fn state_is_kept_for_each_origin_and_credential_or_named_partition() {
    let (network, pacer) =
        (Network::to_script(|_, _| response(200, "ratelimit: \"p\";r=0;t=1800", "")), pacer());
    let with = |name, key| get("https://a.example/").header(name, key);
    for (call, sent) in [
        (with("authorization", "Bearer a"), true),
        (get("https://A.example:443/").header("authorization", "Bearer a"), false),
        (with("authorization", "Bearer b"), true),
        (with("x-api-key", "Bearer a"), true),
        (with("api-key", "azure"), true),
        (with("x-goog-api-key", "google"), true),
        (get("https://b.example/").header("authorization", "Bearer a"), true),
        (with("authorization", "Bearer c").with(Partition::new("acme")), true),
        (with("authorization", "Bearer d").with(Partition::new("acme")), false),
    ] {
        let (reply, gave_up) = network.send(&pacer.clone(), &call).await;
        assert_eq!(
            (reply.is_some(), gave_up.map(|gave_up| gave_up.why)),
            (sent, (!sent).then_some(Why::WaitTooLong)),
            "{:?}",
            call.0
        );
    }
}

#[tokio::test(start_paused = true)]
async fn state_is_bounded() {
    let (network, pacer) = (Network::to_script(|_, _| response(200, "", "")), pacer());
    for key in 0..10_000 {
        network.send(&pacer, &get("/").header("x-api-key", key.to_string())).await;
    }
    let held: usize = format!("{pacer:?}")
        .rsplit_once("peers: ")
        .unwrap()
        .1
        .trim_end_matches(" }")
        .parse()
        .unwrap();
    assert!(held <= 4096, "{held}");
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_request_holds_nobody_up() {
    let (network, pacer) = (
        Network::to_layer(&one("limit = 2; algorithm = 'concurrency'")).with_latency(0, 0),
        pacer(),
    );
    let hanging = get("/").with(Duration::from_secs(999));
    network.send(&pacer, &get("/")).await;
    let _ = tokio::time::timeout(
        Duration::from_secs(1),
        join_all((0..9).map(|_| network.send(&pacer, &hanging))),
    )
    .await;
    assert_eq!((network.send(&pacer, &get("/")).await.1, network.elapsed()), (None, 1.0));
}

#[tokio::test(start_paused = true)]
async fn a_dear_routes_price_is_not_taken_for_every_routes() {
    let network = Network::to_layer(&one(
        "limit = '100/min'; algorithm = 'fixed-window'; costs = { paths = '/export', cost = 100 }",
    ));
    let pacer = pacer();
    for path in ["/cheap", "/export"] {
        network.send(&pacer, &get(path)).await;
    }
    join_all((0..50).map(async |_| network.send(&pacer, &get("/cheap")).await)).await;
    assert!(network.count(200) == 52 && network.elapsed() < 130.0, "{}", network.elapsed());
}

#[tokio::test(start_paused = true)]
async fn answers_that_are_no_success_end_the_probing_too() {
    let (network, pacer) =
        (Network::to_script(|_, _| response(304, "", "")).with_latency(50, 50), pacer());
    join_all((0..500).map(async |n| network.send(&pacer, &get(&format!("/{n}"))).await)).await;
    assert_eq!(network.elapsed(), 0.2);
}

#[tokio::test(start_paused = true)]
async fn a_route_without_fields_does_not_unteach_its_neighbours() {
    let (network, pacer) = (
        Network::to_layer(&format!("exempt.paths = '/i/health'\n{}", one("limit = '100/min'"))),
        pacer(),
    );
    network
        .load(&pacer, 64, 200, |n| {
            get(&if n % 9 == 0 { "/i/health".to_owned() } else { format!("/i/{n}") })
        })
        .await;
    assert!(
        network.count(429) == 0 && network.count(200) > 400,
        "{} {}",
        network.count(429),
        network.count(200)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cold_start_does_not_flood_a_slow_api() {
    let (network, pacer) = (Network::to_layer(&one("limit = '100/min'")), pacer());
    network.load(&pacer, 400, 100, |_| get("/").with(Duration::from_secs(5))).await;
    assert!(
        network.count(429) == 0 && network.count(200) > 200,
        "{} {}",
        network.count(429),
        network.count(200)
    );
}

#[tokio::test(start_paused = true)]
async fn nameless_quotas_of_different_endpoints_are_told_apart() {
    let script = |_, request: &http::Request<_>| {
        let remaining = if request.uri().path() == "/2/search" { 0 } else { 9 };
        response(
            200,
            &format!(
                "x-rate-limit-limit: 15\nx-rate-limit-remaining: {remaining}\nx-rate-limit-reset: 900"
            ),
            "",
        )
    };
    let (network, pacer) = (Network::to_script(script), pacer());
    for (path, sent) in
        [("/2/search", true), ("/2/users", true), ("/2/search", false), ("/2/users", true)]
    {
        assert_eq!(network.send(&pacer, &get(path)).await.0.is_some(), sent, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_request_does_not_prolong_anothers_pause() {
    let (network, pacer) = (
        Network::to_layer(&format!("headers = []\n{}", one("limit = '1/2s'"))).with_latency(0, 0),
        pacer(),
    );
    let long = get("/").with(Duration::from_secs(600));
    let (_, (got, done)) = tokio::join!(network.send(&pacer, &long), async {
        (network.send(&pacer, &get("/")).await, network.elapsed())
    });
    assert!(got.1.is_none() && done < 3.0, "{done}");
}
