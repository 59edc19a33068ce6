//! Growing blocks, as support and a fleet see them.

use std::sync::mpsc;
use std::time::Duration;

use tower_quota::{Algorithm, EventKind};
use tower_quota_core::Micros;
use tower_quota_core::conformance::Subject;
use tower_quota_tests::api::{get, one};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::{Place, in_every_store};
use crate::{Instance, simulated};

in_every_store! { events_and_why_count_the_offences_and_unblock_forgets_them }

const ME: &str = "192.0.2.1";

async fn events_and_why_count_the_offences_and_unblock_forgets_them(place: &Place) {
    let (sender, events) = mpsc::channel();
    let file = one("limit = '1/s'; block_for = ['1min', '10min', '1day']");
    let app = place.app_with(&file, |builder| {
        builder.on_event(move |event| {
            if let EventKind::Blocked(span) = event.kind {
                sender.send((span.as_secs(), event.standing.offences)).unwrap();
            }
        })
    });
    for pause in [60, 600, 5] {
        assert_eq!(app.admitted(&get("/"), 4).await, 1);
        app.advance(pause).await;
    }
    let standing = app.limiter.why(&["ip=192.0.2.1"]).await.unwrap().remove(0).standing.unwrap();
    assert_eq!((standing.offences, standing.retry_after), (3, Some(Duration::from_secs(86_395))));

    assert!(app.limiter.unblock("p", ME).await.unwrap());
    assert_eq!(app.admitted(&get("/"), 2).await, 1);

    // A caller who has sat out its block can be forgiven too.
    app.advance(60).await;
    assert!(!app.limiter.unblock("p", ME).await.unwrap());
    assert_eq!(app.admitted(&get("/"), 2).await, 1);
    app.limiter.flush().await.unwrap();
    assert_eq!(
        Vec::from_iter(events.try_iter()),
        [(60, 1), (600, 2), (86_400, 3), (60, 1), (60, 1)]
    );
}

const LOCKOUT: &str = "limit = '1/day'; block_for = ['2day', '9day']; forget_after = '5day'";

async fn offences(server: &Redis, caller: &str) -> u16 {
    let new = Instance::on(server, &one(LOCKOUT));
    new.0.limiter().status("p", caller).await.unwrap().unwrap().offences
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn offences_from_before_and_during_an_outage_reach_a_redis_that_has_lost_its_data() {
    let mut server = Redis::start();
    let running = Instance::on(&server, &one(LOCKOUT));
    for caller in [ME, "192.0.2.2"] {
        running.admitted(&get("/").from(caller), 2).await;
    }
    running.0.limiter().unblock("p", "192.0.2.2").await.unwrap();
    server.kill();
    running.admitted(&get("/").from("192.0.2.3"), 2).await;
    server.restart();
    eventually("they are back", async || {
        [offences(&server, ME).await, offences(&server, "192.0.2.3").await] == [1, 1]
    })
    .await;
    running.catch_up().await;
    assert_eq!(offences(&server, "192.0.2.2").await, 0);

    // They expire with the block and the quiet time, and the note of the unblock with the longest of those.
    let notes = server.keys().into_iter().filter(|key| key.ends_with(":notes"));
    let mut days: Vec<_> =
        notes.map(|key| (server.run::<i64>(&format!("TTL {key}")) + 600) / 86_400).collect();
    days.sort_unstable();
    assert_eq!(days, [7, 7, 14]);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_instance_with_a_single_block_keeps_the_offences_that_another_has_counted() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let [growing, mut single] = [vec![Micros::DAY], Vec::new()].map(|later| {
        let policy = s.open("p", Algorithm::TokenBucket, |rule| {
            (rule.block_for, rule.later_blocks) = (Micros::from_seconds(60), later)
        });
        s.charge(policy, "k", "1/s", 1)
    });
    single.refundable = true;
    s.admitted(growing, 2).await;
    s.advance(60);
    s.settle(&s.admit(single).await, 1).await;
    assert_eq!(s.admit(growing).await.reset, Micros::DAY);
}
