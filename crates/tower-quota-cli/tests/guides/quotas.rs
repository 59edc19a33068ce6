//! Sell a quota.

use tower_quota::{EventKind, Limiter, Policies, RateLimitLayer};

fn layer(policies: Policies, email: impl Fn(String) + Send + Sync + 'static) -> RateLimitLayer {
    let limiter = Limiter::builder(policies).on_event(move |event| {
        if let EventKind::Threshold(percent) = event.kind {
            let tenant = event.caller.get("tenant").unwrap_or_default();
            email(format!("{tenant} has used {percent}% of {}", event.standing.limit));
        }
    });
    RateLimitLayer::from(limiter.build())
}

#[tokio::test]
async fn a_customer_is_warned_invoiced_and_given_more() {
    use tower_quota_tests::api::{get, send};
    use tower_quota_tests::manual::blocks;

    let ([policies], [invoice]) = (blocks("quotas", "toml"), blocks("quotas", "text"));
    let [export, support] = blocks("quotas", "sh");
    let folder = crate::Folder::new(&policies);
    let (outbox, emails) = std::sync::mpsc::channel();
    let limit = layer(folder.policies(), move |text| outbox.send(text).unwrap());
    let limiter = limit.limiter();
    let app = axum::Router::new().fallback(async || "").layer(limit);

    // The command reads the real clock. A billing day far from today keeps the month's end out of the test.
    let today = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date();
    let day = (today.day() as u8 + 14) % 28 + 1;
    let customer = tower_quota::Identity::new().with("tenant", "acme").with_billing_day(day);
    let request = get("/").with(customer);
    for _ in 0..800 {
        assert_eq!(send(&app, &request).await.status, 200);
    }
    limiter.flush().await.unwrap();
    assert_eq!(Vec::from_iter(emails.try_iter()), ["acme has used 80% of 1000/month"]);

    let [first, last] = [-2, 2].map(|days| (today + jiff::Span::new().days(days)).to_string());
    let export = export.replace("2026-01-01", &first).replace("2026-01-31", &last);
    assert_eq!(folder.shell(&export).await.replace('\r', ""), invoice);

    assert!(folder.shell(&support).await.contains("ticket 41"));
    tower_quota_tests::server::eventually("the orders are in force", async || {
        send(&app, &request).await.field("ratelimit-policy").contains("q=20005000")
    })
    .await;
}
