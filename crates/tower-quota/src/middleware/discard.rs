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
use tokio::time::{sleep, timeout};

const MAX_BYTES: u64 = 32 << 20;
const MAX_TIME: Duration = Duration::from_secs(30);
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// By then the refusal has left. Reading before that would have the server answer `Expect: 100-continue`.
const HEAD_START: Duration = Duration::from_millis(200);

/// Reads the body in a task, so the response does not wait. Returns whether the connection has to close afterwards,
/// since a client that has offered to hold its body back may or may not send it.
#[inline]
pub(super) fn discard<B: Body + Send + 'static>(request: Request<B>) -> bool {
    let is_on_its_way = !request.body().is_end_stream()
        && request.version() <= Version::HTTP_11
        && request.body().size_hint().lower() <= MAX_BYTES;
    if !is_on_its_way {
        return false;
    }
    let Ok(runtime) = Handle::try_current() else { return false };
    let (is_offered, body) = (request.headers().contains_key(EXPECT), request.into_body());
    runtime.spawn(async move {
        if is_offered {
            sleep(HEAD_START).await;
        }
        timeout(MAX_TIME, read(body)).await
    });
    is_offered
}

/// For a body that the handler has begun to read.
pub(super) fn discard_rest(body: impl Body + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(timeout(MAX_TIME, read(body)));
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
