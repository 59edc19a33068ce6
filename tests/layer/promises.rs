//! The five promises, for each algorithm and for mixes, beside a naive model.

use std::time::Duration;

use proptest::prelude::*;
use tower_quota::{Algorithm, Clock, Identity, Limit, Policies, Policy, Source};
use tower_quota_tests::api::{Api, Call, InFlight, Reply, get, now};
use tower_quota_tests::model::{Model, RATE_ALGORITHMS, SECOND};
use tower_quota_tests::seeded;

#[derive(Clone, Debug)]
struct Shape {
    model: Model,
    route: Route,
}

/// How the caller comes by its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    Policy,
    Plan,
    Override,
    /// One unit of it is a grant, which is given again whenever it has ended.
    Grant,
}

fn route() -> impl Strategy<Value = Route> {
    prop::sample::select(&[Route::Policy, Route::Plan, Route::Override, Route::Grant][..])
}

fn shape(algorithms: &'static [Algorithm]) -> impl Strategy<Value = Shape> {
    let seconds = prop::sample::select(&[1, 2, 7, 10, 60][..]);
    (prop::sample::select(algorithms), 1..14u64, seconds, 1..14u64, 1..4u64, route()).prop_map(
        |(algorithm, count, seconds, burst, cost, route)| {
            let capacity = match algorithm {
                Algorithm::TokenBucket => burst,
                Algorithm::LeakyBucket => leaky_burst(burst) + 3 * count / seconds,
                _ => count,
            };
            let cost = cost.min(capacity);
            Shape {
                model: Model { algorithm, count, seconds, capacity, cost, admissions: Vec::new() },
                // These write a grant off when it ends, which the model does not know of.
                route: if route == Route::Grant
                    && matches!(algorithm, Algorithm::TokenBucket | Algorithm::SlidingWindow)
                {
                    Route::Override
                } else {
                    route
                },
            }
        },
    )
}

/// Half of the leaky buckets have none.
fn leaky_burst(burst: u64) -> u64 {
    if burst.is_multiple_of(2) { burst } else { 1 }
}

/// One policy of any algorithm, or a mix.
fn shapes() -> impl Strategy<Value = Vec<Shape>> {
    prop_oneof![
        prop::collection::vec(shape(&RATE_ALGORITHMS), 1),
        prop::collection::vec(shape(&RATE_ALGORITHMS), 2..4)
    ]
}

/// Microseconds between requests: bursts, whole seconds that land on edges, and odd spans.
fn gaps() -> impl Strategy<Value = Vec<u64>> {
    let gap = prop_oneof![4 => Just(0), 2 => (1..4u64).prop_map(|s| s * SECOND), 3 => 0..2 * SECOND, 1 => 0..70 * SECOND];
    prop::collection::vec(gap, 1..50)
}

struct Run {
    api: Api,
    call: Call,
    /// Queued requests stay alive: dropping one would refund it.
    queued: Vec<InFlight>,
    granted: Vec<String>,
}

impl Run {
    fn new(shapes: &[Shape]) -> Self {
        let mut settings = Policies::builder().identity("plan", Source::Extension);
        let (mut overrides, mut granted) = (Vec::new(), Vec::new());
        for (index, Shape { model, route }) in shapes.iter().enumerate() {
            let mut limit = Limit::per(model.count, Duration::from_secs(model.seconds)).unwrap();
            let burst = match model.algorithm {
                Algorithm::TokenBucket => Some(model.capacity),
                Algorithm::LeakyBucket => model
                    .capacity
                    .checked_sub(3 * model.count / model.seconds)
                    .filter(|&burst| burst > 1),
                _ => None,
            };
            if let Some(burst) = burst {
                limit = limit.with_burst(burst).unwrap();
            }
            let name = format!("p{index}");
            let less = match model.algorithm {
                Algorithm::TokenBucket => limit.with_burst(model.capacity - 1),
                _ => limit
                    .with_count(model.count - 1)
                    .and_then(|less| less.with_burst(burst.unwrap_or(less.count()))),
            };
            let less = less.ok().filter(|less| {
                Algorithm::capacity(model.algorithm, less, Duration::from_secs(3).into())
                    >= model.cost
            });
            let mut policy = match (route, less) {
                (Route::Plan, _) => {
                    Policy::new(&name, Limit::per_second(999).unwrap()).plan("pro", limit)
                }
                (Route::Override, _) => {
                    overrides.push((name.clone(), limit));
                    Policy::new(&name, limit.with_count(999).unwrap())
                }
                (Route::Grant, Some(less)) => {
                    granted.push(name.clone());
                    Policy::new(&name, less)
                }
                _ => Policy::new(&name, limit),
            };
            if model.algorithm == Algorithm::LeakyBucket {
                policy = policy.max_wait(Duration::from_secs(3));
                policy.burst = burst;
            }
            settings = settings.policy(policy.algorithm(model.algorithm).cost(model.cost));
        }
        let call = get("/").with(Identity::new().with("plan", "pro"));
        let run =
            Self { api: Api::with(settings.build().unwrap()), call, queued: Vec::new(), granted };
        for (name, limit) in overrides {
            now(run.api.layer.limiter().set_override(&name, "192.0.2.1", limit, None)).unwrap();
        }
        run.pass(0);
        run
    }

    fn pass(&self, micros: u64) {
        self.api.clock.advance(Duration::from_micros(micros));
        let limiter = self.api.layer.limiter();
        for name in &self.granted {
            if !now(limiter.orders()).unwrap().iter().any(|order| order.policy == *name) {
                now(limiter.grant(name, "192.0.2.1", 1)).unwrap();
            }
        }
    }

    /// The reply, or `None` for a request that was admitted into a queue.
    fn send(&mut self) -> Option<Reply> {
        let mut request = self.api.start(&self.call);
        let reply = request.reply();
        self.queued.extend(reply.is_none().then_some(request));
        reply
    }

    fn is_admitted(&mut self) -> bool {
        self.send().is_none_or(|reply| reply.status == 200)
    }

    /// Lets time pass until the reply comes.
    fn send_and_wait(&mut self) -> Reply {
        let mut request = self.api.start(&self.call);
        loop {
            match request.reply() {
                Some(reply) => return reply,
                None => self.pass(SECOND / 8),
            }
        }
    }

    fn after(shapes: &[Shape], gaps: &[u64]) -> Self {
        let mut run = Self::new(shapes);
        for &gap in gaps {
            run.pass(gap);
            run.send();
        }
        run
    }
}

/// Each policy's further requests and `t`, in the order of the field.
fn standings(reply: &Reply, shapes: &[Shape]) -> Vec<(u64, u64)> {
    let cost = |name: &str| shapes[name[1..].parse::<usize>().unwrap()].model.cost;
    reply
        .items("ratelimit", ["r", "t"])
        .into_iter()
        .map(|(name, r, t)| (r / cost(&name), t))
        .collect()
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn decisions_and_fields_equal_the_naive_model(shapes in shapes(), gaps in gaps()) {
        let mut run = Run::new(&shapes);
        let mut models: Vec<_> = shapes.iter().map(|shape| shape.model.clone()).collect();
        for gap in gaps {
            run.pass(gap);
            let now = run.api.clock.now().utc.0;
            let admitted = models.iter().all(|model| model.fits(now, model.cost));
            if admitted {
                models.iter_mut().for_each(|model| model.admissions.push(now));
            }
            let Some(reply) = run.send() else {
                prop_assert!(admitted);
                continue;
            };
            prop_assert_eq!(reply.status, if admitted { 200 } else { 429 });
            let listed = models.iter().enumerate().filter(|(_, model)| admitted || !model.fits(now, model.cost));
            let expected: Vec<_> = listed.map(|(index, model)| (format!("p{index}"), model.remaining(now), model.reset(now))).collect();
            let mut items = reply.items("ratelimit", ["r", "t"]);
            items.sort();
            prop_assert_eq!(items, expected);
            prop_assert!(standings(&reply, &shapes).is_sorted_by_key(|&(further, t)| (further, std::cmp::Reverse(t))));
        }
    }

    #[test]
    fn spending_r_at_once_is_never_refused(shapes in shapes(), gaps in gaps(), rest in 0..90 * SECOND) {
        let mut run = Run::after(&shapes, &gaps);
        run.pass(rest);
        let mut reply = run.send_and_wait();
        if reply.status == 429 {
            run.pass(reply.retry_after() * SECOND);
            reply = run.send_and_wait();
        }
        for _ in 0..standings(&reply, &shapes)[0].0 {
            prop_assert!(run.is_admitted());
        }
        prop_assert!(!run.is_admitted(), "r was too low");
    }

    #[test]
    fn retry_after_is_enough_and_a_second_less_is_not(shapes in shapes(), gaps in gaps()) {
        let mut run = Run::after(&shapes, &gaps);
        let refusal = std::iter::repeat_with(|| run.send()).flatten().find(|reply| reply.status == 429).unwrap();
        let longest = standings(&refusal, &shapes).iter().map(|&(_, t)| t).max();
        prop_assert_eq!(Some(refusal.retry_after()), longest);
        run.pass((refusal.retry_after() - 1) * SECOND);
        prop_assert!(!run.is_admitted());
        run.pass(SECOND);
        prop_assert!(run.is_admitted());
    }

    #[test]
    fn a_client_that_follows_the_fields_is_never_refused(shapes in shapes(), gaps in gaps()) {
        let mut run = Run::new(&shapes);
        for gap in gaps {
            let reply = run.send_and_wait();
            prop_assert_eq!(reply.status, 200);
            let (further, t) = standings(&reply, &shapes)[0];
            run.pass(if further == 0 { t * SECOND } else { gap });
        }
    }

    #[test]
    fn refusals_change_nothing_that_follows(shapes in shapes(), gaps in gaps()) {
        let (mut hammering, mut polite) = (Run::new(&shapes), Run::new(&shapes));
        for gap in gaps {
            hammering.pass(gap);
            polite.pass(gap);
            match hammering.send() {
                Some(reply) if reply.status == 429 => prop_assert_eq!(hammering.send(), Some(reply)),
                admitted => prop_assert_eq!(polite.send(), admitted),
            }
        }
    }

    #[test]
    fn the_algorithm_does_not_show(count in 1..30u64, seconds in 1..100u64, route in route()) {
        let faces = RATE_ALGORITHMS.map(|algorithm| {
            let model = Model { algorithm, count, seconds, capacity: count, cost: 1, admissions: Vec::new() };
            let mut run = Run::new(&[Shape { model, route }]);
            let first = run.send().unwrap();
            let refusal = std::iter::repeat_with(|| run.send()).flatten().find(|reply| reply.status == 429).unwrap();
            let mut body = refusal.json();
            body["retry_after"].take();
            let names = |reply: &Reply| reply.headers.keys().filter(|name| *name != "ratelimit-wait").cloned().collect::<Vec<_>>();
            (names(&first), first.field("ratelimit-policy"), names(&refusal), refusal.field("ratelimit-policy"), body)
        });
        prop_assert!(faces.iter().all(|face| *face == faces[0]), "{faces:#?}");
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn as_grants_come_and_go_r_is_exact_and_refusals_cost_nothing(
        shapes in prop::collection::vec(shape(&RATE_ALGORITHMS), 1),
        steps in prop::collection::vec((0..9 * SECOND, 0..40u64), 1..12),
    ) {
        let mut run = Run::new(&shapes);
        let caller = tower_quota::Caller::from("192.0.2.1").plan("pro");
        for (gap, amount) in steps {
            run.pass(gap);
            let limiter = run.api.layer.limiter().clone();
            let _ = now(limiter.grant("p0", caller.clone(), amount / 2 * (amount % 2)));
            let remaining = now(limiter.status("p0", caller.clone())).unwrap().unwrap().remaining;
            for _ in 0..remaining / shapes[0].model.cost {
                prop_assert!(run.is_admitted());
            }
            let refusal = run.send().unwrap();
            prop_assert_eq!((refusal.status, run.send()), (429, Some(refusal)));
        }
    }
}
