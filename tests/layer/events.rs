use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use futures_util::FutureExt;
use tower_quota::{Event, EventKind, Limiter, LimiterError, ManualClock, MemoryStore};
use tower_quota_tests::api::{Api, get, now, one, policies};
use tower_quota_tests::logs::Logs;

const PATIENCE: Duration = Duration::from_secs(60);

fn api(settings: &str, hook: impl FnMut(Event) + Send + 'static) -> Api {
    let clock = ManualClock::new();
    let layer = Limiter::builder(policies(&one(settings)))
        .clock(clock.clone())
        .on_event(hook)
        .build()
        .into();
    Api { clock, store: MemoryStore::new(), layer }
}

#[test]
fn a_hook_that_is_stuck_or_panics_holds_up_no_request_and_no_later_event() {
    let ((release, stuck), (sender, events)) = (mpsc::channel::<()>(), mpsc::channel());
    let api = api("limit = '1/day'; label = 'ip'", move |event| {
        let _ = stuck.recv();
        assert_ne!(event.caller.get("ip"), Some("192.0.2.1"), "this panic is meant");
        sender.send(event.caller.to_string()).unwrap();
    });
    for peer in 1..=3 {
        assert_eq!(api.admitted(&get("/").from(&format!("192.0.2.{peer}")), 5), 1);
    }
    drop((release, api));
    assert_eq!(events.iter().collect::<Vec<_>>(), ["ip=192.0.2.2", "ip=192.0.2.3"]);
}

#[test]
fn a_threshold_goes_by_the_final_price_and_by_the_limit_with_its_grants() {
    let (sender, events) = mpsc::channel();
    let api =
        api("limit = '100/month'; unit = 'tokens'; cost = 90; thresholds = [80]", move |event| {
            sender.send(event).unwrap()
        });
    now(api.layer.limiter().grant("p", "192.0.2.1", 900)).unwrap();
    for price in [10, 100, 689, 1] {
        assert_eq!(api.status(&get("/").settled_at("tokens", price)), 200);
    }
    let event = events.recv_timeout(PATIENCE).unwrap();
    assert_eq!((event.kind, event.standing.used), (EventKind::Threshold(80), 800));
}

#[test]
fn with_no_hook_a_threshold_is_logged() {
    let (logs, api) = (Logs::capture(), Api::new(&one("limit = '10/month'; thresholds = [80]")));
    api.admitted(&get("/"), 9);
    assert_eq!(logs.with("Threshold(80)").len(), 1);
    assert_eq!(logs.with("192.0.2.1").len(), 0);
}

#[tokio::test]
async fn a_flush_and_an_exit_wait_for_a_slow_hook() {
    let (sender, events) = mpsc::channel();
    let api = api("limit = '1/day'", move |event| {
        // A hook has a real thread, which no manual clock slows.
        std::thread::sleep(Duration::from_millis(20));
        sender.send(event.kind).unwrap();
    });
    let exhaust = |peer: u8| api.admitted(&get("/").from(&format!("192.0.2.{peer}")), 1);
    assert_eq!([1, 2, 3].map(exhaust), [1; 3]);
    api.layer.limiter().flush().await.unwrap();
    assert_eq!(events.try_iter().count(), 3);
    assert_eq!([4, 5, 6].map(exhaust), [1; 3]);
    drop(api);
    assert_eq!(events.try_iter().count(), 3);
}

#[tokio::test]
async fn a_flush_gives_up_on_a_hook_that_is_stuck() {
    let (release, stuck) = mpsc::channel::<()>();
    let api = api("limit = '1/day'", move |_| _ = stuck.recv());
    api.admitted(&get("/"), 1);
    let error = api.layer.limiter().flush().await.unwrap_err();
    assert!(matches!(error, LimiterError::HookTooSlow(1)), "{error}");
    drop(release);
}

#[test]
fn a_hook_that_flushes_does_not_wait_for_itself() {
    let (limiter, (sender, results)) = (Arc::new(OnceLock::<Limiter>::new()), mpsc::channel());
    let own = Arc::downgrade(&limiter);
    let api = api("limit = '1/day'", move |_| {
        let flushed = own.upgrade().and_then(|own| own.get()?.flush().now_or_never());
        sender.send(flushed.is_some_and(|flushed| flushed.is_ok())).unwrap();
    });
    limiter.set(api.layer.limiter()).unwrap();
    api.send(&get("/"));
    assert!(results.recv_timeout(PATIENCE).unwrap());
}

#[tokio::test]
async fn thresholds_wait_for_a_later_request_only_while_ten_thousand_events_are_queued() {
    let ((release, stuck), (sender, events)) = (mpsc::channel::<()>(), mpsc::channel());
    let api = api("limit = '9/day'; thresholds = [10]; key = 'manual'", move |event| {
        let _ = stuck.recv();
        sender.send(event.kind).unwrap();
    });
    let limiter = api.layer.limiter();
    let request = |caller: u32| drop(now(limiter.check("p", &*caller.to_string())).unwrap());
    (0..=10_000).for_each(request);
    drop(release);
    limiter.flush().await.unwrap();
    assert_eq!(events.try_iter().count(), 10_000);
    request(10_000);
    limiter.flush().await.unwrap();
    assert_eq!(events.try_iter().count(), 1);
}
