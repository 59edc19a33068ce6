//! The well-known APIs. Particular rows come first, and what most APIs do comes last.

use std::time::Duration;

use super::pushback::Reach::{Endpoint, Model, Object};
use super::pushback::Signal::{Concurrency, Final, Rate, Transient};
use super::{QuotaShape, RefusalShape as Refusal, Vendor};

const MINUTE: Duration = Duration::from_secs(60);

pub(super) fn vendors() -> Vec<Vendor> {
    vec![
        Vendor::new("Cloudflare", "cloudflare-docs: detect-response.mdx").refusal(
            Refusal::any_error(Final).is("cf-mitigated", "challenge").called("bot-challenge"),
        ),
        Vendor::new("tower-quota", "docs/contract.md")
            .refusal(Refusal::new([403], Final).is("/reason", "banned"))
            .refusal(Refusal::new([403], Final).is("/reason", "blocked"))
            // Requests to other paths may have a higher priority.
            .refusal(Refusal::new([503], Rate).is("/reason", "overloaded").reach(Endpoint))
            .refusal(grpc("7", Final).contains("grpc-retry-pushback-ms", "-")),
        openai(),
        anthropic(),
        stripe(),
        google(),
        github(),
        shopify(),
        azure(),
        aws(),
        bigcommerce(),
        strava(),
        binance(),
        Vendor::new("Discord", "discord/discord-api-docs: topics/rate-limits.mdx")
            .wait("/retry_after")
            .refusal(Refusal::new([429], Rate).is("x-ratelimit-scope", "shared").reach(Object)),
        Vendor::new("Atlassian", "developer.atlassian.com/cloud/jira/platform/rate-limiting")
            .reason("ratelimit-reason")
            .refusal(
                Refusal::new([429], Rate).contains("ratelimit-reason", "per-issue").reach(Object),
            ),
        Vendor::new("Telegram", "core.telegram.org/bots/api#responseparameters")
            .wait("/parameters/retry_after"),
        Vendor::new("Matrix", "matrix-org/matrix-spec: errors/rate_limited.yaml")
            .wait_millis("/retry_after_ms")
            .reason("/errcode"),
        Vendor::new("Dropbox", "dropbox/dropbox-api-spec: auth.stone").wait("/error/retry_after"),
        Vendor::new("X", "xdevplatform/docs: fundamentals/rate-limits.mdx")
            .quota(three_headers("x-rate-limit")),
        Vendor::new("gRPC", "grpc/proposal: A6-client-retries.md")
            .wait_millis("grpc-retry-pushback-ms")
            .refusal(grpc("8", Final).contains("grpc-retry-pushback-ms", "-"))
            // With no pushback, status 8 may as well be a message that is too large.
            .refusal(grpc("8", Rate).with_wait())
            .refusal(grpc("14", Rate).with_wait().reach(Endpoint)),
        most_apis(),
    ]
}

fn openai() -> Vendor {
    let quota = |name: &str, unit| {
        QuotaShape::new(&format!("x-ratelimit-remaining-{name}"))
            .limit(&format!("x-ratelimit-limit-{name}"))
            .reset(&format!("x-ratelimit-reset-{name}"))
            .called(name)
            .unit(unit)
            .gradual()
            .per_model()
    };
    // Its SDKs send these again, whatever the method. Other APIs use the same code, so that alone
    // is not enough.
    let for_rate = || Refusal::new([429], Rate).nothing_ran();
    let exceeded = || for_rate().is("/error/code", "rate_limit_exceeded");
    Vendor::new(
        "OpenAI",
        "help.openai.com/en/articles/5955604; openai/openai-python: _base_client.py",
    )
    .quota(quota("requests", "requests"))
    .quota(quota("tokens", "tokens"))
    .quota(quota("project-requests", "requests"))
    .quota(quota("project-tokens", "tokens"))
    .wait_millis("retry-after-ms")
    .wait_after("/error/message", "try again in ")
    .refusal(Refusal::new([429], Final).is("/error/type", "insufficient_quota"))
    .refusal(Refusal::new([429], Final).is("/error/code", "insufficient_quota"))
    // It asks for more than the whole limit, under the same code as a refusal that will pass.
    .refusal(
        Refusal::new([429], Final)
            .contains("/error/message", "request too large")
            .called("request-too-large"),
    )
    .refusal(Refusal::new([429, 529], Final).is("x-should-retry", "false"))
    .refusal(Refusal::new([403, 503], Final).is("x-should-retry", "false").with_wait())
    .refusal(for_rate().one_of("/error/type", ["requests", "tokens"]).has("/error/message"))
    .refusal(exceeded().is("/error/type", "rate_limit_error"))
    .refusal(exceeded().has("x-ratelimit-*-requests"))
    .refusal(exceeded().has("x-ratelimit-*-tokens"))
}

fn anthropic() -> Vendor {
    let quota = |unit: &str| {
        let header = |figure| format!("anthropic-ratelimit-{unit}-{figure}");
        let quota =
            QuotaShape::new(&header("remaining")).limit(&header("limit")).reset(&header("reset"));
        quota.unit(unit).gradual().per_model()
    };
    let spent = "enforced_spend_limit_reached";
    // As for OpenAI: its SDKs send these again, and the error's type is not Anthropic's alone.
    let for_rate = || Refusal::new([429], Rate).is("/error/type", "rate_limit_error").nothing_ran();
    let source =
        "docs.anthropic.com/en/api/rate-limits; anthropics/anthropic-sdk-python: _base_client.py";
    let vendor = Vendor::new("Anthropic", source)
        .refusal(Refusal::new([429], Final).contains("", spent).called(spent))
        .refusal(for_rate().is("/type", "error"))
        .refusal(for_rate().has("anthropic-ratelimit-*"))
        .refusal(Refusal::new([529], Rate));
    ["requests", "tokens", "input-tokens", "output-tokens"]
        .map(quota)
        .into_iter()
        .fold(vendor, Vendor::quota)
}

fn stripe() -> Vendor {
    let because =
        |reason, signal| Refusal::new([429], signal).is("stripe-rate-limited-reason", reason);
    Vendor::new("Stripe", "docs.stripe.com/rate-limits; stripe/stripe-go: stripe.go")
        .reason("stripe-rate-limited-reason")
        .refusal(Refusal::new([429], Final).is("stripe-should-retry", "false"))
        .refusal(Refusal::new([403, 503], Final).is("stripe-should-retry", "false").with_wait())
        .refusal(Refusal::new([429], Transient).is("/error/code", "lock_timeout"))
        .refusal(because("endpoint-rate", Rate).reach(Endpoint))
        .refusal(because("endpoint-concurrency", Concurrency).reach(Endpoint))
        .refusal(because("resource-specific", Rate).reach(Object))
}

fn google() -> Vendor {
    let because =
        |reason, signal| Refusal::new([403, 429], signal).is("/error/errors/*/reason", reason);
    Vendor::new("Google", "developers.google.com/drive/api/guides/limits; google-gemini/gemini-cli: googleQuotaErrors.ts")
        .wait("/error/details/*/retryDelay")
        .wait_after("/error/message", "retry in ")
        .reason("/error/errors/*/reason")
        .reason("/error/details/*/reason")
        // A quota for the day comes with a delay of seconds, after which it is still spent.
        .refusal(Refusal::new([429], Final).contains("/error/details/*/violations/*/quotaId", "PerDay"))
        .refusal(Refusal::new([429], Rate).contains("/error/details/*/violations/*/quotaId", "PerModel").reach(Model))
        .refusal(because("dailyLimitExceeded", Final))
        .refusal(because("rateLimitExceeded", Rate))
        .refusal(because("userRateLimitExceeded", Rate))
        .refusal(because("sharingRateLimitExceeded", Rate))
        .refusal(Refusal::new([403], Rate).is("/error/details/*/reason", "RATE_LIMIT_EXCEEDED"))
}

fn github() -> Vendor {
    let forbidden = |header| Refusal::new([403], Rate).has(header).contains("", "rate limit");
    let graphql = |kind| Refusal::new([200], Rate).is("/errors/*/type", kind).usual_wait(MINUTE);
    Vendor::new(
        "GitHub",
        "github/docs: rate-limits-for-the-rest-api.md; octokit/plugin-throttling.js",
    )
    .reason("/errors/*/type")
    .refusal(Refusal::new([403, 429], Rate).contains("", "secondary rate limit").usual_wait(MINUTE))
    .refusal(forbidden("x-ratelimit-remaining"))
    .refusal(forbidden("x-github-request-id"))
    // With a body that says nothing of limits, it is an ordinary 403 that spent the last of the quota.
    .refusal(Refusal::new([403], Rate).is("x-ratelimit-remaining", "0").lacks(""))
    .refusal(graphql("RATE_LIMITED"))
    .refusal(graphql("RATE_LIMIT"))
    .refusal(
        Refusal::new([200], Rate)
            .contains("/errors/*/message", "secondary rate limit")
            .usual_wait(MINUTE),
    )
}

fn shopify() -> Vendor {
    let code = |code, signal| Refusal::new([200], signal).is("/errors/*/extensions/code", code);
    let points = QuotaShape::new("/extensions/cost/throttleStatus/currentlyAvailable")
        .limit("/extensions/cost/throttleStatus/maximumAvailable")
        .refill_per_second("/extensions/cost/throttleStatus/restoreRate")
        .cost("/extensions/cost/requestedQueryCost")
        .unit("points");
    Vendor::new(
        "Shopify",
        "shopify.dev/docs/apps/build/apis/graphql-admin/rate-limits; Shopify/shopify-api-ruby",
    )
    // The bucket leaks a twentieth of its size each second, on every plan.
    .quota(QuotaShape::new("x-shopify-shop-api-call-limit").refills_in(Duration::from_secs(20)))
    .quota(points)
    .reason("/errors/*/extensions/code")
    // A query's cost is checked before it runs.
    .refusal(
        code("THROTTLED", Rate).has("/extensions/cost/throttleStatus").lacks("/data").nothing_ran(),
    )
    .refusal(code("THROTTLED", Rate))
    .refusal(code("MAX_COST_EXCEEDED", Final))
}

fn azure() -> Vendor {
    Vendor::new("Azure", "azure-docs: request-limits-and-throttling.md; azure-sdk-for-js: throttlingRetryStrategy.ts")
        .quota(QuotaShape::new("x-ms-ratelimit-remaining-*"))
        .quota(QuotaShape::new("x-ms-user-quota-remaining").reset("x-ms-user-quota-resets-after"))
        .wait_millis("x-ms-retry-after-ms")
        .wait("x-ms-ratelimit-*retry-after")
        .wait_as_last_resort("x-rate-limit-reset-tokens")
        .wait_as_last_resort("x-rate-limit-reset-requests")
        .wait_after("/error/message", "retry after ")
}

fn aws() -> Vendor {
    const THROTTLED: [&str; 10] = [
        "Throttling",
        "ThrottlingException",
        "ThrottledException",
        "RequestThrottled",
        "RequestThrottledException",
        "TooManyRequestsException",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "BandwidthLimitExceeded",
        "SlowDown",
    ];
    // The SDKs retry these too, but they can be about one resource, or about work that is under way.
    const BUSY: [&str; 4] = [
        "LimitExceededException",
        "TransactionInProgressException",
        "PriorRequestNotComplete",
        "EC2ThrottledException",
    ];
    let shapes = |place: &str| {
        let statuses = [400, 403, 429, 502, 503, 509];
        // Such a request was denied, and the SDKs send it again whatever its operation.
        let throttled = Refusal::new(statuses, Rate).one_of(place, THROTTLED).nothing_ran();
        [throttled, Refusal::new(statuses, Transient).one_of(place, BUSY)]
    };
    let mut vendor = Vendor::new("AWS", "boto/botocore: retries/standard.py, parsers.py")
        .wait_millis("x-amz-retry-after");
    for place in ["x-amzn-query-error", "x-amzn-errortype", "/__type", "<Code>"] {
        vendor = shapes(place).into_iter().fold(vendor.reason(place), Vendor::refusal);
    }
    // Many other APIs have a member of this name.
    let in_plain_json = ["/code", "/Code"].into_iter().flat_map(shapes);
    in_plain_json.map(|shape| shape.has("x-amzn-requestid")).fold(vendor, Vendor::refusal)
}

fn bigcommerce() -> Vendor {
    let quota = QuotaShape::new("x-rate-limit-requests-left")
        .limit("x-rate-limit-requests-quota")
        .reset_millis("x-rate-limit-time-reset-ms")
        .window_millis("x-rate-limit-time-window-ms");
    Vendor::new("BigCommerce", "bigcommerce/bigcommerce-api-python: connection.py, exception.py")
        .quota(quota)
        .wait_millis_as_last_resort("x-rate-limit-time-reset-ms")
}

fn strava() -> Vendor {
    let quota = |prefix, name| {
        QuotaShape::used(&format!("{prefix}-usage"))
            .limit(&format!("{prefix}-limit"))
            .windows([15 * MINUTE, 24 * 60 * MINUTE])
            .on_the_clock()
            .called(name)
    };
    Vendor::new("Strava", "developers.strava.com/docs/rate-limits")
        .quota(quota("x-ratelimit", "overall"))
        .quota(quota("x-readratelimit", "read"))
}

fn binance() -> Vendor {
    // No header gives the limit. This is the spot API's.
    let weight = QuotaShape::used("x-mbx-used-weight-1m")
        .known_limit(6000)
        .windows([MINUTE])
        .on_the_clock()
        .unit("weight");
    Vendor::new(
        "Binance",
        "binance/binance-spot-api-docs: rest-api.md, enums.md; developers.binance.com/docs/binance-spot-api-docs/websocket-api/rate-limits",
    )
    .quota(weight)
    // A 418 is a ban of at least two minutes. Some refused orders have run in part.
    .refusal(Refusal::new([418], Rate).with_wait())
    .refusal(Refusal::new([418], Rate).is("/code", "-1003").usual_wait(2 * MINUTE))
}

fn grpc(code: &str, signal: super::Signal) -> Refusal {
    Refusal::new([200], signal).is("grpc-status", code)
}

/// Draft 6, GitHub, GitLab, Discord, Docker Hub, Envoy and many more.
fn three_headers(prefix: &str) -> QuotaShape {
    let header = |figure| format!("{prefix}-{figure}");
    QuotaShape::new(&header("remaining"))
        .limit(&header("limit"))
        .window(&header("policy"))
        .window(&header("limit"))
        .reset(&header("reset-after"))
        .reset(&header("reset"))
        .reset(&header("resettime"))
        // Discord's bucket names a kind of route, and each channel, guild or webhook has its own.
        .name_per_object(&header("bucket"))
        .name(&header("resource"))
        .name(&header("name"))
}

fn most_apis() -> Vendor {
    Vendor::new(
        "Most APIs",
        "RFC 6585; RFC 9110, section 10.2.3; draft-ietf-httpapi-ratelimit-headers-06",
    )
    .quota(three_headers("ratelimit"))
    .quota(three_headers("x-ratelimit"))
    .wait("retry-after")
    .wait("/retryAfter")
    .wait("/error/retryAfter")
    .wait("/retry_after_seconds")
    .wait("/error/retry_after_seconds")
    .wait_millis("/retryAfterMs")
    .wait("/errors/*/extensions/retryAfter")
    .wait_after("/message", "try again in ")
    .reason("/reason")
    .reason("/error/code")
    .reason("/error/type")
    // On any other status, this header does not say that nothing ran.
    .refusal(Refusal::new([429], Rate).is("x-should-retry", "true").nothing_ran())
    .refusal(Refusal::new([429], Rate))
    .refusal(Refusal::new([403, 503], Rate).with_wait())
    .refusal(Refusal::any_error(Transient).is("x-should-retry", "true"))
    .refusal(Refusal::any_error(Transient).is("stripe-should-retry", "true"))
}
