//! Which vendors' refusals let a POST be sent again, and which can never pass.

use axum::response::Redirect;
use axum::{Router, routing};
use reqwest_middleware::ClientBuilder;
use tower_quota_client::{Cost, GaveUp, Why};
use tower_quota_tests::api::{call, get};
use tower_quota_tests::server::{client, serve};

use crate::network::{outcome, pacer, refuses_once, response};

const OPENAI: &str = r#"{"error": {"message": "Rate limit reached. Please try again in 644ms.", "type": "tokens", "code": "rate_limit_exceeded"}}"#;
const ANTHROPIC: &str =
    r#"{"type": "error", "error": {"type": "rate_limit_error", "message": "Slower"}}"#;
const TOO_LARGE: &str = r#"{"error": {"message": "Request too large for m: Limit 30000, Requested 35064.", "type": "tokens", "code": "rate_limit_exceeded"}}"#;
const BARE_CODE: &str = r#"{"error": {"code": "rate_limit_exceeded"}}"#;
const BARE_TYPE: &str = r#"{"error": {"type": "rate_limit_error"}}"#;

/// How often a POST was sent, and why it stopped.
type Sent = (usize, Option<Why>);
const AGAIN: Sent = (2, None);
const UNSAFE: Sent = (1, Some(Why::NotIdempotent));
const NEVER: Sent = (1, Some(Why::ServerSaidNo));
const NO_REFUSAL: Sent = (1, None);

async fn assert_posts(table: &[(u16, &'static str, &'static str, Sent)]) {
    for &(status, fields, body, expected) in table {
        let network = refuses_once(status, fields, body);
        let why = outcome(network.send(&pacer(), &call("POST", "/")).await).1;
        assert_eq!((network.times().len(), why), expected, "{status} {fields} {body}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_is_sent_again_on_a_model_vendors_429_for_rate_and_on_nothing_else() {
    let spent = r#"{"type": "error", "error": {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}}"#;
    assert_posts(&[
        (429, "", OPENAI, AGAIN),
        (429, "", ANTHROPIC, AGAIN),
        (429, "x-should-retry: true", "", AGAIN),
        (429, "x-ratelimit-remaining-requests: 0", BARE_CODE, AGAIN),
        (429, "anthropic-ratelimit-tokens-remaining: 0", BARE_TYPE, AGAIN),
        // Other APIs use the same words.
        (429, "", BARE_CODE, UNSAFE),
        (429, "", BARE_TYPE, UNSAFE),
        (500, "x-should-retry: true", OPENAI, UNSAFE),
        (409, "x-should-retry: true", "", UNSAFE),
        (503, "x-should-retry: true\nretry-after: 1", OPENAI, UNSAFE),
        (529, "x-should-retry: true", ANTHROPIC, UNSAFE),
        (429, "x-should-retry: false", OPENAI, NEVER),
        (429, "x-should-retry: false", ANTHROPIC, NEVER),
        (429, "x-should-retry: true", spent, NEVER),
        (429, "x-should-retry: true", r#"{"error": {"type": "insufficient_quota"}}"#, NEVER),
        (429, "x-should-retry: true", TOO_LARGE, NEVER),
    ])
    .await;
}

#[tokio::test]
async fn no_vendors_refusal_has_a_redirected_post_sent_again() {
    let aws = r#"{"__type": "ThrottlingException"}"#;
    for (status, body) in [(429, OPENAI), (429, ANTHROPIC), (429, ""), (400, aws)] {
        let refuse = async move || response(status, "x-should-retry: true", body);
        let app = Router::new()
            .route("/see", routing::post(async || Redirect::to("/result")))
            .route("/moved", routing::post(async || Redirect::temporary("/result")))
            .route("/result", routing::any(refuse));
        let address = serve(app).await;
        for path in ["see", "moved"] {
            let client = ClientBuilder::new(client()).with(pacer()).build();
            let answer = client.post(format!("http://{address}/{path}")).send().await.unwrap();
            let gave_up = answer.extensions().get::<GaveUp>().unwrap();
            assert_eq!((gave_up.attempts as usize, Some(gave_up.why)), UNSAFE, "{path} {body}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_can_never_fit_is_given_up_and_holds_up_no_other() {
    let full =
        "x-ratelimit-limit-tokens: 30000\nx-ratelimit-remaining-tokens: 30000\nretry-after: 9";
    let stated = "ratelimit: p;a=100;w=60;c=500\nratelimit-policy: p;q=100;w=60";
    for (fields, body, tokens) in [(full, TOO_LARGE, 1), (full, ANTHROPIC, 35000), (stated, "", 1)]
    {
        let (network, pacer) = (refuses_once(429, fields, body), pacer());
        let large = get("/").with(Cost::new("tokens", tokens));
        assert_eq!(outcome(network.send(&pacer, &large).await), (429, Some(Why::ServerSaidNo)));
        let small = get("/").with(Cost::new("tokens", 1).with("requests", 1));
        assert_eq!(outcome(network.send(&pacer, &small).await), (200, None));
        assert_eq!(network.times(), [0.0, 0.0], "{fields} {body}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_the_limit_is_tried_again_where_it_may_yet_fit() {
    for fields in [
        // The estimate may be too high, and the burst may be above the limit.
        "x-ratelimit-limit-tokens: 30000\nx-ratelimit-remaining-tokens: 10\nretry-after: 9",
        "ratelimit: p;a=100;w=9;c=150\nratelimit-policy: p;q=100;w=60\nretry-after: 9",
    ] {
        let large = get("/").with(Cost::new("tokens", 35000));
        assert_eq!(
            outcome(refuses_once(429, fields, "").send(&pacer(), &large).await),
            (200, None)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn aws_throttling_is_known_in_each_of_its_forms() {
    let dynamo =
        r#"{"__type": "com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException"}"#;
    let query = "<ErrorResponse xmlns=\"a\"><Error><Code>Throttling</Code></Error></ErrorResponse>";
    let ec2 = "<?xml version=\"1.0\"?>\n<Response><Errors><Error><Code>RequestLimitExceeded</Code>";
    assert_posts(&[
        (400, "", r#"{"__type": "ThrottlingException", "message": "Rate exceeded"}"#, AGAIN),
        (400, "", dynamo, AGAIN),
        (400, "x-amzn-errortype: ThrottledException:http://internal.example/", "", AGAIN),
        (429, "x-amzn-errortype: TooManyRequestsException", "", AGAIN),
        (403, "x-amzn-query-error: RequestThrottled;Sender", "{}", AGAIN),
        (400, "x-amzn-requestid: 1", r#"{"code": "RequestThrottledException"}"#, AGAIN),
        (400, "", query, AGAIN),
        (503, "", ec2, AGAIN),
        (503, "", "<Error><Code>SlowDown</Code></Error>", AGAIN),
        (400, "", r#"{"__type": "TransactionInProgressException"}"#, UNSAFE),
        (400, "", r#"{"__type": "LimitExceededException"}"#, UNSAFE),
        (400, "", r#"{"__type": "ValidationException", "message": "Throttling"}"#, NO_REFUSAL),
        (400, "", r#"{"__type": "InvalidThrottlingException"}"#, NO_REFUSAL),
        (400, "", r#"{"message": "no such tag: <Code>Throttling</Code>"}"#, NO_REFUSAL),
        (400, "", r#"{"code": "Throttling"}"#, NO_REFUSAL),
        (400, "", "<Error><Code>", NO_REFUSAL),
    ])
    .await;
}

#[tokio::test(start_paused = true)]
async fn aws_throttling_pauses_the_others_for_as_long_as_it_says() {
    let network = refuses_once(400, "x-amz-retry-after: 2500", r#"{"__type": "Throttling"}"#);
    let pacer = tower_quota_client::Pacer::builder().max_attempts(1).build();
    let gave_up = network.send(&pacer, &get("/a")).await.1.unwrap();
    network.send(&pacer, &get("/b")).await;
    assert_eq!(gave_up.reason.as_deref(), Some("Throttling"));
    assert!((2.5..2.9).contains(&network.times()[1]), "{:?}", network.times());
}
