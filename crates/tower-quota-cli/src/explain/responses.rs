//! The first response and the first refusal, if the caller is new and sends without a pause.

use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response};
use tower_quota::store::Answer;
use tower_quota::{Limiter, ManualClock, Refusal};

use crate::text::{counted, number, printable};

/// How many equal requests are tried in search of a refusal.
const MOST_REQUESTS: u64 = 100_000;
/// Longer than any request waits in a queue.
const PAST_ALL_WAITS: Duration = Duration::from_secs(367 * 86_400);

pub(super) fn describe(limiter: &Limiter, request: &Request<()>, clock: &ManualClock) -> String {
    let (mut text, policies) = (String::new(), limiter.policies());
    // These are kept to the end, so that slots and places in queues stay taken.
    let (mut answered, mut permits, mut queued) = (Vec::new(), Vec::new(), Vec::new());
    let is_for_slots = |refusal: &Refusal| {
        let policy = policies.settings().find(refusal.policy());
        policy.is_some_and(|policy| policy.effective_algorithm().counts_in_flight())
    };
    for sent in 1..=MOST_REQUESTS {
        match limiter.admit(request) {
            Answer::Ready(Ok(permit)) if sent == 1 => {
                if let Some(response) = permit.finish(Response::new(())).now_or_never() {
                    text += &format!("\nThe first request gets:\n\n{}", head(&response));
                    answered.push(response);
                }
            }
            Answer::Ready(Ok(permit)) => permits.push(permit),
            Answer::Pending(waiting) => queued.push((sent, waiting)),
            // The queue for slots is full, but those in it are refused sooner or later too.
            Answer::Ready(Err(refusal)) if !queued.is_empty() && is_for_slots(&refusal) => break,
            Answer::Ready(Err(refusal)) => {
                let which = match (sent, queued.len() as u64) {
                    (1, _) => "The request".to_owned(),
                    (_, 0) => format!("Sent at the same moment, request {}", number(sent)),
                    (_, queued) => format!(
                        "Sent at the same moment, with {} in a queue, request {}",
                        counted(queued, "request"),
                        number(sent)
                    ),
                };
                return text + &refused(&which, refusal);
            }
        }
    }
    clock.advance(PAST_ALL_WAITS);
    for (sent, waiting) in &mut queued {
        if let Some(Err(refusal)) = waiting.now_or_never() {
            let which = format!(
                "Sent at the same moment, request {} waits for a slot, and if none comes free in time",
                number(*sent)
            );
            return text + &refused(&which, refusal);
        }
    }
    let all = counted(MOST_REQUESTS, "request");
    format!("{text}\nNone of {all} sent at the same moment is refused.\n")
}

fn refused(which: &str, refusal: Refusal) -> String {
    let response = refusal.into_http();
    let body = printable(&String::from_utf8_lossy(response.body()));
    format!("\n{which} gets:\n\n{}\n  {body}\n", head(&response))
}

fn head<B>(response: &Response<B>) -> String {
    let mut head = format!("  HTTP/1.1 {}\n", response.status());
    for (name, value) in response.headers() {
        head += &format!("  {name}: {}\n", value.to_str().unwrap_or_default());
    }
    head
}
