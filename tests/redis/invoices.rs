//! Real processes serve a random history, and the ledger is compared with a sum that the test keeps.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use jiff::Timestamp;
use tower_quota::store::{Micros, Now};
use tower_quota::{FileStore, Limiter, ManualClock, Store};
use tower_quota_tests::api::metered;
use tower_quota_tests::proxy::{Fault, Proxy};
use tower_quota_tests::redis::Redis;

use crate::ledger::{NEW_YEAR, between};

const ZONES: [&str; 4] = ["UTC", "Europe/Berlin", "America/Los_Angeles", "Pacific/Kiritimati"];
const HOUR: u64 = 3_600_000_000;

/// By tenant and by the day of 2026.
type Bill = BTreeMap<(String, u32), u64>;

/// Dropping it is `kill -9`.
struct Biller {
    process: Child,
    answers: BufReader<ChildStdout>,
    zone: &'static str,
    /// The tenant of each open stream, and the zone under which it began.
    streams: Vec<(String, &'static str)>,
}

impl Biller {
    fn start(store: &str, is_static: bool, now: u64) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_biller"));
        command
            .arg(store)
            .args(is_static.then_some("static"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut biller = Self { process, answers, zone: "UTC", streams: Vec::new() };
        biller.ask(&format!("time {now}"));
        biller
    }

    fn ask(&mut self, line: &str) -> u16 {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
        (&mut self.answers).lines().next().unwrap().unwrap().parse().unwrap()
    }

    fn exit(mut self) {
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Biller {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

struct History {
    random: Rng,
    /// In UTC.
    now: u64,
    /// What was served, and when that was in real time.
    served: Vec<((String, u32), u64, Instant)>,
}

impl History {
    fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            now: u64::from(NEW_YEAR + 2) * 24 * HOUR,
            served: Vec::new(),
        }
    }

    fn bill(&mut self, tenant: &str, zone: &str, units: u64) {
        let date =
            Timestamp::from_microsecond(self.now as i64).unwrap().in_tz(zone).unwrap().date();
        let day = (date - jiff::civil::date(2026, 1, 1)).get_days() as u32;
        self.served.push(((tenant.to_owned(), day), units, Instant::now()));
    }

    fn sum(&self, is_counted: impl Fn(Instant) -> bool) -> Bill {
        let mut bill = Bill::new();
        for (row, units, _) in
            self.served.iter().filter(|(_, units, time)| *units > 0 && is_counted(*time))
        {
            *bill.entry(row.clone()).or_default() += units;
        }
        bill
    }

    /// Lets some hours pass, in which each open stream grows.
    fn pass_time(&mut self, billers: &mut [Biller]) {
        self.now += self.random.u64(HOUR..40 * HOUR);
        for biller in billers {
            let tokens = self.random.u64(..50);
            biller.ask(&format!("time {}", self.now));
            biller.ask(&format!("grow {tokens}"));
            for (tenant, zone) in biller.streams.clone() {
                self.bill(&tenant, zone, tokens);
            }
        }
    }

    fn act(&mut self, biller: &mut Biller) {
        let random = &mut self.random;
        // One caller in four has never been seen, which also evicts others.
        let tenant =
            format!("t{}", if random.u8(..4) == 0 { random.u64(9..) } else { random.u64(..9) });
        match random.u8(..40) {
            0 => {
                biller.zone = random.choice(ZONES).unwrap();
                biller.ask(&format!("zone {}", biller.zone));
            }
            1 => _ = biller.ask(&format!("reset {tenant}")),
            2 | 3 if biller.ask(&format!("open {tenant}")) == 200 => {
                biller.streams.push((tenant, biller.zone))
            }
            4 => {
                biller.ask("close");
                biller.streams.clear();
            }
            _ => {
                let plan =
                    random.choice(["free", "pro", "pro", "hourly", "top", "unpaid"]).unwrap();
                let (day, status) = (
                    random.choice([1, 1, 15, 31]).unwrap(),
                    random.choice([200, 200, 200, 401, 500]).unwrap(),
                );
                let price = random.choice([None, Some(0), Some(random.clone().u64(..90))]).unwrap();
                let named = price.map_or("-".to_owned(), |price| price.to_string());
                match biller.ask(&format!("call {tenant} {plan} {day} {status} {named}")) {
                    401 | 403 | 429 => {}
                    200 => self.bill(&tenant, biller.zone, price.unwrap_or(10)),
                    _ => self.bill(&tenant, biller.zone, price.unwrap_or(0)),
                }
            }
        }
    }

    fn reader<S: Store>(&self, store: impl FnOnce(ManualClock) -> S) -> Limiter {
        let clock = ManualClock::new();
        clock.set(Now { monotonic: Micros(self.now), utc: Micros(self.now) });
        Limiter::builder(metered("UTC")).clock(clock.clone()).store(store(clock)).build()
    }
}

async fn exported(reader: &Limiter, days: [u32; 2]) -> Bill {
    let mut bill = Bill::new();
    for row in between(reader, "p", days).await.0 {
        assert_eq!(row.used, row.days.iter().map(|day| day.1).sum::<u64>());
        let tenant = row.caller.get("tenant").unwrap();
        bill.extend(
            row.days.iter().map(|(day, used)| ((tenant.to_owned(), day.0 - NEW_YEAR), *used)),
        );
    }
    bill
}

async fn assert_any_range_is(reader: &Limiter, bill: &Bill, random: &mut Rng) {
    assert!(bill.len() > 200, "{}", bill.len());
    let first_days = [(); 6].map(|()| random.u32(..90));
    for days in
        first_days.map(|first| [first, first + random.u32(..45)]).into_iter().chain([[0, 399]])
    {
        let mut expected = bill.clone();
        expected.retain(|(_, day), _| (days[0]..=days[1]).contains(day));
        assert_eq!(exported(reader, days).await, expected, "{days:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn through_outages_evictions_and_exits_the_export_is_what_two_processes_served() {
    let (server, mut history) =
        (Redis::with("maxmemory-policy volatile-lru", &[]), History::new(25));
    let proxy = Proxy::to(server.port);
    let mut billers: Vec<_> =
        [false, true].map(|is_static| Biller::start(&proxy.url(), is_static, history.now)).into();
    for round in 0..24 {
        match round % 6 {
            1 => proxy.set(Fault::Refuse),
            2 => proxy.set(Fault::LoseAnswers),
            3 => proxy.set(Fault::DelayCommands),
            // It evicts every key that has a TTL, and then takes no more.
            4 => server.run("CONFIG SET maxmemory 1"),
            _ => {}
        }
        for _ in 0..4 {
            for _ in 0..20 {
                let index = history.random.usize(..2);
                history.act(&mut billers[index]);
            }
            history.pass_time(&mut billers);
            std::thread::sleep(Duration::from_millis(history.random.u64(..200)));
        }
        server.run::<()>("CONFIG SET maxmemory 0");
        proxy.set(Fault::None);
        if history.random.bool() {
            billers.remove(0).exit();
            billers.push(Biller::start(&proxy.url(), history.random.bool(), history.now));
        }
        proxy.deliver_late();
    }
    billers.into_iter().for_each(Biller::exit);
    assert!(server.info("evicted_keys") > 100);
    let reader = history.reader(|clock| crate::simulated(&server, clock));
    assert_any_range_is(&reader, &history.sum(|_| true), &mut history.random).await;
}

#[tokio::test]
async fn with_a_file_an_exit_loses_nothing_and_a_kill_at_most_the_last_second() {
    let (folder, mut history) = (tempfile::tempdir().unwrap(), History::new(26));
    let path = folder.path().join("quota.db");
    let visit = |clock| FileStore::visit(&path).unwrap().with_clock(Arc::new(clock));
    for round in 0..10 {
        let mut biller = [Biller::start(path.to_str().unwrap(), round % 4 == 0, history.now)];
        let settled = Instant::now();
        for _ in 0..history.random.u32(2..16) {
            (0..30).for_each(|_| history.act(&mut biller[0]));
            history.pass_time(&mut biller);
            std::thread::sleep(Duration::from_millis(120));
        }
        let [biller] = biller;
        let ended = Instant::now();
        let certain = if round % 2 == 0 {
            biller.exit();
            history.sum(|_| true)
        } else {
            drop(biller);
            history.sum(|time| time <= settled || time + Duration::from_secs(1) <= ended)
        };
        let (saved, served) =
            (exported(&history.reader(visit), [0, 399]).await, history.sum(|_| true));
        assert!(certain.iter().all(|(row, units)| saved.get(row) >= Some(units)), "round {round}");
        assert!(saved.iter().all(|(row, units)| served.get(row) >= Some(units)), "round {round}");
        history.served = saved.into_iter().map(|(row, units)| (row, units, ended)).collect();
    }
    assert_any_range_is(&history.reader(visit), &history.sum(|_| true), &mut history.random).await;
}
