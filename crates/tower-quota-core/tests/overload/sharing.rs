//! Routes, priorities and callers that share one service.

use tower_quota_core::Priority;

use crate::model::{Flow, Spread, flow};
use crate::{SHAPES, Shape, for_each, require, sheds_nothing};

#[test]
fn one_route_that_queues_is_noticed_beside_others_that_do_not() {
    for_each(&SHAPES[..2], |shape, model| {
        let other = Flow { route: 1, key: Some(1), is_direct: true, ..shape.load(0.3)[0] };
        model.run(5.0, &[shape.load(0.5)[0], other]);
        model.run(5.0, &[shape.load(3.0)[0], other]);
        let p99 = model.run(10.0, &[shape.load(3.0)[0], other])[0].p99();
        require(p99 < 6.0 * shape.unloaded_p99(), format!("p99 {p99}"))
    });
}

#[test]
fn a_cache_that_starts_to_miss_is_overload_although_its_hits_stay_quick() {
    for_each(&SHAPES[..2], |shape, model| {
        let hits = Flow { is_direct: true, ..flow(3.0 * shape.capacity(), shape.1 / 10.0) };
        model.run(5.0, &[hits, shape.load(0.05)[0]]);
        model.run(5.0, &[hits, shape.load(3.0)[0]]);
        let misses = model.run(10.0, &[hits, shape.load(3.0)[0]]).remove(1);
        let goodput = misses.times.len() as f64 / 10.0 / shape.capacity();
        require(
            goodput > 0.85 && misses.p99() < 10.0 * shape.unloaded_p99(),
            format!("{goodput}, p99 {}", misses.p99()),
        )
    });
}

#[test]
fn quick_requests_do_not_sink_the_limit() {
    for_each(&SHAPES[..3], |shape, model| {
        let health = Flow {
            route: 9,
            key: Some(9),
            is_direct: true,
            ..flow(2.0 * shape.capacity(), 0.000_05)
        };
        // A few of the ordinary kind are lucky, as with a cache.
        let lucky = Flow { is_direct: true, ..flow(0.02 * shape.capacity(), 0.000_05) };
        sheds_nothing(&model.run(20.0, &[shape.load(0.7)[0], health, lucky]))?;
        let flows = [shape.load(3.0)[0], health, lucky];
        model.run(shape.settling(), &flows);
        let tallies = model.run(10.0, &flows);
        let goodput = tallies[0].times.len() as f64 / 10.0 / shape.capacity();
        require(
            goodput > 0.9 && tallies[1].served() > 0.99,
            format!("{goodput}, {}", tallies[1].served()),
        )
    });
}

#[test]
fn routes_from_ten_milliseconds_to_two_seconds_share_a_service() {
    for_each(&[Shape(50, 1.0, Spread::Narrow), Shape(50, 1.0, Spread::Exponential)], |_, model| {
        let times = [0.01, 0.2, 2.0];
        let mix = |load: f64| {
            [0, 1, 2].map(|route| Flow {
                route: route as u64,
                ..flow(load * 50.0 / 3.0 / times[route], times[route])
            })
        };
        sheds_nothing(&model.run(60.0, &mix(0.6)))?;
        model.run(10.0, &mix(3.0));
        let tallies = model.run(60.0, &mix(3.0));
        let busy = tallies
            .iter()
            .zip(times)
            .map(|(tally, time)| (tally.sent - tally.shed) as f64 * time)
            .sum::<f64>()
            / 60.0
            / 50.0;
        require(
            busy > 0.85 && tallies[0].p99() < 1.0,
            format!("{busy} busy, p99 {}", tallies[0].p99()),
        )?;
        model.run(10.0, &mix(0.6));
        sheds_nothing(&model.run(30.0, &mix(0.6)))
    });
}

#[test]
fn lower_priorities_go_first_and_callers_share_what_is_left() {
    for_each(&SHAPES[..2], |shape, model| {
        let part = |share: f64, priority, key| Flow { priority, key, ..shape.load(share)[0] };
        let flows = [
            part(0.2, Priority::Critical, Some(0)),
            part(0.2, Priority::High, None),
            part(2.0, Priority::Normal, Some(1)),
            part(0.6, Priority::Normal, Some(2)),
            part(1.0, Priority::Low, Some(3)),
        ];
        model.run(5.0, &shape.load(0.5));
        model.run(3.0, &flows);
        let shares: Vec<_> = model
            .run(10.0, &flows)
            .iter()
            .map(|tally| tally.times.len() as f64 / 10.0 / shape.capacity())
            .collect();
        let is_fair = shares
            .iter()
            .zip([0.2, 0.2, 0.3, 0.3, 0.0])
            .all(|(share, due)| (share - due).abs() < 0.05);
        require(is_fair, format!("{shares:.2?}"))
    });
}

#[test]
fn a_crowd_of_new_callers_is_no_reason_for_a_long_queue() {
    for_each(&SHAPES[..2], |shape, model| {
        let crowd = [Flow { key: None, ..shape.load(5.0)[0] }];
        model.run(5.0, &shape.load(0.5));
        model.run(3.0, &crowd);
        shape.copes(model, &crowd).map(drop)
    });
}
