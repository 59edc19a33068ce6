use std::sync::Arc;

use bytes::Bytes;
use http::HeaderValue;
use tower_layer::Layer;

use super::service::RateLimit;
use crate::limiter::{Limiter, LimiterError, Subset};
use crate::policies::Policies;
use crate::response::Refusal;

/// Applies [`Policies`] to a service. Its clones, and every service that it wraps, share one state.
///
/// A refusal is an ordinary response and the error type stays the inner service's, so it needs no
/// `HandleErrorLayer` or `Buffer`. See the [crate's front page](crate) for an example.
///
/// # Several layers
///
/// Layers of one limiter act as one, also where the same layer is added twice. Each policy is charged once, an inner
/// refusal refunds the outer charges, and the headers are written once. If a handler sends requests of its own through
/// the limiter, its own charge covers the first. Each further one is charged, except under the policies of an outer
/// [`only`](Self::only) layer.
///
/// # Refused uploads
///
/// The layer reads and drops the body of an HTTP/1 request that it refuses, so that a client which is still sending
/// gets the refusal and not a broken pipe. That stops after 32 MiB, 30 s, or 5 s of silence. A client that sends
/// `Expect: 100-continue` is not asked for its body. A handler that refuses has to read the body itself.
#[derive(Clone, Debug)]
pub struct RateLimitLayer(Arc<LayerConfig>);

#[derive(Clone, Debug)]
pub(super) struct LayerConfig {
    pub(super) limiter: Limiter,
    /// The limiter watches this `Arc` to know which names are in use.
    pub(super) only: Option<Arc<Subset>>,
    pub(super) with_decision: bool,
}

impl RateLimitLayer {
    /// A layer with every policy. This needs no runtime.
    pub fn new(policies: Policies) -> Self {
        Limiter::new(policies).into()
    }

    /// The handle for reloads and for checks in handlers.
    pub fn limiter(&self) -> Limiter {
        self.0.limiter.clone()
    }

    /// A layer with just these policies, over the same state: an address limit to put before
    /// authentication, say, while the full layer stands after it.
    ///
    /// The layers [act as one](Self#several-layers). Do not put a queue that callers share, such as a `global` leaky
    /// bucket, outside their own limits: a caller who is over its limit would still take places in it.
    ///
    /// It fails for no names, an unknown one, or a `manual` policy. While the layer lives, no reload can drop its policies.
    pub fn only(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, LimiterError> {
        let only = self.0.limiter.subset(names.into_iter().map(Into::into).collect())?;
        Ok(Self(Arc::new(LayerConfig { only: Some(only), ..LayerConfig::clone(&self.0) })))
    }

    /// As [`only`](Self::only), with whichever policies have `before_auth = true`. Put it outside authentication,
    /// and a reload can add a limit there that also counts the requests which fail it. It also applies
    /// [bans everywhere](Limiter::ban_everywhere) of addresses.
    #[must_use]
    pub fn before_auth(&self) -> Self {
        let only = Some(self.0.limiter.subset_before_auth());
        Self(Arc::new(LayerConfig { only, ..LayerConfig::clone(&self.0) }))
    }

    /// Hands each admitted request a [`Decision`](crate::Decision) extension. It is off by
    /// default, because it costs allocations.
    #[must_use]
    pub fn with_decision(self) -> Self {
        Self(Arc::new(LayerConfig { with_decision: true, ..LayerConfig::clone(&self.0) }))
    }

    /// Replaces the problem+json body of every refusal by this layer's limiter, those of
    /// [`Limiter::check`] included. The status and the headers stay.
    #[must_use]
    pub fn with_refusal_body<T: Into<Bytes>>(
        self,
        content_type: HeaderValue,
        body: impl Fn(&Refusal) -> T + Send + Sync + 'static,
    ) -> Self {
        self.0.limiter.set_body_hook(content_type, move |refusal| body(refusal).into());
        self
    }
}

/// A layer with every policy of this limiter.
impl From<Limiter> for RateLimitLayer {
    fn from(limiter: Limiter) -> Self {
        Self(Arc::new(LayerConfig { limiter, only: None, with_decision: false }))
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        self.0.limiter.note_layer(self.0.only.as_deref());
        RateLimit { inner, config: Arc::clone(&self.0) }
    }
}
