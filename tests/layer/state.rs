//! What a store may do with a key's `State`: keep it as bytes, hand it to another process, or drop it.

use fastrand::Rng;
use tower_quota::store::{Adjust, Charge, End, KeyHash, Micros, Now, Rule, State, Step};
use tower_quota::{Algorithm, Limit};

const DAY: u64 = 86_400;

/// What the seeded run answers if `treat` is given the state and the clock between requests.
fn run(seed: u64, treat: impl Fn(&mut State, &mut Now)) -> Vec<String> {
    let mut random = Rng::with_seed(seed);
    let mut rule = Rule::new("p", *random.choice(&Algorithm::ALL[..5]).unwrap());
    let is_monthly = rule.algorithm == Algorithm::FixedWindow && random.bool();
    (rule.keeps_previous, rule.max_wait) = (random.bool(), Micros::from_seconds(60));
    rule.block_for = Micros::from_seconds(random.choice([0, 0, 40]).unwrap());
    if seed.is_multiple_of(2) {
        rule.later_blocks = [50, 90].map(Micros::from_seconds).into();
        rule.forget_after = Micros::from_seconds(200);
    }
    let limits = [6, 15, 40, 100, 300, 900]
        .map(|count| if is_monthly { Limit::per_month(count) } else { Limit::per_minute(count) });
    let (longest_pause, has_plans) = (if is_monthly { 50 * DAY } else { 100 }, random.bool());

    let start = Micros::from_seconds(20_000 * DAY);
    let (mut state, mut now) = (State::new(1), Now { monotonic: start, utc: start });
    let request = |_| {
        let limit = limits[if has_plans { random.usize(..6) } else { 0 }].clone().unwrap();
        let mut charge = Charge::new(0, KeyHash::default(), limit, random.u64(..5));
        (charge.refundable, charge.limits_vary) = (random.bool(), has_plans);
        charge.billing_day = random.choice([1, 1, 1, 20]).unwrap();
        let mut step = Step::new(&mut state, &rule, &charge, now);
        let verdict = step.judge();
        let outcome =
            if verdict.is_refusal() { step.decline(verdict) } else { step.commit(verdict) };
        let ended = outcome.receipt.map(|receipt| {
            Step::new(&mut state, &rule, &charge, now).end(receipt, End::Price(random.u64(..7)))
        });
        if random.u8(..20) == 0 {
            Step::new(&mut state, &rule, &charge, now).adjust(Adjust::spend(30));
        }
        let pause = Micros::from_seconds(random.u64(..longest_pause) >> random.u8(..8));
        now = Now { monotonic: now.monotonic + pause, utc: now.utc + pause };
        treat(&mut state, &mut now);
        format!(
            "{:?}",
            [Some(outcome), ended].map(|one| one.map(|one| (
                one.verdict,
                one.standing,
                one.offences
            )))
        )
    };
    (0..80).map(request).collect()
}

fn assert_changes_no_answer(treat: impl Fn(&mut State, &mut Now)) {
    for seed in 0..300 {
        let (kept, treated) = (run(seed, |_, _| {}), run(seed, &treat));
        for (step, (kept, treated)) in kept.iter().zip(&treated).enumerate() {
            assert_eq!(kept, treated, "seed {seed}, step {step}");
        }
    }
}

#[test]
fn a_state_is_the_same_after_it_has_been_bytes() {
    assert_changes_no_answer(|state, _| {
        let bytes = state.to_bytes();
        *state = State::from_bytes(&bytes).unwrap();
        assert_eq!(state.to_bytes(), bytes);
    });
}

#[test]
fn a_state_is_the_same_on_the_clock_of_another_process() {
    assert_changes_no_answer(|state, now| {
        let shift = if now.monotonic > now.utc { -7_000_001_000 } else { 5_000_000_001 };
        let expires = state.expires();
        state.take_over(shift);
        let moved =
            if expires == Micros::ZERO { 0 } else { expires.0.saturating_add_signed(shift) };
        assert_eq!(state.expires(), Micros(moved));
        now.monotonic = Micros(now.monotonic.0.saturating_add_signed(shift));
    });
}

#[test]
fn a_state_that_says_it_is_empty_can_be_dropped() {
    assert_changes_no_answer(|state, now| {
        if state.is_empty(now.monotonic) {
            *state = State::new(2);
        }
    });
}
