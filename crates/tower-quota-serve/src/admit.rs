//! `/v1/admit`: a whole request, decided as the layer would.

use std::net::SocketAddr;

use http::{HeaderMap, HeaderName, HeaderValue, Request, Version};
use tower_quota::store::Answer;
use tower_quota::{ClientIp, Identity, Limiter, Permit, PublicPath, Source};

use crate::failure::Failure;
use crate::fields::{Field, Fields};
use crate::permits::Permits;
use crate::{decision, described};

pub(crate) async fn admit(
    fields: Fields<'_>,
    limiter: &Limiter,
    permits: &Permits,
) -> Result<Vec<u8>, Failure> {
    let decided = match limiter.admit(&request(fields, limiter)?) {
        Answer::Ready(decided) => decided,
        Answer::Pending(decided) => decided.await,
    };
    let stays_open = decided.as_ref().is_ok_and(Permit::needs_ending);
    Ok(decision::write(decided, stays_open.then_some(permits)))
}

fn request(mut fields: Fields<'_>, limiter: &Limiter) -> Result<Request<()>, Failure> {
    let (method, path, ip) =
        (fields.required("method")?, fields.required("path")?, fields.required("ip")?);
    let mut request = Request::new(());
    // In HTTP/2 a POST that declares no length may have a body, so `count_bytes` cannot take it for empty.
    *request.version_mut() = Version::HTTP_2;
    *request.method_mut() =
        described::method(method.text()?.as_bytes()).map_err(|fix| method.wrong(fix))?;
    *request.uri_mut() =
        described::target(path.text()?.as_bytes()).map_err(|fix| path.wrong(fix))?;
    let ip = ClientIp::parse_address(&ip.text()?, false)
        .ok_or_else(|| ip.wrong("give an IP address, like 192.0.2.1"))?;
    if let Some(given) = fields.optional("headers") {
        *request.headers_mut() = headers(&given)?;
    }

    let mut path = PublicPath::new(request.uri().path()).for_any_router();
    if let Some(route) = fields.optional("route") {
        path = path.route(route.text()?);
    }
    let extensions = request.extensions_mut();
    extensions.insert(SocketAddr::new(ip, 0));
    extensions.insert(path);
    if let Some(identity) = identity(&mut fields, limiter)? {
        extensions.insert(identity);
    }
    if let Some(cost) = fields.optional("cost") {
        extensions.insert(cost.cost()?);
    }
    fields.end()?;
    Ok(request)
}

fn headers(given: &Field<'_>) -> Result<HeaderMap, Failure> {
    let mut headers = HeaderMap::new();
    for (name, values) in given.entries()? {
        let name = HeaderName::try_from(&*name)
            .map_err(|_| values.wrong("this is not a header's name"))?;
        values.each(|value| {
            let line = HeaderValue::from_bytes(value.text_or_digits()?.as_bytes());
            let line = line.map_err(|_| value.wrong("a header cannot hold a control character"))?;
            headers.try_append(&name, line).map(drop).map_err(|_| given.wrong("there are too many"))
        })?;
    }
    Ok(headers)
}

/// `None` if the app says nothing of the caller.
fn identity(fields: &mut Fields<'_>, limiter: &Limiter) -> Result<Option<Identity>, Failure> {
    let given =
        ["identity", "limits", "start_date", "billing_day"].map(|name| fields.optional(name));
    if given.iter().all(Option::is_none) {
        return Ok(None);
    }
    let [values, limits, date, day] = given;
    let mut identity = Identity::new();
    if let Some(values) = values {
        let policies = limiter.policies();
        for (name, value) in values.entries()? {
            // One that the file does not declare is allowed, so that an app can send it before a policy uses it.
            if let Some(source) =
                policies.settings().source(&name).filter(|source| **source != Source::Extension)
            {
                return Err(value.wrong(format_args!(
                    "the file reads this from `{source}`, not from `extension`"
                )));
            }
            identity = identity.with(name.into_owned(), value.text_or_digits()?);
        }
    }
    if let Some(limits) = limits {
        for (policy, limit) in limits.entries()? {
            identity = identity.with_limit(policy.into_owned(), limit.allowance()?);
        }
    }
    if let Some(date) = date {
        identity = identity.with_start_date(date.date()?);
    }
    if let Some(day) = day {
        identity = identity.with_billing_day(day.billing_day()?);
    }
    Ok(Some(identity))
}
