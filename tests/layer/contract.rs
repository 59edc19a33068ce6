//! What is on the wire.

use http::HeaderValue;
use serde_json::json;
use tower::{Layer, service_fn};
use tower_quota::{Cost, Identity, Refusal};
use tower_quota_tests::api::{Api, call, get, handler, now, one, policy, send};

const WRITE_HEAVY: &str = r#"
problem_type = "https://api.example.com/problems/rate-limit"
identity.tenant = "extension"

[[policy]]
name = "per-ip"
limit = "300/min"
burst = 50

[[policy]]
name = "write-heavy"
key = "tenant"
methods = ["POST"]
limit = "120/min"
algorithm = "sliding-log"
reason = "tenant-write-rate"
title = "Write quota exhausted"
detail = "The tenant write quota is exhausted."
"#;

fn spend(api: &Api, requests: u32) {
    for peer in 0..requests {
        assert_eq!(
            api.status(&call("POST", "/").tenant("acme").from(&format!("198.51.100.{peer}"))),
            200
        );
    }
}

#[test]
fn an_admitted_request_lists_policies_in_file_order_and_standings_tightest_first() {
    let api = Api::new(WRITE_HEAVY);
    spend(&api, 102);
    let reply = api.send(&call("POST", "/").tenant("acme"));
    assert_eq!(reply.field("ratelimit-policy"), r#""per-ip";q=300;w=60, "write-heavy";q=120;w=60"#);
    assert_eq!(reply.field("ratelimit"), r#""write-heavy";r=17;t=9, "per-ip";r=49;t=10"#);
}

#[test]
fn the_documented_refusal_is_reproduced_exactly() {
    let api = Api::new(WRITE_HEAVY);
    spend(&api, 120);
    api.advance(48.0);
    let reply = api.send(&call("POST", "/").tenant("acme"));
    let fields: Vec<_> = reply
        .headers
        .iter()
        .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
        .collect();
    assert_eq!(reply.status, 429);
    assert_eq!(
        fields,
        [
            "content-type: application/problem+json",
            "cache-control: no-store",
            "retry-after: 12",
            "retry-after-ms: 12000",
            r#"ratelimit: "write-heavy";r=0;t=12"#,
            r#"ratelimit-policy: "write-heavy";q=120;w=60"#,
        ]
    );
    assert_eq!(
        reply.body,
        concat!(
            r#"{"type":"https://api.example.com/problems/rate-limit","title":"Write quota exhausted","#,
            r#""status":429,"detail":"The tenant write quota is exhausted.","reason":"tenant-write-rate","#,
            r#""policy":"write-heavy","violated-policies":["write-heavy"],"scope":["tenant"],"#,
            r#""retry_after":12,"retry_safe":true}"#
        )
    );
    assert_eq!(reply.items("ratelimit-policy", ["q", "w"]), [("write-heavy".to_owned(), 120, 60)]);
}

#[test]
fn a_refusal_lists_the_violated_policies_and_names_the_longest_wait() {
    let api = Api::new(
        &[
            policy("a", "limit = '1/s'"),
            policy("b", "limit = '9/s'"),
            policy("c", "limit = '1/min'; key = ['global', 'method']"),
        ]
        .concat(),
    );
    api.send(&get("/"));
    let reply = api.send(&get("/"));
    assert_eq!(reply.why(), "429 global-method-rate c");
    assert_eq!(reply.field("ratelimit"), r#""c";r=0;t=60, "a";r=0;t=1"#);
    assert_eq!(reply.field("ratelimit-policy"), r#""a";q=1;w=1, "c";q=1;w=60"#);
    assert_eq!(reply.json()["violated-policies"], json!(["a", "c"]));
    assert_eq!(reply.json()["scope"], json!(["global", "method"]));
    assert_eq!(
        reply.json()["type"],
        "https://iana.org/assignments/http-problem-types#quota-exceeded"
    );
}

#[test]
fn each_dialect_describes_admissions_and_refusals() {
    let fields = |dialects: &str| {
        let api = Api::new(&format!(
            "headers = {dialects}\n{}{}",
            policy("loose", "limit = '50/s'"),
            one("limit = '3/min'; cost = 2; unit = 'points'")
        ));
        [api.send(&get("/")), api.send(&get("/"))].map(|reply| {
            let ours = reply.headers.iter().filter(|(name, _)| name.as_str().contains("ratelimit"));
            ours.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
                .collect::<Vec<_>>()
                .join("\n")
        })
    };
    assert_eq!(
        fields("'draft-12'"),
        [
            "ratelimit: \"p\";a=1;w=20;c=2, \"loose\";a=49;w=1\nratelimit-policy: \"loose\";q=50;w=1, \"p\";q=3;w=60;qu=\"points\"",
            "ratelimit: \"p\";a=1;w=20;c=2\nratelimit-policy: \"p\";q=3;w=60;qu=\"points\""
        ]
    );
    let six =
        "ratelimit-limit: 3\nratelimit-remaining: 1\nratelimit-reset: 20\nratelimit-policy: 3;w=60";
    let x = "x-ratelimit-limit: 3\nx-ratelimit-remaining: 1\nx-ratelimit-reset: 1767225620";
    assert_eq!(fields("'draft-6'"), [six, six]);
    assert_eq!(fields("'x-ratelimit'"), [x, x]);
    assert_eq!(fields("['Draft_6', 'X-RateLimit']")[0], format!("{six}\n{x}"));
    assert_eq!(fields("[]"), ["", ""]);
}

#[test]
fn every_structured_field_parses_with_sfv() {
    for dialect in ["draft-11", "draft-12", "draft-6"] {
        let huge =
            policy("9.A_b-c", "limit = '1000000000000/366d'; unit = 'content-bytes'; cost = 7");
        let api = Api::new(&format!(
            "headers = '{dialect}'\n{huge}{}",
            one("limit = 2; algorithm = 'concurrency'")
        ));
        let reply = api.send(&get("/"));
        assert!(reply.headers.len() >= 2);
        for (name, value) in &reply.headers {
            assert!(
                sfv::Parser::new(value.as_bytes()).parse::<sfv::List>().is_ok(),
                "{name}: {value:?}"
            );
        }
    }
}

#[test]
fn redirects_carry_no_fields() {
    let api = Api::new(&one("limit = '9/min'"));
    assert!(api.send(&get("/").answered(302)).headers.is_empty());
    assert_eq!(api.send(&get("/").answered(304)).field("ratelimit"), r#""p";r=7;t=47"#);
}

#[test]
fn an_inner_limiters_fields_are_added_to_and_never_overwritten() {
    let api = |name, limit| {
        Api::new(&format!("headers = ['draft-11', 'x-ratelimit']\n{}", policy(name, limit)))
    };
    let (outer, inner) = (api("outer", "limit = '10/s'"), api("inner", "limit = '2/s'"));
    let reply = now(send(&outer.layer.layer(inner.layer.layer(service_fn(handler))), &get("/")));
    assert_eq!(reply.field("ratelimit"), r#""inner";r=1;t=1, "outer";r=9;t=1"#);
    assert_eq!(reply.field("ratelimit-policy"), r#""inner";q=2;w=1, "outer";q=10;w=1"#);
    assert_eq!(reply.field("x-ratelimit-remaining"), "1");
}

#[test]
fn a_cost_that_can_never_fit_is_a_400_and_spends_nothing() {
    let api = Api::new(&one("limit = '10/min'"));
    let reply = api.send(&get("/").with(Cost::new("requests", 11)));
    assert_eq!(reply.why(), "400 cost-exceeds-limit p");
    assert_eq!(
        (reply.field("retry-after"), &reply.json()["retry_safe"]),
        (String::new(), &json!(null))
    );
    assert_eq!(api.admitted(&get("/").with(Cost::new("requests", 5)), 3), 2);
}

#[test]
fn a_hidden_policy_shows_only_when_it_refuses() {
    let api =
        Api::new(&(one("limit = '1/min'; advertise = false") + &policy("open", "limit = '9/min'")));
    assert_eq!(api.send(&get("/")).field("ratelimit-policy"), r#""open";q=9;w=60"#);
    assert_eq!(api.send(&get("/")).field("ratelimit-policy"), r#""p";q=1;w=60"#);
}

#[test]
fn outer_layers_find_the_refusal_in_the_extensions() {
    let api = Api::new(&one("limit = '1/min'"));
    api.send(&get("/"));
    let response = api.start(&get("/")).head().unwrap();
    let refusal = response.extensions().get::<Refusal>().unwrap();
    assert_eq!(refusal.to_string(), "refused by policy \"p\": ip-rate; retry after 60 s");
}

#[test]
fn a_hook_replaces_the_body_and_nothing_else() {
    let mut api = Api::new(&one("limit = '1/min'"));
    api.layer = api.layer.with_refusal_body(HeaderValue::from_static("text/plain"), |refusal| {
        format!("slow down: {}", refusal.reason())
    });
    api.send(&get("/"));
    let reply = api.send(&get("/"));
    assert_eq!((reply.status, &*reply.body, reply.retry_after()), (429, "slow down: ip-rate", 60));
    assert_eq!(
        (&*reply.field("content-type"), &*reply.field("ratelimit")),
        ("text/plain", r#""p";r=0;t=60"#)
    );
}

#[test]
fn the_exact_wait_is_counted_from_the_response() {
    let api = Api::new(&(one("limit = '2/s'; burst = 1") + &policy("roomy", "limit = '99/min'")));
    let mut slow = api.start(&get("/"));
    api.advance(0.2);
    assert_eq!(slow.reply().unwrap().field("ratelimit-wait"), r#""p";ms=300.000"#);

    // A final price gives a newer standing, from which nothing has to be taken off.
    api.advance(1.0);
    let mut repriced = api.start(&get("/").settled_at("requests", 2));
    api.advance(0.2);
    assert_eq!(repriced.reply().unwrap().field("ratelimit-wait"), r#""p";ms=800.000"#);
}

/// Responses in the default dialect are partly made ahead, and with a second dialect they are not.
#[test]
fn a_second_dialect_changes_nothing_else_in_a_response() {
    let plans = "plans.pro = '7/min'";
    for first in [
        format!("limit = '4/min'; {plans}"),
        "limit = '300/min'; burst = 280".to_owned(),
        "limit = '9/min'; costs = [{ paths = '/a', cost = 3 }, { paths = '/b', cost = 0 }]"
            .to_owned(),
        format!("limit = '4/min'; algorithm = 'sliding-window'; {plans}"),
        format!("limit = '4/min'; algorithm = 'sliding-log'; {plans}"),
        format!("limit = '4/min'; algorithm = 'fixed-window'; {plans}"),
        "limit = '4/month'; advertise = false".to_owned(),
    ] {
        let policies = policy("first", &first) + &policy("second", "limit = '2/min'; paths = '/b'");
        let apis = ["'draft-11'", "['draft-11', 'x-ratelimit']"].map(|dialects| {
            let top = "identity.plan = 'extension'\nstore.file = false";
            Api::new(&format!("{top}\nheaders = {dialects}\n{policies}"))
        });
        for n in 0..600 {
            let plan = Identity::new().with("plan", if n % 7 == 0 { "pro" } else { "free" });
            let call = get(["/", "/a", "/b"][n % 3]).with(plan);
            let [alone, beside] = apis.each_ref().map(|api| {
                api.advance(if n % 50 == 0 { 7.3 } else { 0.001 });
                let mut reply = api.send(&call);
                for name in ["limit", "remaining", "reset"] {
                    reply.headers.remove(format!("x-ratelimit-{name}"));
                }
                (reply.status, reply.headers, reply.body)
            });
            assert_eq!(alone, beside, "{first}: request {n}");
        }
    }
}
