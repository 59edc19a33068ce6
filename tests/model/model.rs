//! The real limiter, with shuttle choosing which thread runs at every lock and counter. A lost
//! wake-up or a wrong order of locks shows as a deadlock.
#![cfg(shuttle)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use shuttle::future::block_on;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};
use tower_quota::store::Answer;
use tower_quota::{
    Algorithm, Caller, Limiter, ManualClock, MemoryStore, Permit, Policies, Policy, Refusal, Source,
};

const SCHEDULES: usize = 1500;

fn check(scenario: fn()) {
    let config = || {
        let mut config = shuttle::Config::new();
        config.stack_size = 1 << 20;
        config
    };
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(1, 4, SCHEDULES), config()).run(scenario);
}

#[derive(Clone)]
struct World {
    limiter: Limiter,
    store: MemoryStore,
    clock: ManualClock,
}

fn policies(list: &[Policy], max_keys: usize) -> Policies {
    let settings =
        Policies::builder().identity("user", Source::Query("user".into())).max_keys(max_keys);
    list.iter().cloned().fold(settings, |settings, policy| settings.policy(policy)).build().unwrap()
}

fn policy(name: &str, limit: &str, key: &str) -> Policy {
    Policy::new(name, limit.parse().unwrap()).key([key])
}

fn slots(name: &str, count: &str, key: &str) -> Policy {
    policy(name, count, key).algorithm(Algorithm::Concurrency).max_wait(Duration::from_secs(9))
}

impl World {
    fn new(list: &[Policy], max_keys: usize) -> Self {
        let clock = ManualClock::new();
        let store = MemoryStore::with_clock(Arc::new(clock.clone()));
        Self {
            limiter: Limiter::builder(policies(list, max_keys))
                .clock(clock.clone())
                .store(store.clone())
                .build(),
            store,
            clock,
        }
    }

    fn ask(&self, user: usize) -> Answer<Result<Permit, Refusal>> {
        self.limiter.admit(&http::Request::get(format!("/?user={user}")).body(()).unwrap())
    }

    fn admit(&self, user: usize) -> Option<Permit> {
        block_on(self.ask(user).into_future()).ok()
    }

    fn remaining(&self, policy: &str, caller: Caller) -> u64 {
        block_on(self.limiter.status(policy, caller)).unwrap().unwrap().remaining
    }

    /// Runs `work` on `threads` threads, and adds up what they return.
    fn together(
        &self,
        threads: usize,
        work: impl Fn(&Self, usize) -> u64 + Clone + Send + 'static,
    ) -> u64 {
        let spawn = |index| {
            let (world, work) = (self.clone(), work.clone());
            thread::spawn(move || work(&world, index))
        };
        (0..threads)
            .map(spawn)
            .collect::<Vec<_>>()
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    }
}

#[test]
fn every_waiter_gets_its_slots_and_no_limit_is_ever_passed() {
    check(|| {
        let (world, running) = (
            World::new(&[slots("site", "2", "global"), slots("each", "1", "user")], 9),
            Arc::new([(); 4].map(|()| AtomicU64::new(0))),
        );
        world.together(4, move |world, index| {
            let permit = world.admit(index % 3).unwrap();
            assert!(
                running[3].fetch_add(1, SeqCst) < 2 && running[index % 3].fetch_add(1, SeqCst) == 0
            );
            thread::sleep(Duration::ZERO);
            [3, index % 3].iter().for_each(|&count| _ = running[count].fetch_sub(1, SeqCst));
            drop(permit);
            0
        });
        assert_eq!(world.store.keys(), 0);
    });
}

#[test]
fn a_waiter_who_leaves_passes_its_turn_on() {
    check(|| {
        let world = World::new(&[slots("site", "1", "global")], 9);
        world.together(4, |world, index| {
            if index < 2 {
                drop(world.ask(index))
            } else {
                drop(world.admit(index).unwrap())
            }
            0
        });
        assert_eq!(world.store.keys(), 0);
    });
}

#[test]
fn a_timeout_that_races_a_release_leaves_no_slot_and_no_charge() {
    check(|| {
        let world = World::new(
            &[
                slots("site", "1", "global"),
                policy("rate", "9/day", "global").algorithm(Algorithm::FixedWindow),
            ],
            9,
        );
        let admitted = world.together(4, |world, index| {
            if index == 0 {
                world.clock.advance(Duration::from_secs(9));
                return 0;
            }
            world.admit(index).is_some().into()
        });
        assert_eq!(
            [
                world.remaining("site", Caller::default()),
                world.remaining("rate", Caller::default())
            ],
            [1, 9 - admitted]
        );
    });
}

#[test]
fn callers_who_leave_a_leaky_queue_are_refunded_exactly_once() {
    check(|| {
        let leaky = policy("leaky", "1/s", "global")
            .algorithm(Algorithm::LeakyBucket)
            .max_wait(Duration::from_secs(9));
        let world = World::new(&[leaky, policy("rate", "9/day", "global")], 9);
        assert_eq!(world.together(3, |world, index| world.ask(index).ready().is_some().into()), 1);
        assert_eq!(world.remaining("rate", Caller::default()), 8);
    });
}

#[test]
fn a_reload_that_reorders_the_policies_keeps_admission_all_or_nothing() {
    check(|| {
        let list = [policy("site", "3/day", "global"), policy("each", "2/day", "user")];
        let world = World::new(&list, 9);
        let admitted = world.together(4, move |world, index| {
            if index == 3 {
                world.limiter.reload(policies(&[list[1].clone(), list[0].clone()], 9)).unwrap();
                return 0;
            }
            (0..2).filter(|_| world.admit(index % 2).is_some()).count() as u64
        });
        let spent: u64 =
            ["0", "1"].map(|user| 2 - world.remaining("each", user.into())).iter().sum();
        assert_eq!([admitted, spent, world.remaining("site", Caller::default())], [3, 3, 0]);
    });
}

#[test]
fn newcomers_who_race_to_evict_are_all_served_within_the_cap() {
    check(|| {
        let world = World::new(&[policy("a", "2/day", "user"), policy("b", "2/day", "user")], 2);
        assert!(world.admit(9).is_some() && world.admit(9).is_some());
        assert_eq!(world.together(3, |world, index| world.admit(index).is_some().into()), 3);
        assert!(world.store.keys() <= 4 && world.admit(9).is_none());
    });
}
