//! A batch job that goes as fast as the server allows, and is never refused.
//!
//!     cargo run -p examples --bin saas &
//!     cargo run -p examples --bin batch -- http://127.0.0.1:3000 200

use std::env;

use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use reqwest_middleware::ClientBuilder;
use tower_quota_client::{GaveUp, Pacer};

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let server = env::args().nth(1).unwrap_or_else(|| "http://127.0.0.1:3000".to_owned());
    let orders: u64 = env::args().nth(2).map_or(Ok(200), |count| count.parse())?;
    let client = ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?)
        .with(Pacer::patient())
        .build();

    let fetch =
        |order| client.get(format!("{server}/orders/{order}")).bearer_auth("pro-key").send();
    let mut responses = stream::iter(0..orders).map(fetch).buffer_unordered(64);
    let progress = ProgressBar::new(orders);
    while let Some(response) = responses.next().await {
        let response = response?;
        if let Some(gave_up) = response.extensions().get::<GaveUp>() {
            return Err(gave_up.to_string().into());
        }
        response.error_for_status()?;
        progress.inc(1);
    }
    progress.finish();
    println!("fetched {} orders in {:.1?}", progress.position(), progress.elapsed());
    Ok(())
}
