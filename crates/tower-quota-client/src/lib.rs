//! A client that treats any API's rate limiter as a protocol: it paces itself from the response
//! headers, backs off when refused, and says why it stopped.
//!
//! ```
//! # #[cfg(feature = "reqwest")] {
//! use tower_quota_client::{GaveUp, Pacer};
//!
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
//!     .with(Pacer::default())
//!     .build();
//!
//! async fn fetch(client: &reqwest_middleware::ClientWithMiddleware) -> reqwest_middleware::Result<()> {
//!     let response = client.get("https://api.example.com/orders").send().await?;
//!     if let Some(gave_up) = response.extensions().get::<GaveUp>() {
//!         eprintln!("{gave_up}");
//!     }
//!     Ok(())
//! }
//! # }
//! ```
//!
//! [`PaceLayer`] is the same for a Tower client. [`Pacer`] says how requests are paced and retried,
//! [`Partition`] whose quota they spend, and [`Vendor`] which APIs are understood and how to add one.
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `reqwest` | yes | `reqwest_middleware::Middleware` for [`Pacer`] |
//! | `follow-redirect` | yes | [`PaceLayer`] notices where an inner `tower_http` layer was redirected |
//! | `redis` | no | `RedisStore`, to share a [`Budget`] between processes |
//!
//! # Logs
//!
//! The target is `tower_quota_client`. The fields are `origin`, `policy`, `reason`, `remaining`, `reset` and
//! `attempts`, with `status` for a refusal, and never a credential.
//!
//! | Level | Event |
//! |---|---|
//! | debug | A request waits |
//! | info | It waits for over ten seconds. A wait whose length is not known ahead, as in a queue or for a slot, is logged once it has lasted that long, in one line for all who share it |
//! | info | A request is refused |
//! | warn | A request gives up |
//! | warn, once | Several quotas seem to be paced as one; or many credentials are refused on their first request, as opaque tokens that keep changing are. A [`Partition`] mends both |
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
mod bounds;
mod budget;
mod call;
mod content;
mod credential;
mod extension;
mod gave_up;
mod held_slots;
mod layer;
#[cfg(feature = "reqwest")]
mod middleware;
mod pace;
mod pacer;
mod peer;

pub use body::PaceBody;
pub use budget::Budget;
pub use extension::{Job, Partition, RetrySafe};
pub use gave_up::{GaveUp, Why};
pub use layer::{Pace, PaceLayer};
pub use pacer::{Pacer, PacerBuilder};
pub use tower_quota_core::{Algorithm, Cost, Limit, LimitError, OnFailure};
#[cfg(feature = "redis")]
pub use tower_quota_redis::{RedisConfig, RedisStore, RedisTls};
pub use tower_quota_wire::{QuotaShape, Reach, RefusalShape, Signal, Vendor};
