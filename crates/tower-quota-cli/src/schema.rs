//! The JSON Schema of the policy file. It describes the usual spelling; the loader takes more.

use serde_json::{Value, json};
use tower_quota::{Algorithm, Dialect, Priority};
use tower_quota_core::MAX_COUNT;

fn described(mut schema: Value, description: &str) -> Value {
    schema["description"] = description.into();
    schema
}

fn object(mut properties: Value, required: &[&str]) -> Value {
    for (name, schema) in properties.as_object_mut().into_iter().flatten() {
        if !required.contains(&name.as_str()) {
            allow_null(schema);
        }
    }
    let mut object =
        json!({ "type": "object", "required": required, "additionalProperties": false });
    object["properties"] = properties;
    object
}

/// `null` stands for the default.
fn allow_null(schema: &mut Value) {
    match (schema.get("anyOf"), schema.get("enum"), schema["type"].clone()) {
        (Some(_), ..) => push(&mut schema["anyOf"], json!({ "type": "null" })),
        (_, Some(_), _) => push(&mut schema["enum"], Value::Null),
        (.., Value::Array(_)) => push(&mut schema["type"], "null".into()),
        (.., kind) => schema["type"] = json!([kind, "null"]),
    }
}

fn push(list: &mut Value, item: Value) {
    if let Value::Array(list) = list {
        list.push(item);
    }
}

/// One value stands for a list of one.
fn many(one: &Value, description: &str) -> Value {
    json!({ "anyOf": [one, { "type": "array", "items": one }], "description": description })
}

fn text(description: &str) -> Value {
    json!({ "type": "string", "description": description })
}

fn count(least: u64, most: u64, description: &str) -> Value {
    json!({ "type": "integer", "minimum": least, "maximum": most, "description": description })
}

fn keyword(choices: &[&str], description: &str) -> Value {
    json!({ "enum": choices, "default": choices[0], "description": description })
}

/// A policy's setting whose default is the store's.
fn inherited(mut setting: Value) -> Value {
    setting.as_object_mut().map(|setting| setting.remove("default"));
    setting
}

fn paths() -> Value {
    many(
        &json!({ "type": "string", "pattern": "^/" }),
        "axum patterns, such as /users/{id} or /v1/{*rest}.",
    )
}

fn methods() -> Value {
    many(&json!({ "type": "string" }), "Such as POST. GET covers HEAD.")
}

fn on_failure() -> Value {
    keyword(
        &["local", "open", "closed"],
        "While Redis is down: count in this process, admit, or answer 503.",
    )
}

fn policy() -> Value {
    let (string, name) = (
        json!({ "type": "string" }),
        json!({ "type": "string", "pattern": "^[A-Za-z0-9._-]{1,128}$" }),
    );
    let limit = json!({ "type": ["string", "integer"], "examples": ["120/min", "5/15min", "1000/day", "5M/month", "unlimited/month", 10] });
    let allowance = json!({ "anyOf": [limit, object(json!({ "limit": limit, "burst": count(1, MAX_COUNT, "The bucket's capacity.") }), &["limit"]), { "type": "null" }] });
    let allowances = |description| json!({ "type": "object", "additionalProperties": allowance, "description": description });
    let condition = json!({ "anyOf": [{ "type": ["boolean", "null"] }, many(&json!({ "type": ["string", "integer"] }), "The values that it may have.")] });
    let when = json!({ "type": "object", "additionalProperties": condition, "description": "Conditions on identities, and address ranges under ip. All must hold." });
    let case = |name: &str, value: Value| {
        object(
            json!({ "paths": paths(), "methods": methods(), "when": when, name: value }),
            &[name],
        )
    };
    let (route_cost, priority) = (
        case("cost", count(0, MAX_COUNT, "The price.")),
        case("priority", json!({ "enum": Priority::ALL.map(Priority::name) })),
    );
    let properties = json!({
        "name": described(name.clone(), "Public and stable."),
        "limit": described(limit.clone(), "A count and a period, or a number for concurrency. For adaptive it is an optional ceiling."),
        "key": many(&string, "ip, route, method, global, manual, or declared identities. The default is ip."),
        "ipv4_prefix": count(1, 32, "How many bits of an IPv4 address make one caller. The default is 32."),
        "ipv6_prefix": count(1, 128, "The same for IPv6. The default is client_ip.ipv6_prefix."),
        "algorithm": keyword(&Algorithm::ALL.map(Algorithm::name), "How spending is counted."),
        "burst": count(1, MAX_COUNT, "A token bucket's capacity. The default is the limit's count."),
        "max_wait": text("The longest time in the queue of leaky-bucket, concurrency or adaptive, such as 2s."),
        "max_queue": count(1, MAX_COUNT, "The most requests that wait for one key's slots. The default is 1,000, ten times the limit, or 10,000 under adaptive."),
        "paths": paths(),
        "methods": methods(),
        "when": when,
        "missing": { "enum": ["ip", "skip", "reject"], "description": "What to do without an identity of the key." },
        "cost": count(0, MAX_COUNT, "The price of a request. The default is 1."),
        "unit": described(name.clone(), "What is counted. The default is requests."),
        "costs": many(&route_cost, "Prices by route. The first that matches counts."),
        "priorities": many(&priority, "Who goes first under adaptive or in a queue for concurrency. The first that matches counts."),
        "plans": allowances("A limit, \"unlimited\" or \"blocked\" for each value of the plan identity."),
        "overrides": allowances("A limit, \"unlimited\" or \"blocked\" for values of a one-part key."),
        "count_statuses": many(&json!({ "type": ["string", "integer"] }), "The statuses that keep their charge, such as 401 or \"5xx\"."),
        "block_for": text("How long a refusal keeps the key refused, such as 1h."),
        "timezone": text("The IANA time zone in which its days, weeks and months begin, such as Europe/Berlin."),
        "meter": { "type": "boolean", "default": false, "description": "Write each caller's usage to a ledger of days, from which it can be billed." },
        "label": many(&string, "The parts of the key that are safe to keep, for top and export."),
        "thresholds": many(&json!({ "type": ["integer", "string"], "minimum": 1, "maximum": 100 }), "The percentages of a caller's limit at which an event fires."),
        "lease": { "type": "boolean", "default": false, "description": "Take shares of a busy key's quota from Redis ahead, and spend them in memory." },
        "mode": keyword(&["enforce", "shadow"], "A shadow policy only reports."),
        "advertise": { "type": "boolean", "default": true, "description": "Whether admitted responses show it." },
        "local": { "type": "boolean", "default": false, "description": "Stay in memory although Redis is configured." },
        "on_failure": inherited(on_failure()),
        "reason": described(name, "The refusal's word for programs."),
        "title": text("The refusal's summary for people."),
        "detail": text("The refusal's explanation for people."),
    });
    let mut policy = object(properties, &["name"]);
    let is_adaptive = json!({ "required": ["algorithm"], "properties": { "algorithm": { "const": "adaptive" } } });
    policy["anyOf"] = json!([is_adaptive, { "required": ["limit"], "properties": { "limit": { "not": { "type": "null" } } } }]);
    policy
}

pub(crate) fn schema() -> Value {
    let string = json!({ "type": "string" });
    let client_ip = json!({
        "trusted_proxies": many(&string, "The addresses or ranges whose header is believed."),
        "hops": count(1, 64, "Instead: the client is this many entries from the right."),
        "header": text("The one header that is read. The default is x-forwarded-for."),
        "ipv6_prefix": count(1, 128, "How much of an IPv6 address makes a caller. The default is 56."),
    });
    let sentinel = json!({
        "urls": many(&string, "The sentinels."),
        "urls_env": text("The environment variable that holds their URLs, separated by commas."),
        "master": text("Their name for the primary."),
        "username": text("The sentinels' own user."),
        "password": text("The sentinels' own password."),
        "password_env": text("The environment variable that holds that password."),
    });
    let tls = json!({
        "ca_file": text("The authorities to trust in place of the system's, as PEM."),
        "cert_file": text("The client certificate, as PEM."),
        "key_file": text("Its private key, as PEM."),
        "server_name": text("The name that the servers' certificates have."),
    });
    let file = json!({
        "anyOf": [string, { "const": false }],
        "description": "The file in which spending is saved, or false to accept that a restart forgets it.",
    });
    let redis = json!({
        "url": text("redis:// or rediss://"),
        "url_env": text("The environment variable that holds the URL."),
        "cluster": many(&string, "URLs of some of a cluster's nodes."),
        "cluster_env": text("The environment variable that holds those URLs, separated by commas."),
        "sentinel": object(sentinel, &["master"]),
        "password_env": text("The environment variable that holds the servers' password."),
        "tls": object(tls, &[]),
        "prefix": text("What every key starts with. The default is quota."),
        "timeout": text("How long Redis may stay silent before that is an outage. The default is 100ms."),
        "on_failure": on_failure(),
    });
    let keep_usage = text(
        "How long the ledger keeps the usage of metered policies, such as 7 years. The default is 400d.",
    );
    let store = json!({ "max_keys": count(1, 100_000_000, "The keys kept in memory for each policy."), "keep_usage": keep_usage, "file": file, "redis": object(redis, &[]) });
    let exempt = json!({
        "paths": paths(),
        "methods": methods(),
        "ips": many(&string, "Addresses or ranges of clients."),
        "policies": many(&string, "The policies that are skipped. The default is all."),
    });
    let source = json!({ "type": "string", "pattern": "^(extension|bearer|host|(header|cookie|query|path):.+)$" });
    let properties = json!({
        "$schema": string,
        "problem_type": text("The type of a 429's body."),
        "headers": many(&json!({ "enum": Dialect::ALL.map(Dialect::name) }), "The dialects of the response headers. The default is draft-11."),
        "client_ip": object(client_ip, &[]),
        "identity": { "type": "object", "additionalProperties": source, "description": "The source of each name that keys and conditions use." },
        "store": object(store, &[]),
        "exempt": many(&object(exempt, &[]), "Requests that skip policies."),
        "policy": many(&json!({ "$ref": "#/definitions/policy" }), "Every policy that matches a request applies to it."),
    });
    let mut schema = object(properties, &["policy"]);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "tower-quota policy file".into();
    schema["definitions"] = json!({ "policy": policy() });
    schema
}
