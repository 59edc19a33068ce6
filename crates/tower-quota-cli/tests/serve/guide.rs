//! The manual's Python service.

use tower_quota_tests::manual::blocks;

use crate::programs::Program;

#[tokio::test]
#[ignore = "needs Python; run scripts/test"]
async fn the_guides_python_service_gets_a_429() {
    let service = Program::serve("policy = { name = 'per-ip', limit = '1/day' }", "", &[]).unwrap();
    let [source] = blocks("serve", "python");
    let app = Program::python(&source.replace("127.0.0.1:8429", &service.0.to_string()));
    assert_eq!(app.get("/").send().await.unwrap().text().await.unwrap(), "hello");
    assert_eq!(app.get("/").send().await.unwrap().status(), 429);
}
