//! A tool that opens the file beside its server.

use std::sync::Arc;

use tower_quota::{Caller, FileStore, Limiter};
use tower_quota_tests::api::{one, policies, policy};

use crate::Machine;

fn visit(machine: &Machine, file: &str) -> Limiter {
    let store = FileStore::visit(machine.path("quota.db")).unwrap();
    let store = store.with_clock(Arc::new(machine.clock.clone()));
    Limiter::builder(policies(file)).clock(machine.clock.clone()).store(store).build()
}

async fn used(limiter: &Limiter, caller: Caller) -> (u64, u64) {
    limiter.flush().await.unwrap();
    let standing = limiter.status("p", caller).await.unwrap().unwrap();
    (standing.used, standing.previous)
}

#[tokio::test]
async fn a_reset_is_carried_out_once_whether_or_not_the_server_is_running() {
    let (mut machine, file) = (Machine::new(), one("limit = '9/month'; key = 'manual'"));
    let server = machine.start(&file).layer.limiter();
    server.check("p", "acme").await.unwrap();
    drop(server);
    let tool = visit(&machine, &file);
    tool.reset("p", "acme").await.unwrap();
    assert_eq!(used(&tool, "acme".into()).await, (0, 0));
    assert_eq!(used(&visit(&machine, &file), "acme".into()).await, (0, 0));

    let server = machine.start(&file).layer.limiter();
    assert_eq!(used(&server, "acme".into()).await, (0, 0));
    server.check("p", "acme").await.unwrap();
    tool.ban("p", "other", None).await.unwrap();
    assert_eq!(used(&server, "acme".into()).await, (1, 0));
    drop(server);
    assert_eq!(used(&machine.start(&file).layer.limiter(), "acme".into()).await, (1, 0));
}

#[tokio::test]
async fn a_reset_keeps_the_callers_billing_day_and_its_previous_total() {
    let (mut machine, file) =
        (Machine::new(), one("limit = '9/month'; key = 'manual'; meter = true"));
    let (api, acme) = (machine.start(&file), || Caller::from("acme").billing_day(15));
    let server = api.layer.limiter();
    server.check("p", acme()).await.unwrap();
    api.advance(20.0 * 86_400.0);
    server.flush().await.unwrap();
    visit(&machine, &file).reset("p", acme()).await.unwrap();
    assert_eq!(used(&server, acme()).await, (0, 1));
    let period = server.usage("p", acme()).await.unwrap().period.unwrap();
    assert_eq!(period.end.duration_since(period.start).unwrap().as_secs(), 31 * 86_400);
    api.advance(15.0 * 86_400.0);
    assert_eq!(used(&server, acme()).await, (0, 1), "on 5 February");
}

#[tokio::test]
async fn the_server_does_not_bring_back_an_order_that_a_tool_has_lifted() {
    let (mut machine, file) = (Machine::new(), one("limit = '9/month'; key = 'manual'"));
    let server = machine.start(&file).layer.limiter();
    server.ban("p", "acme", None).await.unwrap();
    assert!(visit(&machine, &file).unban("p", "acme").await.unwrap());
    server.flush().await.unwrap();
    assert!(server.check("p", "acme").await.is_ok());
}

#[test]
fn a_tool_creates_no_file_and_fills_no_empty_one() {
    let machine = Machine::new();
    let error = || FileStore::visit(machine.path("quota.db")).unwrap_err().to_string();
    assert!(error().contains("does not exist") && !machine.path("quota.db").exists());
    std::fs::write(machine.path("quota.db"), "").unwrap();
    assert!(error().contains("it is empty"));
    assert_eq!(machine.path("quota.db").metadata().unwrap().len(), 0);
}

#[tokio::test]
async fn a_reset_waits_for_a_reload_that_brings_its_policy_back() {
    let (mut machine, file) = (Machine::new(), one("limit = '9/month'; key = 'manual'"));
    machine.start(&file).layer.limiter().check("p", "acme").await.unwrap();
    let server = machine.start(&policy("other", "limit = '9/s'")).layer.limiter();
    visit(&machine, &file).reset("p", "acme").await.unwrap();
    server.flush().await.unwrap();
    server.reload(machine.load(&format!("store.file = 'quota.db'\n{file}")).unwrap()).unwrap();
    assert_eq!(used(&server, "acme".into()).await, (0, 0));
}

#[tokio::test]
async fn orders_that_a_tool_and_the_server_give_at_once_all_hold() {
    let (mut machine, file) = (Machine::new(), one("limit = '9/month'; key = 'manual'"));
    let (server, tool) = (machine.start(&file).layer.limiter(), visit(&machine, &file));
    for callers in [["a", "b"], ["c", "d"], ["e", "f"]] {
        tool.ban("p", callers[0], None).await.unwrap();
        server.ban("p", callers[1], None).await.unwrap();
        for caller in callers {
            assert!(server.check("p", caller).await.is_err(), "{caller}");
        }
    }
}

#[tokio::test]
async fn what_a_tool_spends_changes_nothing_for_the_server() {
    for settings in ["", "meter = true"] {
        let (mut machine, file) =
            (Machine::new(), one(&format!("limit = '9/month'; key = 'manual'; {settings}")));
        let server = machine.start(&file).layer.limiter();
        server.check("p", "acme").await.unwrap();
        server.flush().await.unwrap();
        let tool = visit(&machine, &file);
        tool.check("p", "acme").await.unwrap();
        assert_eq!(used(&tool, "acme".into()).await, (2, 0));
        assert_eq!(used(&server, "acme".into()).await, (1, 0));
    }
}

#[tokio::test]
async fn a_tool_finds_each_caller_however_many_it_asks_about() {
    let (mut machine, file) = (Machine::new(), one("limit = '99/month'; key = 'manual'"));
    let server = machine.start(&file).layer.limiter();
    for cost in 1..20 {
        server.check("p", Caller::from(cost.to_string()).cost(cost)).await.unwrap();
        server.flush().await.unwrap();
    }
    let tool = visit(&machine, &file);
    tool.reset("p", "1").await.unwrap();
    for cost in 2..20 {
        assert_eq!(used(&tool, cost.to_string().into()).await, (cost, 0));
    }
    assert_eq!(used(&tool, "1".into()).await, (0, 0));
}

#[tokio::test]
async fn a_tool_reads_and_resets_a_year_and_a_lifetime_beside_any_algorithm() {
    let plans = "plans = { yearly = '9/year', trial = '9/lifetime' }";
    let (mut machine, file) =
        (Machine::new(), one(&format!("limit = '9/min'; key = 'manual'; {plans}")));
    let server = machine.start(&file).layer.limiter();
    for plan in ["yearly", "trial"] {
        let caller = || Caller::from("acme").plan(plan);
        server.check("p", caller()).await.unwrap();
        server.flush().await.unwrap();
        let tool = visit(&machine, &file);
        assert_eq!(used(&tool, caller()).await, (1, 0), "{plan}");
        tool.reset("p", caller()).await.unwrap();
        assert_eq!(used(&server, caller()).await, (0, 0), "{plan}");
    }
}
