//! Policies that count bytes, and those that are blocked.

use serde_json::json;

use crate::App;

const POLICIES: &str = r#"
identity = { tenant = "extension", agent = "header:user-agent" }

[[policy]]
name = "uploads"
count_bytes = "request"
limit = "1MB/day"

[[policy]]
name = "bots"
when.agent = "*Bot*"
limit = "blocked"
"#;

#[tokio::test]
async fn orders_take_bytes_and_a_blocked_policy_has_a_standing() {
    let app = App::start(POLICIES).await;
    let grant = json!({ "policy": "uploads", "values": ["192.0.2.1"], "amount": "1kB" });
    assert_eq!(app.post("grant", grant).await["standing"]["remaining"], 1_001_000);
    let order = json!({ "policy": "uploads", "values": ["192.0.2.2"], "limit": "10B/day" });
    assert_eq!(app.post("override", order).await["standing"]["remaining"], 10);
    let standing = app.post("status", json!({ "policy": "bots", "values": ["192.0.2.1"] })).await;
    assert_eq!(standing["limit"], "blocked");
}
