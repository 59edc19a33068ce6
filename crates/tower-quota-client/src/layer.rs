use std::future::poll_fn;
use std::task::{Context, Poll};

use http::header::HOST;
use http::{Extensions, HeaderMap, Request, Response, Uri};
use http_body::Body;
use tower_layer::Layer;
use tower_quota_core::BoxFuture;
use tower_service::Service;

use crate::body::{BoxError, PaceBody};
use crate::call::{Call, Next, RequestHead, ResponseHead, origin};
use crate::pacer::Pacer;

/// A [`Pacer`] as a Tower layer.
///
/// The inner service gets each request's body as a [`PaceBody`]. One whose length is known and at
/// most 1 MiB is kept in memory, so that it can be sent again; any other is sent once.
///
/// With the feature `follow-redirect`, it notices the [redirects](Pacer#redirects) of a `tower_http`
/// `FollowRedirect` inside it. With any other layer that follows redirects, put this one inside that layer.
#[derive(Clone, Debug)]
pub struct PaceLayer(Pacer);

impl PaceLayer {
    /// Every service that this wraps shares `pacer`.
    pub fn new(pacer: Pacer) -> Self {
        Self(pacer)
    }
}

impl<S> Layer<S> for PaceLayer {
    type Service = Pace<S>;

    fn layer(&self, inner: S) -> Pace<S> {
        Pace { inner, pacer: self.0.clone() }
    }
}

/// The service that [`PaceLayer`] makes. Its error is the inner one, or a [`GaveUp`](crate::GaveUp).
#[derive(Clone, Debug)]
pub struct Pace<S> {
    inner: S,
    pacer: Pacer,
}

impl<S, RequestBody, B> Service<Request<RequestBody>> for Pace<S>
where
    S: Service<
            Request<PaceBody<RequestBody>>,
            Response = Response<B>,
            Error: Into<BoxError>,
            Future: Send,
        > + Clone
        + Send
        + 'static,
    RequestBody: Body<Error: Into<BoxError>> + Send + 'static,
    B: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<PaceBody<B>>;
    type Error = BoxError;
    type Future = BoxFuture<Result<Self::Response, BoxError>>;

    /// The inner service is made ready for each attempt, so that a wait holds none of its capacity.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let (pacer, mut inner) = (self.pacer.clone(), self.inner.clone());
        Box::pin(async move {
            let mut body = PaceBody::new(body);
            body.buffer().await;
            let about = RequestHead {
                method: &head.method,
                origin: origin_of(&head.uri, &head.headers),
                path: head.uri.path(),
                headers: &head.headers,
                extensions: &head.extensions,
                body: &body.whole().unwrap_or_default(),
                client: None,
            };
            let mut call = Call::new(&pacer, about);
            call.label(&mut head.headers);
            call.turn().await?;
            loop {
                let spare = body.replay();
                poll_fn(|cx| inner.poll_ready(cx)).await.map_err(Into::into)?;
                let mut response = inner
                    .call(Request::from_parts(head.clone(), body))
                    .await
                    .map_err(Into::into)?
                    .map(PaceBody::new);
                let refusal = call.needs_body(response.status(), response.headers());
                let start = if refusal { response.body_mut().peek().await } else { Vec::new() };
                let (mut answered, mut answer) = response.into_parts();
                let last = last_uri(&answered.extensions).filter(|last| **last != head.uri);
                let reply = ResponseHead {
                    status: answered.status,
                    headers: &answered.headers,
                    body: &start,
                    redirected: last.map(|last| (origin_of(last, &head.headers), last.path())),
                };
                match call.conclude(reply, spare).await {
                    Next::Again(spare) => {
                        body = spare;
                        continue;
                    }
                    Next::Stop(gave_up) => drop(answered.extensions.insert(gave_up)),
                    // In process, a body can know its length without a `Content-Length`.
                    Next::Done(held_slots) => {
                        answer.held_slots =
                            held_slots.filter(|_| answer.size_hint().exact().is_none())
                    }
                }
                return Ok(Response::from_parts(answered, answer));
            }
        })
    }
}

fn origin_of(uri: &Uri, headers: &HeaderMap) -> String {
    let host = uri.host().or_else(|| headers.get(HOST)?.to_str().ok()).unwrap_or_default();
    origin(uri.scheme_str().unwrap_or("http"), host, uri.port_u16())
}

/// Where an inner `FollowRedirect` ended up.
#[cfg_attr(not(feature = "follow-redirect"), expect(unused_variables))]
fn last_uri(response: &Extensions) -> Option<&Uri> {
    #[cfg(feature = "follow-redirect")]
    if let Some(last) = response.get::<tower_http::follow_redirect::RequestUri>() {
        return Some(&last.0);
    }
    None
}
