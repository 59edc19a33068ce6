use tower_quota_tests::api::{Api, InFlight, get, now, one, policy};

const LEAKY: &str = "limit = '2/s'; algorithm = 'leaky-bucket'; max_wait = '2s'";

/// The tenth of a second in which each request comes out.
fn release_times(api: &Api, mut queue: Vec<InFlight>) -> Vec<u32> {
    let mut times = Vec::new();
    for tenth in 0..50 {
        queue.retain_mut(|request| {
            request
                .reply()
                .inspect(|reply| times.push((reply.status == 200).then_some(tenth).unwrap()))
                .is_none()
        });
        api.advance(0.1);
    }
    times
}

#[test]
fn a_burst_comes_out_at_the_steady_rate_and_the_overflow_is_refused() {
    let api = Api::new(&one(LEAKY));
    let queue: Vec<_> = (0..5).map(|_| api.start(&get("/"))).collect();
    assert_eq!(api.send(&get("/")).retry_after(), 1);
    assert_eq!(release_times(&api, queue), [0, 5, 10, 15, 20]);
}

#[test]
fn the_queue_holds_a_seconds_worth_by_default() {
    let api = Api::new(&one("limit = '10/s'; algorithm = 'leaky-bucket'"));
    assert_eq!(api.send(&get("/")).field("ratelimit"), r#""p";r=10;t=1"#);
}

#[test]
fn a_queued_requests_fields_are_as_of_its_release() {
    let api = Api::new(&one(LEAKY));
    let mut queue: Vec<_> = (0..5).map(|_| api.start(&get("/"))).collect();
    api.advance(1.0);
    assert_eq!(queue[2].reply().unwrap().field("ratelimit"), r#""p";r=2;t=1"#);
}

#[test]
fn a_caller_who_leaves_is_refunded_elsewhere_and_never_doubles_the_pace() {
    let api =
        Api::new(&(one(LEAKY) + &policy("daily", "limit = '100/day'; algorithm = 'fixed-window'")));
    let mut queue: Vec<_> = (0..4).map(|_| api.start(&get("/"))).collect();
    drop(queue.remove(3));
    drop(queue.remove(1));
    assert_eq!(
        now(api.layer.limiter().status("daily", "192.0.2.1")).unwrap().unwrap().remaining,
        98
    );
    queue.push(api.start(&get("/")));
    assert_eq!(release_times(&api, queue), [0, 10, 15]);
}

#[test]
fn a_free_request_does_not_queue() {
    let api = Api::new(&one(
        "limit = '1/min'; algorithm = 'leaky-bucket'; costs = { paths = '/free', cost = 0 }",
    ));
    assert_eq!(["/", "/free", "/"].map(|uri| api.status(&get(uri))), [200, 200, 429]);
}

#[test]
fn a_queued_permits_standing_is_as_of_its_release() {
    let api = Api::new(&one("limit = '1/s'; algorithm = 'leaky-bucket'; max_wait = '3s'"));
    let limiter = api.layer.limiter();
    let [_first, _second, third] = [(); 3].map(|()| limiter.admit(&get("/").0));
    api.advance(2.0);
    assert_eq!(tower_quota_tests::api::now(third).unwrap().standing().unwrap().remaining, 3);
}

/// When each of twelve requests that come at once is let through.
fn twelve_at_once(api: &Api, call: &tower_quota_tests::api::Call) -> Vec<u32> {
    let mut queue: Vec<_> = (0..12).map(|_| api.start(call)).collect();
    let mut times = Vec::new();
    queue.retain_mut(|request| {
        request.reply().inspect(|reply| times.extend((reply.status == 200).then_some(0))).is_none()
    });
    times.extend(release_times(api, queue));
    times
}

#[test]
fn a_burst_passes_at_once_then_requests_wait_and_then_they_are_refused() {
    let api = Api::new(&one(&format!("{LEAKY}; burst = 5")));
    assert_eq!(twelve_at_once(&api, &get("/")), [0, 0, 0, 0, 0, 5, 10, 15, 20]);
    api.reload(&one(&format!("{LEAKY}; burst = 2")));
    assert_eq!(
        twelve_at_once(&api, &get("/")),
        [0, 0, 5, 10, 15, 20],
        "a burst may equal the count"
    );
    api.reload(&one(LEAKY));
    assert_eq!(twelve_at_once(&api, &get("/")), [0, 5, 10, 15, 20]);
}

#[test]
fn a_plan_has_its_own_burst_or_else_its_count_and_a_grant_keeps_the_burst() {
    let plans = "plans = { slow = { limit = '1/s', burst = 3 }, fast = '5/s' }";
    let file = one(&format!("{LEAKY}; burst = 1; {plans}"));
    let api = Api::new(&format!("identity.plan = 'query:plan'\n{file}"));
    assert_eq!(twelve_at_once(&api, &get("/?plan=slow")), [0, 0, 0, 10, 20]);
    assert_eq!(twelve_at_once(&api, &get("/?plan=fast")), [0, 0, 0, 0, 0, 2, 4, 6, 8, 10, 12, 14]);
    now(api.layer.limiter().grant("p", "192.0.2.1", 3)).unwrap();
    assert_eq!(twelve_at_once(&api, &get("/")), [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20]);
}
