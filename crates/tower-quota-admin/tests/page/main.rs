//! The page in a real browser, against a real limiter. The first two tests are the incidents of
//! `docs/on-call.md`.
#![cfg(unix)]

mod app;
mod browser;

use app::{App, READ_TOKEN, TOKEN};
use browser::Browser;

const PER_TENANT: &str = "#policies [aria-label=per-tenant]";
const STANDING: &str = "#caller [aria-label=per-tenant]";

#[tokio::test]
#[ignore = "needs Chromium; run scripts/test"]
async fn a_limited_customer_is_found_and_helped() {
    let app = App::start().await;
    app.exhaust("acme").await;
    let page = Browser::on_a_desktop(&app.link(TOKEN)).await;
    page.see("#summary", "per-tenant refused 50%").await;
    page.see("#refusals", "tenant=acme").await;
    page.see("#policies", "this instance").await;

    page.fill("#query", "acme\n").await;
    page.see(STANDING, "Refused for").await;
    page.see(STANDING, "Limit 5/h").await;
    let card = format!("document.querySelector('{STANDING}').textContent");
    assert_eq!(page.evaluate(&format!("{card}.includes('Unblock')")).await, false);

    page.press(STANDING, "Grant").await;
    page.fill("[name=amount]", "100").await;
    page.press("dialog", "Cancel").await;
    assert_eq!(app.order("acme").await, 429);

    page.press(STANDING, "Grant").await;
    page.fill("[name=amount]", "1").await;
    page.fill("[name=note]", "ticket 4711").await;
    page.confirm("Grant").await;
    page.see("#orders", "ticket 4711").await;
    assert_eq!([app.order("acme").await, app.order("acme").await], [200, 429]);

    page.press(STANDING, "Override").await;
    page.fill("[name=limit]", "plenty\n").await;
    page.see("#dialog-error", "a count and a period").await;
    page.fill("[name=limit]", "50/hour").await;
    page.confirm("Override").await;
    page.see(STANDING, "Admitted").await;
    assert_eq!(app.order("acme").await, 200);

    let export = async || app.status("/export", "acme", "192.0.2.1").await;
    assert_eq!([export().await, export().await], [200, 429]);
    page.see("#caller [aria-label=export]", "for 6 h").await;
    page.see("#caller [aria-label=export]", "1 recent block").await;
    page.press("#caller [aria-label=export]", "Unblock").await;
    page.confirm("Unblock").await;
    page.see("#caller [aria-label=export]", "Refused for 60 min").await;

    assert_eq!(app.status("/trial", "acme", "192.0.2.1").await, 200);
    page.fill("#query", "acme\n").await;
    page.see("#caller [aria-label=trial]", "Spent, and does not renew").await;
    page.press("#caller [aria-label=trial]", "Grant").await;
    page.see("dialog", "until they are lifted").await;
    page.fill("[name=amount]", "1").await;
    page.confirm("Grant").await;
    page.see("#caller [aria-label=trial]", "Admitted").await;

    let urls =
        page.evaluate("[location.href, ...performance.getEntries().map((e) => e.name)]").await;
    assert!(!urls.to_string().contains("acme"), "{urls}");
    assert_eq!(urls[0], format!("{}/", app.page));
    page.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium; run scripts/test"]
async fn an_abuser_who_rotates_addresses_is_banned_by_range_from_a_phone() {
    let app = App::start().await;
    for request in 0..3000 {
        assert_eq!(app.status("/", "", &format!("203.0.113.{}", request % 30)).await, 200);
    }
    let page = Browser::on_a_phone(&app.link(TOKEN)).await;
    page.see("#policies [aria-label=per-ip]", "addresses are in 203.0.113.0/24").await;
    page.assert_fits_the_screen().await;

    page.press("#policies", "Ban range").await;
    page.confirm("Ban").await;
    page.see("#orders", "ip=203.0.113.0/24").await;
    page.see("#policies", "which is banned").await;
    assert_eq!(app.status("/", "", "203.0.113.200").await, 403);
    assert_eq!(app.status("/", "", "203.0.114.1").await, 200);
    page.see("#refusals", "banned").await;
    page.see("#summary", "Only bans refused").await;

    page.press("#orders", "Lift").await;
    page.confirm("Lift").await;
    assert_eq!(app.status("/", "", "203.0.113.200").await, 200);

    page.fill("#query", "2001:db8::/32\n").await;
    page.press("#caller", "Ban everywhere").await;
    page.confirm("Ban").await;
    assert_eq!(app.status("/", "", "2001:db8:7::1").await, 403);
    page.see("#orders", "ip=2001:db8::/32").await;
    page.press("#orders", "Lift").await;
    page.confirm("Lift").await;

    app.exhaust("acme").await;
    page.see("#orders", "No ban").await;
    page.press(PER_TENANT, "Switch").await;
    page.confirm("Switch").await;
    page.see("#summary", "per-tenant is switched to shadow").await;
    assert_eq!(app.order("acme").await, 200);
    page.see("#orders", "Switched to shadow").await;
    page.press("#orders", "Lift").await;
    page.confirm("Lift").await;
    assert_eq!(app.order("acme").await, 429);
    page.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium; run scripts/test"]
async fn a_caller_named_script_is_shown_as_text() {
    let name = "<script>alert(1)</script><img src=x>";
    let app = App::start().await;
    app.exhaust(name).await;
    let page = Browser::on_a_phone(&app.link(TOKEN)).await;
    page.see("#refusals", name).await;
    page.press(PER_TENANT, name).await;
    page.see(STANDING, name).await;
    page.press(STANDING, "Ban").await;
    page.see("#dialog-title", name).await;
    page.fill("[name=note]", "<script>in a note</script>").await;
    page.confirm("Ban").await;
    page.see("#orders", name).await;
    page.see("#orders", "<script>in a note</script>").await;

    assert_eq!(app.order(name).await, 403);
    assert_eq!(page.evaluate("document.body.querySelectorAll('script, img').length").await, 0);
    page.assert_fits_the_screen().await;
    page.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium; run scripts/test"]
async fn the_page_asks_for_a_token_and_offers_a_reader_no_changes() {
    let app = App::start().await;
    app.exhaust("acme").await;
    let page = Browser::on_a_desktop(&app.page).await;
    page.fill("#token", "a guess\n").await;
    page.see("#sign-in", "not accepted").await;
    page.fill("#token", &format!("{READ_TOKEN}\n")).await;
    page.see("#summary", "Read-only").await;

    page.client.refresh().await.unwrap();
    page.press(PER_TENANT, "acme").await;
    page.see(STANDING, "Refused for").await;
    let buttons =
        "[...document.querySelectorAll('main button:not(.link)')].map((b) => b.innerText)";
    assert_eq!(page.evaluate(buttons).await, serde_json::json!(["Close"]));

    page.press("#summary", "Sign out").await;
    page.see("#sign-in", "Admin token").await;
    assert_eq!(page.evaluate("document.body.textContent.includes('acme')").await, false);
    assert_eq!(page.evaluate("sessionStorage.getItem(sessionStorage.key(0))").await, "");
    page.close().await;
}
