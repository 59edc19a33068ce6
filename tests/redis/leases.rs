//! Leases from a real Redis, whose clock is the real one.

use std::thread::scope;

use metrics_exporter_prometheus::PrometheusBuilder;
use tower_quota::{Caller, Cost};
use tower_quota_tests::api::{Call, get, one, policy};
use tower_quota_tests::process::{Deployment, Server};
use tower_quota_tests::redis::{Redis, cluster, cluster_setting};
use tower_quota_tests::server::eventually;

use crate::{Instance, PATIENT};

const LEASED: &str = "limit = '1000000/366d'; algorithm = 'fixed-window'; lease = true";
const ME: &str = "192.0.2.1";

/// What is used, and what is held in shares.
async fn accounts(instance: &Instance, caller: impl Into<Caller>) -> (u64, u64) {
    let standing = instance.0.limiter().status("p", caller).await.unwrap().unwrap();
    (standing.used, standing.limit.count() - standing.remaining - standing.used)
}

/// Sends `call` until the instance holds a share. Returns how often.
async fn get_busy(instance: &Instance, call: &Call) -> u64 {
    let mut sent = 0;
    eventually("a share is held", async || {
        sent += instance.admitted(call, 40).await as u64;
        accounts(instance, ME).await.1 > 0
    })
    .await;
    sent
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn three_processes_with_uneven_load_admit_all_of_a_window_and_no_more() {
    let (single, nodes) = (Redis::start(), cluster(0));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // The day must not turn during the test.
    let zone = if (6..18).contains(&jiff::Timestamp::now().in_tz("UTC").unwrap().hour()) {
        "UTC"
    } else {
        "Etc/GMT-12"
    };
    for store in [format!("url = '{}'", single.url()), cluster_setting(&nodes)] {
        let file = Instance::file(
            &format!("{store}; {PATIENT}"),
            &one(&format!("limit = '30000/day'; timezone = '{zone}'; lease = true")),
        );
        let deployment = Deployment::new(env!("CARGO_BIN_EXE_server"), &file);
        let servers = [(); 3].map(|()| deployment.start());
        let mut admitted: usize = scope(|scope| {
            let clients =
                [(0, 12_000), (0, 12_000), (1, 9000), (2, 1500)].map(|(server, times)| {
                    let server = &servers[server];
                    scope.spawn(move || server.admitted_over_one_connection("/", times))
                });
            clients.into_iter().map(|client| client.join().unwrap()).sum()
        });
        // The load can end while an instance that has gone idle still holds a share, which then goes back.
        assert!((30_000 - 30_000 / 16..=30_000).contains(&admitted), "{admitted}");
        let mut more = |server: &Server| {
            admitted += server.admitted_over_one_connection("/", 100);
            admitted
        };
        runtime.block_on(eventually("the rest is admitted", async || more(&servers[0]) >= 30_000));
        assert_eq!(servers.each_ref().map(more), [30_000; 3]);
    }
    assert!(single.script_calls() < 15_000, "{}", single.script_calls());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_share_is_never_billed_and_goes_back_when_idle() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _metrics = metrics::set_default_local_recorder(&recorder);
    let server = Redis::start();
    let (busy, observer) =
        (Instance::on(&server, &one(LEASED)), Instance::on(&server, &one(LEASED)));
    let sent = get_busy(&busy, &get("/")).await;
    assert!(accounts(&observer, ME).await.0 <= sent);
    eventually("the share is back", async || accounts(&observer, ME).await == (sent, 0)).await;

    let page = recorder.handle().render();
    let figure = |name| {
        page.lines()
            .find_map(|line| {
                line.strip_prefix(&format!("tower_quota_lease_{name}{{policy=\"p\"}} "))?
                    .parse::<u64>()
                    .ok()
            })
            .unwrap()
    };
    assert!(
        figure("calls_total") >= 2
            && figure("returned_units_total") > 0
            && figure("held_units") == 0,
        "{page}"
    );

    let before = server.script_calls();
    busy.admitted(&get("/").from("192.0.2.2"), 5).await;
    assert_eq!(
        (server.script_calls() - before, accounts(&observer, "192.0.2.2").await),
        (5, (5, 0)),
        "a quiet key"
    );
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn an_exit_gives_its_shares_back_and_a_kill_strands_at_most_a_sixteenth() {
    let (server, runtime) = (
        Redis::start(),
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
    );
    let file = one("limit = '40000/366d'; algorithm = 'fixed-window'; lease = true");
    let deployment = Deployment::new(
        env!("CARGO_BIN_EXE_server"),
        &Instance::file(&format!("url = '{}'; {PATIENT}", server.url()), &file),
    );
    let accounts = || runtime.block_on(accounts(&Instance::on(&server, &file), "127.0.0.1"));

    let process = deployment.start();
    process.admitted_over_one_connection("/", 2000);
    process.stop();
    assert_eq!(accounts(), (2000, 0));
    deployment.start().admitted_over_one_connection("/", 2000);
    let (used, stranded) = accounts();
    assert!(
        used <= 4000 && (4000..=4000 + 38_000 / 16).contains(&(used + stranded)),
        "{used} and {stranded}"
    );
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn prices_refunds_and_an_exact_policys_refusals_leave_the_exact_total() {
    let server = Redis::start();
    let file = one(&format!("{LEASED}; unit = 'tokens'; cost = 5; count_statuses = 200"))
        + &policy("exact", "limit = '3/366d'; paths = '/rare'");
    let instance = Instance::on(&server, &file);
    let mut tokens = 5 * get_busy(&instance, &get("/")).await;
    for (call, price) in [
        (get("/").settled_at("tokens", 2), 2),
        (get("/").settled_at("tokens", 900), 900),
        (get("/").answered(500), 0),
        (get("/").with(Cost::new("tokens", 7)), 7),
    ] {
        tokens += price * instance.admitted(&call, 100).await as u64;
    }
    assert_eq!(instance.send(&get("/").with(Cost::new("tokens", u64::MAX))).await.status, 400);
    assert_eq!(instance.admitted(&get("/rare"), 100).await, 3);
    instance.catch_up().await;
    eventually("it is settled", async || accounts(&instance, ME).await == (tokens + 15, 0)).await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_refusal_while_shares_are_out_is_short_and_reloads_resets_grants_and_bans_work() {
    let server = Redis::start();
    let (busy, other) = (Instance::on(&server, &one(LEASED)), Instance::on(&server, &one(LEASED)));
    let limiter = busy.0.limiter();
    let mut wait = None;
    eventually("a refusal that a share causes", async || {
        get_busy(&busy, &get("/")).await;
        let cost = other.remaining("p", ME).await + 1;
        let status = other.0.limiter().status("p", Caller::from(ME).cost(cost)).await;
        wait = status.unwrap().unwrap().retry_after;
        wait.is_some()
    })
    .await;
    assert_eq!(wait.unwrap().as_secs(), 1);

    limiter.ban("p", ME, None).await.unwrap();
    assert_eq!(busy.send(&get("/")).await.status, 403);
    limiter.unban("p", ME).await.unwrap();
    get_busy(&busy, &get("/")).await;
    limiter.reset("p", ME).await.unwrap();
    eventually("the reset", async || accounts(&other, ME).await == (0, 0)).await;

    let sent = get_busy(&busy, &get("/")).await;
    let cut = LEASED.replace("1000000", &(sent + 10).to_string());
    limiter
        .reload(tower_quota_tests::api::policies(&Instance::file(
            &format!("url = '{}'; {PATIENT}", server.url()),
            &one(&cut),
        )))
        .unwrap();
    eventually("the old shares are back", async || accounts(&other, ME).await == (sent, 0)).await;
    assert_eq!(busy.admitted(&get("/"), 99).await, 10);
    limiter.grant("p", ME, 5).await.unwrap();
    assert_eq!(busy.admitted(&get("/"), 99).await, 5);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_reload_that_moves_the_policy_gives_its_shares_back_to_that_policy() {
    let server = Redis::start();
    let (leased, other) =
        (one(LEASED), |name| policy(name, "limit = '9999999/366d'; algorithm = 'fixed-window'"));
    let instance = Instance::on(&server, &(other("a") + &other("b") + &leased));
    let mut sent = 0;
    for file in [leased.replace("1000000", "2000000") + &other("a"), other("a") + &leased] {
        sent += get_busy(&instance, &get("/")).await;
        let file = Instance::file(&format!("url = '{}'; {PATIENT}", server.url()), &file);
        instance.0.limiter().reload(tower_quota_tests::api::policies(&file)).unwrap();
        sent += instance.admitted(&get("/"), 500).await as u64;
    }
    instance.catch_up().await;
    eventually("it is settled", async || accounts(&instance, ME).await == (sent, 0)).await;
    assert_eq!(instance.remaining("a", ME).await, 9_999_999 - sent);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_quiet_keys_own_refundable_charge_counts_as_used() {
    let server = Redis::start();
    let instance = Instance::on(&server, &one(LEASED));
    let permit = instance.0.limiter().check("p", ME).await.unwrap();
    assert_eq!(permit.standing().unwrap().used, 1);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_leased_lifetime_is_spent_whole_before_clients_are_told_to_stop() {
    let server = Redis::start();
    let file = one("limit = '5000/lifetime'; key = 'tenant'; lease = true");
    let (idle, busy) = (Instance::on(&server, &file), Instance::on(&server, &file));
    let (call, mut admitted) = (get("/").tenant("acme"), 0);
    eventually("a share is held", async || {
        admitted += idle.admitted(&call, 40).await;
        accounts(&idle, "acme").await.1 > 0
    })
    .await;
    eventually("the other is told to stop", async || {
        admitted += busy.admitted(&call, 500).await;
        let reply = busy.send(&call).await;
        admitted += usize::from(reply.status == 200);
        reply.field("x-should-retry") == "false"
    })
    .await;
    assert_eq!(admitted, 5000);
}
