//! Reading and dropping the body of a refused request.
//!
//! A server closes an HTTP/1 connection whose body is left unread. A client that is still sending then gets a
//! broken pipe, and never sees the refusal. HTTP/2 ends the one stream, and needs none of this.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use bytes::Buf;
use http::header::EXPECT;
use http::{Request, Version};
use http_body::Body;
use tokio::runtime::Handle;
use tokio::time::timeout;

const MAX_BYTES: u64 = 32 << 20;
const MAX_TIME: Duration = Duration::from_secs(30);
const MAX_SILENCE: Duration = Duration::from_secs(5);

/// It goes on beside the response, which does not wait for it.
#[inline]
pub(super) fn discard<B: Body + Send + 'static>(request: Request<B>) {
    let is_on_its_way = !request.body().is_end_stream()
        && request.version() <= Version::HTTP_11
        && request.body().size_hint().lower() <= MAX_BYTES
        // Reading would have the server ask for a body that the client has offered to hold back.
        && !request.headers().contains_key(EXPECT);
    if is_on_its_way && let Ok(runtime) = Handle::try_current() {
        let body = request.into_body();
        runtime.spawn(async { timeout(MAX_TIME, read(body)).await });
    }
}

async fn read(body: impl Body) {
    let (mut body, mut bytes) = (pin!(body), 0);
    while bytes <= MAX_BYTES {
        let length = poll_fn(|cx| {
            let frame = body.as_mut().poll_frame(cx);
            frame.map(|frame| Some(frame?.ok()?.data_ref().map_or(0, Buf::remaining)))
        });
        let Ok(Some(length)) = timeout(MAX_SILENCE, length).await else { return };
        bytes += length as u64;
    }
}
