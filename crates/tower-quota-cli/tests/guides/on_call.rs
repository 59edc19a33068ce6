//! Handle an incident.

use axum::Router;
use tower_quota::Limiter;
use tower_quota_admin::{Admin, BuildError};

fn with_admin(limited: Router, limiter: &Limiter, token: &str) -> Result<Router, BuildError> {
    let admin = Admin::builder(limiter).token(token).show(["tenant"]).build()?;
    Ok(limited.nest_service("/admin", admin))
}

#[tokio::test]
async fn a_limited_customer_is_helped_and_a_range_is_banned() {
    use tower_quota_tests::api::{get, send};
    use tower_quota_tests::manual::blocks;

    const TOKEN: &str = "0123456789abcdef0123456789abcdef";
    let ([policies, _], [per_subnet]) = (blocks("accounts", "toml"), blocks("on-call", "toml"));
    let [help, ban, unban] = blocks("on-call", "sh");
    let limiter = crate::still(&policies);
    let app = with_admin(crate::accounts::app(limiter.clone().into()), &limiter, TOKEN).unwrap();
    let address = tower_quota_tests::server::serve(app.clone()).await;
    let shell = async |lines: &str| {
        let set = format!("export TOWER_QUOTA_ADMIN_TOKEN={TOKEN} ADMIN=http://{address}/admin");
        crate::Folder::new("").shell(&format!("{set}\n{lines}")).await
    };

    let acme = get("/").header("x-api-key", "acme-key");
    assert_eq!(crate::until_refused(&app, &acme).await, 200);
    let [why, grant, more @ ..] = &Vec::from_iter(help.lines())[..] else { panic!("{help}") };
    limiter.flush().await.unwrap();
    let standing = shell(why).await;
    assert!(standing.contains("0 left of 200"), "{standing}");
    shell(grant).await;
    assert_eq!(crate::until_refused(&app, &acme).await, 50);
    shell(&more.join("\n")).await;
    assert_eq!(send(&app, &acme).await.status, 200);

    let abuser = get("/").from("203.0.113.9");
    shell(&ban).await;
    assert_eq!(send(&app, &abuser).await.status, 403);
    limiter.reload(format!("{policies}{per_subnet}").parse().unwrap()).unwrap();
    shell(&unban).await;
    for host in 0..10 {
        let admitted =
            crate::until_refused(&app, &get("/").from(&format!("203.0.113.{host}"))).await;
        assert_eq!(admitted, 300);
    }
    assert_eq!(send(&app, &get("/").from("203.0.113.99")).await.json()["policy"], "per-subnet");
}
