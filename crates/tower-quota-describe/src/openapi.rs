//! The 429 and the headers as OpenAPI 3.1 components, for an API's own description to refer to.

use serde_json::{Map, Value, json};
use tower_quota::{Policy, Settings};

use crate::text::printable;
use crate::words;

/// The 429 and the headers as an OpenAPI 3.1 document of components.
pub fn openapi(settings: &Settings) -> Value {
    let mut headers = Map::new();
    for (name, meaning) in
        settings.headers.iter().flat_map(|&dialect| crate::headers::meanings(dialect))
    {
        let kind =
            if ["RateLimit", "RateLimit-Policy"].contains(&name) { "string" } else { "integer" };
        headers.insert(
            name.to_owned(),
            json!({ "description": format!("Says {meaning}"), "schema": { "type": kind } }),
        );
    }
    let always_renews = crate::page::with_lifetimes(settings).next().is_none();
    let retry_after = json!({ "description": "The seconds to wait before trying again.", "required": always_renews, "schema": { "type": "integer", "minimum": 1 } });
    headers.insert("Retry-After".to_owned(), retry_after);
    let finer = json!({ "description": "The same wait in milliseconds.", "schema": { "type": "integer", "minimum": 1 } });
    headers.insert("Retry-After-Ms".to_owned(), finer);
    let mut required =
        vec!["type", "title", "status", "detail", "reason", "policy", "violated-policies", "scope"];
    if always_renews {
        required.push("retry_after");
    } else {
        let stop = json!({ "description": "In place of Retry-After, if the quota does not renew.", "schema": { "type": "string", "const": "false" } });
        headers.insert("X-Should-Retry".to_owned(), stop);
    }
    let references: Map<_, _> = headers
        .keys()
        .map(|name| (name.clone(), json!({ "$ref": format!("#/components/headers/{name}") })))
        .collect();

    // An adaptive policy answers 503, and a blocked one 403.
    let public: Vec<_> = crate::page::public(settings)
        .filter(|policy| !policy.is_adaptive() && !policy.only_blocks())
        .collect();
    let limit = |policy: &&Policy| {
        let amount = words::amount(policy, &policy.effective_limit());
        format!("\n- `{}`: {amount} for {}.", policy.name, printable(&words::sharers(policy)))
    };
    // Examples rather than enums: an unadvertised or a later policy must not make a response invalid.
    let word = |description: &str, of: fn(&Policy) -> String| json!({ "type": "string", "description": description, "examples": public.iter().map(|policy| of(policy)).collect::<Vec<_>>() });
    let words = |description: &str| json!({ "type": "array", "items": { "type": "string" }, "description": description });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Rate limits", "version": "1" },
        "components": {
            "headers": headers,
            "responses": { "TooManyRequests": {
                "description": format!("A rate limit refused the request.\n{}", public.iter().map(limit).collect::<String>()),
                "headers": references,
                "content": { "application/problem+json": { "schema": { "$ref": "#/components/schemas/RateLimitProblem" } } },
            } },
            "schemas": { "RateLimitProblem": {
                "type": "object",
                "required": required,
                "properties": {
                    "type": { "type": "string", "format": "uri-reference", "const": settings.problem_type },
                    "title": { "type": "string" },
                    "status": { "type": "integer", "const": 429 },
                    "detail": { "type": "string" },
                    "reason": word("A stable word for programs.", Policy::effective_reason),
                    "policy": word("The policy with the longest wait.", |policy| policy.name.clone()),
                    "violated-policies": words("Every policy that refused."),
                    "scope": words("What the quota is counted by."),
                    "retry_after": { "type": "integer", "minimum": 1, "description": "The same seconds as Retry-After." },
                    "retry_safe": { "type": "boolean", "description": "Nothing was done, so any method is safe to repeat." },
                },
            } },
        },
    })
}
