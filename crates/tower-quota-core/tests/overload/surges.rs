//! Finding the capacity under overload, following it, and lifting the limit afterwards.

use tower_quota_core::Priority;

use crate::model::{Flow, Spread, Tally, flow};
use crate::{SHAPES, Shape, for_all, for_cases, for_each, require, sheds_nothing};

fn surge(times: f64, is_processor: bool) {
    for_all(|shape, model| {
        model.is_processor = is_processor;
        model.run(5.0, &shape.load(0.5));
        let part = |share: f64| shape.load(share)[0];
        let flows = [
            Flow { priority: Priority::Critical, route: 1, ..part(0.1) },
            Flow { key: Some(1), ..part(0.1) },
            part(times - 0.2),
        ];
        model.run(shape.settling(), &flows);
        let tallies = shape.copes(model, &flows)?;
        let served = [tallies[0].served(), tallies[1].served()];
        require(
            served.iter().all(|&served| served >= 0.99),
            format!("critical and quiet: {served:?}"),
        )?;
        model.run(3.0, &shape.load(0.7));
        sheds_nothing(&model.run(10.0, &shape.load(0.7)))
    });
}

#[test]
fn a_threefold_surge_and_its_end_are_each_met_within_three_seconds() {
    surge(3.0, false);
}

#[test]
fn so_is_a_tenfold_surge() {
    surge(10.0, false);
}

#[test]
fn so_is_a_surge_on_the_processor() {
    surge(10.0, true);
}

#[test]
fn a_start_under_overload_finds_the_capacity() {
    for_all(|shape, model| {
        model.run(shape.settling(), &shape.load(3.0));
        shape.copes(model, &shape.load(3.0)).map(drop)
    });
}

#[test]
fn a_service_that_slows_down_and_recovers_is_followed() {
    for_all(|shape, model| {
        let (fast, rate) = (Shape(shape.0, shape.1 / 4.0, shape.2), 2.5 * shape.capacity());
        model.run(5.0, &[flow(rate, fast.1)]);
        model.run(shape.settling(), &[flow(rate, shape.1)]);
        shape.copes(model, &[flow(rate, shape.1)])?;
        model.run(3.0, &[flow(rate, fast.1)]);
        sheds_nothing(&model.run(5.0, &[flow(rate, fast.1)]))
    });
}

#[test]
fn changes_of_speed_and_size_under_overload_are_followed() {
    for_each(&SHAPES[..2], |shape, model| {
        model.run(5.0, &shape.load(0.5));
        for (connections, slower) in [(8, 1.0), (8, 3.0), (8, 1.0), (32, 2.0), (4, 1.0), (8, 1.0)] {
            let now = Shape(connections, shape.1 * slower, shape.2);
            model.connections = connections;
            let load = [flow(5.0 * shape.capacity(), now.1)];
            model.run(3.0, &load);
            now.copes(model, &load).map_err(|error| format!("{now:?}: {error}"))?;
        }
        Ok(())
    });
}

#[test]
fn the_limit_does_not_drift_in_an_hour_of_overload() {
    for_each(&[Shape(8, 0.05, Spread::Exponential)], |shape, model| {
        model.run(5.0, &shape.load(0.5));
        for _ in 0..6 {
            let all = Tally::all(&model.run(600.0, &shape.load(2.0)));
            let goodput = all.times.len() as f64 / 600.0 / shape.capacity();
            require(
                goodput > 0.9 && all.p99() < 3.0 * shape.unloaded_p99(),
                format!("{goodput} {}", all.p99()),
            )?;
        }
        Ok(())
    });
}

#[test]
fn an_overload_that_creeps_up_is_noticed() {
    for_all(|shape, model| {
        (70..=150)
            .for_each(|percent| drop(model.run(1.0, &shape.load(f64::from(percent) / 100.0))));
        shape.copes(model, &shape.load(1.5)).map(drop)
    });
}

#[test]
fn a_service_that_thrashes_is_kept_near_its_peak() {
    for_each(&SHAPES[..2], |shape, model| {
        model.thrashing = 0.01;
        model.run(5.0, &shape.load(0.5));
        model.run(3.0, &shape.load(3.0));
        shape.copes(model, &shape.load(3.0)).map(drop)
    });
}

#[test]
fn a_service_that_shares_its_time_among_all_requests_is_overloaded_without_a_queue() {
    // The load before, and how many times as many requests come, each how many times as slow.
    let cases = [(0.0, 3.0, 1.0), (0.5, 3.0, 1.0), (0.5, 0.5, 5.0)];
    for_cases(
        &[SHAPES[0], SHAPES[1], SHAPES[6]],
        &cases,
        |shape, (before, load, slower), model| {
            model.time_slice = shape.1 / 4.0;
            model.run(if before > 0.0 { 5.0 } else { 0.0 }, &shape.load(before));
            let (now, flows) = (
                Shape(shape.0, shape.1 * slower, shape.2),
                [flow(load * shape.capacity(), shape.1 * slower)],
            );
            model.run(4.0 * now.settling(), &flows);
            // Small requests get through first after each change, so the limit is found less exactly than with a queue.
            let all = Tally::all(&model.run(20.0, &flows));
            let (goodput, p99) =
                (all.times.len() as f64 / 20.0 / now.capacity(), all.p99() / now.unloaded_p99());
            require(
                all.served() < 0.5 && goodput > 0.7 && p99 < 16.0,
                format!("goodput {goodput:.2}, p99 {p99:.1} times the unloaded"),
            )
        },
    );
}

#[test]
fn requests_that_hang_do_not_close_the_gate_for_good() {
    for_each(&SHAPES[..2], |shape, model| {
        model.run(5.0, &shape.load(0.5));
        let hanging = Flow { is_direct: true, ..flow(0.5 * shape.capacity(), 1e9) };
        model.run(5.0, &[hanging]);
        let limit = model.gate.limit();
        require(limit.is_some_and(|limit| (6..=10).contains(&limit)), format!("{limit:?}"))?;
        let stalled = Tally::all(&model.run(10.0, &[hanging]));
        require(
            stalled.served() < 0.2,
            format!("{} let into a service that hangs", stalled.served()),
        )?;
        model.run(5.0, &shape.load(0.5));
        sheds_nothing(&model.run(10.0, &shape.load(0.5)))
    });
}

#[test]
fn a_long_idle_time_teaches_nothing() {
    for_each(&SHAPES[..2], |shape, model| {
        model.run(5.0, &shape.load(3.0));
        model.run(3600.0, &shape.load(0.001));
        sheds_nothing(&model.run(5.0, &shape.load(0.7)))?;
        model.run(3.0, &shape.load(10.0));
        shape.copes(model, &shape.load(10.0)).map(drop)
    });
}

#[test]
fn the_limit_is_lifted_when_the_load_stops_at_a_stroke() {
    for_each(&SHAPES[..2], |shape, model| {
        model.run(5.0, &shape.load(0.5));
        model.run(5.0, &shape.load(3.0));
        model.run(60.0, &shape.load(1e-9));
        model.run(0.1, &shape.load(0.3));
        require(model.gate.limit().is_none(), format!("{:?}", model.gate.limit()))
    });
}
