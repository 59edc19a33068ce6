use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::header::CONNECTION;
use http::{Extensions, HeaderValue, Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_quota_core::BoxFuture;
use tower_quota_wire::Grpc;
use tower_service::Service;

use super::body::ResponseBody;
use super::{counted, discard};
use crate::limiter::{Decided, PendingOutcomes, Permit};
use crate::matching::Head;
use crate::response::Refusal;

pin_project! {
    /// The future of [`RateLimit`](crate::RateLimit).
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: State<S, B>,
    }
}

pin_project! {
    // What is rare is boxed, so that the future of an ordinary request stays small.
    #[project = Projected]
    #[project_replace = Replaced]
    enum State<S, B>
    where
        S: Service<Request<B>>,
    {
        Waiting { decision: BoxFuture<Decided>, parked: Box<(S, Request<B>, bool)> },
        Running { #[pin] future: S::Future, permit: Option<Permit> },
        Settling { standings: PendingOutcomes, parked: Box<(Option<Permit>, S::Response)> },
        Refused { refusal: Refusal, grpc: Option<Grpc>, closes: bool, extensions: Extensions },
        Done,
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn waiting(
        decision: BoxFuture<Decided>,
        inner: S,
        request: Request<B>,
        with_decision: bool,
    ) -> Self {
        Self {
            state: State::Waiting { decision, parked: Box::new((inner, request, with_decision)) },
        }
    }

    /// The permit has been [announced](announce) to the request that `future` answers.
    #[inline(always)]
    pub(super) fn running(future: S::Future, permit: Permit) -> Self {
        Self { state: State::Running { future, permit: Some(permit) } }
    }

    #[inline]
    pub(super) fn refused(refusal: Refusal, mut request: Request<B>) -> Self
    where
        B: Body + Send + 'static,
    {
        let refusal = refusal.redirected(Refusal::is_redirected(Head::of(&request)));
        let grpc = Grpc::of_request(request.method(), request.headers());
        // The response uses the memory of the request's extensions.
        let mut extensions = std::mem::take(request.extensions_mut());
        extensions.clear();
        Self {
            state: State::Refused { refusal, grpc, closes: discard::discard(request), extensions },
        }
    }
}

impl<S, RequestBody, B> Future for ResponseFuture<S, RequestBody>
where
    S: Service<Request<RequestBody>, Response = Response<B>>,
    RequestBody: Body + Send + 'static,
    B: Body,
{
    type Output = Result<Response<ResponseBody<B>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            match state.as_mut().project() {
                Projected::Waiting { decision, .. } => {
                    let decided = ready!(decision.as_mut().poll(cx));
                    if let Replaced::Waiting { parked, .. } =
                        state.as_mut().project_replace(State::Done)
                    {
                        let (mut inner, mut request, with_decision) = *parked;
                        let next = match decided {
                            Ok(mut permit) => {
                                announce(&mut permit, &mut request, with_decision);
                                Self::running(inner.call(request), permit)
                            }
                            Err(refusal) => Self::refused(refusal, request),
                        };
                        state.set(next.state);
                    }
                }
                Projected::Running { future, permit } => {
                    let answer = ready!(future.poll(cx));
                    let open = permit.as_mut().expect("ResponseFuture polled after completion");
                    if let Some((refusal, grpc)) = open.refused_upload() {
                        return Poll::Ready(Ok(stop_upload(permit, refusal, grpc)));
                    }
                    let response = match answer {
                        Ok(response) => response,
                        Err(error) => {
                            open.fail();
                            *permit = None;
                            return Poll::Ready(Err(error));
                        }
                    };
                    let Some(standings) =
                        open.settle_by(&response, |body| body.size_hint().exact())
                    else {
                        return Poll::Ready(Ok(finish(permit, response)));
                    };
                    let parked = Box::new((permit.take(), response));
                    state.set(State::Settling { standings, parked });
                }
                Projected::Settling { standings, .. } => {
                    let standings = ready!(standings.as_mut().poll(cx));
                    if let Replaced::Settling { parked, .. } =
                        state.as_mut().project_replace(State::Done)
                    {
                        let (mut permit, response) = *parked;
                        if let Some(permit) = &mut permit {
                            permit.update(standings);
                        }
                        return Poll::Ready(Ok(finish(&mut permit, response)));
                    }
                }
                Projected::Refused { .. } => {
                    if let Replaced::Refused { refusal, grpc, closes, extensions } =
                        state.as_mut().project_replace(State::Done)
                    {
                        let mut response =
                            refusal.respond(grpc, extensions).map(ResponseBody::refusal);
                        if closes {
                            response
                                .headers_mut()
                                .insert(CONNECTION, HeaderValue::from_static("close"));
                        }
                        return Poll::Ready(Ok(response));
                    }
                }
                Projected::Done => panic!("ResponseFuture polled after completion"),
            }
        }
    }
}

/// Readies an admitted request for the inner service.
#[inline(always)]
pub(super) fn announce<B: 'static>(
    permit: &mut Permit,
    request: &mut Request<B>,
    with_decision: bool,
) {
    permit.announce(request.extensions_mut(), with_decision);
    if permit.awaits_upload() {
        counted::count(request, permit);
    }
}

/// The handler has seen only that the body failed, so the refusal takes the place of its answer.
#[cold]
fn stop_upload<B>(
    permit: &mut Option<Permit>,
    refusal: Refusal,
    grpc: Option<Grpc>,
) -> Response<ResponseBody<B>> {
    let response = refusal.respond(grpc, Extensions::new());
    if let Some(mut permit) = permit.take() {
        drop(permit.settle_by(&response, |body| Some(body.len() as u64)));
    }
    response.map(ResponseBody::refusal)
}

/// Takes the permit out. It is left where it is until then, since moving it is a good part of the work.
#[inline(always)]
fn finish<B>(permit: &mut Option<Permit>, mut response: Response<B>) -> Response<ResponseBody<B>> {
    if let Some(permit) = permit {
        permit.write_headers(&mut response);
    }
    let held = permit.take_if(|permit| permit.needed_until_body_ends()).map(Box::new);
    *permit = None;
    response.map(|body| ResponseBody::inner(body, held))
}

impl Permit {
    /// Does for a handler's response what the layer does for its own policies: settles by
    /// `count_statuses` and `Cost`, adds the headers, and holds a slot until the body ends.
    pub async fn finish<B>(mut self, response: Response<B>) -> Response<ResponseBody<B>> {
        if let Some(standings) = self.settle_by(&response, |_| None) {
            self.update(standings.await);
        }
        finish(&mut Some(self), response)
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
