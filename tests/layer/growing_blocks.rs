//! `block_for` with a list. What every store does with it is in the conformance tests.

use std::time::Duration;

use tower_quota::{Limit, Policies, Policy};
use tower_quota_tests::api::{Api, get, one};

const GROWING: &str = "limit = '1/s'; block_for = ['1min', '10min', '1day']";

/// Goes past the limit and sits out the block. Returns its length.
fn offend(api: &Api) -> u64 {
    assert_eq!(api.status(&get("/")), 200);
    let wait = api.send(&get("/")).retry_after();
    api.advance(wait as f64);
    wait
}

#[test]
fn the_last_block_repeats_and_offences_are_forgotten_a_day_after_it() {
    let api = Api::new(&one(GROWING));
    assert_eq!([(); 4].map(|()| offend(&api)), [60, 600, 86_400, 86_400]);
    api.advance(86_399.0);
    assert_eq!(offend(&api), 86_400);
    api.advance(86_400.0);
    assert_eq!(offend(&api), 60);
}

#[test]
fn a_sweep_keeps_an_offender_until_it_is_forgotten() {
    let api = Api::new(&one(&format!("{GROWING}; forget_after = '1h'")));
    offend(&api);
    let keys_after = |seconds| {
        api.advance(seconds);
        api.admitted(&get("/").from("192.0.2.2"), 20);
        api.store.keys()
    };
    assert_eq!([keys_after(3500.0), keys_after(100.0)], [2, 1]);
}

#[test]
fn a_flood_of_new_callers_evicts_no_offences() {
    let file = one("limit = '5/min'; block_for = ['2min', '1h']");
    let api = Api::new(&format!("store.max_keys = 50\n{file}"));
    api.admitted(&get("/"), 6);
    api.advance(120.0);
    assert_eq!(api.status(&get("/")), 200);
    for host in 0..2000 {
        api.admitted(&get("/").from(&format!("10.0.{}.{}", host / 250, host % 250)), 3);
    }
    assert_eq!((api.admitted(&get("/"), 4), api.send(&get("/")).retry_after()), (4, 3600));
}

#[test]
fn a_reload_keeps_the_offences_and_applies_the_new_lengths() {
    let api = Api::new(&one(GROWING));
    offend(&api);
    api.reload(&one("limit = '1/s'; block_for = ['2min', '20min']"));
    assert_eq!(offend(&api), 1200);
    api.reload(&one("limit = '1/s'; block_for = ['3min']"));
    assert_eq!([offend(&api), offend(&api)], [180, 180]);
}

#[test]
fn the_builder_gives_what_the_file_does() {
    let [minute, hour] = [60, 3600].map(Duration::from_secs);
    let policy = Policy::new("p", Limit::per_second(1).unwrap()).growing_blocks([minute, hour]);
    for (built, settings) in [
        (policy.clone().forget_after(hour), "block_for = ['1min', '1h']; forget_after = '1h'"),
        (policy.block_for(hour), "block_for = '1h'"),
    ] {
        let read: Policies = one(&format!("limit = '1/s'; {settings}")).parse().unwrap();
        assert_eq!(Policies::builder().policy(built).build().unwrap(), read);
    }
}

#[test]
fn a_list_that_cannot_work_fails_the_load() {
    let many = format!("block_for = {:?}", ["1s"; 33]);
    for (settings, words) in [
        ("block_for = []", "`block_for`: the list is empty"),
        ("block_for = ['1min', 5]", "the span needs a unit"),
        ("block_for = ['0s', '1h']", "a block of no length"),
        ("block_for = ['1h', '1min']", "shorter than the one before"),
        ("block_for = ['1h', '400d']", "the most is 366 days"),
        (&many, "at most 32"),
        ("forget_after = '1h'", "`forget_after`: only blocks that grow"),
        ("block_for = '1h'; forget_after = '1h'", "`forget_after`: only blocks that grow"),
        ("block_for = ['1s', '2s']; forget_after = '0s'", "write more than 0"),
    ] {
        let error = one(&format!("limit = '1/s'; {settings}")).parse::<Policies>().unwrap_err();
        assert!(error.to_string().contains(words), "{settings}: {error}");
    }
}
