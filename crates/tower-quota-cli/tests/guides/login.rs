//! Guard a login.

use axum::{Router, extract::State, http::StatusCode, response::IntoResponse, routing::post};
use tower_quota::{Limiter, RateLimitLayer, Refusal};

fn app(limit: RateLimitLayer) -> Router {
    Router::new().route("/login", post(login)).with_state(limit.limiter()).layer(limit)
}

async fn login(State(limiter): State<Limiter>, body: String) -> Result<impl IntoResponse, Refusal> {
    let (user, password) = body.split_once(':').unwrap_or_default();
    let permit = limiter.check("login-account", user.trim().to_lowercase()).await?;
    let status = if password == "secret" { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
    Ok(permit.finish(status.into_response()).await)
}

#[tokio::test]
async fn guesses_are_refused_by_account_and_then_by_address() {
    use tower_quota_tests::manual::blocks;
    use tower_quota_tests::server::{client, serve};

    let ([policies], [curl]) = (blocks("login", "toml"), blocks("login", "sh"));
    let limiter = crate::still(&policies);
    let address = serve(app(limiter.clone().into())).await;
    let log_in = async |body: String| {
        let request = client().post(format!("http://{address}/login")).body(body);
        request.send().await.unwrap()
    };
    for _ in 0..30 {
        assert_eq!(log_in("bob:secret".into()).await.status(), 200);
    }

    let curl = curl.replace("127.0.0.1:3000", &address.to_string());
    let answers = crate::Folder::new("").shell(&curl).await;
    assert_eq!([" 401 ", " 429 "].map(|status| answers.matches(status).count()), [5, 1]);

    for account in 0..15 {
        assert_eq!(log_in(format!("{account}:guess")).await.status(), 401);
    }
    assert_eq!(log_in("bob:secret".into()).await.headers()["retry-after"], "3600");
    limiter.reset("login-ip", address.ip()).await.unwrap();
    assert_eq!(log_in("bob:secret".into()).await.status(), 200);
}
