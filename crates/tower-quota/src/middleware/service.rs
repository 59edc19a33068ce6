use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower_quota_core::Answer;
use tower_service::Service;

use super::body::ResponseBody;
use super::future::{ResponseFuture, announce};
use super::layer::LayerConfig;
use crate::limiter::Asker;
use crate::matching::Head;

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
///
/// The inner service has to be `Clone`, because a request that waits takes one with it. The request's body has to be
/// `Send + 'static`, because that of a refused upload is read in a task, so that the client sees the refusal.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) config: Arc<LayerConfig>,
}

impl<S, RequestBody, B> Service<Request<RequestBody>> for RateLimit<S>
where
    S: Service<Request<RequestBody>, Response = Response<B>> + Clone,
    RequestBody: Body + Send + 'static,
    B: Body,
{
    type Response = Response<ResponseBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, RequestBody>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Request<RequestBody>) -> Self::Future {
        let LayerConfig { limiter, only, with_decision } = &*self.config;
        limiter.check_layers_once();
        match limiter.decide(
            &Head::of(&request).with_body(&request),
            only.as_ref().map_or(Asker::Layer, Asker::Only),
        ) {
            Answer::Ready(Ok(mut permit)) => {
                announce(&mut permit, &mut request, *with_decision);
                ResponseFuture::running(self.inner.call(request), permit)
            }
            Answer::Ready(Err(refusal)) => ResponseFuture::refused(refusal, request),
            Answer::Pending(decision) => {
                // The clone has not been polled ready, so it is the one that stays behind.
                let clone = self.inner.clone();
                let ready = std::mem::replace(&mut self.inner, clone);
                ResponseFuture::waiting(decision, ready, request, *with_decision)
            }
        }
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}
