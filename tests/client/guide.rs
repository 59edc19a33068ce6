//! The manual's client.

use reqwest_middleware::ClientBuilder;
use tower_quota_client::{GaveUp, Pacer};

async fn fetch_all(urls: &[String]) -> Result<(), Box<dyn std::error::Error>> {
    let client = ClientBuilder::new(reqwest::Client::new()).with(Pacer::default()).build();
    for url in urls {
        let response = client.get(url).send().await?;
        if let Some(gave_up) = response.extensions().get::<GaveUp>() {
            return Err(gave_up.to_string().into());
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_guides_client_waits_for_a_short_limit_and_gives_up_on_a_long_one() {
    let fetch = async |limit: &str| {
        let policies = format!("policy = {{ name = 'p', limit = '{limit}', burst = 2 }}");
        let layer = tower_quota::RateLimitLayer::new(policies.parse().unwrap());
        let app = axum::Router::new().fallback(async || "").layer(layer);
        let address = tower_quota_tests::server::serve(app).await;
        fetch_all(&vec![format!("http://{address}"); 5]).await
    };
    fetch("100/s").await.unwrap();
    assert!(fetch("2/day").await.unwrap_err().to_string().contains("gave up"));
}
