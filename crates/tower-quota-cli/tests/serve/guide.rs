//! The manual's Python service.

use tower_quota_tests::manual::blocks;

use crate::programs::Program;

#[tokio::test]
#[ignore = "needs Python; run scripts/test"]
async fn the_guides_python_service_gets_a_429() {
    let [policies, _] = blocks("accounts", "toml");
    // The service has its own clock, so the limit is one that does not refill meanwhile.
    let service = Program::serve(&policies.replace("60/min", "1/day"), "", &[]).unwrap();
    let [source] = blocks("serve", "python");
    let app = Program::python(&source.replace("127.0.0.1:8429", &service.0.to_string()));
    assert_eq!(app.get("/").send().await.unwrap().text().await.unwrap(), "hello");
    let refusal = app.get("/").send().await.unwrap();
    assert_eq!(refusal.status(), 429);
    assert!(refusal.text().await.unwrap().contains("per-tenant"));
}
