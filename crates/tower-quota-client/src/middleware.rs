use http::Extensions;
use reqwest::{Body, Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{Error, Middleware, Next as Rest};

use crate::body::PaceBody;
use crate::call::{Call, Next, RequestHead, ResponseHead, origin};
use crate::pacer::Pacer;

#[async_trait::async_trait]
impl Middleware for Pacer {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        rest: Rest<'_>,
    ) -> Result<Response, Error> {
        let mut url = request.url().clone();
        url.set_fragment(None);
        let head = RequestHead {
            method: request.method(),
            origin: origin_of(&url),
            path: url.path(),
            headers: request.headers(),
            extensions,
            body: request.body().and_then(Body::as_bytes).unwrap_or_default(),
            // Each client has its own clone of the pacer.
            client: Some(std::ptr::from_ref(self).addr()),
        };
        let mut call = Call::new(self, head);
        call.label(request.headers_mut());
        call.turn().await.map_err(Error::middleware)?;
        loop {
            let spare = request.try_clone();
            let response = rest.clone().run(request, extensions).await?;
            let needs_body = call.needs_body(response.status(), response.headers());
            let (mut response, start) =
                if needs_body { peek(response).await } else { (response, Vec::new()) };
            let last = response.url();
            let reply = ResponseHead {
                status: response.status(),
                headers: response.headers(),
                body: &start,
                redirected: is_redirect(&url, last).then(|| (origin_of(last), last.path())),
            };
            match call.conclude(reply, spare).await {
                Next::Again(spare) => request = spare,
                Next::Stop(gave_up) => {
                    response.extensions_mut().insert(gave_up);
                    return Ok(response);
                }
                Next::Done(None) => return Ok(response),
                Next::Done(held_slots) => {
                    let mut response = unpack(response);
                    response.body_mut().held_slots = held_slots;
                    return Ok(response.map(Body::wrap).into());
                }
            }
        }
    }
}

fn origin_of(url: &Url) -> String {
    origin(url.scheme(), url.host_str().unwrap_or_default(), url.port())
}

/// A response that an inner middleware has made itself, as a mock does, has reqwest's stand-in URL.
fn is_redirect(sent: &Url, answered: &Url) -> bool {
    sent != answered && answered.host_str() != Some("no.url.provided.local")
}

/// The response with its body intact, and the start of that body.
async fn peek(response: Response) -> (Response, Vec<u8>) {
    let mut response = unpack(response);
    let start = response.body_mut().peek().await;
    (response.map(Body::wrap).into(), start)
}

fn unpack(response: Response) -> http::Response<PaceBody<Body>> {
    // reqwest drops the URL on the way out, and looks for it in the extensions on the way in.
    let url = http::Response::builder().url(response.url().clone()).body(()).unwrap_or_default();
    let mut response = http::Response::<Body>::from(response).map(PaceBody::new);
    response.extensions_mut().extend(url.into_parts().0.extensions);
    response
}
