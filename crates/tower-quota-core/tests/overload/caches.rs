//! A route that answers some requests from a cache, and needs a pool for the others.

use crate::model::{Flow, Spread};
use crate::{Shape, for_cases, require, sheds_nothing};

const POOLS: [Shape; 3] = [
    Shape(8, 0.2, Spread::Narrow),
    Shape(8, 0.1, Spread::LogNormal(0.3)),
    Shape(32, 0.05, Spread::Exponential),
];

/// Misses at `load` times the capacity, and `hits` hits for each.
fn cached(shape: Shape, load: f64, hits: f64, patience: Option<f64>) -> [Flow; 2] {
    let misses = Flow { callers: 20, patience, ..shape.load(load)[0] };
    let (per_second, seconds) = (hits * misses.per_second, shape.1 / 100.0);
    [misses, Flow { per_second, seconds, is_direct: true, ..misses }]
}

#[test]
fn hits_do_not_hide_that_the_misses_overload_the_service() {
    // The calm time before and the callers' patience, in handler times, and the hits for each miss.
    let cases = [0.0, 100.0].map(|calm| {
        [(Some(5.0), 1.0), (Some(5.0), 3.0), (Some(5.0), 9.0), (None, 3.0)]
            .map(|(patience, hits)| (calm, patience, hits))
    });
    for_cases(&POOLS, cases.as_flattened(), |shape, (calm, patience, hits), model| {
        let time = shape.1;
        model.run(calm * time, &cached(shape, 0.5, hits, None));
        let flows = cached(shape, 3.0, hits, patience.map(|times| times * time));
        model.run(25.0 * time, &flows);
        let deadline = patience.unwrap_or(10.0) * time;
        for span in [100.0, 200.0] {
            let misses = &model.follow(span * time, deadline, &flows)[0];
            let goodput = misses.answered_within(deadline) / (span * time) / shape.capacity();
            require(goodput >= 0.8, format!("goodput {goodput:.2} over {span} handler times"))?;
        }
        Ok(())
    });
}

#[test]
fn a_changing_share_of_hits_is_no_overload() {
    for_cases(&POOLS, &[[3.0, 0.0, 20.0], [0.0, 9.0, 1.0]], |shape, shares, model| {
        shares.into_iter().try_for_each(|hits| {
            sheds_nothing(&model.run(100.0 * shape.1, &cached(shape, 0.6, hits, None)))
        })
    });
}
