//! The OpenAPI document against what is served.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::{App, POLICIES, READ_TOKEN, TOKEN, status};

static DOCUMENT: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(tower_quota_admin::OPENAPI).unwrap());

pub(crate) fn check_answer(endpoint: &str, method: &str, answer: &Value) {
    let content =
        &DOCUMENT["paths"][format!("/api/{endpoint}")][method]["responses"]["200"]["content"];
    assert_eq!(mismatch(&content["application/json"]["schema"], answer), None, "{endpoint}");
}

pub(crate) fn check_request(endpoint: &str, body: &Value) {
    let content = &DOCUMENT["paths"][format!("/api/{endpoint}")]["post"]["requestBody"]["content"];
    assert_eq!(mismatch(&content["application/json"]["schema"], body), None, "{endpoint}");
}

/// The part of JSON Schema that the document uses. A field that it does not describe is a mismatch.
fn mismatch(schema: &Value, value: &Value) -> Option<String> {
    if let Some(path) = schema["$ref"].as_str() {
        return mismatch(DOCUMENT.pointer(&path[1..]).unwrap(), value);
    }
    let wrong = Some(format!("{value} is not {schema}"));
    if let Some(options) = schema["oneOf"].as_array() {
        return wrong.filter(|_| options.iter().all(|option| mismatch(option, value).is_some()));
    }
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let listed =
        |field: &str, value: &Value| schema[field].as_array().map(|all| all.contains(value));
    let mut required = schema["required"].as_array().into_iter().flatten();
    if !listed("type", &kind.into()).unwrap_or(schema["type"] == kind)
        || listed("enum", value) == Some(false)
        || required.any(|name| value.get(name.as_str().unwrap()).is_none())
    {
        return wrong;
    }
    match value {
        Value::Array(items) => items.iter().find_map(|item| mismatch(&schema["items"], item)),
        Value::Object(fields) => fields.iter().find_map(|(name, field)| {
            let own = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
            mismatch(own, field).map(|why| format!("{name}: {why}"))
        }),
        _ => None,
    }
}

#[tokio::test]
async fn every_path_needs_a_token_and_its_own_method_and_only_questions_suit_the_read_only_role() {
    let app = App::start(POLICIES).await;
    for (path, methods) in DOCUMENT["paths"].as_object().unwrap() {
        let (own, other) =
            if methods.get("get").is_some() { ("GET", "POST") } else { ("POST", "GET") };
        let request = |method| app.request(method, &format!("/admin{path}")).json(&json!({}));
        assert_eq!(status(request(own)).await, 401, "{path}");
        assert_eq!(status(request(other).bearer_auth(TOKEN)).await, 405, "{path}");
        let expected = match &**path {
            _ if own == "GET" => [200, 200],
            "/api/why" | "/api/status" | "/api/usage" => [400, 400],
            _ => [400, 403],
        };
        for (token, expected) in [TOKEN, READ_TOKEN].into_iter().zip(expected) {
            assert_eq!(status(request(own).bearer_auth(token)).await, expected, "{path}");
        }
    }
}
