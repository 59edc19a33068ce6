//! Requests that only charges in flight stand in the way of.

use tower_quota_tests::api::{Api, InFlight, get, one};

fn api(settings: &str) -> Api {
    Api::new(&one(&format!(
        "limit = '5/15min'; count_statuses = 404; block_for = '1h'; {settings}"
    )))
}

fn start(api: &Api, status: u16, count: usize) -> Vec<InFlight> {
    (0..count).map(|_| api.start(&get("/").answered(status))).collect()
}

/// The statuses of all that can be answered while the clock stands still.
fn finish(mut requests: Vec<InFlight>) -> Vec<u16> {
    let mut statuses = Vec::new();
    for _ in 0..requests.len() {
        requests.retain_mut(|request| {
            request.reply().map(|reply| statuses.push(reply.status)).is_none()
        });
    }
    statuses
}

#[test]
fn good_requests_that_are_sent_at_once_are_all_served() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        let api = api(&format!("algorithm = '{algorithm}'"));
        let mut requests = start(&api, 200, 20);
        assert!(requests[5..].iter_mut().all(|request| request.head().is_none()));
        assert_eq!(finish(requests), [200; 20], "{algorithm}");
    }
}

#[test]
fn guesses_that_are_sent_at_once_get_no_more_than_the_limit() {
    let api = api("");
    let mut requests = start(&api, 404, 20);
    assert!(requests[5..].iter_mut().all(|request| request.head().is_none()));
    assert_eq!(finish(requests), [&[404; 5][..], &[429; 15]].concat());
    assert_eq!(api.send(&get("/")).retry_after(), 3600);
}

#[test]
fn the_wait_ends_at_max_wait_and_starts_no_block() {
    for (settings, seconds) in [("", 1.0), ("max_wait = '5s'", 5.0)] {
        let api = api(settings);
        let (in_flight, mut waiting) = (start(&api, 200, 5), start(&api, 200, 2));
        api.advance(seconds - 0.01);
        assert!(waiting.iter_mut().all(|request| request.head().is_none()));
        api.advance(0.01);
        for request in &mut waiting {
            assert_eq!(request.reply().unwrap().retry_after(), 1);
        }
        assert_eq!((finish(in_flight), api.status(&get("/"))), (vec![200; 5], 200));
    }
}

#[test]
fn the_queue_is_bounded_and_who_leaves_it_frees_a_place_and_pays_nothing() {
    let api = api("max_queue = 3");
    let (in_flight, mut waiting) = (start(&api, 200, 5), start(&api, 200, 3));
    assert!(waiting.iter_mut().all(|request| request.head().is_none()));
    assert_eq!(api.send(&get("/")).retry_after(), 1);
    assert_eq!(api.status(&get("/").from("192.0.2.2")), 200);
    waiting.pop();
    waiting.extend(start(&api, 200, 1));
    assert_eq!([finish(in_flight), finish(waiting)].concat(), [200; 8]);
    assert_eq!(api.send(&get("/")).items("ratelimit", ["r", "t"])[0].1, 5);
}
