//! A route that costs nothing goes on when the quota is spent, and one that costs something does not.

use futures_util::future::join_all;
use tower_quota_client::{Budget, Cost, Pacer, Why};
use tower_quota_tests::api::{Call, get, one};

use crate::network::{Network, outcome, pacer, response};

const DIALECTS: [&str; 4] = ["draft-11", "draft-12", "draft-6", "x-ratelimit"];
const ALGORITHMS: [&str; 4] = ["token-bucket", "fixed-window", "sliding-window", "sliding-log"];

fn server(dialect: &str, settings: &str) -> Network {
    let policy = one(&format!("{settings}; costs = {{ paths = '/free', cost = 0 }}"));
    Network::to_layer(&format!("headers = '{dialect}'\n{policy}"))
}

async fn admits_many(network: &Network, pacer: &Pacer, call: &Call) -> bool {
    let start = network.elapsed();
    let answers = join_all((0..40).map(|_| network.send(pacer, call))).await;
    answers.into_iter().all(|got| outcome(got) == (200, None)) && network.elapsed() - start < 3.0
}

#[tokio::test(start_paused = true)]
async fn a_free_route_is_learnt_under_every_dialect_whenever_it_is_first_called() {
    for (dialect, algorithm) in DIALECTS.into_iter().flat_map(|d| ALGORITHMS.map(|a| (d, a))) {
        for order in ["fppp", "pfpp", "ppfp", "pppf", "ffpfpfp"] {
            let network = server(dialect, &format!("limit = '3/hour'; algorithm = '{algorithm}'"));
            let (pacer, case) = (pacer(), format!("{dialect} {algorithm} {order}"));
            for letter in order.chars() {
                let call = get(if letter == 'f' { "/free" } else { "/paid" });
                assert_eq!(outcome(network.send(&pacer, &call).await), (200, None), "{case}");
            }
            assert!(admits_many(&network, &pacer, &get("/free")).await, "{case}");
            let paid = outcome(network.send(&pacer, &get("/paid")).await);
            assert_eq!((paid, network.count(429)), ((0, Some(Why::WaitTooLong)), 0), "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_of_zero_frees_a_route_that_has_never_been_called() {
    for dialect in DIALECTS {
        for unit in ["requests", "tokens"] {
            let network = server(dialect, &format!("limit = '4/hour'; unit = '{unit}'; cost = 1"));
            let pacer = pacer();
            for path in ["/a", "/b", "/a", "/b"] {
                network.send(&pacer, &get(path)).await;
            }
            let free = get("/free").with(Cost::new(unit, 0));
            assert!(admits_many(&network, &pacer, &free).await, "{dialect} {unit}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_free_route_does_not_wait_out_anothers_refusal() {
    let with_budget = || Pacer::builder().budget(Budget::new("1000/s".parse().unwrap())).build();
    for dialect in DIALECTS {
        for (pacer, cost) in [(pacer(), 1), (pacer(), 7), (with_budget(), 1), (with_budget(), 7)] {
            let network = server(dialect, &format!("limit = '10/day'; cost = {cost}"));
            for path in ["/free", "/paid"] {
                network.send(&pacer, &get(path)).await;
            }
            // Another program spends the rest.
            for _ in 0..10 {
                network.send(&Pacer::default(), &get("/paid")).await;
            }
            assert_eq!(network.send(&pacer, &get("/paid")).await.1.unwrap().why, Why::WaitTooLong);
            assert!(admits_many(&network, &pacer, &get("/free")).await, "{dialect} {cost}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn free_and_paid_requests_do_not_hold_each_other_up() {
    for dialect in ["draft-11", "draft-12"] {
        let network = server(dialect, "limit = '5/min'; algorithm = 'fixed-window'");
        let (pacer, paid) = (pacer(), get("/paid"));
        network.send(&pacer, &get("/free")).await;
        let queue = async {
            let answers = join_all((0..15).map(|_| network.send(&pacer, &paid))).await;
            (answers.into_iter().all(|got| outcome(got) == (200, None)), network.elapsed())
        };
        let ((all_served, took), ()) =
            tokio::join!(queue, network.load(&pacer, 4, 130, |_| get("/free")));
        assert!(all_served && took < 123.0, "{dialect}: {took}");
        assert!(network.count(200) > 7000 && network.count(429) == 0, "{}", network.count(200));
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_only_seemed_free_draws_one_refusal() {
    let network = Network::to_layer(&one("limit = '3/hour'"));
    let pacer = pacer();
    network.send(&pacer, &get("/cached").settled_at("requests", 0)).await;
    for _ in 0..3 {
        network.send(&pacer, &get("/paid")).await;
    }
    let answers = join_all((0..20).map(async |_| network.send(&pacer, &get("/cached")).await));
    assert!(answers.await.into_iter().all(|got| got.1.unwrap().why == Why::WaitTooLong));
    assert_eq!(network.count(429), 1);
}

#[tokio::test(start_paused = true)]
async fn paid_routes_are_not_taken_for_free_ones() {
    for algorithm in ALGORITHMS {
        for (limit, tasks) in [("20/min", 1), ("20/min", 8), ("5/s", 8), ("100/10s", 32)] {
            let network =
                Network::to_layer(&one(&format!("limit = '{limit}'; algorithm = '{algorithm}'")));
            let path = |n| format!("/{}", ["a", "b", "c", "d", "e", "f", "g"][n % 7]);
            network.load(&pacer(), tasks, 200, |n| get(&path(n))).await;
            assert_eq!(network.count(429), 0, "{algorithm} {limit} {tasks}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_free_request_waits_if_it_is_refused_itself_or_no_quota_is_named() {
    let named = ("ratelimit: \"p\";r=0;t=30\nretry-after: 30", r#"{"policy": "p"}"#);
    for ((fields, body), first_cost) in [(named, 0), (("retry-after: 30", ""), 1)] {
        let network = Network::to_script(move |n, _| match n {
            1 => response(429, fields, body),
            _ => response(200, "ratelimit: \"p\";r=5;t=30", ""),
        });
        let pacer = Pacer::builder().max_attempts(1).build();
        for cost in [1, first_cost, 0] {
            network.send(&pacer, &get("/").with(Cost::new("requests", cost))).await;
        }
        assert!(network.times()[2] >= 30.0, "{fields}");
    }
}
