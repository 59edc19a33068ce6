//! What a new process finds.

use std::time::Duration;

use tower_quota::store::Micros;
use tower_quota::{Caller, Clock, Identity, Limiter, LimiterError, Policies, Policy};
use tower_quota_tests::api::{Api, get, now, one, policy};

use crate::Machine;

fn remaining(api: &Api, policy: &str, caller: &str) -> u64 {
    now(api.layer.limiter().status(policy, caller)).unwrap().unwrap().remaining
}

#[test]
fn restarts_change_no_answer() {
    for (seed, algorithm) in
        (0..).zip(["token-bucket", "fixed-window", "sliding-window", "sliding-log"])
    {
        let file = "identity.plan = 'extension'\n".to_owned()
            + &one(&format!("limit = '6/min'; algorithm = '{algorithm}'; plans.pro = '40/min'"))
            + &policy(
                "login",
                &format!(
                    "limit = '3/min'; algorithm = '{algorithm}'; count_statuses = 401; block_for = '3min'"
                ),
            )
            + &policy("month", "limit = '150/month'");
        let (mut machine, memory, mut random) =
            (Machine::new(), Api::new(&file), fastrand::Rng::with_seed(seed));
        for _ in 0..25 {
            let api = machine.start(&file);
            for _ in 0..30 {
                let plan = Identity::new().with("plan", random.choice(["free", "pro"]).unwrap());
                let call = get("/").from(&format!("192.0.2.{}", random.u8(..3))).with(plan);
                let call = call.answered(if random.u8(..4) == 0 { 401 } else { 200 });
                assert_eq!(api.send(&call), memory.send(&call), "{algorithm}");
                let pause = f64::from(random.u16(..3000)) / 1000.0;
                [&api, &memory].iter().for_each(|api| api.advance(pause));
            }
            drop(api);
            let downtime = Duration::from_secs(random.choice([0, 1, 20, 100, 400_000]).unwrap());
            [&machine.clock, &memory.clock].iter().for_each(|clock| clock.advance(downtime));
        }
    }
}

#[test]
fn a_reset_lasts_and_a_policy_that_is_left_out_for_a_while_keeps_its_spending() {
    let (mut machine, file) = (Machine::new(), one("limit = '5/month'"));
    let api = machine.start(&file);
    assert_eq!(api.admitted(&get("/"), 3) + api.admitted(&get("/").from("192.0.2.2"), 3), 6);
    drop(api);
    now(machine.start(&file).layer.limiter().reset("p", "192.0.2.2")).unwrap();
    machine.start(&policy("other", "limit = '5/month'")).send(&get("/"));
    let api = machine.start(&file);
    assert_eq!([remaining(&api, "p", "192.0.2.1"), remaining(&api, "p", "192.0.2.2")], [2, 5]);
}

#[tokio::test]
async fn what_was_in_flight_at_a_crash_stays_charged_but_holds_no_slot_and_starts_no_block() {
    let file = one("limit = '2/hour'; count_statuses = 401; block_for = '1day'; max_wait = '0s'")
        + &policy("slots", "limit = 2; algorithm = 'concurrency'");
    let (mut crashed, mut next) = (Machine::new(), Machine::new());
    let api = crashed.start(&file);
    let _in_flight = [api.start(&get("/")), api.start(&get("/"))];
    assert_eq!(api.send(&get("/")).retry_after(), 1);
    api.layer.limiter().flush().await.unwrap();
    std::fs::copy(crashed.path("quota.db"), next.path("quota.db")).unwrap();
    let api = next.start(&file);
    assert_eq!(
        (remaining(&api, "slots", "192.0.2.1"), api.send(&get("/")).retry_after()),
        (2, 1800)
    );
}

#[test]
fn a_step_of_the_wall_clock_is_not_taken_for_downtime() {
    let (mut machine, file) = (Machine::new(), one("limit = '24/day'"));
    let api = machine.start(&file);
    let mut stepped = api.clock.now();
    stepped.utc = stepped.utc + Micros::from_seconds(10 * 3600);
    api.clock.set(stepped);
    api.admitted(&get("/"), 24);
    drop(api);
    machine.clock.advance(Duration::from_secs(3600));
    assert_eq!(remaining(&machine.start(&file), "p", "192.0.2.1"), 1);
}

#[tokio::test]
async fn the_file_stays_small_however_often_its_keys_change() {
    let (mut machine, file) = (Machine::new(), one("limit = '1000/month'; key = 'manual'"));
    let api = machine.start(&file);
    let limiter = api.layer.limiter();
    drop(limiter.check("p", "idle").await.unwrap());
    // Without rewriting, this would be 13 MB.
    for _ in 0..60 {
        for key in 0..5000 {
            drop(limiter.check("p", key.to_string()).await.unwrap());
        }
        limiter.flush().await.unwrap();
    }
    drop((api, limiter));
    assert!(machine.path("quota.db").metadata().unwrap().len() < 6_000_000);
    let api = machine.start(&file);
    assert!((0..5000).all(|key| remaining(&api, "p", &key.to_string()) == 940));
    assert_eq!(remaining(&api, "p", "idle"), 999);
}

#[test]
fn a_reload_keeps_the_file_and_cannot_move_it() {
    let mut machine = Machine::new();
    let api = machine.start(&one("limit = '5/month'"));
    api.admitted(&get("/"), 3);
    let reload = |store: &str| {
        api.layer
            .limiter()
            .reload(machine.load(&format!("{store}\n{}", one("limit = '9/month'"))).unwrap())
    };
    reload("store.file = './quota.db'").unwrap();
    assert_eq!(remaining(&api, "p", "192.0.2.1"), 6);
    assert!(matches!(reload("store.file = false"), Err(LimiterError::StoreChanged)));
}

#[test]
fn beside_redis_the_file_keeps_the_local_policies() {
    let file = "store.redis.url = 'redis://127.0.0.1:1'\n".to_owned()
        + &one("limit = '5/month'; local = true");
    let mut machine = Machine::new();
    assert_eq!([3, 9].map(|times| machine.start(&file).admitted(&get("/"), times)), [3, 2]);
}

#[test]
fn a_period_of_more_than_a_day_needs_a_choice_of_store() {
    let (machine, redis) = (Machine::new(), "store.redis.url = 'redis://127.0.0.1:1'\n");
    for (store, settings) in [
        ("", "limit = '5/month'"),
        ("", "limit = '5/25h'"),
        ("identity.plan = 'extension'\n", "limit = '5/min'; plans.pro = '5/week'"),
        ("", "limit = '5/min'; overrides.'192.0.2.1' = '5/week'"),
        (redis, "limit = '5/month'; local = true"),
    ] {
        let error = machine.load(&format!("{store}{}", one(settings))).unwrap_err();
        assert!(
            ["line ", "store.file", "edis", "file = false"].iter().all(|part| error.contains(part)),
            "{error}"
        );
        machine.load(&format!("store.file = false\n{store}{}", one(settings))).unwrap();
    }
    for file in [one("limit = '5/day'"), format!("{redis}{}", one("limit = '5/month'"))] {
        machine.load(&file).unwrap();
    }
    let monthly = Policies::builder().policy(Policy::new("p", "5/month".parse().unwrap()));
    assert!(monthly.clone().build().is_err() && monthly.no_file().build().is_ok());
    for bad in ["true", "''", "'off'", "'~/quota.db'", "['a.db']"] {
        assert!(
            machine
                .load(&format!("store.file = {bad}\n{}", one("limit = '5/day'")))
                .unwrap_err()
                .contains("`store.file`"),
            "{bad}"
        );
    }
    assert_eq!(std::fs::read_dir(&machine.folder).unwrap().count(), 1);
}

#[tokio::test]
async fn orders_callers_and_the_period_before_outlive_a_restart() {
    let file = one("limit = '2/month'; meter = true; label = 'ip'");
    let mut machine = Machine::new();
    let api = machine.start(&file);
    assert_eq!(api.admitted(&get("/"), 3), 2);
    api.advance(31.0 * 86_400.0);
    api.layer.limiter().grant("p", "192.0.2.1", 3).await.unwrap();
    api.layer.limiter().ban("p", "192.0.2.2", None).await.unwrap();
    drop(api);

    let api = machine.start(&file);
    let usage = api.layer.limiter().all_usage("p").await.unwrap().remove(0);
    assert_eq!((usage.caller.get("ip"), usage.standing.unwrap().previous), (Some("192.0.2.1"), 2));
    assert_eq!((api.admitted(&get("/"), 9), api.status(&get("/").from("192.0.2.2"))), (5, 403));
}

#[tokio::test]
async fn a_callers_last_plan_is_kept_through_restarts_for_as_long_as_an_earlier_one() {
    let mut machine = Machine::new();
    let file = "identity.plan = 'extension'\n".to_owned()
        + &one(
            "limit = '500/month'; key = 'manual'; meter = true; plans = { a = '1/day', b = '90/90d' }",
        );
    for plan in ["b", "a", "a"] {
        let api = machine.start(&file);
        api.layer.limiter().check("p", Caller::from("acme").plan(plan)).await.unwrap();
        drop(api);
        machine.clock.advance(Duration::from_secs(10 * 86_400));
    }
    let usage = machine.start(&file).layer.limiter().usage("p", "acme").await.unwrap();
    assert_eq!(usage.allowance, "1/day".parse().ok());
}

#[test]
fn an_order_is_saved_at_once_and_spending_when_the_runtime_ends_although_the_limiter_lives_on() {
    let (mut machine, file) = (Machine::new(), one("limit = '5/month'"));
    let api = machine.start(&file);
    let copy = || {
        let mut copy = Machine::new();
        // A save that is under way holds the file's lock, which a backup waits for.
        let database = rusqlite::Connection::open(machine.path("quota.db")).unwrap();
        database.execute("VACUUM INTO ?", [copy.path("quota.db").to_str()]).unwrap();
        copy.start(&file)
    };
    for left in [4, 3] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { api.send(&get("/")) });
        drop(runtime);
        assert_eq!(remaining(&copy(), "p", "192.0.2.1"), left);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(api.layer.limiter().ban("p", "192.0.2.1", None)).unwrap();
    assert_eq!(copy().status(&get("/")), 403);
}

#[test]
fn a_metered_total_is_kept_through_a_restart_and_a_sweep_until_it_is_no_longer_the_previous_one() {
    let (mut machine, file) = (Machine::new(), one("limit = '9/month'; meter = true"));
    machine.start(&file).admitted(&get("/"), 3);
    machine.clock.advance(Duration::from_secs(58 * 86_400));
    let api = machine.start(&file);
    api.admitted(&get("/").from("192.0.2.2"), 200);
    assert_eq!(now(api.layer.limiter().status("p", "192.0.2.1")).unwrap().unwrap().previous, 3);
}

#[test]
fn a_limiter_that_starts_on_a_clock_that_has_been_running_loses_no_time() {
    let (mut machine, file) = (Machine::new(), one("limit = '24/day'"));
    let policies = machine.load(&format!("store.file = 'quota.db'\n{file}")).unwrap();
    machine.clock.advance(Duration::from_secs(5 * 3600));
    let limiter = Limiter::builder(policies).clock(machine.clock.clone()).build();
    now(limiter.check("p", Caller::from("192.0.2.1").cost(24))).unwrap();
    drop(limiter);
    assert_eq!(remaining(&machine.start(&file), "p", "192.0.2.1"), 0);
}

#[tokio::test]
async fn a_long_sliding_log_is_saved_a_piece_at_a_time_and_read_whole() {
    let file = one("limit = '30k/hour'; algorithm = 'sliding-log'; key = 'global'");
    let (mut machine, memory) = (Machine::new(), Api::new(&file));
    let api = machine.start(&file);
    let send_and_save = async |times| {
        for _ in 0..times {
            for api in [&api, &memory] {
                api.send(&get("/"));
                api.advance(0.2);
            }
        }
        api.layer.limiter().flush().await.unwrap();
        machine.path("quota.db").metadata().unwrap().len()
    };
    let whole = send_and_save(20_000).await;
    for _ in 0..30 {
        assert!(send_and_save(10).await < whole + 50_000);
    }
    drop(api);
    let api = machine.start(&file);
    for _ in 0..5 {
        assert_eq!(api.send(&get("/")), memory.send(&get("/")));
        for api in [&api, &memory] {
            api.advance(900.0);
        }
    }
}

#[tokio::test]
async fn long_sliding_logs_come_back_the_same_after_any_saves_refunds_and_resets() {
    for (seed, settings) in (0..).zip([
        "",
        "count_statuses = 401; max_wait = '0s'",
        "count_statuses = 401; max_wait = '0s'; block_for = '20s'",
    ]) {
        let file = one(&format!("limit = '60/min'; algorithm = 'sliding-log'; {settings}"));
        let (mut machine, memory, mut random) =
            (Machine::new(), Api::new(&file), fastrand::Rng::with_seed(seed));
        for _ in 0..12 {
            let api = machine.start(&file);
            let mut in_flight = Vec::new();
            for _ in 0..150 {
                let (both, call) = (
                    [&api, &memory],
                    get("/").answered(if random.u8(..4) == 0 { 200 } else { 401 }),
                );
                match random.u8(..100) {
                    0 => {
                        _ = both
                            .map(|api| now(api.layer.limiter().reset("p", "192.0.2.1")).unwrap())
                    }
                    1..12 => api.layer.limiter().flush().await.unwrap(),
                    12..30 => in_flight.push(both.map(|api| api.start(&call))),
                    _ => assert_eq!(api.send(&call), memory.send(&call), "{settings}"),
                }
                if in_flight.len() > 3 {
                    _ = in_flight.swap_remove(random.usize(..4)).map(|mut request| request.reply());
                }
                let pause = f64::from(random.u16(..1500)) / 1000.0;
                _ = both.map(|api| api.advance(pause));
            }
        }
    }
}

#[tokio::test]
async fn support_does_not_go_by_an_own_limit_that_no_server_has_given_since_an_earlier_day() {
    let (mut machine, file) = (Machine::new(), one("limit = '5/min'; key = 'manual'"));
    let own = Caller::from("acme").limit("10/hour".parse::<tower_quota::Limit>().unwrap());
    machine.start(&file).layer.limiter().check("p", own).await.unwrap();
    machine.clock.advance(Duration::from_secs(2 * 86_400));
    let limiter = machine.start(&file).layer.limiter();
    let left = async || limiter.status("p", "acme").await.unwrap().unwrap().remaining;
    assert_eq!(left().await, 10);
    limiter.check("p", "acme").await.unwrap();
    assert_eq!(left().await, 4);
}

#[test]
fn offences_outlast_a_restart_until_they_are_forgotten() {
    let (mut machine, file) =
        (Machine::new(), one("limit = '1/s'; block_for = ['1min', '1h', '2h']"));
    for (block, pause) in [(60, 600), (3600, 3600), (7200, 7200 + 86_400), (60, 0)] {
        let api = machine.start(&file);
        assert_eq!((api.status(&get("/")), api.send(&get("/")).retry_after()), (200, block));
        api.advance(f64::from(pause));
    }
}

#[test]
fn a_lifetime_outlasts_restarts_the_cap_and_a_time_without_its_policy() {
    let trial = one("limit = '1/lifetime'; key = 'tenant'");
    let file = format!("store.max_keys = 10\nidentity.tenant = 'extension'\n{trial}");
    let mut machine = Machine::new();
    for expected in [100, 0, 0] {
        let api = machine.start(&file);
        let admitted = |tenant: u32| api.admitted(&get("/").tenant(&tenant.to_string()), 1);
        assert_eq!((0..100).map(admitted).sum::<usize>(), expected);
        api.advance(4000.0 * 86_400.0);
        drop(api);
        assert_eq!(machine.start(&one("limit = '1/s'")).status(&get("/")), 200);
    }
}
