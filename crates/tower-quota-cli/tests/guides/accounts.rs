//! Limit by account.

use axum::{Router, extract::Request, http::StatusCode, middleware};
use tower::ServiceBuilder;
use tower_http::cors::CorsLayer;
use tower_quota::{Identity, RateLimitLayer};

fn protect(routes: Router, limit: RateLimitLayer) -> Router {
    routes.layer(
        ServiceBuilder::new()
            .layer(CorsLayer::new().expose_headers(limit.limiter().exposed_headers()))
            .layer(limit.before_auth())
            .layer(middleware::map_request(authenticate))
            .layer(limit),
    )
}

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    // Look the key up in your database here.
    if request.headers().get("x-api-key").is_none_or(|key| key != "acme-key") {
        return Err(StatusCode::UNAUTHORIZED);
    }
    request.extensions_mut().insert(Identity::new().with("tenant", "acme").with("plan", "pro"));
    Ok(request)
}

/// The guide's app, for the guides that build on it.
pub(crate) fn app(limit: RateLimitLayer) -> Router {
    protect(Router::new().route("/", axum::routing::get(async || "hello")), limit)
}

mod followed {
    use serde_json::json;
    use tower_quota_tests::api::get;
    use tower_quota_tests::issuer::{Issuer, claims, key_set};
    use tower_quota_tests::manual::blocks;
    use tower_quota_tests::server::serve;

    use super::*;
    use crate::{still, until_refused};

    #[tokio::test]
    async fn a_tenant_gets_its_plan_and_guessing_keys_spends_the_addresses_quota() {
        let [policies, _] = blocks("accounts", "toml");
        let app = app(still(&policies).into());
        assert_eq!(until_refused(&app, &get("/").header("x-api-key", "acme-key")).await, 200);
        assert_eq!(until_refused(&app, &get("/").header("x-api-key", "a guess")).await, 100);
    }

    #[tokio::test]
    async fn a_token_gives_the_user_and_the_plan() {
        let issuer = Issuer::new("EdDSA", "one");
        let keys = key_set(&[&issuer]);
        let address = serve(Router::new().fallback(async move || keys)).await;
        let [_, policies] = blocks("accounts", "toml");
        let policies =
            policies.replace("https://login.example.com/.well-known", &format!("http://{address}"));
        let app = Router::new().fallback(async || "").layer(RateLimitLayer::from(still(&policies)));

        let mut claims = claims("ann");
        claims["iss"] = json!("https://login.example.com/");
        claims["aud"] = json!("orders");
        claims["org"] = json!({ "plan": "pro" });
        let bearing = |token: &str| get("/").header("authorization", format!("Bearer {token}"));
        assert_eq!(until_refused(&app, &bearing(&issuer.token(&claims))).await, 6000);
        assert_eq!(until_refused(&app, &bearing("unreadable")).await, 600);
    }
}
