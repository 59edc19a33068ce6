//! The adaptive gate on simulated time: seeded services of many shapes, and the failures that users
//! of other load shedders have reported. `SEEDS=100` tries more.

mod caches;
mod hang_ups;
mod model;
mod queue;
mod slowdowns;

use tower_quota_core::Priority;

use self::model::{Flow, Model, Spread, Tally, flow};

/// A service: its connections, a request's mean time, and how that scatters.
#[derive(Clone, Copy, Debug)]
struct Shape(usize, f64, Spread);

const SHAPES: [Shape; 9] = [
    Shape(8, 0.02, Spread::Narrow),
    Shape(8, 0.01, Spread::Exponential),
    Shape(8, 0.1, Spread::Narrow),
    Shape(1, 0.005, Spread::Narrow),
    Shape(2, 0.01, Spread::Narrow),
    Shape(3, 0.005, Spread::Exponential),
    Shape(32, 0.05, Spread::LogNormal(1.0)),
    Shape(64, 0.04, Spread::Exponential),
    Shape(200, 0.2, Spread::Narrow),
];

impl Shape {
    fn capacity(self) -> f64 {
        self.0 as f64 / self.1
    }

    /// A service gives no sign before its requests end, and then has its own queue to work off.
    fn settling(self) -> f64 {
        3f64.max(60.0 * self.1)
    }

    fn load(self, times_capacity: f64) -> [Flow; 1] {
        [flow(times_capacity * self.capacity(), self.1)]
    }

    fn unloaded_p99(self) -> f64 {
        let mut model = Model::new(0, 1, self.2);
        Tally { times: (0..5000).map(|_| self.1 * model.draw()).collect(), ..Tally::default() }
            .p99()
    }

    /// Checks that ten seconds of overload keep the service busy and quick.
    fn copes(self, model: &mut Model, flows: &[Flow]) -> Result<Vec<Tally>, String> {
        let tallies = model.run(10.0, flows);
        let all = Tally::all(&tallies);
        let (goodput, p99) = (
            (all.sent - all.shed) as f64 / 10.0 / self.capacity(),
            all.p99() / self.unloaded_p99(),
        );
        require(
            goodput >= 0.9 && p99 <= 4.0,
            format!("goodput {goodput:.2}, p99 {p99:.1} times the unloaded"),
        )?;
        Ok(tallies)
    }
}

fn require(holds: bool, otherwise: String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn sheds_nothing(tallies: &[Tally]) -> Result<(), String> {
    let all = Tally::all(tallies);
    require(all.shed == 0, format!("{} of {} shed", all.shed, all.sent))
}

fn for_each(shapes: &[Shape], scenario: impl Fn(Shape, &mut Model) -> Result<(), String>) {
    for_cases(shapes, &[()], |shape, (), model| scenario(shape, model));
}

fn for_cases<C: Copy + std::fmt::Debug>(
    shapes: &[Shape],
    cases: &[C],
    scenario: impl Fn(Shape, C, &mut Model) -> Result<(), String>,
) {
    let seeds = std::env::var("SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    let mut failures = Vec::new();
    for &shape in shapes {
        for &case in cases {
            let run = |seed| {
                Some((seed, scenario(shape, case, &mut Model::new(seed, shape.0, shape.2)).err()?))
            };
            let failed: Vec<_> = (0..seeds).filter_map(run).collect();
            failures.extend(failed.first().map(|first| {
                format!("{shape:?}, {case:?}: {} of {seeds} seeds, such as {first:?}", failed.len())
            }));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn for_all(scenario: impl Fn(Shape, &mut Model) -> Result<(), String>) {
    for_each(&SHAPES, scenario);
}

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
fn nothing_is_shed_at_seven_tenths_of_the_capacity() {
    for_all(|shape, model| sheds_nothing(&model.run(120.0, &shape.load(0.7))));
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

#[test]
fn shadow_mode_reports_the_excess_and_only_that() {
    for_each(&SHAPES[..2], |shape, model| {
        model.gate.is_shadow = true;
        sheds_nothing(&model.run(30.0, &shape.load(0.7)))?;
        model.run(3.0, &shape.load(3.0));
        let served = Tally::all(&model.run(10.0, &shape.load(3.0))).served();
        require((served - 1.0 / 3.0).abs() < 0.05, format!("{served} would be served"))?;
        let limit = model.gate.limit();
        require(limit.is_some_and(|limit| (8..=16).contains(&limit)), format!("{limit:?}"))?;
        model.run(3.0, &shape.load(0.3));
        sheds_nothing(&model.run(5.0, &shape.load(0.3)))?;
        require(model.gate.limit().is_none(), "the limit has stayed".to_owned())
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

#[test]
fn a_queue_behind_a_ceiling_is_shed_before_its_requests_give_up() {
    // Slight overload often looks like none, so its queue comes and goes. A request gives up after a second.
    for (times, longest) in [(1.03, 0.7), (3.0, 0.3)] {
        for_each(&SHAPES[..2], |shape, model| {
            model.gate.ceiling = shape.0 as u64;
            sheds_nothing(&model.run(20.0, &shape.load(0.8)))?;
            model.run(10.0, &shape.load(times));
            let all = Tally::all(&model.run(30.0, &shape.load(times)));
            require(
                all.served() * times > 0.9 && all.p99() < longest,
                format!("{times}: {} served, p99 {}", all.served(), all.p99()),
            )
        });
    }
}
