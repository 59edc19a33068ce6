//! Loads and changes that look like overload, and are none.

use crate::model::{Flow, Spread, flow};
use crate::{SHAPES, Shape, for_all, for_each, sheds_nothing};

#[test]
fn nothing_is_shed_at_seven_tenths_of_the_capacity() {
    for_all(|shape, model| sheds_nothing(&model.run(120.0, &shape.load(0.7))));
}

#[test]
fn a_service_that_is_only_slower_or_busier_is_healthy() {
    for_all(|shape, model| {
        model.connections = usize::MAX;
        let rate = shape.capacity();
        let stretches = [(1.0, 1.0), (1.0, 3.0), (4.0, 3.0), (1.0, 0.5)];
        stretches.into_iter().try_for_each(|(busier, slower)| {
            sheds_nothing(&model.run(6.0, &[flow(busier * rate, slower * shape.1)]))
                .map_err(|error| format!("{busier} {slower}: {error}"))
        })?;
        // Ten times slower at a stroke looks like overload for a moment.
        model.run(shape.settling(), &[flow(rate, 5.0 * shape.1)]);
        sheds_nothing(&model.run(6.0, &[flow(rate, 5.0 * shape.1)]))
    });
}

#[test]
fn slow_requests_that_join_quick_ones_are_no_overload() {
    let shapes = [
        Shape(usize::MAX, 2.0, Spread::LogNormal(0.3)),
        Shape(usize::MAX, 4.0, Spread::LogNormal(0.8)),
        Shape(usize::MAX, 5.0, Spread::Narrow),
    ];
    for (route, beside) in [(0, 200.0), (1, 200.0), (1, 0.001)] {
        for_each(&shapes, |shape, model| {
            model.run(10.0, &[flow(200.0, 0.01)]);
            let flows = [flow(beside, 0.01), Flow { route, ..flow(30.0, shape.1) }];
            sheds_nothing(&model.run(120.0, &flows))
                .map_err(|error| format!("route {route} beside {beside}: {error}"))
        });
    }
}

#[test]
fn a_start_with_a_long_tail_is_no_overload() {
    let shapes = [(0.06, 1.5), (0.08, 1.0), (1.4, 0.8), (6.0, 0.7)]
        .map(|(time, sigma)| Shape(usize::MAX, time, Spread::LogNormal(sigma)));
    for_each(&shapes, |shape, model| {
        sheds_nothing(
            &model.run(15f64.max(20.0 * shape.1), &[flow(120.0 / shape.1.sqrt(), shape.1)]),
        )
    });
}

#[test]
fn a_burst_that_the_queue_can_hold_is_not_shed() {
    for_each(&SHAPES[..2], |shape, model| {
        model.run(5.0, &shape.load(0.2));
        sheds_nothing(
            &[model.run(0.2, &shape.load(3.0)), model.run(5.0, &shape.load(0.2))].concat(),
        )
    });
}

#[test]
fn a_burst_that_passes_is_not_shed() {
    for_all(|shape, model| {
        model.run(5.0, &shape.load(0.6));
        let burst = model.run(0.001, &shape.load(120.0));
        sheds_nothing(&[burst, model.run(5.0, &shape.load(0.6))].concat())
    });
}
