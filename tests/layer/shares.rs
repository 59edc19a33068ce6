//! One instance's shares of a leased quota, on paused time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;
use tower_quota::{Caller, Clock, Limiter, MemoryStore, Permit, SystemClock};
use tower_quota_tests::api::{one, policies, policy};
use tower_quota_tests::remote::{Link, Remote};

const LEASED: &str = "key = 'manual'; lease = true; limit = '1M/366d'; algorithm = 'fixed-window'";

struct Instance {
    limiter: Limiter,
    link: Arc<Link>,
    clock: SystemClock,
}

impl Instance {
    fn new(file: &str) -> Self {
        let (link, clock) = (Arc::<Link>::default(), SystemClock::new());
        let store = Remote(MemoryStore::new(), Arc::clone(&link));
        Self { limiter: Limiter::builder(policies(file)).store(store).build(), link, clock }
    }

    async fn check(&self, caller: impl Into<Caller>) -> Permit {
        self.limiter.check("p", caller).await.unwrap()
    }

    /// What is used, and what is held in shares.
    async fn accounts(&self, policy: &str, key: &str) -> (u64, u64) {
        let standing = self.limiter.status(policy, key).await.unwrap().unwrap();
        (standing.used, standing.limit.count() - standing.remaining - standing.used)
    }

    /// Makes the 16 requests after which a key is busy, and waits for its share.
    async fn get_busy(&self, policy: &str, key: &str) {
        for _ in 0..16 {
            self.limiter.check(policy, key).await.unwrap();
        }
        sleep(Duration::from_millis(2)).await;
    }

    /// How many calls of the store `work` causes.
    async fn calls(&self, work: impl Future<Output = ()>) -> u64 {
        let before = self.link.calls.load(Relaxed);
        work.await;
        self.link.calls.load(Relaxed) - before
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_busy_only_after_sixteen_requests_in_a_quarter_of_a_second() {
    for (requests, gap, is_busy) in [(16, 10, true), (15, 10, false), (16, 20, false)] {
        let instance = Instance::new(&one(LEASED));
        for _ in 0..requests {
            instance.check("k").await;
            sleep(Duration::from_millis(gap)).await;
        }
        assert_eq!(instance.accounts("p", "k").await.1 > 0, is_busy, "{requests} {gap}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_price_is_settled_in_its_share_or_after_that_has_gone_back() {
    let instance = Instance::new(&one(LEASED));
    instance.get_busy("p", "k").await;
    let in_the_share = async {
        for price in [0, 2, 9] {
            instance.check(Caller::from("k").cost(5)).await.settle(price);
        }
    };
    assert_eq!(instance.calls(in_the_share).await, 0);
    instance.limiter.flush().await.unwrap();
    assert_eq!(instance.accounts("p", "k").await, (16 + 11, 0));

    instance.get_busy("p", "k").await;
    let [lower, higher] = [
        instance.check(Caller::from("k").cost(5)).await,
        instance.check(Caller::from("k").cost(5)).await,
    ];
    sleep(Duration::from_secs(1)).await;
    instance.get_busy("p", "k").await;
    instance.check(Caller::from("k").cost(20)).await;
    lower.settle(1);
    higher.settle(6);
    assert_eq!(instance.accounts("p", "k").await.0, 27 + 32 + 7);
}

#[tokio::test(start_paused = true)]
async fn a_request_draws_from_all_of_its_shares_or_is_charged_exactly_once() {
    let exact = policy("exact", "key = 'manual'; limit = '2/366d'");
    let instance = Instance::new(&(one(LEASED) + &policy("quiet", LEASED) + &exact));
    instance.get_busy("p", "k").await;
    let held = instance.accounts("p", "k").await;
    for (other, admitted) in [("quiet", 3), ("exact", 2)] {
        let mut passed = 0;
        for _ in 0..3 {
            let permit = instance.limiter.check_all([("p", "k"), (other, "k")]).await;
            passed += permit.map_or(0, |permit| u64::from(permit.standings().len() == 2));
        }
        assert_eq!((passed, instance.accounts(other, "k").await.0), (admitted, admitted));
    }
    assert_eq!(instance.accounts("p", "k").await, held, "all came from the share");
    assert_eq!(instance.check("k").await.standing().unwrap().used, 16 + 6);
    instance.limiter.flush().await.unwrap();
    assert_eq!(instance.accounts("p", "k").await, (16 + 6, 0));
}

#[tokio::test(start_paused = true)]
async fn a_share_ends_with_its_window_and_pays_only_under_its_own_limit() {
    for algorithm in ["fixed-window", "sliding-window"] {
        let settings =
            format!("key = 'manual'; lease = true; limit = '1M/min'; algorithm = '{algorithm}'");
        let instance = Instance::new(&one(&settings));
        let into_minute = instance.clock.now().utc.0 % 60_000_000;
        sleep(Duration::from_micros(119_700_000 - into_minute)).await;
        instance.get_busy("p", "k").await;
        let request = || async { drop(instance.check("k").await) };
        assert_eq!(instance.calls(request()).await, 0);
        if algorithm == "fixed-window" {
            let reset = instance.check("k").await.standing().unwrap().reset;
            assert!((200..300).contains(&reset.as_millis()), "{reset:?}");
        }
        sleep(Duration::from_millis(400)).await;
        assert!(instance.calls(request()).await > 0, "{algorithm}");

        instance.get_busy("p", "k").await;
        let lower = Caller::from("k").limit("5/min".parse::<tower_quota::Limit>().unwrap());
        assert!(instance.limiter.check("p", lower).await.is_err(), "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_share_that_the_store_has_failed_to_give_is_asked_for_again() {
    let instance = Instance::new(&one(LEASED));
    for _ in 0..16 {
        instance.check("k").await;
    }
    instance.link.is_down.store(true, Relaxed);
    sleep(Duration::from_millis(2)).await;
    instance.link.is_down.store(false, Relaxed);
    assert_eq!(instance.accounts("p", "k").await, (16, 0));
    instance.get_busy("p", "k").await;
    assert!(instance.accounts("p", "k").await.1 > 0);
}

#[tokio::test(start_paused = true)]
async fn a_refund_after_its_share_has_gone_comes_off_its_own_window() {
    let instance =
        Instance::new(&one("key = 'manual'; lease = true; limit = '1M/min'; meter = true"));
    let into_minute = instance.clock.now().utc.0 % 60_000_000;
    sleep(Duration::from_micros(150_000_000 - into_minute)).await;
    instance.get_busy("p", "k").await;
    let refunded = instance.check(Caller::from("k").cost(5)).await;
    sleep(Duration::from_secs(2)).await;
    refunded.settle(0);
    assert_eq!(instance.accounts("p", "k").await, (16, 0));
}

#[tokio::test(start_paused = true)]
async fn a_request_counts_as_used_once_whether_or_not_it_is_refundable_or_drawn() {
    for refundable in ["", "count_statuses = 200"] {
        let instance = Instance::new(&one(&format!("{LEASED}; {refundable}")));
        for used in 1..=20 {
            assert_eq!(instance.check("k").await.standing().unwrap().used, used, "{refundable}");
            sleep(Duration::from_millis(2)).await;
        }
        assert!(instance.accounts("p", "k").await.1 > 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shortfall_whose_share_has_gone_back_counts_in_an_outage() {
    let instance = Instance::new(&one(LEASED));
    instance.get_busy("p", "k").await;
    let drawn = instance.check("k").await;
    instance.limiter.flush().await.unwrap();
    instance.link.is_down.store(true, Relaxed);
    drawn.settle(2_000_000);
    assert!(instance.limiter.check("p", "k").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn the_metric_of_returned_units_counts_what_was_not_drawn() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let instance = Instance::new(&one(LEASED));
    instance.get_busy("p", "k").await;
    let (_, share) = instance.accounts("p", "k").await;
    instance.check(Caller::from("k").cost(5)).await;
    instance.limiter.flush().await.unwrap();
    let page = recorder.handle().render();
    assert!(
        page.contains(&format!("returned_units_total{{policy=\"p\"}} {}\n", share - 5)),
        "{page}"
    );
}
