//! Lifetimes, a customer's own year and offences.

use serde_json::json;
use tower_quota::Caller;

use crate::{App, TOKEN, status};

#[tokio::test]
async fn a_standing_shows_offences_and_a_spent_lifetime_and_a_grant_takes_a_start_date() {
    let app = App::start(
        r#"
        identity.tenant = "extension"

        [[policy]]
        name = "p"
        key = "manual"
        limit = "1/hour"
        block_for = ["2h", "1day"]
        plans = { trial = "1/lifetime", yearly = "9/year" }
        "#,
    )
    .await;
    for plan in ["", "", "trial", "trial"] {
        drop(app.limiter.check("p", Caller::from("acme").plan(plan)).await);
    }
    let on = |plan| json!({ "policy": "p", "values": ["acme"], "plan": plan });
    assert_eq!(app.post("status", on("")).await["offences"], 1);
    let spent = app.post("status", on("trial")).await;
    assert_eq!(
        json!([spent["refused"], spent["reset"], spent["retry_after"]]),
        json!([true, null, null])
    );

    let mut grant = on("yearly");
    (grant["amount"], grant["start_date"]) = (5.into(), "2020-07-15".into());
    let until = &app.post("grant", grant.clone()).await["standing"]["orders"][0]["until"];
    assert!(until.as_str().unwrap().ends_with("-07-15T00:00:00Z"), "{until}");
    grant["start_date"] = "2021-02-29".into();
    let request = app.request("POST", "/admin/api/grant").bearer_auth(TOKEN);
    assert_eq!(status(request.json(&grant)).await, 400);
}

#[tokio::test]
async fn a_block_is_told_from_a_limit_that_is_only_spent() {
    let app = App::start(
        r#"
        identity.tenant = "extension"

        [[policy]]
        name = "p"
        key = "manual"
        limit = "1/hour"
        block_for = "2h"
        plans.long = "1/366d"
        "#,
    )
    .await;
    for (name, plan) in [("acme", ""), ("globex", "long")] {
        let who = json!({ "policy": "p", "values": [name], "plan": plan });
        for has_block in [false, true] {
            drop(app.limiter.check("p", Caller::from(name).plan(plan)).await);
            let standing = app.post("status", who.clone()).await;
            assert!(
                standing["refused"] == true && standing["has_block"] == has_block,
                "{standing}"
            );
        }
        let standing = &app.post("unblock", who).await["standing"];
        assert!(standing["refused"] == true && standing["has_block"] == false, "{standing}");
    }
}
