//! The time that counting bytes, a running cost and a socket's messages take.

use std::convert::Infallible;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use futures_util::{FutureExt, StreamExt, stream};
use tower::Service;
use tower_quota::{Cost, Identity, RateLimitLayer, RunningCost, SocketPermit};

use crate::Error;
use crate::report::{Report, median};

static ZEROS: [u8; 8000] = [0; 8000];
const FRAMES: usize = 100;

/// Makes a body of frames of this size.
type Make = fn(usize) -> Body;

/// A row's name, its policy's settings, the request's body and the response's.
const FORMS: [(&str, &str, Make, Make); 5] = [
    ("A request with a length", "count_bytes = 'request'", whole, none),
    ("A request of 100 chunks", "count_bytes = 'request'", chunks, none),
    ("A response with a length", "count_bytes = 'response'", none, whole),
    ("A response of 100 chunks", "count_bytes = 'response'", none, chunks),
    ("Both, with lengths", "count_bytes = 'both'", whole, whole),
];

fn none(_: usize) -> Body {
    Body::empty()
}

fn whole(size: usize) -> Body {
    Body::from(&ZEROS[..size])
}

fn chunks(size: usize) -> Body {
    Body::from_stream(
        stream::repeat(Ok::<_, Infallible>(Bytes::from_static(&ZEROS[..size]))).take(FRAMES),
    )
}

async fn drain(body: Body) {
    body.into_data_stream().count().await;
}

fn layer(settings: &str) -> Result<RateLimitLayer, Error> {
    let file = format!(
        "identity.user = 'extension'; [[policy]]; name = 'p'; key = 'user'; limit = '1,000,000,000,000/s'; {settings}"
    );
    Ok(RateLimitLayer::new(file.replace("; ", "\n").parse()?))
}

fn respond(router: &mut Router, user: &str, body: Body) -> Response {
    let mut request = Request::new(body);
    request.extensions_mut().insert(Identity::new().with("user", user));
    let Ok(response) = router.call(request).now_or_never().expect("nothing waits");
    assert_eq!(response.status(), 200);
    response
}

/// The median of the nanoseconds that one call takes.
fn time(mut call: impl FnMut()) -> f64 {
    let mut round = || {
        let start = Instant::now();
        (0..500).for_each(|_| call());
        start.elapsed().as_nanos() as f64 / 500.0
    };
    median((0..31).map(|_| round()).collect())
}

/// What the layer adds to a request and its whole response.
fn added(bare: Router, settings: &str, body: impl Fn() -> Body) -> Result<f64, Error> {
    let [without, with] = [bare.clone(), bare.layer(layer(settings)?)].map(|router| {
        let mut router = router.with_state(());
        time(|| {
            drain(respond(&mut router, "ann", body()).into_body())
                .now_or_never()
                .expect("nothing waits")
        })
    });
    Ok(with - without)
}

fn streaming(size: usize) -> Response {
    let cost = RunningCost::new(Cost::new("tokens", 0));
    let own = cost.clone();
    let counted = chunks(size).into_data_stream().take_while(move |_| {
        own.add("tokens", 1);
        std::future::ready(!own.is_spent())
    });
    (Extension(cost), Body::from_stream(counted)).into_response()
}

pub(crate) fn each_form(report: &mut Report) -> Result<(), Error> {
    let runtime = tokio::runtime::Runtime::new()?;
    let (_entered, mut rows) = (runtime.enter(), Vec::new());
    let mut row = |name: &str, measure: &dyn Fn(usize) -> Result<f64, Error>| {
        rows.push(format!("{name} | {:.0} | {:.0}", measure(16)?, measure(8000)?));
        Ok::<_, Error>(())
    };
    for (name, settings, request, response) in FORMS {
        row(name, &|size| {
            let handler = async move |body: Body| (drain(body).await, response(size)).1;
            added(Router::new().fallback(handler), settings, || request(size))
        })?;
    }
    row("A `RunningCost` over 100 chunks", &|size| {
        added(
            Router::new().fallback(async move || streaming(size)),
            "unit = 'tokens'; cost = 1",
            Body::empty,
        )
    })?;
    row("A socket's message, by the size of its key", &|size| {
        let mut router = Router::new()
            .fallback(async |permit: SocketPermit| Extension(permit))
            .layer(layer("")?);
        let response = respond(&mut router, &"a".repeat(size), Body::empty());
        let permit = response.extensions().get::<SocketPermit>().ok_or("no permit")?;
        Ok(time(|| assert!(matches!(permit.check("p").now_or_never(), Some(Ok(_))))))
    })?;
    row("`check` with an `Identity`, by the size of its key", &|size| {
        let (limiter, identity) =
            (layer("")?.limiter(), Identity::new().with("user", "a".repeat(size)));
        Ok(time(|| assert!(matches!(limiter.check("p", &identity).now_or_never(), Some(Ok(_))))))
    })?;
    report.table("ns added | 16 bytes | 8 kB", &rows)
}
