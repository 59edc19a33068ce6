use tower_quota::Identity;
use tower_quota_tests::api::{Api, Call, get, now, one};
use tower_quota_tests::logs::Logs;

fn api(source: &str, settings: &str) -> Api {
    Api::new(&format!(
        "identity.who = '{source}'\n{}",
        one(&format!("limit = '1/min'; key = 'who'; {settings}"))
    ))
}

/// All of `same` are one caller, and `other` is another.
fn assert_one_caller(api: &Api, same: &[Call], other: &Call) {
    for (index, call) in same.iter().enumerate() {
        let call = call.clone().from(&format!("198.51.100.{index}"));
        assert_eq!(api.status(&call), if index == 0 { 200 } else { 429 }, "{:?}", call.0);
    }
    assert_eq!(api.status(other), 200);
}

#[test]
fn no_spelling_of_a_value_is_a_new_caller() {
    let with = |name| move |value: &str| get("/").header(name, value);
    let key = with("x-api-key");
    assert_one_caller(
        &api("header:X-API-Key", ""),
        &[key("a"), key(" a "), key("a").header("x-api-key", "a")],
        &key("A"),
    );
    let bearer = with("authorization");
    assert_one_caller(
        &api("bearer", ""),
        &["Bearer a", "bearer   a", "BEARER\ta "].map(bearer),
        &bearer("Bearer b"),
    );
    let cookie = with("cookie");
    assert_one_caller(
        &api("cookie:sid", ""),
        &["sid=a", "x=1; sid=\"a\"", "x=2;%73id = %61"].map(cookie),
        &cookie("sid=b; xsid=a"),
    );
    assert_one_caller(
        &api("query:k", ""),
        &["/?k=a+b", "/?x=1&%6b=%61%20b", "/?k=a+b&k=a%20b"].map(get),
        &get("/?k=b"),
    );
    let host = with("host");
    let hosts = [host("a.example"), host("A.Example.:8080"), get("https://user@a.example:1/")];
    assert_one_caller(&api("host", ""), &hosts, &host("[::1]:80"));
    let hosts = ["[2001:db8::1]", "[2001:DB8::1]:80"].map(host);
    assert_one_caller(&api("host", ""), &hosts, &host("[2001:db8::2]"));
    let paths = ["/o/a", "/o/%61", "/o/a/", "//o/./a", "/%6f/a", "/v2/a/items"].map(get);
    assert_one_caller(
        &api("path:id", "paths = ['/o/{id}', '/v2/{id}/items']"),
        &paths,
        &get("/o/b"),
    );
    let files = ["/f/a/b", "/f/a//b/", "/f/a%2Fb", "/f/a/x/../b"].map(get);
    assert_one_caller(&api("path:rest", "paths = '/f/{*rest}'"), &files, &get("/f/a"));
    let who = |value: u32| get("/").with(Identity::new().with("Who", value));
    assert_one_caller(&api("extension", ""), &[who(7), who(7)], &who(8));
}

#[test]
fn another_scheme_is_no_bearer_token() {
    let api = api("bearer", "missing = 'skip'");
    assert_eq!(api.admitted(&get("/").header("authorization", "Digest a"), 3), 3);
}

#[test]
fn two_different_values_are_refused() {
    for (api, call) in [
        (api("header:k", ""), get("/").header("k", "a").header("k", "b")),
        (api("header:k", ""), get("/").header("k", "").header("k", "b")),
        (
            api("bearer", ""),
            get("/").header("authorization", "Bearer a").header("authorization", "Bearer b"),
        ),
        (api("query:k", ""), get("/?k=a&%6b=b")),
        (api("host", ""), get("http://a.example/").header("host", "b.example")),
        (api("path:t", "paths = '/t/{t}/{*rest}'"), get("/t/a/../b/x")),
    ] {
        assert_eq!(api.send(&call).why(), "400 identity-ambiguous p", "{:?}", call.0);
    }
    assert_eq!(
        api("path:t", "paths = '/t/{t}/{*rest}'").status(&get("/t/group%2Fname/issues")),
        200
    );
}

#[test]
fn callers_without_a_value_are_keyed_by_address_and_never_collide_with_one() {
    let api = api("header:k", "");
    assert_eq!([api.status(&get("/")), api.status(&get("/").header("k", ""))], [200, 429]);
    assert_eq!(api.status(&get("/").from("192.0.2.2")), 200);
    assert_eq!(api.status(&get("/").header("k", "192.0.2.1")), 200);
}

#[test]
fn missing_can_skip_or_reject() {
    let skipped =
        api("bearer", "missing = 'skip'").send(&get("/").header("authorization", "Basic YTpi"));
    assert_eq!((skipped.status, skipped.headers.len()), (200, 0));
    assert_eq!(api("bearer", "missing = 'reject'").send(&get("/")).why(), "400 identity-missing p");
}

#[test]
fn an_absent_extension_is_a_misconfiguration_unless_missing_is_set() {
    let logs = Logs::capture();
    assert_eq!(api("extension", "").send(&get("/")).why(), "500 limiter-misconfigured p");
    assert_eq!(logs.with("authentication").len(), 1);
    assert_eq!(api("extension", "missing = 'ip'").admitted(&get("/"), 2), 1);
}

#[test]
fn the_parts_of_a_compound_key_do_not_run_together() {
    let api = Api::new(&format!(
        "identity = {{ a_1 = 'query:a', b = 'query:b' }}\n{}",
        one("limit = '1/min'; key = ['A-1', 'b']")
    ));
    assert_eq!(["/?a=x&b=yz", "/?a=xy&b=z"].map(|uri| api.status(&get(uri))), [200, 200]);
    let reply = api.send(&get("/?b=z&a=xy"));
    assert_eq!(
        (reply.why(), reply.json()["scope"].to_string()),
        ("429 a-1-b-rate p".into(), r#"["a_1","b"]"#.into())
    );
}

#[test]
fn long_values_and_bytes_that_are_not_utf8_are_keys_like_any_other() {
    let api = api("header:k", "");
    for stem in [vec![b'k'; 64 << 10], vec![0xff, 0xfe]] {
        let call = |last: u8| get("/").header("k", [&stem[..], &[last]].concat());
        assert_eq!([0x80, 0x81, 0x80].map(|last| api.status(&call(last))), [200, 200, 429]);
    }
}

#[test]
fn a_refusal_is_logged_with_policy_reason_and_wait_and_never_a_key() {
    let logs = Logs::capture();
    let api = api("bearer", "overrides = { secret-456 = '5/min' }");
    let call = get("/").header("authorization", "Bearer secret-123");
    let replies = [api.send(&call), api.send(&call)];
    assert_eq!(
        logs.with(""),
        [" INFO tower_quota: request refused policy=\"p\" reason=\"who-rate\" retry_after=60\n"]
    );
    let (limiter, identity) = (api.layer.limiter(), Identity::new().with("who", "secret-789"));
    let shown = format!(
        "{replies:?} {:?} {:?} {:?} {identity:?}",
        api.layer,
        limiter.policies(),
        limiter.explain(&call.0)
    );
    assert!(!shown.contains("secret"), "{shown}");
}

#[test]
fn a_condition_that_finds_no_identity_at_all_draws_one_warning() {
    let (logs, api) = (Logs::capture(), api("extension", "when.who = 'a'"));
    assert_eq!(api.admitted(&get("/"), 3), 3);
    assert_eq!(logs.with("before authentication").len(), 1);
}

#[test]
fn spellings_that_an_extractor_reads_as_one_value_are_one_key() {
    const UUID: &str = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let uuids = [
        UUID.to_uppercase(),
        UUID.replace('-', ""),
        format!("%7B{UUID}%7D"),
        format!("urn:uuid:{UUID}"),
    ];
    for (usual, others) in [
        ("7", &["007", "%2B7", "%2B007", "%37"][..]),
        ("0", &["000", "-0"]),
        ("-7", &["-007"]),
        ("340282366920938463463374607431768211455", &["0340282366920938463463374607431768211455"]),
        (UUID, &uuids.each_ref().map(String::as_str)),
        ("2001:db8::1", &["2001:DB8:0::1"]),
    ] {
        for (source, settings, uri) in
            [("path:id", "paths = '/users/{id}'", "/users/"), ("query:id", "", "/?id=")]
        {
            let (api, call) = (api(source, settings), |id: &&str| get(&format!("{uri}{id}")));
            let same: Vec<_> = others.iter().chain([&usual]).map(call).collect();
            assert_one_caller(&api, &same, &call(&"8"));
            let key = api.layer.limiter().explain(&same[0].0).remove(0).unwrap().key;
            assert_eq!(key, [usual.into()], "the usual spelling keeps its key");
            assert_eq!(
                now(api.layer.limiter().status("p", others[0])).unwrap().unwrap().remaining,
                0
            );
        }
    }
    let by_path = api("path:id", "paths = '/{id}'; overrides.'007' = '2/min'");
    assert_eq!(by_path.admitted(&get("/+7"), 3), 2);
    let apart = [
        "/a",
        "/A",
        "/1.1",
        "/1.10",
        "/0e1234",
        "/0e9876",
        "/7.0",
        "/12e345",
        "/13e345",
        "/inf",
        "/Inf",
        "/0x7",
        "/18446744073709551614",
        "/18446744073709551615",
    ];
    assert_eq!(apart.map(|uri| by_path.status(&get(uri))), [200; 14]);
    let by_header = api("header:k", "");
    assert_eq!(["7", "007"].map(|key| by_header.status(&get("/").header("k", key))), [200; 2]);
}
