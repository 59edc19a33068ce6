//! Login protection: only failures count, by address in the layer and by account in the handler.
//!
//!     cargo run -p examples --bin login
//!     curl -i -d 'user=alice&password=guess' 'http://127.0.0.1:3000/login?try=[1-6]'

use std::net::SocketAddr;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Form, Router};
use serde::Deserialize;
use tower_quota::{Limiter, Policies, RateLimitLayer, Refusal};

#[derive(Deserialize)]
struct Credentials {
    user: String,
    password: String,
}

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let limit = RateLimitLayer::new(Policies::from_file(examples::policy_file("login.toml"))?);
    let app = Router::new().route("/login", post(login)).with_state(limit.limiter()).layer(limit);

    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(examples::listen().await?, service)
        .with_graceful_shutdown(examples::stop())
        .await?)
}

async fn login(
    State(limiter): State<Limiter>,
    Form(form): Form<Credentials>,
) -> Result<impl IntoResponse, Refusal> {
    // The key is the account as the app looks it up, or each spelling would get its own tries.
    let account = form.user.trim().to_lowercase();
    let permit = limiter.check("login-account", &account).await?;
    let response = match form.password.as_str() {
        "correct horse" => "welcome\n".into_response(),
        _ => StatusCode::UNAUTHORIZED.into_response(),
    };
    Ok(permit.finish(response).await)
}
