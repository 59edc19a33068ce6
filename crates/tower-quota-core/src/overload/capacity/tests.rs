//! Each rule of the search, from both sides of its thresholds. The simulation shows that they work together.

use super::*;

type Setup = fn(&mut Capacity);

/// Cruising above a proven knee of 100: a peak of 50 at a slowdown of 2. Somebody has queued.
fn cruising(setups: &[Setup]) -> Capacity {
    let mut capacity = Capacity {
        phase: Phase::Cruising(3),
        limit: 135,
        peak: 50.0,
        floor: 2.0,
        floor_noise: 0.05,
        slowdown: 2.5,
        is_proven: true,
        is_floor_sure: true,
        ..Capacity::default()
    };
    capacity.round.queued = 1;
    setups.iter().for_each(|setup| setup(&mut capacity));
    capacity
}

const UNPROVEN: Setup = |it| it.is_proven = false;
const UNSURE: Setup = |it| it.is_floor_sure = false;
const NO_QUEUE: Setup = |it| it.round.queued = 0;
const SWAMPED: Setup = |it| it.round.arrivals = 99;
const DUE: Setup = |it| it.phase = Phase::Cruising(0);
const TESTING: Setup = |it| (it.phase, it.is_proven) = (Phase::Testing(point(400.0, 8.0)), false);
const PROBING: Setup = |it| (it.phase, it.limit, it.above_probe) = (Phase::Probing(0), 84, 135.0);
/// The baseline is 100 ms.
const KNOWN: Setup = |it| (0..128).for_each(|_| _ = it.routes.observe(0, 1e5, true, Micros::ZERO));

fn point(in_flight: f64, slowdown: f64) -> Point {
    Point { in_flight, slowdown, noise: 0.05, work: in_flight / slowdown }
}

/// The phase, the limit, and the peak times the floor. A `?` marks what is not yet certain.
fn shown(it: &Capacity) -> String {
    let [limit, floor] =
        [it.is_proven, it.is_floor_sure].map(|is_sure| if is_sure { "" } else { "?" });
    let phase =
        if let Phase::Testing(_) = it.phase { "Testing".into() } else { format!("{:?}", it.phase) };
    format!("{phase} {}{limit}, {:.1} x {:.2}{floor}", it.limit, it.peak, it.floor)
}

/// Each row: the state before, the round's number in flight and slowdown, and the state after.
#[track_caller]
fn assert_rounds(is_shedding: bool, rows: &[(&[Setup], f64, f64, &str)]) {
    for (row, &(setups, in_flight, slowdown, expected)) in rows.iter().enumerate() {
        let mut capacity = cruising(setups);
        capacity.end_round(point(in_flight, slowdown), is_shedding, Micros::ZERO);
        assert_eq!(shown(&capacity), expected, "row {row}");
    }
}

#[test]
fn a_test_proves_a_queue_only_if_fewer_requests_are_clearly_quicker() {
    assert_rounds(
        false,
        &[
            (&[TESTING], 240.0, 4.3, "Cruising(1) 324, 55.8 x 4.30?"),
            (&[TESTING], 250.0, 4.5, "Cruising(0) 500?, 55.6 x 4.50?"),
            (&[TESTING, NO_QUEUE], 100.0, 2.0, "Cruising(0) 200?, 50.0 x 2.00?"),
            // Work was lost, so this is below the knee.
            (&[TESTING, SWAMPED], 84.0, 2.0, "Cruising(1) 135, 50.0 x 2.00"),
            (&[TESTING, NO_QUEUE], 60.0, 2.0, "Cruising(0) 200?, 50.0 x 2.00"),
            // None was, so a swamped service is probed further down, and far down if it is still slow.
            (&[TESTING, SWAMPED], 86.0, 2.0, "Probing(1) 54, 43.0 x 2.00?"),
            (&[TESTING, SWAMPED], 150.0, 3.0, "Probing(1) 50, 50.0 x 3.00?"),
            (
                &[TESTING, SWAMPED, |it| it.healthy_work = 70.0],
                150.0,
                3.0,
                "Probing(1) 70, 50.0 x 3.00?",
            ),
        ],
    );
}

#[test]
fn an_unproven_limit_doubles_while_it_is_reached_until_more_in_flight_only_wait() {
    assert_rounds(
        false,
        &[
            (&[UNPROVEN, UNSURE], 135.0, 1.9, "Cruising(0) 270?, 71.1 x 1.95"),
            (&[UNPROVEN, UNSURE], 135.0, 2.05, "Cruising(0) 270?, 65.9 x 2.00?"),
            (&[UNPROVEN], 110.0, 3.0, "Cruising(0) 135?, 50.0 x 2.00"),
            (&[UNPROVEN], 135.0, 2.85, "Cruising(0) 270?, 50.0 x 2.00"),
            (&[UNPROVEN], 210.0, 2.9, "Cruising(0) 270?, 72.4 x 2.00"),
            (&[UNPROVEN], 135.0, 2.9, "Cruising(0) 126, 46.6 x 2.00"),
            (&[UNPROVEN], 200.0, 2.9, "Cruising(0) 186, 69.0 x 2.00"),
        ],
    );
}

#[test]
fn the_limit_rises_while_nothing_waits_inside_the_service() {
    assert_rounds(
        true,
        &[
            (&[], 135.0, 2.14, "Cruising(3) 189, 63.1 x 2.00"),
            (&[], 135.0, 1.6, "Cruising(3) 189, 84.4 x 2.00"),
            (&[], 135.0, 1.5, "Cruising(0) 189, 90.0 x 1.50"),
            (&[|it| it.rises = 1], 135.0, 2.2, "Cruising(0) 270, 61.4 x 2.00"),
            (&[|it| it.rises = 2], 135.0, 2.2, "Cruising(0) 270?, 61.4 x 2.00"),
            (&[NO_QUEUE], 135.0, 2.0, "Cruising(3) 135, 50.0 x 2.00"),
            // The limit was not reached.
            (&[], 114.0, 2.2, "Cruising(3) 140, 51.8 x 2.00"),
            (&[], 100.0, 2.5, "Cruising(3) 135, 50.0 x 2.00"),
        ],
    );
    assert_rounds(false, &[(&[], 135.0, 2.2, "Cruising(3) 189, 61.4 x 2.00")]);
}

#[test]
fn a_full_service_is_probed_when_that_is_due_or_it_has_slowed_and_only_if_it_can_spare_the_work() {
    assert_rounds(
        true,
        &[
            (&[], 135.0, 2.2, "Cruising(2) 147, 54.5 x 2.00"),
            (&[], 160.0, 2.2, "Cruising(2) 196, 72.7 x 2.00"),
            (&[], 135.0, 3.4, "Cruising(2) 124, 45.9 x 2.00"),
            (&[], 135.0, 3.6, "Probing(0) 84, 37.5 x 2.00"),
            (&[DUE], 135.0, 2.5, "Probing(0) 84, 51.6 x 2.00"),
        ],
    );
    assert_rounds(
        false,
        &[
            (&[], 135.0, 2.3, "Cruising(0) 144, 53.5 x 2.00"),
            (&[], 135.0, 3.6, "Cruising(0) 135, 37.5 x 2.00"),
            (&[DUE, UNSURE], 135.0, 2.9, "Cruising(0) 135, 48.6 x 2.00?"),
            (&[DUE, UNSURE], 135.0, 3.1, "Probing(0) 84, 47.4 x 2.00?"),
        ],
    );
}

#[test]
fn a_limit_of_one_tries_two_now_and_then() {
    const ONE: Setup = |it| it.limit = 1;
    assert_rounds(
        true,
        &[
            (&[ONE], 1.0, 2.5, "Cruising(2) 1, 0.4 x 2.50"),
            (&[ONE, DUE], 1.0, 2.5, "Cruising(6) 2, 0.4 x 2.50"),
            (&[ONE], 1.0, 1.25, "Cruising(6) 2, 0.8 x 1.25"),
            (&[ONE], 0.9, 2.5, "Cruising(6) 2, 0.4 x 2.50"),
        ],
    );
    assert_rounds(false, &[(&[ONE], 1.0, 2.5, "Cruising(6) 2, 0.4 x 2.50")]);
}

#[test]
fn probes_go_down_until_one_loses_work_or_confirms_the_floor() {
    const HIGH: Setup = |it| it.floor = 2.4;
    assert_rounds(
        true,
        &[
            (&[PROBING, UNSURE], 84.0, 2.2, "Cruising(6) 142, 50.0 x 2.10"),
            (&[PROBING], 84.0, 2.4, "Cruising(2) 162, 50.0 x 2.40"),
            (&[PROBING], 84.0, 5.9, "Cruising(2) 182, 22.9 x 5.90"),
            // The service has changed meanwhile.
            (&[PROBING], 84.0, 6.0, "Probing(1) 53, 14.0 x 6.00"),
            // These lose no work.
            (&[PROBING], 84.0, 1.75, "Cruising(6) 127, 50.0 x 1.88"),
            (&[PROBING, UNSURE], 84.0, 1.75, "Probing(1) 53, 49.0 x 1.88?"),
            (&[PROBING, UNSURE, NO_QUEUE], 84.0, 1.75, "Cruising(6) 127, 50.0 x 1.88"),
            (&[PROBING, UNSURE, |it| it.limit = 1], 84.0, 1.75, "Cruising(6) 127, 50.0 x 1.88"),
            (&[PROBING], 84.0, 1.25, "Probing(1) 53, 58.6 x 1.25"),
            (
                &[PROBING, |it| it.phase = Phase::Probing(1)],
                400.0,
                1.25,
                "Probing(2) 185, 185.0 x 1.25",
            ),
            (&[PROBING, HIGH], 105.0, 2.2, "Cruising(6) 155, 50.0 x 2.30"),
            (&[PROBING, HIGH], 110.0, 2.2, "Probing(1) 69, 50.0 x 2.30"),
            (&[PROBING], 95.0, 1.9, "Cruising(6) 132, 50.0 x 1.95"),
            (
                &[PROBING, |it| (it.shallow_probes, it.limit) = (2, 2)],
                84.0,
                1.75,
                "Probing(1) 53, 49.0 x 1.88",
            ),
            (
                &[PROBING, |it| (it.shallow_probes, it.limit) = (1, 2)],
                84.0,
                1.75,
                "Cruising(6) 127, 50.0 x 1.88",
            ),
            (
                &[PROBING, |it| (it.shallow_probes, it.limit) = (2, 3)],
                84.0,
                1.75,
                "Cruising(6) 127, 50.0 x 1.88",
            ),
        ],
    );
}

#[test]
fn after_a_calm_second_the_limit_goes_and_the_baselines_take_in_a_floor_that_is_sure() {
    for (is_floor_sure, slowdown, baseline) in
        [(true, 1.5, 1.5e5), (true, 3.0, 2e5), (false, 3.0, 1e5)]
    {
        let mut it = cruising(&[KNOWN, |it| it.flights.young = 20]);
        (it.demand.calm, it.is_floor_sure) = (Micros::SECOND, is_floor_sure);
        it.round.answer(6.0, 6.0);
        it.end_round(point(20.0, slowdown), false, Micros::ZERO);
        assert_eq!((it.limit(), it.is_proven, it.demand.calm), (u64::MAX, false, Micros::ZERO));
        assert_eq!(
            [it.latency(), it.healthy_work, it.cleared],
            [baseline, 6.0 * baseline / 1e5, 30.0]
        );
    }
}

#[test]
fn a_request_that_can_wait_no_longer_doubles_a_limit_that_may_be_needless_once_in_a_round() {
    const BUSY: Setup = |it| it.flights.young = 150;
    let rows: [(&[Setup], &str); 11] = [
        (&[], "Cruising(3) 135, 50.0 x 2.00"),
        (&[UNPROVEN], "Cruising(0) 270?, 50.0 x 2.00"),
        (&[UNPROVEN, BUSY], "Cruising(0) 300?, 50.0 x 2.00"),
        (&[UNPROVEN, |it| it.round.answer(8.0, 8.0 * 3.5)], "Cruising(0) 270?, 50.0 x 2.00"),
        // The round already shows a queue, if it has enough answers.
        (&[UNPROVEN, |it| it.round.answer(8.0, 8.0 * 3.7)], "Cruising(3) 135?, 50.0 x 2.00"),
        (&[UNPROVEN, |it| it.round.answer(7.0, 7.0 * 3.7)], "Cruising(0) 270?, 50.0 x 2.00"),
        (&[TESTING], "Cruising(0) 270?, 50.0 x 8.00"),
        (&[TESTING, KNOWN], "Cruising(0) 800?, 50.0 x 8.00"),
        (&[TESTING, KNOWN, SWAMPED, |it| it.healthy_work = 42.0], "Cruising(0) 800?, 50.0 x 8.00"),
        // A swamped service that is busier than it was is overloaded.
        (&[TESTING, KNOWN, SWAMPED, |it| it.healthy_work = 41.0], "Testing 135, 50.0 x 2.00"),
        (
            &[TESTING, KNOWN, SWAMPED, |it| (it.healthy_work, it.arrivals) = (50.0, [3.3, 2.0])],
            "Testing 135, 50.0 x 2.00",
        ),
    ];
    for (row, (setups, expected)) in rows.into_iter().enumerate() {
        let mut capacity = cruising(setups);
        (0..2).for_each(|_| capacity.hurry(Micros::ZERO));
        assert_eq!(shown(&capacity), expected, "row {row}");
    }
    let mut capacity = cruising(&[UNPROVEN]);
    capacity.hurry(Micros::ZERO);
    capacity.end_round(point(100.0, 2.0), false, Micros::ZERO);
    capacity.hurry(Micros::ZERO);
    assert_eq!(capacity.limit(), 540);
}

#[test]
fn the_first_test_cuts_deep_only_in_a_surge() {
    const STEADY: Setup = |it| (it.healthy_work, it.arrivals) = (100.0, [3.1, 2.0]);
    for (setups, limit) in [
        (&[STEADY][..], 135),
        (&[STEADY, UNPROVEN], 300),
        (&[STEADY, UNPROVEN, KNOWN], 300),
        (&[STEADY, UNPROVEN, KNOWN, |it| it.healthy_work = 125.0], 250),
    ] {
        let mut capacity = cruising(setups);
        capacity.entered_at = 500.0;
        assert_eq!(capacity.test_limit().round() as u64, limit);
    }
}

#[test]
fn a_new_limit_is_measured_once_it_has_taken_effect() {
    let settling = |milliseconds: u64| Stage::SettlingUntil(Micros(1000 * milliseconds));
    for (limit, stage) in [
        (120.0, Stage::Measuring),
        (119.0, Stage::Draining),
        (216.0, settling(1400)),
        (999.0, settling(1500)),
    ] {
        let mut capacity = cruising(&[KNOWN]);
        capacity.enter(Phase::Cruising(0), limit, Micros::SECOND);
        assert_eq!(capacity.step, stage, "{limit}");
    }
    for (limit, until) in [(100, 1200), (400, 1500)] {
        let mut capacity = cruising(&[KNOWN]);
        (capacity.step, capacity.limit) = (Stage::Draining, limit);
        capacity.advance(true, Micros::SECOND);
        assert_eq!(capacity.step, settling(until));
    }
}

#[test]
fn a_round_ends_once_it_is_exact_or_has_lasted_long_enough() {
    // Each answer has a baseline of `baseline` ms, and takes that `times` in turn.
    for (is_proven, baseline, answers, times, lasted, ends) in [
        (true, 1, 16, [1.0, 1.0], 40, true),
        (true, 1, 16, [1.0, 1.0], 39, false),
        (true, 30, 16, [2.0, 2.0], 59, false),
        (true, 1, 14, [1.0, 1.0], 299, false),
        (true, 1, 16, [1.0, 3.0], 299, false),
        (true, 1, 16, [1.0, 3.0], 300, true),
        (false, 1, 16, [1.0, 3.0], 120, true),
        (false, 50, 16, [1.0, 3.0], 199, false),
        (true, 1, 2, [1.0, 1.0], 999, false),
    ] {
        let (mut capacity, baseline) = (cruising(&[]), 1000.0 * f64::from(baseline));
        capacity.is_proven = is_proven;
        capacity.routes.observe(0, baseline, true, Micros::ZERO);
        (0..answers).for_each(|n| capacity.round.answer(baseline, baseline * times[n % 2]));
        capacity.round.pass_time(0, Micros(1000 * lasted));
        capacity.advance(true, Micros(1000 * lasted));
        assert_eq!(capacity.round.answers == 0, ends, "{baseline} {answers} {times:?} {lasted}");
    }
}

#[test]
fn requests_stop_counting_after_two_generations_unless_long_ones_are_being_answered() {
    for (took, counted) in [(Micros(900_000), 0), (Micros(1_100_000), 1)] {
        let (mut capacity, start) = (Capacity::default(), Micros::from_seconds(10));
        capacity.arrive(start);
        let [ended, _hanging] =
            [(); 2].map(|()| capacity.seat(Arrival::default(), start + STALL - Micros(1)));
        capacity.arrive(start + STALL);
        capacity.finish(ended, Ending::Wasted, start + STALL + took, Mode::Queueing);
        capacity.arrive(start + STALL + STALL);
        assert_eq!(capacity.in_flight(), counted);
    }
}

#[test]
fn a_baseline_leaves_out_the_wait_for_the_processor_and_the_slowdown_under_load() {
    let rows: [(&[Setup], f64); 3] = [
        (&[|it| it.phase = Phase::Open], 700.0),
        (&[], 400.0),
        (&[|it| it.round.answer(8.0, 32.0)], 250.0),
    ];
    for (setups, baseline) in rows {
        let mut capacity = cruising(setups);
        let seat = capacity.seat(Arrival::default(), Micros::ZERO);
        capacity.finish(seat, Ending::Served(Micros(300)), Micros(1000), Mode::Queueing);
        assert_eq!([capacity.weight(Arrival::default()), capacity.round.waited], [baseline, 300.0]);
    }
    assert_eq!(cruising(&[KNOWN]).latency(), 2e5);
}

#[test]
fn a_queue_is_suspected_when_a_crowd_is_slow_and_looks_queued() {
    // The round's work is 10, and the usual work 12, so a crowd is 40 or more.
    for (in_flight, slowdown, looks_queued, cleared, expected) in [
        (40, 1.5, true, 0.0, "Testing 16?, 10.0 x 1.00?"),
        (39, 1.5, true, 50.0, "work 11.9, cleared 0"),
        (40, 1.4, true, 0.0, "work 11.9, cleared 0"),
        (40, 1.5, false, 0.0, "work 11.9, cleared 0"),
        (40, 1.5, true, 50.0, "work 11.9, cleared 50"),
    ] {
        let mut it =
            cruising(&[KNOWN, UNPROVEN, |it| (it.phase, it.arrivals) = (Phase::Open, [1e-4; 2])]);
        (it.flights.young, it.healthy_work, it.cleared, it.round.arrivals) =
            (in_flight, 12.0, cleared, 35);
        it.round.answer(5e5, 5e5 * slowdown);
        it.round.pass_time(in_flight, Micros(50_000));
        it.watch(looks_queued, Micros(50_000));
        assert_eq!(it.arrivals.map(|mean| (1e6 * mean).round()), [400.0, 110.0]);
        let open = || format!("work {:.1}, cleared {}", it.healthy_work, it.cleared);
        assert_eq!(if it.limit() == u64::MAX { open() } else { shown(&it) }, expected);
    }
}

#[test]
fn a_probe_that_loses_work_ends_a_run_of_shallow_ones_and_each_round_starts_afresh() {
    let mut capacity = cruising(&[PROBING, |it| it.shallow_probes = 2]);
    capacity.end_round(point(84.0, 2.0), true, Micros::ZERO);
    assert_eq!(capacity.shallow_probes, 0);
    capacity.end_round(point(84.0, 2.0), true, Micros::SECOND);
    assert_eq!(capacity.round.start, Micros::SECOND);
}

#[test]
fn the_first_test_goes_by_the_answers_that_come_while_it_drains() {
    // Each answer in the round of a tenth of a second is one unit of work.
    for (entered_at, answers, in_flight, expected) in [
        (500.0, 15, 200, ("Testing 135?, 50.0 x 2.00", 50.0)),
        (500.0, 20, 200, ("Testing 27?, 20.0 x 2.00", 50.0)),
        (500.0, 4, 100, ("Testing 135?, 4.0 x 2.00", 4.0)),
        (500.0, 3, 100, ("Testing 135?, 50.0 x 2.00", 50.0)),
        (0.0, 20, 100, ("Testing 135?, 50.0 x 2.00", 50.0)),
    ] {
        let mut it = cruising(&[KNOWN, TESTING, |it| it.step = Stage::Draining]);
        (it.entered_at, it.flights.young) = (entered_at, in_flight);
        (0..answers).for_each(|_| it.round.answer(1e5, 8e5));
        it.round.pass_time(in_flight, Micros(100_000));
        it.advance(false, Micros(100_000));
        let Phase::Testing(before) = it.phase else { panic!("{:?}", it.phase) };
        assert_eq!((&*shown(&it), before.work), expected);
    }
}

#[test]
fn a_service_has_stalled_if_it_answers_none_of_several_requests_that_are_known_to_be_quick() {
    // With a baseline of a second, a generation lasts four, which is too short to tell.
    for (baseline, quick, expected) in [
        (4e5, 8, "Cruising(1) 4, 2.0 x 1.00"),
        (4e5, 7, "Open 135?, 50.0 x 2.00"),
        (1e6, 8, "Open 135?, 50.0 x 2.00"),
    ] {
        let mut it = cruising(&[UNPROVEN, |it| (it.phase, it.healthy_work) = (Phase::Open, 2.0)]);
        let (start, span) = (Micros::from_seconds(10), STALL.max(Micros(4 * baseline as u64)));
        it.routes.observe(0, baseline, true, Micros::ZERO);
        it.arrive(start);
        assert_eq!(it.flights.next_generation, start + span);
        for n in 0..20 {
            it.seat(
                Arrival { route: (n >= quick).into(), priority: crate::Priority::Low, key: 0 },
                start + Micros::SECOND,
            );
        }
        it.arrive(start + span);
        assert_eq!(shown(&it), expected);
    }
}

#[test]
fn in_shadow_mode_a_round_needs_enough_answers_and_time() {
    for (answers, milliseconds, ends) in [(48, 200, true), (47, 200, false), (48, 199, false)] {
        let mut capacity = cruising(&[KNOWN]);
        capacity.round.answers = answers;
        capacity.round.pass_time(0, Micros(1000 * milliseconds));
        capacity.observe_in_shadow(Micros(1000 * milliseconds));
        assert_eq!(capacity.limit() == u64::MAX, ends);
    }
}

#[test]
fn the_limit_goes_when_a_round_has_lasted_a_generation_with_nobody_queueing() {
    for (queued, seconds, is_lifted) in [(0, 3, true), (0, 1, false), (1, 3, false)] {
        let mut capacity = cruising(&[]);
        capacity.round.queued = queued;
        capacity.arrive(Micros::from_seconds(seconds));
        assert_eq!(capacity.limit() == u64::MAX, is_lifted);
    }
}
