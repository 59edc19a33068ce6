//! A store written from outside, which keeps each key as bytes and has no algorithm of its own.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use tower_quota::store::{
    Adjust, Answer, Charge, Counters, End, KeyHash, KeyPart, Outcome, Receipt, Records, Reply,
    Rule, State, Step, StoreError, refusing,
};
use tower_quota::{Algorithm, Clock, Limiter, ManualClock, MemoryStore, Period, Store};
use tower_quota_tests::api::{Api, get, now, policies, policy};

type Rows = HashMap<(String, KeyHash, Period), Vec<u8>>;

#[derive(Clone, Debug, Default)]
struct Database {
    clock: ManualClock,
    hasher: RandomState,
    rows: Arc<Mutex<Rows>>,
    down: Arc<AtomicBool>,
    rules: Vec<Rule>,
}

impl Database {
    /// One transaction over the rows of `charges`.
    fn change<T>(&self, charges: &[Charge], change: impl FnOnce(&mut [Step<'_>]) -> T) -> Reply<T> {
        if self.down.load(Relaxed) {
            return Answer::Ready(Err(StoreError::new("the database is down")));
        }
        let (mut rows, now) = (self.rows.lock().unwrap(), self.clock.now());
        let id = |charge: &Charge| {
            let rule = &self.rules[charge.policy];
            (
                rule.identity_under(rule.algorithm.for_limit(&charge.limit)),
                charge.key,
                charge.limit.period(),
            )
        };
        let read = |charge| {
            rows.get(&id(charge)).map_or(State::new(0), |row| State::from_bytes(row).unwrap())
        };
        let mut states: Vec<_> = charges.iter().map(read).collect();
        let steps = states
            .iter_mut()
            .zip(charges)
            .map(|(state, charge)| Step::new(state, &self.rules[charge.policy], charge, now));
        let mut steps: Vec<_> = steps.collect();
        let result = change(&mut steps);
        for (step, charge) in steps.iter_mut().zip(charges) {
            self.rules[charge.policy].report(charge, &step.seen());
        }
        rows.extend(charges.iter().map(id).zip(states.iter().map(State::to_bytes)));
        Answer::Ready(Ok(result))
    }
}

impl Store for Database {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        Arc::new(Self { rules: rules.to_vec(), ..self.clone() })
    }

    fn flush(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        None
    }
}

impl Counters for Database {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        KeyHash([self.hasher.hash_one(key), 0])
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        self.change(charges, |steps| {
            let judge = |step: &mut Step<'_>| Outcome::from(step.judge());
            let judged: Vec<_> = steps.iter_mut().map(judge).collect();
            let admitted = refusing(&self.rules, charges, &judged).next().is_none();
            let conclude = |(step, Outcome { verdict, .. }): (&mut Step<'_>, _)| match admitted
                && !verdict.is_refusal()
            {
                true => step.commit(verdict),
                false => step.decline(verdict),
            };
            steps.iter_mut().zip(judged).map(conclude).collect()
        })
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.change(&[*charge], |steps| steps[0].end(receipt, end))
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.change(&[*charge], |steps| steps[0].peek())
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        self.change(&[*charge], |steps| steps[0].adjust(change))
    }
}

mod conformance {
    tower_quota_core::conformance_tests!(
        without_queues | clock | super::Database { clock, ..Default::default() }
    );
}

#[test]
fn a_store_that_only_reports_errors_gets_local_policies_and_on_failure() {
    let file = [
        ("local", ""),
        ("open", "on_failure = 'open'"),
        ("closed", "on_failure = 'closed'"),
        ("here", "local = true"),
    ]
    .map(|(name, rest)| policy(name, &format!("limit = '2/hour'; paths = '/{name}'; {rest}")));
    let database = Database::default();
    let limiter = Limiter::builder(policies(&file.concat())).store(database.clone()).build();
    let api = Api {
        clock: database.clock.clone(),
        store: MemoryStore::new(),
        layer: limiter.clone().into(),
    };
    assert_eq!((api.admitted(&get("/here"), 3), database.rows.lock().unwrap().len()), (2, 0));

    database.down.store(true, Relaxed);
    assert_eq!([api.admitted(&get("/local"), 9), api.admitted(&get("/open"), 9)], [2, 9]);
    assert_eq!(api.send(&get("/closed")).why(), "503 limiter-unavailable closed");
    assert_eq!(
        now(limiter.status("open", "192.0.2.1")).unwrap_err().to_string(),
        "the database is down"
    );
    database.down.store(false, Relaxed);
    assert_eq!(api.admitted(&get("/closed"), 9), 2);
}

#[test]
fn an_outage_carries_on_from_what_the_store_last_reported() {
    let database = Database::default();
    let builder =
        Limiter::builder(policies(&policy("p", "limit = '5/hour'"))).clock(database.clock.clone());
    let layer = builder.store(database.clone()).build().into();
    let api = Api { clock: database.clock.clone(), store: MemoryStore::new(), layer };
    assert_eq!(api.admitted(&get("/"), 3), 3);
    database.down.store(true, Relaxed);
    assert_eq!(api.admitted(&get("/"), 9), 2);
}

proptest! {
    #![proptest_config(tower_quota_tests::seeded(2000))]

    #[test]
    fn damaged_bytes_are_refused_or_safe_to_use(
        words in prop::collection::vec(prop_oneof![0..3u64, any::<u64>(), Just(u64::MAX), Just(1 << 61)], 0..24),
        algorithm in prop::sample::select(&Algorithm::ALL[..]),
    ) {
        let bytes: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        if let Some(mut state) = State::from_bytes(&bytes) {
            let limit = if algorithm == Algorithm::Concurrency { "3" } else { "3/s" };
            let (rule, charge) = (Rule::new("p", algorithm), Charge::new(0, KeyHash::default(), limit.parse().unwrap(), 1));
            let mut step = Step::new(&mut state, &rule, &charge, ManualClock::new().now());
            let verdict = step.judge();
            let receipt = step.commit(verdict).receipt.unwrap();
            prop_assert!(step.end(receipt, End::Price(2)).standing.unwrap().remaining <= 3);
        }
    }
}
