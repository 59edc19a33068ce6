use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::limiter::Permit;

pin_project! {
    /// The inner service's body, or a refusal's.
    ///
    /// It holds the request's concurrency slots and running cost until it ends or is dropped.
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = Projected]
    enum Kind<B> {
        Inner { #[pin] body: B, held: Option<Box<Permit>> },
        Refusal { bytes: Bytes },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, held: Option<Box<Permit>>) -> Self {
        Self { kind: Kind::Inner { body, held } }
    }

    pub(super) fn refusal(bytes: Bytes) -> Self {
        Self { kind: Kind::Refusal { bytes } }
    }
}

/// An empty body, which layers such as `CorsLayer` need for responses of their own.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            Projected::Refusal { bytes } => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            Projected::Inner { mut body, held } => {
                let polled = body.as_mut().poll_frame(cx);
                if let Some(permit) = held {
                    permit.poll_running(cx);
                }
                // For `Bytes` this is a move, not a copy.
                let into_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
                let frame =
                    ready!(polled).map(|frame| frame.map(|frame| frame.map_data(into_bytes)));
                if let Some(permit) = held {
                    if let Some(Ok(frame)) = &frame {
                        permit.watch(frame);
                    }
                    // Let go before the last frame leaves, so a client that has it all finds its slot free.
                    if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) || body.is_end_stream()
                    {
                        *held = None;
                    }
                }
                Poll::Ready(frame)
            }
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Refusal { bytes } => bytes.is_empty(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Refusal { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
