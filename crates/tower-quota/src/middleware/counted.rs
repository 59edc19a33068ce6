//! Counting a request's body whose length is not declared, for `count_bytes`.

use std::any::{Any, TypeId};
use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::{Request, Version};
use http_body::{Body, Frame, SizeHint};
use tower_layer::Layer;
use tower_quota_wire::Grpc;
use tower_service::Service;

use super::discard::discard_rest;
use crate::limiter::{Permit, Upload};
use crate::lock;
use crate::matching::{BodyLength, Measured};
use crate::response::Refusal;

type BoxError = Box<dyn Error + Send + Sync>;

/// Those who pay for one body.
type Uploads = Mutex<Vec<Arc<Upload>>>;

/// Tells the layers inside that the request's body is a [`CountedBody`], or is read from one.
#[derive(Clone)]
struct Counting(Weak<Uploads>);

/// Lets `count_bytes` count requests' bodies that are neither axum's nor tonic's, such as hyper's `Incoming`.
/// Put it outside the [`RateLimitLayer`](crate::RateLimitLayer). Without it, such an upload with no length gets a 500.
///
/// With or without this layer, `count_bytes` charges bodies as they pass the `RateLimitLayer`, so compression outside
/// it makes no difference:
///
/// | Body | Is charged |
/// |---|---|
/// | A request's, with a length | In full, before the handler runs |
/// | A request's, with none | As the handler reads it, exactly, also in a fleet. At the limit the body fails, and the layer answers 429 in place of the handler. What has arrived stays charged, and `Retry-After` is for the next piece only |
/// | A response's, with a length | In full, with its head. Over 64 KiB, what was never sent is refunded |
/// | A response's, with none | About once a second, so its own headers leave it out |
///
/// A response is never cut off: a caller with one byte left gets all of it. So a caller can go over by all the
/// responses that it has in flight, and a `concurrency` policy bounds their number. The ledger bills no bytes for a
/// request that is answered with 400 or above.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountBytesLayer;

impl<S> Layer<S> for CountBytesLayer {
    type Service = CountBytesService<S>;

    fn layer(&self, inner: S) -> CountBytesService<S> {
        CountBytesService(inner)
    }
}

/// The service that [`CountBytesLayer`] makes.
#[derive(Clone, Debug)]
pub struct CountBytesService<S>(S);

impl<S: Service<Request<CountedBody<B>>>, B: Body> Service<Request<B>> for CountBytesService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> S::Future {
        let payers = exact_length(request.body()).is_none().then(|| Payers::new(&mut request));
        self.0.call(request.map(|body| CountedBody::new(body, payers)))
    }
}

/// A request's body that fails with the [`Refusal`] once a policy with `count_bytes` has no room for more of it.
/// The layer then answers with that refusal, whatever the handler has made of the error.
pub struct CountedBody<B> {
    /// `None` once it has been refused.
    body: Option<B>,
    payers: Option<Payers>,
    /// What is left of the last frame.
    unpaid: Bytes,
}

struct Payers {
    uploads: Arc<Uploads>,
    is_http1: bool,
    is_grpc: bool,
}

impl Payers {
    fn new<B>(request: &mut Request<B>) -> Self {
        let uploads = Arc::default();
        request.extensions_mut().insert(Counting(Arc::downgrade(&uploads)));
        let is_grpc = Grpc::of_request(request.method(), request.headers()).is_some();
        Self { uploads, is_http1: request.version() <= Version::HTTP_11, is_grpc }
    }

    fn poll_pay(&self, wanted: usize, cx: &mut Context<'_>) -> Poll<Result<usize, Refusal>> {
        let (uploads, mut bytes) = (lock(&self.uploads), wanted as u64);
        for upload in uploads.iter() {
            bytes = ready!(upload.poll_room(bytes, cx))?;
        }
        for upload in uploads.iter() {
            upload.pass(bytes);
        }
        Poll::Ready(Ok(bytes as usize))
    }

    /// A gRPC handler whose response has begun can only pass a status on.
    fn error(&self, refusal: Refusal) -> BoxError {
        match self.is_grpc {
            #[cfg(feature = "tonic")]
            true => tonic::Status::from(refusal).into(),
            _ => refusal.into(),
        }
    }
}

impl Drop for Payers {
    fn drop(&mut self) {
        for upload in lock(&self.uploads).iter() {
            upload.finish();
        }
    }
}

impl<B> CountedBody<B> {
    fn new(body: B, payers: Option<Payers>) -> Self {
        Self { body: Some(body), payers, unpaid: Bytes::new() }
    }
}

impl<B> Body for CountedBody<B>
where
    B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let Some(body) = &mut this.body else {
            return Poll::Ready(Some(Err("the body was refused".into())));
        };
        if this.unpaid.is_empty() {
            let Some(frame) = ready!(Pin::new(body).poll_frame(cx)) else {
                this.payers = None;
                return Poll::Ready(None);
            };
            let frame = frame
                .map_err(Into::into)?
                .map_data(|mut data| data.copy_to_bytes(data.remaining()));
            match frame.into_data() {
                Ok(data) => this.unpaid = data,
                Err(trailers) => return Poll::Ready(Some(Ok(trailers))),
            }
        }
        let mut paid = this.unpaid.len();
        if let Some(payers) = this.payers.as_ref().filter(|_| paid > 0) {
            paid = ready!(payers.poll_pay(paid, cx)).map_err(|refusal| {
                if let Some(rest) = this.body.take().filter(|_| payers.is_http1) {
                    discard_rest(rest);
                }
                payers.error(refusal)
            })?;
        }
        Poll::Ready(Some(Ok(Frame::data(this.unpaid.split_to(paid)))))
    }

    fn is_end_stream(&self) -> bool {
        self.unpaid.is_empty() && self.body.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.body, &self.payers) {
            (Some(body), None) => body.size_hint(),
            _ => SizeHint::default(),
        }
    }
}

impl<B> fmt::Debug for CountedBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CountedBody").finish_non_exhaustive()
    }
}

/// Wraps a body in place, which works only for a type that can hold any other body.
type Wrap = fn(&mut dyn Any, Payers);

fn wrapper_of<B: 'static>() -> Option<Wrap> {
    let wrappers: &[(TypeId, Wrap)] = &[
        #[cfg(feature = "axum")]
        (TypeId::of::<axum::body::Body>(), |body, payers| {
            wrap(body, payers, axum::body::Body::new)
        }),
        #[cfg(feature = "tonic")]
        (TypeId::of::<tonic::body::Body>(), |body, payers| {
            wrap(body, payers, tonic::body::Body::new)
        }),
    ];
    wrappers.iter().find(|(known, _)| *known == TypeId::of::<B>()).map(|&(_, wrap)| wrap)
}

#[cfg(any(feature = "axum", feature = "tonic"))]
fn wrap<B: Default + 'static>(body: &mut dyn Any, payers: Payers, boxed: fn(CountedBody<B>) -> B) {
    if let Some(body) = body.downcast_mut::<B>() {
        *body = boxed(CountedBody::new(std::mem::take(body), Some(payers)));
    }
}

fn exact_length(body: &impl Body) -> Option<u64> {
    if body.is_end_stream() { Some(0) } else { body.size_hint().exact() }
}

fn uploads_of<B>(request: &Request<B>) -> Option<Arc<Uploads>> {
    request.extensions().get::<Counting>()?.0.upgrade()
}

impl<B: Body + 'static> Measured for Request<B> {
    fn length(&self) -> BodyLength {
        match exact_length(self.body()) {
            Some(length) => BodyLength::Exact(length),
            None if wrapper_of::<B>().is_some() || uploads_of(self).is_some() => {
                BodyLength::Counted
            }
            None => BodyLength::Uncounted,
        }
    }
}

/// Has the permit's policies pay for the request's body as it is read.
#[cold]
pub(super) fn count<B: 'static>(request: &mut Request<B>, permit: &mut Permit) {
    let own = permit.begin_uploads(Grpc::of_request(request.method(), request.headers()));
    let uploads = match wrapper_of::<B>() {
        Some(wrap) => {
            let payers = Payers::new(request);
            let uploads = Arc::clone(&payers.uploads);
            wrap(request.body_mut(), payers);
            Some(uploads)
        }
        None => uploads_of(request),
    };
    if let Some(uploads) = uploads {
        lock(&uploads).extend(own);
    }
}
