use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower_quota_core::Answer;
use tower_service::Service;

use super::body::ResponseBody;
use super::future::ResponseFuture;
use crate::limiter::Mount;

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
///
/// The inner service has to be `Clone`, because a request that waits takes one with it.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) mount: Arc<Mount>,
}

impl<S, RequestBody, B> Service<Request<RequestBody>> for RateLimit<S>
where
    S: Service<Request<RequestBody>, Response = Response<B>> + Clone,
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
        let mut admission = match self.mount.decide(&request) {
            None => None,
            Some(Answer::Ready(Ok(admission))) => Some(admission),
            Some(Answer::Ready(Err(refusal))) => {
                return ResponseFuture::refused(refusal, &self.mount, &request);
            }
            Some(Answer::Pending(decision)) => {
                // The clone has not been polled ready, so it is the one that stays behind.
                let clone = self.inner.clone();
                let ready = std::mem::replace(&mut self.inner, clone);
                return ResponseFuture::waiting(decision, Arc::clone(&self.mount), ready, request);
            }
        };
        self.mount.start(admission.as_mut(), request.extensions_mut());
        ResponseFuture::running(self.inner.call(request), admission)
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}
