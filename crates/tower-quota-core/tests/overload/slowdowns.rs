//! A service, or one route of it, that becomes slow or hangs.

use crate::model::{Flow, Model, Spread, Tally, flow};
use crate::{SHAPES, Shape, for_cases, require};

fn loses_at_most(share: f64, tally: &Tally) -> Result<(), String> {
    require(tally.served() >= 1.0 - share, format!("{} of {} shed", tally.shed, tally.sent))
}

#[test]
fn a_service_with_room_that_becomes_far_slower_loses_hardly_a_request() {
    let spreads =
        [Spread::Narrow, Spread::LogNormal(0.3), Spread::LogNormal(1.0), Spread::Exponential];
    let shapes =
        spreads.map(|spread| [0.005, 0.02, 0.1].map(|time| Shape(usize::MAX, time, spread)));
    // Requests a second, the new time, the seconds that the change takes, and the callers' patience.
    let cases = [
        (300.0, 0.5, 0.0, None),
        (300.0, 0.5, 0.0, Some(1.0)),
        (300.0, 0.5, 2.0, None),
        (60.0, 0.5, 0.0, None),
        (1500.0, 0.25, 0.0, Some(2.0)),
        (300.0, 1.5, 0.0, None),
    ];
    for_cases(shapes.as_flattened(), &cases, |shape, (rate, slow, ramp, patience), model| {
        let load = |time| [Flow { callers: 20, patience, ..flow(rate, time) }];
        model.run(10.0, &load(shape.1));
        let step = |step| {
            model.run(ramp / 20.0, &load(shape.1 + (slow - shape.1) * f64::from(step) / 20.0))
        };
        let changing: Vec<_> = (0..20).flat_map(step).collect();
        loses_at_most(
            0.02,
            &Tally::all(&[changing, model.follow(5.0, 1.0, &load(slow))].concat()),
        )?;
        loses_at_most(0.0, &Tally::all(&model.run(10.0, &load(slow))))
    });
}

#[test]
fn shedding_ends_with_a_hang() {
    // Its seconds, the callers' patience, and whether the requests that it has caught never end.
    let cases = [
        (5.0, None, false),
        (5.0, Some(1.0), false),
        (5.0, None, true),
        (5.0, Some(3.0), true),
        (2.5, None, false),
        (20.0, Some(10.0), false),
    ];
    for_cases(
        &[SHAPES[0], SHAPES[1], SHAPES[6], SHAPES[7], Shape(400, 0.02, Spread::Narrow)],
        &cases,
        |shape, (seconds, patience, is_lost), model| {
            // With no bound on the backlog that a hang leaves, a small pool is overloaded long after it.
            let load =
                Flow { callers: 20, patience, ..flow(shape.capacity().min(1000.0) * 0.3, shape.1) };
            model.run(10.0, &[load]);
            model.hang(if is_lost { 0.0 } else { seconds });
            model.run(
                seconds,
                &[if is_lost { Flow { is_direct: true, seconds: 1e9, ..load } } else { load }],
            );
            loses_at_most(0.15, &Tally::all(&model.follow(2.0, 1.0, &[load])))?;
            loses_at_most(0.0, &Tally::all(&model.run(10.0, &[load])))
        },
    );
}

#[test]
fn one_slow_route_gets_no_healthy_route_shed() {
    let shapes = [Spread::Narrow, Spread::Exponential]
        .map(|spread| [8, usize::MAX].map(|pool| Shape(pool, 0.02, spread)));
    // The slow route's requests a second and time, before and after; and the callers' patience.
    let cases = [
        ([(100.0, 0.02), (100.0, 0.5)], None),
        ([(100.0, 0.02), (100.0, 0.5)], Some(2.0)),
        ([(100.0, 0.02), (100.0, 3.0)], None),
        ([(100.0, 0.02), (100.0, 1e9)], Some(1.0)),
        ([(8.0, 0.5), (60.0, 0.5)], None),
        ([(200.0, 0.02), (1200.0, 0.02)], None),
        ([(0.001, 0.2), (120.0, 0.2)], Some(1.0)),
    ];
    for_cases(shapes.as_flattened(), &cases, |shape, (loads, patience), model| {
        let healthy =
            Flow { route: 1, is_direct: true, callers: 20, patience, ..flow(200.0, shape.1) };
        let [before, after] =
            loads.map(|(rate, time)| [healthy, Flow { callers: 20, patience, ..flow(rate, time) }]);
        model.run(10.0, &before);
        for seconds in [5.0, 30.0] {
            let tally = &model.follow(seconds, 1.0, &after)[0];
            loses_at_most(0.02, tally)?;
            require(
                tally.answered_within(0.3) > 0.95 * tally.sent as f64,
                format!("p99 {}", tally.p99()),
            )?;
        }
        Ok(())
    });
}

#[test]
fn a_slowdown_is_no_overload_soon_after_the_start_or_while_traffic_rises() {
    let spreads = [Spread::Narrow, Spread::LogNormal(0.3), Spread::Exponential];
    let shapes = spreads.map(|spread| [0.02, 0.1].map(|time| Shape(usize::MAX, time, spread)));
    // The seconds since the start, and the requests a second before and after.
    let cases = [
        (1.0, 300.0, 300.0),
        (2.0, 300.0, 300.0),
        (4.0, 300.0, 300.0),
        (30.0, 200.0, 320.0),
        (30.0, 200.0, 600.0),
    ];
    for_cases(shapes.as_flattened(), &cases, |shape, (age, before, after), model| {
        model.run(age, &[Flow { callers: 20, ..flow(before, shape.1) }]);
        let slow = [Flow { callers: 20, ..flow(after, 0.5) }];
        loses_at_most(0.02, &model.follow(5.0, 1.0, &slow)[0])
    });
}

/// Before and during an overload: a route that slows down, and one that meets a surge.
const OVERLOADS: [[(f64, f64); 2]; 2] =
    [[(100.0, 0.02), (100.0, 0.4)], [(20.0, 0.2), (120.0, 0.2)]];

/// Overloads a route for six seconds, and returns its flow.
fn overload(loads: [(f64, f64); 2], model: &mut Model) -> Flow {
    let [before, during] =
        loads.map(|(rate, time)| Flow { callers: 20, patience: Some(2.0), ..flow(rate, time) });
    model.run(10.0, &[before]);
    model.run(6.0, &[during]);
    during
}

#[test]
fn a_healthy_route_that_is_first_called_under_a_limit_is_soon_let_through() {
    let shapes = [Spread::Narrow, Spread::LogNormal(0.3)]
        .map(|spread| [0.002, 0.02, 0.1].map(|time| Shape(8, time, spread)));
    for_cases(shapes.as_flattened(), &OVERLOADS, |shape, loads, model| {
        let healthy = Flow { route: 1, is_direct: true, callers: 20, ..flow(50.0, shape.1) };
        let flows = [healthy, overload(loads, model)];
        model.run(4.0, &flows);
        loses_at_most(0.02, &model.follow(30.0, 1.0, &flows)[0])
    });
}

#[test]
fn a_new_route_that_needs_what_is_overloaded_is_held_back_too() {
    let shapes = [0.02, 0.1, 0.4].map(|time| Shape(8, time, Spread::Narrow));
    for_cases(&shapes, &OVERLOADS, |shape, loads, model| {
        let new = Flow { route: 1, callers: 20, patience: Some(2.0), ..shape.load(2.0)[0] };
        let flows = [new, overload(loads, model)];
        model.run(10.0, &flows);
        let tallies = model.follow(30.0, 2.0, &flows);
        let work = |index: usize| tallies[index].answered_within(1.5) * flows[index].seconds;
        let busy = (work(0) + work(1)) / 30.0 / 8.0;
        require(busy > 0.8, format!("{busy:.2} busy"))
    });
}
