//! Shadow mode, and a ceiling.

use crate::model::Tally;
use crate::{SHAPES, for_each, require, sheds_nothing};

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
