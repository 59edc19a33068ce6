mod body;
mod future;
mod layer;
mod service;
mod upload;

pub use body::ResponseBody;
pub use future::ResponseFuture;
pub use layer::RateLimitLayer;
pub use service::RateLimit;
