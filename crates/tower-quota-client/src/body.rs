use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};

use crate::held_slots::HeldSlots;

/// How much of a refusal's body is read, and for how long.
pub(crate) const REFUSAL_BYTES: usize = 16 << 10;
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// The longest request body that the Tower layer keeps, to send it again.
const REPLAY_BYTES: u64 = 1 << 20;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A body of which the start may have been read already. It gives the whole of it all the same.
pub struct PaceBody<B> {
    read: VecDeque<Result<Frame<Bytes>, BoxError>>,
    /// `None` once it has ended.
    rest: Option<Pin<Box<B>>>,
    pub(crate) held_slots: Option<HeldSlots>,
}

impl<B: Body<Error: Into<BoxError>>> PaceBody<B> {
    pub(crate) fn new(body: B) -> Self {
        Self { read: VecDeque::new(), rest: Some(Box::pin(body)), held_slots: None }
    }

    /// The start of a refusal's body.
    pub(crate) async fn peek(&mut self) -> Vec<u8> {
        let _ = tokio::time::timeout(REFUSAL_TIME, self.read_ahead(REFUSAL_BYTES)).await;
        self.data().flat_map(|data| data.iter().copied()).take(REFUSAL_BYTES).collect()
    }

    /// Reads a request's body into memory if its length is known and modest.
    pub(crate) async fn buffer(&mut self) {
        if self.size_hint().exact().is_some_and(|length| length <= REPLAY_BYTES) {
            self.read_ahead(REPLAY_BYTES as usize + 1).await;
        }
    }

    /// The bytes, if the whole body is in memory.
    pub(crate) fn whole(&self) -> Option<Bytes> {
        if self.rest.is_some() {
            return None;
        }
        match &self.data().cloned().collect::<Vec<_>>()[..] {
            [only] => Some(only.clone()),
            pieces => Some(pieces.concat().into()),
        }
    }

    /// A copy, if the whole body is in memory.
    pub(crate) fn replay(&self) -> Option<Self> {
        if self.rest.is_some() {
            return None;
        }
        let mut read = VecDeque::new();
        for frame in &self.read {
            let frame = frame.as_ref().ok()?;
            read.push_back(Ok(match frame.data_ref() {
                Some(data) => Frame::data(data.clone()),
                None => Frame::trailers(frame.trailers_ref()?.clone()),
            }));
        }
        Some(Self { read, rest: None, held_slots: None })
    }

    async fn read_ahead(&mut self, most: usize) {
        let mut length = 0;
        while length < most
            && let Some(frame) = poll_fn(|cx| self.poll_rest(cx)).await
        {
            // An empty frame counts too, or an endless run of them would never stop this.
            length += frame.as_ref().ok().and_then(Frame::data_ref).map_or(0, Bytes::len).max(1);
            self.read.push_back(frame);
        }
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let frame = std::task::ready!(rest.as_mut().poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) {
            (self.rest, self.held_slots) = (None, None);
        }
        let into_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
        Poll::Ready(
            frame.map(|frame| frame.map(|frame| frame.map_data(into_bytes)).map_err(Into::into)),
        )
    }

    fn data(&self) -> impl Iterator<Item = &Bytes> {
        self.read.iter().flatten().filter_map(Frame::data_ref)
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for PaceBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.read.pop_front() {
            Some(frame) => Poll::Ready(Some(frame)),
            None => self.poll_rest(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_empty() && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let read = self.data().map(|data| data.len() as u64).sum::<u64>();
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), |rest| rest.size_hint());
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(read));
        if let Some(upper) = rest.upper().filter(|_| self.read.iter().all(Result::is_ok)) {
            hint.set_upper(upper.saturating_add(read));
        }
        hint
    }
}

impl<B> fmt::Debug for PaceBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PaceBody").finish_non_exhaustive()
    }
}
