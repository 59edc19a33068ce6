//! `/v1/settle` and `/v1/renew`: what becomes of a request after its admission.

use http::{HeaderMap, StatusCode};
use serde_json::{Map, Value, json};
use tower_quota::Cost;

use crate::decision::write_headers;
use crate::failure::Failure;
use crate::fields::{Field, Fields};
use crate::permits::{Held, Permits};
use crate::stream::Stream;

pub(crate) async fn settle(mut fields: Fields<'_>, permits: &Permits) -> Result<Vec<u8>, Failure> {
    let (permit, status, cost) =
        (fields.required("permit")?, fields.required("status")?, cost(&mut fields)?);
    let status = if status.is_null() { None } else { Some(status.status()?) };
    fields.end()?;
    let mut held = permits.take(number(&permit, permits)?);
    let raised = match (&mut held, &cost) {
        (Some(Held::Streaming(stream)), Some(cost)) => stream.raise_to(cost),
        _ => Ok(()),
    };
    let (is_first, mut headers) = (held.is_some(), HeaderMap::new());
    match (held, status, cost) {
        (Some(Held::Admitted(permit)), Some(status), cost) => {
            let mut response = http::Response::new(());
            *response.status_mut() = status;
            if let Some(cost) = cost {
                response.extensions_mut().insert(cost);
            }
            headers = permit.finish(response).await.into_parts().0.headers;
        }
        (Some(Held::Admitted(permit)), None, Some(cost)) => permit.settle_with(&cost),
        (Some(held), ..) => held.hang_up().await,
        (None, ..) => {}
    }
    raised?;
    let mut json = format!(r#"{{"settled":{is_first},"headers":"#).into_bytes();
    write_headers(&mut json, &headers);
    json.push(b'}');
    Ok(json)
}

pub(crate) fn renew(mut fields: Fields<'_>, permits: &Permits) -> Result<Vec<u8>, Failure> {
    let (permit, cost) = (fields.required("permit")?, cost(&mut fields)?);
    let status = fields.optional("status").map(|status| status.status()).transpose()?;
    fields.end()?;
    let renewed = permits.renew(number(&permit, permits)?, |held| {
        let (held, raised) = match (held, &cost) {
            (Held::Admitted(permit), Some(cost)) => (
                Held::Streaming(Stream::begin(permit, status.unwrap_or(StatusCode::OK), cost)),
                Ok(()),
            ),
            (Held::Streaming(mut stream), Some(cost)) => {
                let raised = stream.raise_to(cost);
                (Held::Streaming(stream), raised)
            }
            (held, None) => (held, Ok(())),
        };
        let (remaining, is_spent): (Map<String, Value>, _) = match &held {
            Held::Streaming(stream) => (
                stream.remaining().map(|(unit, left)| (unit.to_owned(), left.into())).collect(),
                stream.is_spent(),
            ),
            Held::Admitted(_) => (Map::new(), false),
        };
        (held, raised.map(|()| (remaining, is_spent)))
    });
    let ended =
        || permit.wrong("it has been settled, or has expired").with_status(StatusCode::GONE);
    let (remaining, is_spent) = renewed.ok_or_else(ended)??;
    let answer = json!({ "renew_within": permits.timeout.as_secs(), "remaining": remaining, "spent": is_spent });
    Ok(answer.to_string().into_bytes())
}

/// A cost that names no unit counts as absent.
fn cost(fields: &mut Fields<'_>) -> Result<Option<Cost>, Failure> {
    let cost = fields.optional("cost").map(|cost| cost.cost()).transpose()?;
    Ok(cost.filter(|cost| *cost != Cost::default()))
}

fn number(permit: &Field<'_>, permits: &Permits) -> Result<u64, Failure> {
    let fix = "this instance has not given it; an app has to talk to one instance, and a restart ends all permits";
    permits
        .number_of(&permit.text()?)
        .ok_or_else(|| permit.wrong(fix).with_status(StatusCode::NOT_FOUND))
}
