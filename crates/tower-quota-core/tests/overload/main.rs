//! The adaptive gate on simulated time: seeded services of many shapes, and the failures that users
//! of other load shedders have reported. `SEEDS=100` tries more.

mod caches;
mod hang_ups;
mod healthy;
mod model;
mod queue;
mod settings;
mod sharing;
mod slowdowns;
mod surges;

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
