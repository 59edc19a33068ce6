//! Callers who give up, and a process that starts under overload.

use crate::model::{Flow, Model, Spread, Tally, flow};
use crate::{SHAPES, Shape, for_cases, require, sheds_nothing};

const POOLS: [Shape; 7] = [
    Shape(8, 0.2, Spread::Narrow),
    Shape(8, 0.02, Spread::Narrow),
    Shape(8, 0.1, Spread::Exponential),
    Shape(16, 1.0, Spread::LogNormal(0.5)),
    Shape(32, 0.05, Spread::LogNormal(1.0)),
    Shape(64, 0.04, Spread::Exponential),
    Shape(200, 0.2, Spread::Narrow),
];

/// A load in capacities, a number of callers, and their patience in handler times.
type Callers = (f64, u64, Option<f64>);

const CALLERS: [Callers; 7] = [
    (3.0, 20, None),
    (3.0, 20, Some(5.0)),
    (3.0, 1, Some(5.0)),
    (3.0, 5000, Some(8.0)),
    (3.0, 3, Some(20.0)),
    (1.5, 20, Some(5.0)),
    (10.0, 20, Some(5.0)),
];

/// Checks that from 25 handler times on, four fifths of the capacity are served in good time.
fn soon_copes(
    shape: Shape,
    (load, callers, patience): Callers,
    model: &mut Model,
) -> Result<(), String> {
    let (time, patience) = (shape.1, patience.map(|times| times * shape.1));
    let flows = [Flow { callers, patience, ..shape.load(load)[0] }];
    let deadline = patience.unwrap_or(10.0 * time);
    model.run(25.0 * time, &flows);
    for span in [50.0, 200.0] {
        let tally = Tally::all(&model.follow(span * time, deadline, &flows));
        let goodput = tally.answered_within(deadline) / (span * time) / shape.capacity();
        require(goodput >= 0.8, format!("goodput {goodput:.2} over {span} handler times"))?;
    }
    Ok(())
}

#[test]
fn a_start_under_overload_soon_serves_callers_of_any_patience() {
    for_cases(&POOLS, &CALLERS, soon_copes);
}

#[test]
fn so_does_a_service_that_meets_a_surge() {
    for_cases(&POOLS, &CALLERS[1..], |shape, callers, model| {
        model.run(5f64.max(50.0 * shape.1), &shape.load(0.5));
        soon_copes(shape, callers, model)
    });
}

#[test]
fn callers_who_leave_a_healthy_service_get_nobody_shed() {
    for_cases(&SHAPES, &[0.5, 1.0, 3.0], |shape, patience, model| {
        let leaving =
            Flow { callers: 20, patience: Some(patience * shape.1), ..shape.load(0.3)[0] };
        sheds_nothing(&model.run(30.0, &[leaving, shape.load(0.3)[0]]))
    });
}

#[test]
fn one_callers_hang_ups_get_no_other_shed() {
    // Its requests never end, as when it does not send their bodies. The others' load is in capacities.
    let cases = [
        (0.6, 0.1, 5.0),
        (0.6, 1.0, 5.0),
        (0.6, 10.0, 5.0),
        (0.01, 1.0, 5.0),
        (0.001, 0.3, 5.0),
        (0.6, 1.0, 0.0),
        (0.01, 3.0, 0.0),
    ];
    for_cases(&SHAPES[..3], &cases, |shape, (load, patience, healthy), model| {
        let others = Flow { key: Some(1), callers: 20, ..shape.load(load)[0] };
        let stalling = Flow { is_direct: true, patience: Some(patience), ..flow(500.0, 1e9) };
        model.run(healthy, &[others]);
        sheds_nothing(&model.run(60.0, &[others, stalling])[..1])
    });
}

#[test]
fn one_callers_hang_ups_do_not_prolong_an_overload_for_the_others() {
    for_cases(&SHAPES[..3], &[0.3, 1.0], |shape, patience, model| {
        let others = |load| Flow { key: Some(1), callers: 20, ..shape.load(load)[0] };
        let stalling = Flow { is_direct: true, patience: Some(patience), ..flow(200.0, 1e9) };
        model.run(5.0, &[others(0.5)]);
        model.run(10.0, &[others(3.0), stalling]);
        let goodput = model.follow(10.0, 1.0, &[others(3.0), stalling])[0].answered_within(1.0)
            / 10.0
            / shape.capacity();
        require(goodput > 0.8, format!("goodput {goodput:.2}"))?;
        model.run(3.0, &[others(0.5), stalling]);
        sheds_nothing(&model.run(20.0, &[others(0.5), stalling])[..1])
    });
}

#[test]
fn callers_with_little_more_patience_than_a_request_takes_are_served() {
    let shapes = [POOLS[0], POOLS[1], POOLS[6]];
    let cases = [(0.0, 1.5), (0.0, 1.75), (0.0, 2.0), (0.0, 3.0), (50.0, 1.5), (50.0, 1.75)];
    for_cases(&shapes, &cases, |shape, (calm, patience), model| {
        model.run(calm * shape.1, &shape.load(0.5));
        let flows =
            [Flow { callers: 20, patience: Some(patience * shape.1), ..shape.load(3.0)[0] }];
        model.run(25.0 * shape.1, &flows);
        let answers = model.follow(275.0 * shape.1, patience * shape.1, &flows)[0].times.len();
        let goodput = answers as f64 / (275.0 * shape.1) / shape.capacity();
        require(goodput >= 0.8, format!("goodput {goodput:.2}"))
    });
}
