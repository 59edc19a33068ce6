use std::sync::Barrier;
use std::thread;

use tower_quota_tests::api::{Api, get, now, one, policy};

/// The sum of what 8 threads, started together, return.
fn race(work: impl Fn(usize) -> usize + Sync) -> usize {
    let (start, work) = (&Barrier::new(8), &work);
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..8).map(|thread| scope.spawn(move || (start.wait(), work(thread)).1)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

#[test]
fn eight_threads_on_one_key_admit_exactly_the_limit() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        let api = Api::new(&one(&format!("limit = '3000/hour'; algorithm = '{algorithm}'")));
        assert_eq!(race(|_| api.admitted(&get("/"), 800)), 3000, "{algorithm}");
    }
}

#[test]
fn policies_with_different_keys_never_leak_a_charge_even_as_reloads_reorder_them() {
    let (by_ip, by_tenant) = (
        policy("ip", "limit = '700/hour'"),
        policy("tenant", "limit = '1000/hour'; key = 'tenant'"),
    );
    let files = [format!("{by_ip}{by_tenant}"), format!("{by_tenant}{by_ip}")]
        .map(|file| format!("identity.tenant = 'extension'\n{file}"));
    let api = Api::new(&files[0]);
    let (peers, tenants) = (["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"], ["a", "b"]);
    let admitted = race(|thread| {
        let call = get("/").from(peers[thread / 2]).tenant(tenants[thread % 2]);
        (0..10).map(|round| (api.reload(&files[round % 2]), api.admitted(&call, 80)).1).sum()
    });
    let limiter = api.layer.limiter();
    let left =
        |policy, key: &str| now(limiter.status(policy, key)).unwrap().unwrap().remaining as usize;
    assert_eq!(peers.iter().map(|peer| 700 - left("ip", peer)).sum::<usize>(), admitted);
    assert_eq!(tenants.iter().map(|tenant| 1000 - left("tenant", tenant)).sum::<usize>(), admitted);
    assert_eq!(admitted, 2000);
}

#[test]
fn racing_newcomers_never_push_the_store_past_its_cap() {
    let api = Api::new(&format!("store.max_keys = 50\n{}", one("limit = '9/hour'")));
    let admitted = race(|thread| {
        let newcomer = |n: &usize| {
            assert!(api.store.keys() <= 50);
            api.status(&get("/").from(&format!("10.{thread}.{}.{}", n / 256, n % 256))) == 200
        };
        (0..1000).filter(newcomer).count()
    });
    assert_eq!(admitted, 8000);
}
