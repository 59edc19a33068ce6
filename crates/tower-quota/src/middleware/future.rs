use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::response::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_quota_core::BoxFuture;
use tower_quota_wire::Grpc;
use tower_service::Service;

use super::body::ResponseBody;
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
        Settling { standings: PendingOutcomes, parked: Box<(Permit, S::Response)> },
        Refused { refusal: Refusal, grpc: Option<Grpc> },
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

    /// Calls `inner` if the request is admitted.
    #[inline(always)]
    pub(super) fn decided(
        decided: Decided,
        inner: &mut S,
        mut request: Request<B>,
        with_decision: bool,
    ) -> Self {
        let state = match decided {
            Ok(permit) => {
                permit.announce(request.extensions_mut(), with_decision);
                permit.start();
                State::Running { future: inner.call(request), permit: Some(permit) }
            }
            Err(refusal) => State::Refused {
                refusal: refusal.redirected(Refusal::is_redirected(Head::of(&request))),
                grpc: Grpc::of(request.headers()),
            },
        };
        Self { state }
    }
}

impl<S, RequestBody, B> Future for ResponseFuture<S, RequestBody>
where
    S: Service<Request<RequestBody>, Response = Response<B>>,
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
                        let (mut inner, request, with_decision) = *parked;
                        state.set(Self::decided(decided, &mut inner, request, with_decision).state);
                    }
                }
                Projected::Running { future, permit } => {
                    let answer = ready!(future.poll(cx));
                    let mut permit = permit.take().expect("ResponseFuture polled after completion");
                    let (head, body) = match answer {
                        Ok(response) => response.into_parts(),
                        Err(error) => {
                            permit.fail();
                            return Poll::Ready(Err(error));
                        }
                    };
                    let Some(standings) = permit.settle_by(&head) else {
                        return Poll::Ready(Ok(finish(permit, head, body)));
                    };
                    let response = Response::from_parts(head, body);
                    state.set(State::Settling { standings, parked: Box::new((permit, response)) });
                }
                Projected::Settling { standings, .. } => {
                    let standings = ready!(standings.as_mut().poll(cx));
                    if let Replaced::Settling { parked, .. } =
                        state.as_mut().project_replace(State::Done)
                    {
                        let (mut permit, response) = *parked;
                        permit.update(standings);
                        let (head, body) = response.into_parts();
                        return Poll::Ready(Ok(finish(permit, head, body)));
                    }
                }
                Projected::Refused { .. } => {
                    if let Replaced::Refused { refusal, grpc } =
                        state.as_mut().project_replace(State::Done)
                    {
                        return Poll::Ready(Ok(refusal.respond(grpc).map(ResponseBody::refusal)));
                    }
                }
                Projected::Done => panic!("ResponseFuture polled after completion"),
            }
        }
    }
}

#[inline(always)]
fn finish<B>(permit: Permit, mut head: Parts, body: B) -> Response<ResponseBody<B>> {
    permit.write_headers(&mut head);
    let held = permit.needed_until_body_ends().then(|| Box::new(permit));
    Response::from_parts(head, ResponseBody::inner(body, held))
}

impl Permit {
    /// Does for a handler's response what the layer does for its own policies: settles by
    /// `count_statuses` and `Cost`, adds the headers, and holds a slot until the body ends.
    pub async fn finish<B>(mut self, response: Response<B>) -> Response<ResponseBody<B>> {
        let (head, body) = response.into_parts();
        if let Some(standings) = self.settle_by(&head) {
            self.update(standings.await);
        }
        finish(self, head, body)
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
