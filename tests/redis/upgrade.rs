//! What release 0.2 stored, in `release-0.2/`, opens whole.
//!
//! It ran on a manual clock until 10:00 on 3 February 2026: once with a file, and once with Redis and a file.
//!
//! | Policy | Caller | What it did |
//! |---|---|---|
//! | `monthly` | acme | 700 on 5 January, 600 and two refusals on 3 February, and a grant of 50 |
//! | | globex | On `pro`, billed on the 15th: 4,000 on 5 January and 100 on 3 February |
//! | | idle | 40 on 5 January |
//! | | initech | On `daily`: 7 on 2 February and 3 on the 3rd |
//! | | hooli | Was banned |
//! | `mixed` | | globex 4,000 on `pro`, acme 30, and an override of `7/day` for initech |
//! | `hourly` | acme | 4 in the last hour, and 2 in this |
//! | `login` | mallory | Was blocked |
//! | `own` | acme | 11 on 5 January, and 22 on 3 February |

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tower_quota::{
    Caller, Day, EventKind, FileStore, Limiter, LimiterBuilder, ManualClock, Store, UsageWarning,
};
use tower_quota_core::Tiered;
use tower_quota_tests::api::policies;
use tower_quota_tests::redis::Redis;

use crate::ledger::{NEW_YEAR, between, listing};
use crate::simulated;

const POLICIES: &str = include_str!("release-0.2/policies.toml");
const HOUR: Duration = Duration::from_secs(3600);

struct Stored {
    redis: Option<Redis>,
    folder: tempfile::TempDir,
    clock: ManualClock,
}

impl Stored {
    fn new(redis: Option<Redis>) -> Self {
        let stored =
            Self { redis, folder: tempfile::tempdir().unwrap(), clock: ManualClock::new() };
        stored.clock.advance((33 * 24 + 10) * HOUR);
        let file: &[u8] = match stored.redis {
            Some(_) => include_bytes!("release-0.2/beside-redis.db"),
            None => include_bytes!("release-0.2/quota.db"),
        };
        std::fs::write(stored.folder.path().join("quota.db"), file).unwrap();
        for (server, line) in stored.redis.iter().flat_map(|server| {
            include_str!("release-0.2/redis.txt").lines().map(move |line| (server, line))
        }) {
            write(server, line, |_| {});
        }
        stored
    }

    fn builder(&self, file: &str, is_tool: bool) -> LimiterBuilder {
        let (path, clock) = (self.folder.path().join("quota.db"), Arc::new(self.clock.clone()));
        let local = if is_tool { FileStore::visit(path) } else { FileStore::open(path) };
        let mut store: Arc<dyn Store> = Arc::new(local.unwrap().with_clock(clock.clone()));
        if let Some(server) = &self.redis {
            store = Arc::new(Tiered::new(
                Arc::new(simulated(server, self.clock.clone())),
                store,
                clock,
            ));
        }
        Limiter::builder(policies(&format!("store.file = false\n{file}")))
            .clock(self.clock.clone())
            .store(store)
    }

    fn start(&self) -> Limiter {
        self.builder(POLICIES, false).build()
    }
}

/// Runs a line of `redis.txt`, whose last word is in hexadecimal.
fn write(server: &Redis, line: &str, change: impl FnOnce(&mut [u8])) {
    let (command, value) = line.rsplit_once(' ').unwrap();
    let byte = |index| u8::from_str_radix(&value[index..index + 2], 16).unwrap();
    let mut value: Vec<_> = (0..value.len()).step_by(2).map(byte).collect();
    change(&mut value);
    let words: Vec<_> = command.split(' ').collect();
    ::redis::Cmd::new().arg(words).arg(value).exec(&mut server.connection().unwrap()).unwrap();
}

macro_rules! from_each_store {
    ($($name:ident)*) => {
        mod file {
            $(#[tokio::test]
            async fn $name() {
                super::$name(|| super::Stored::new(None)).await;
            })*
        }
        mod redis {
            $(#[tokio::test]
            #[ignore = "needs Redis; run scripts/test"]
            async fn $name() {
                super::$name(|| super::Stored::new(Some(super::Redis::start()))).await;
            })*
        }
    };
}

from_each_store! {
    counters_blocks_orders_and_both_totals_carry_over
    a_total_goes_on_its_periods_first_day_once_however_often_it_is_imported
    a_request_that_comes_before_the_import_is_billed_once_and_erases_nothing
    a_month_under_another_algorithm_is_found_when_meter_comes_with_the_upgrade
    an_event_that_has_fired_does_not_fire_again
}

/// Days count from 1 January, and globex's first period began on 15 December.
async fn imported(limiter: &Limiter) -> Vec<String> {
    let december = Day(NEW_YEAR - 17)..=Day(NEW_YEAR - 17);
    assert_eq!(limiter.usage_by_day("monthly", "globex", december).await.unwrap().used, 4000);
    [listing(limiter, "monthly").await, listing(limiter, "own").await].concat()
}

const IMPORTED: [&str; 5] =
    ["acme 0:700 31:600", "globex 14:100", "idle 0:40", "initech 32:7 33:3", "acme 0:11 31:22"];

async fn counters_blocks_orders_and_both_totals_carry_over(stored: impl Fn() -> Stored) {
    for is_tool in [true, false] {
        let stored = stored();
        let limiter = stored.builder(POLICIES, is_tool).build();
        let mut rows = Vec::new();
        for policy in ["monthly", "hourly", "login", "own"] {
            let mut all = limiter.all_usage(policy).await.unwrap();
            all.sort_by(|one, other| one.caller.cmp(&other.caller));
            for usage in all {
                let (standing, name) =
                    (usage.standing.unwrap(), usage.caller.get("manual").unwrap());
                let days = usage.previous_days.zip(usage.days).map(|(before, this)| {
                    format!(" {} {} {}", before.start(), this.start(), this.end())
                });
                let figures =
                    [standing.used, standing.previous, standing.remaining, usage.refusals.unwrap()];
                rows.push(format!(
                    "{name} {} {figures:?}{}",
                    usage.allowance.unwrap(),
                    days.unwrap_or_default()
                ));
            }
        }
        assert_eq!(
            rows,
            [
                "acme 1000/month [600, 700, 450, 2] 2026-01-01 2026-02-01 2026-02-28",
                "globex 5000000/month [100, 4000, 4999900, 0] 2025-12-15 2026-01-15 2026-02-14",
                "idle 1000/month [0, 40, 1000, 0] 2026-01-01 2026-02-01 2026-02-28",
                "initech 50/day [3, 7, 47, 0] 2026-02-02 2026-02-03 2026-02-03",
                "acme 10/hour [2, 4, 8, 0]",
                "mallory 3/hour [3, 0, 0, 1]",
                "acme 100/month [22, 11, 78, 0] 2026-01-01 2026-02-01 2026-02-28",
            ]
        );
        assert_eq!(
            limiter.check("login", "mallory").await.unwrap_err().retry_after(),
            Some(24 * HOUR)
        );
        assert_eq!(limiter.check("monthly", "hooli").await.unwrap_err().reason(), "banned");
        for (caller, left) in [
            (Caller::from("globex").plan("pro"), 4_996_000),
            ("acme".into(), 70),
            ("initech".into(), 7),
        ] {
            assert_eq!(limiter.status("mixed", caller).await.unwrap().unwrap().remaining, left);
        }
    }
}

async fn a_total_goes_on_its_periods_first_day_once_however_often_it_is_imported(
    stored: impl Fn() -> Stored,
) {
    let stored = stored();
    for is_tool in [true, false, false, true] {
        assert_eq!(imported(&stored.builder(POLICIES, is_tool).build()).await, IMPORTED);
    }
    for times in 1..=3 {
        let limiter = stored.start();
        limiter.check("monthly", Caller::from("acme").cost(5)).await.unwrap();
        assert_eq!(imported(&limiter).await[0], format!("{} 33:{}", IMPORTED[0], 5 * times));
    }

    let limiter = stored.start();
    let cut = |first, last| UsageWarning::CutsImport(Day(NEW_YEAR + first)..=Day(NEW_YEAR + last));
    assert_eq!(between(&limiter, "own", [0, 30]).await.1, []);
    assert_eq!(between(&limiter, "own", [0, 33]).await.1, []);
    assert_eq!(between(&limiter, "own", [1, 31]).await.1, [cut(0, 30), cut(31, 33)]);
    // Long after the counters and the old list have gone.
    stored.clock.advance(300 * 24 * HOUR);
    assert_eq!(imported(&limiter).await[1..], IMPORTED[1..]);
}

async fn a_request_that_comes_before_the_import_is_billed_once_and_erases_nothing(
    stored: impl Fn() -> Stored,
) {
    // In February, and in March, when the counter no longer has January.
    for (days, day) in [(0, 33), (27, 60)] {
        let stored = stored();
        stored.clock.advance(days * 24 * HOUR);
        // Without `meter` and `label` nothing is imported, and the counters are written all the same.
        let unlisted = POLICIES.replace("meter = true", "").replace("label = \"manual\"", "");
        let limiter = stored.builder(&unlisted, false).build();
        for name in ["acme", "idle"] {
            limiter.check("monthly", Caller::from(name).cost(5)).await.unwrap();
        }
        limiter.reset("monthly", "globex").await.unwrap();
        limiter.flush().await.unwrap();
        drop(limiter);

        let limiter = stored.start();
        limiter.check("monthly", Caller::from("acme").cost(9)).await.unwrap();
        let rows = imported(&limiter).await;
        assert_eq!(rows[..3], [&format!("{} {day}:9", IMPORTED[0]), IMPORTED[1], IMPORTED[2]]);
    }
}

async fn a_month_under_another_algorithm_is_found_when_meter_comes_with_the_upgrade(
    stored: impl Fn() -> Stored,
) {
    let (stored, pro) = (stored(), || Caller::from("globex").plan("pro"));
    let metered = POLICIES.replace("limit = \"100/day\"", "limit = \"100/day\"\nmeter = true");
    for (file, left) in [(&*metered, 4_995_999), (POLICIES, 4_995_998), (&metered, 4_995_997)] {
        let limiter = stored.builder(file, false).build();
        assert_eq!(
            limiter.check("mixed", pro()).await.unwrap().standing().unwrap().remaining,
            left
        );
    }
}

async fn an_event_that_has_fired_does_not_fire_again(stored: impl Fn() -> Stored) {
    let (stored, (sender, events)) = (stored(), mpsc::channel());
    let limiter =
        stored.builder(POLICIES, false).on_event(move |event| drop(sender.send(event))).build();
    for (name, cost) in [("acme", 1), ("idle", 500)] {
        limiter.check("monthly", Caller::from(name).cost(cost)).await.unwrap();
    }
    limiter.flush().await.unwrap();
    let fired: Vec<_> =
        events.try_iter().map(|event| (event.caller.to_string(), event.kind)).collect();
    assert_eq!(fired, [("manual=idle".to_owned(), EventKind::Threshold(50))]);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn what_old_instances_serve_during_a_deploy_counts_toward_the_limit_and_is_imported_afterwards()
 {
    let stored = Stored::new(Some(Redis::start()));
    let (limiter, server) = (stored.start(), stored.redis.as_ref().unwrap());
    limiter.check("monthly", Caller::from("acme").cost(20)).await.unwrap();
    assert_eq!(imported(&limiter).await[0], "acme 0:700 31:600 33:20");

    // An old instance serves 30, and writes the value in its own form.
    let spent = 600f64.to_le_bytes().map(|byte| format!("{byte:02x}")).concat();
    let line = include_str!("release-0.2/redis.txt")
        .lines()
        .find(|line| line.contains(&format!(":month {spent}")));
    write(server, line.unwrap(), |value| value[..8].copy_from_slice(&650f64.to_le_bytes()));
    let permit = limiter.check("monthly", Caller::from("acme").cost(1)).await.unwrap();
    assert_eq!(permit.standing().unwrap().remaining, 1050 - 651);
    drop(permit);
    for added in [30, 0] {
        assert_eq!(limiter.import_usage("monthly").await.unwrap(), added);
        let rows = imported(&limiter).await;
        assert!(rows[0] == "acme 0:700 31:630 33:21" && rows[1..] == IMPORTED[1..], "{rows:?}");
    }

    // It serves 5 more, and has to guess when the period began. Here its guess is a day late.
    write(server, line.unwrap(), |value| {
        value[..8].copy_from_slice(&656f64.to_le_bytes());
        let dates = f64::from_le_bytes(value[72..].try_into().unwrap());
        value[72..].copy_from_slice(&(dates + f64::from(96 << 14)).to_le_bytes());
    });
    assert_eq!(limiter.import_usage("monthly").await.unwrap(), 5);
    assert_eq!(imported(&limiter).await[0], "acme 0:700 31:635 33:21");
}

#[tokio::test]
async fn what_a_files_counter_has_gained_without_the_ledger_is_imported() {
    let stored = Stored::new(None);
    // With no `meter`, this release spends as 0.2 does after a rollback: in the counter alone.
    for (file, cost) in [(POLICIES, 20), (&POLICIES.replace("meter = true", ""), 30)] {
        let limiter = stored.builder(file, false).build();
        limiter.check("monthly", Caller::from("acme").cost(cost)).await.unwrap();
        limiter.flush().await.unwrap();
    }
    for added in [30, 0] {
        assert_eq!(stored.start().import_usage("monthly").await.unwrap(), added);
        assert_eq!(imported(&stored.start()).await[0], "acme 0:700 31:630 33:20");
    }
}
