//! What a lane sends, and when, after each way in which a call can end. No call is really sent.

use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::advance;
use tower_quota_core::{
    Algorithm, Charge, Counters, KeyHash, ManualClock, Micros, Rule, Store, Tiered,
};

use super::results::RETRY_PAUSE;
use super::*;
use crate::RedisStore;
use crate::config::RedisConfig;
use crate::job::{JobReply, Scope, Ticket};
use crate::keys::{NamedRule, Target};
use crate::protocol::Field;
use crate::routes::Unanswered;

const SPEND: Operation = Operation::Spend { amount: 1, at: Micros::SECOND };
const RELEASE: Operation = Operation::Release(1);

struct Bench {
    link: Arc<Link>,
    lane: Lane,
}

pub(crate) fn job(operation: Operation, key: u64, serial: u64) -> Job {
    let policy = Arc::new(NamedRule::new(&Rule::new("p", Algorithm::FixedWindow)));
    let charge = Charge::new(0, KeyHash([key, 0]), "9/min".parse().unwrap(), 1);
    Job::new(operation, vec![Target { policy, charge }], serial)
}

/// What the script answers for one job, at this time of the server.
fn answer(code: u8, now: Micros) -> Vec<u8> {
    [&[0; 8][..], b"D", &(now.0 as f64).to_le_bytes(), &[code], &[0; Field::ALL.len() * 8]].concat()
}

impl Bench {
    fn with(operation: Operation) -> Self {
        let link = Link::new(RedisConfig::url("redis://127.0.0.1:1").unwrap(), None);
        let mut bench = Self { link: Arc::new(link), lane: Lane::default() };
        bench.lane.add(job(operation, 1, 0), true);
        bench
    }

    fn ask(&mut self, operation: Operation) -> oneshot::Receiver<JobReply> {
        let (reply, receiver) = oneshot::channel();
        self.lane.add(Job { reply: Some(reply), ..job(operation, 2, 9) }, true);
        receiver
    }

    fn next(&mut self) -> Option<Outgoing> {
        self.lane.next_call(&self.link, &mut false)
    }

    /// Sends the next call, and ends it with `result`.
    fn call(&mut self, result: Result<&[u8], Unanswered>) {
        let call = self.next().unwrap();
        self.lane.finish(&self.link, &call.journal, result);
    }
}

fn has_failed(receiver: &mut oneshot::Receiver<JobReply>) -> bool {
    matches!(receiver.try_recv(), Err(TryRecvError::Closed))
}

#[tokio::test(start_paused = true)]
async fn after_a_call_that_did_not_run_nobody_waits_and_what_is_owed_is_sent_after_a_pause() {
    for owed in [SPEND, RELEASE] {
        let mut bench = Bench::with(owed);
        let call = bench.next().unwrap();
        let mut waiting = [
            Operation::Peek,
            Operation::Reset { scope: Scope::Everything, remembered_until: Micros::ZERO },
        ]
        .map(|job| bench.ask(job));
        bench.lane.finish(&bench.link, &call.journal, Err(Unanswered::NotRun));
        assert!(waiting.iter_mut().all(has_failed) && bench.next().is_none());
        advance(RETRY_PAUSE).await;
        assert!(bench.next().is_some());
        assert_eq!(bench.lane.calls().map(|call| call.jobs.len()).sum::<usize>(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn whoever_waits_for_a_change_is_told_of_an_outage_and_the_change_is_kept() {
    let mut bench = Bench::with(SPEND);
    let mut waiting = bench.ask(RELEASE);
    bench.lane.fail_waiting_jobs();
    assert!(has_failed(&mut waiting));
    assert_eq!([0, 1, 9, 10].map(|serial| bench.lane.unconfirmed(serial)), [0, 1, 1, 2]);
    assert_eq!(bench.lane.drain().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_lost_answer_is_recalled_at_once_and_then_after_each_pause_until_its_journal_has_gone() {
    let mut bench = Bench::with(SPEND);
    bench.call(Err(Unanswered::MayHaveRun));
    bench.call(Err(Unanswered::NotRun));
    assert!(bench.next().is_none());
    advance(RETRY_PAUSE).await;
    bench.call(Err(Unanswered::MayHaveRun));
    assert_eq!(bench.lane.unconfirmed(1), 1);
    advance(JOURNAL_LIFE).await;
    assert!(bench.next().is_none() && bench.lane.is_idle());
}

#[tokio::test(start_paused = true)]
async fn a_new_driver_recalls_the_calls_in_flight_whichever_journal_they_use() {
    let mut bench = Bench::with(SPEND);
    let first = bench.next().unwrap();
    bench.lane.add(job(RELEASE, 2, 1), true);
    let second = bench.next().unwrap();
    bench.lane.finish(&bench.link, &first.journal, Ok(&answer(7, Micros::SECOND)));
    bench.lane.mark_calls_unconfirmed();
    assert_eq!(bench.next().unwrap().journal, second.journal);
}

#[tokio::test(start_paused = true)]
async fn a_change_that_a_full_server_turns_down_is_offered_again_after_a_pause() {
    let mut bench = Bench::with(SPEND);
    bench.call(Ok(&answer(5, Micros::SECOND)));
    assert!(bench.next().is_none());
    // A request for another key does not wait, and does not take the change along.
    let _waiting = bench.ask(Operation::Peek);
    assert!(bench.next().is_some());
    assert_eq!(bench.lane.backlog.len(), 1);
    advance(RETRY_PAUSE).await;
    assert!(bench.next().is_some());
    assert_eq!(bench.lane.backlog.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_servers_time_is_taken_from_an_answer_unless_that_was_recalled() {
    let (mut bench, time) = (Bench::with(SPEND), Micros::from_seconds(1000));
    bench.call(Ok(&answer(7, time)));
    bench.lane.add(job(SPEND, 1, 1), true);
    bench.call(Err(Unanswered::MayHaveRun));
    bench.call(Ok(&answer(7, Micros::SECOND)));
    assert!((time..time + Micros::from_seconds(100)).contains(&bench.link.server_now()));
    assert!(bench.lane.is_idle());
}

#[tokio::test(start_paused = true)]
async fn admissions_whose_callers_have_gone_are_taken_back_last_first() {
    let mut bench = Bench::with(Operation::Peek);
    let callers = [1, 2].map(|id| bench.ask(Operation::Admit(Ticket { id, ..Ticket::default() })));
    bench.lane.jobs.iter_mut().zip(0..).for_each(|(job, serial)| job.serial = serial);
    let call = bench.next().unwrap();
    drop(callers);
    let one = answer(2, Micros::SECOND);
    bench.lane.finish(&bench.link, &call.journal, Ok(&[&one[..], &one[17..]].concat()));
    assert!(bench.lane.jobs.iter().map(|job| job.serial).eq([2, 1]));
}

/// A store that cannot be reached, and shows the rule that it was opened with.
#[derive(Debug, Default)]
struct Unreachable(std::sync::OnceLock<Rule>);

impl Store for Unreachable {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        self.0.get_or_init(|| rules[0].clone());
        RedisStore::new(RedisConfig::url("redis://127.0.0.1:1").unwrap()).open(rules)
    }

    fn flush(&self) -> tower_quota_core::Reply<()> {
        tower_quota_core::Answer::Ready(Ok(()))
    }

    fn records(&self) -> Option<Arc<dyn tower_quota_core::Records>> {
        None
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_is_old_or_comes_while_redis_is_full_erases_no_spending_in_memory() {
    for (is_recalled, was_full, used) in [(false, false, 1), (true, false, 2), (false, true, 2)] {
        let store = Arc::new(Unreachable::default());
        let counters = Tiered::around(store.clone(), Arc::new(ManualClock::new()))
            .open(&[Rule::new("p", Algorithm::FixedWindow)]);
        let mut release = job(RELEASE, 2, 0);
        release.charges[0].policy = Arc::new(NamedRule::new(store.0.get().unwrap()));
        let charge = [release.charges[0].charge];
        counters.admit(&charge).await.unwrap();

        let mut bench = Bench::with(SPEND);
        bench.call(Ok(&answer(if was_full { 5 } else { 7 }, Micros::SECOND)));
        let (reply, _waiting) = oneshot::channel();
        bench.lane.add(Job { reply: Some(reply), ..release }, true);
        if is_recalled {
            bench.call(Err(Unanswered::MayHaveRun));
        }
        // It says that the key has spent nothing.
        bench.call(Ok(&answer(1, Micros::SECOND)));
        assert_eq!(counters.admit(&charge).await.unwrap()[0].standing.unwrap().used, used);
    }
}
