mod body;
mod counted;
mod discard;
mod future;
mod layer;
mod service;

pub use body::ResponseBody;
pub use counted::{CountBytesLayer, CountBytesService, CountedBody};
pub use future::ResponseFuture;
pub use layer::RateLimitLayer;
pub use service::RateLimit;
