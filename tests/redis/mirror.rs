//! An instance that has a key to itself decides through outages as if there were none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use tower_quota::{Algorithm, MemoryStore, RedisStore};
use tower_quota_core::conformance::Subject;
use tower_quota_core::{
    Adjust, Answer, Charge, Counters, End, KeyHash, KeyPart, Micros, Outcome, Receipt, Reply, Rule,
    Store, StoreError, Tiered, Verdict,
};
use tower_quota_tests::redis::Redis;

/// Decides nothing while the flag is set. Changes still arrive, as they do once an outage is over.
#[derive(Debug)]
struct Unreliable<T>(T, Arc<AtomicBool>);

impl Store for Unreliable<RedisStore> {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        Arc::new(Unreliable(self.0.open(rules), Arc::clone(&self.1)))
    }

    fn flush(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
    }

    fn records(&self) -> Option<Arc<dyn tower_quota_core::Records>> {
        None
    }
}

impl Counters for Unreliable<Arc<dyn Counters>> {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.0.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        match self.1.load(Relaxed) {
            true => Answer::Ready(Err(StoreError::new("down"))),
            false => self.0.admit(charges),
        }
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.0.end(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.0.peek(charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        self.0.adjust(charge, change)
    }
}

fn unreliable(server: &Redis, is_down: &Arc<AtomicBool>) -> Subject {
    Subject::new(|clock| {
        let store = Unreliable(crate::simulated(server, clock.clone()), Arc::clone(is_down));
        Tiered::around(Arc::new(store), Arc::new(clock))
    })
}

async fn run(subject: &Subject, is_down: &AtomicBool, seed: u64) -> Vec<String> {
    let (mut random, mut answers) = (Rng::with_seed(seed), Vec::new());
    let algorithm = *random.choice(&Algorithm::ALL[..5]).unwrap();
    let policy = subject.open(&format!("run-{seed}"), algorithm, |rule| {
        rule.max_wait =
            Micros::from_seconds(if algorithm == Algorithm::LeakyBucket { 50 } else { 0 });
        rule.block_for = Micros::from_seconds(random.choice([0, 0, 25]).unwrap());
        if seed.is_multiple_of(2) && rule.block_for > Micros::ZERO {
            rule.later_blocks = [40, 70].map(Micros::from_seconds).into();
            rule.forget_after = Micros::from_seconds(90);
        }
        rule.passes_burst = seed.is_multiple_of(3);
        rule.keeps_previous = random.bool();
    });
    for step in 0..60 {
        is_down.store(random.bool(), Relaxed);
        let limit = if seed % 10 == 9 { "60/lifetime" } else { "12/min" };
        let mut charge = subject.charge(policy, "k", limit, random.u64(1..5));
        charge.refundable = random.bool();
        let decided = subject.admit(charge).await;
        // A refusal that is reused says that nothing is left.
        let remaining = (!decided.refuses).then_some(decided.remaining);
        answers.push(format!(
            "seed {seed}, step {step}: {:?} {remaining:?} {}",
            decided.verdict, decided.offences
        ));
        if decided.receipt.is_some() && charge.refundable {
            subject.settle(&decided, random.u64(..7)).await;
        }
        // This is answered once Redis has every change.
        subject.peek(subject.charge(policy, "other", "12/min", 1)).await;
        // Of a log an instance knows only the total and the newest entry, so all of it has to end at once.
        subject.advance(match algorithm {
            Algorithm::SlidingLog => random.choice([0, 0, 0, 0, 0, 60]).unwrap(),
            _ => random.u64(..40) >> random.u8(..4),
        });
    }
    answers
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn outages_change_no_answer() {
    let (server, is_down) = (Redis::start(), Arc::<AtomicBool>::default());
    for seed in 0..200 {
        let memory = Subject::new(|clock| MemoryStore::with_clock(Arc::new(clock)));
        let redis = unreliable(&server, &is_down);
        let (expected, actual) =
            (run(&memory, &is_down, seed).await, run(&redis, &is_down, seed).await);
        expected.iter().zip(&actual).for_each(|(memory, redis)| assert_eq!(memory, redis));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_outage_keeps_another_instances_block_and_starts_none_for_its_charges_in_flight() {
    let (server, is_down) = (Redis::start(), Arc::<AtomicBool>::default());
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingLog] {
        let other = Subject::new(|clock| crate::simulated(&server, clock));
        let this = unreliable(&server, &is_down);
        let [[mut in_flight, blocked], _] = [&other, &this].map(|subject| {
            let lockout =
                subject.open("a", algorithm, |rule| rule.block_for = Micros::from_seconds(3600));
            [lockout, subject.open("b", algorithm, |_| {})]
                .map(|policy| subject.charge(policy, "k", "2/min", 1))
        });
        in_flight.refundable = true;
        other.admitted(in_flight, 2).await;
        other.block(blocked, Micros::from_seconds(77));
        other.peek(blocked).await;
        is_down.store(false, Relaxed);
        this.peek(in_flight).await;
        this.peek(blocked).await;

        is_down.store(true, Relaxed);
        let wait = async |charge| match this.admit(charge).await.verdict {
            Verdict::Refused { wait } => wait.ceil_seconds(),
            _ => 0,
        };
        assert!((30..=60).contains(&wait(in_flight).await), "{algorithm}");
        assert_eq!(wait(blocked).await, 77, "{algorithm}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_report_erases_no_charge_that_an_outage_has_kept_from_redis() {
    let (server, is_down) = (Redis::start(), Arc::new(AtomicBool::new(true)));
    let s = unreliable(&server, &is_down);
    let policy = s.open("p", Algorithm::FixedWindow, |rule| rule.block_for = Micros::SECOND);
    let mut charge = s.charge(policy, "k", "5/min", 2);
    charge.refundable = true;
    s.admit(charge).await;
    s.peek(charge).await;
    assert_eq!(s.admit(charge).await.remaining, 1);
}
