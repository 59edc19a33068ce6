use tower_quota_core::KeyPart;
use tower_quota_tests::api::{Api, Call, get, now, one, policy};
use tower_quota_tests::logs::Logs;

const XFF: &str = "x-forwarded-for";
const TRUSTED: &str = "trusted_proxies = ['10.0.0.0/8']";

fn api(client_ip: &str) -> Api {
    Api::new(&format!("[client_ip]\n{client_ip}\n{}", one("limit = '1/min'")))
}

fn key(api: &Api, call: &Call) -> String {
    match &api.layer.limiter().explain(&call.0)[0].as_ref().unwrap().key[..] {
        [KeyPart::Address(address)] => address.to_string(),
        other => panic!("{other:?}"),
    }
}

fn proxied(name: &'static str, value: impl AsRef<[u8]>) -> Call {
    get("/").from("10.0.0.1").header(name, value)
}

#[test]
fn the_header_counts_only_from_a_trusted_peer_and_from_the_right() {
    let api = api(TRUSTED);
    assert_eq!(key(&api, &get("/").from("198.51.100.9").header(XFF, "192.0.2.1")), "198.51.100.9");
    for (header, client) in [
        (&b"192.0.2.1, 203.0.113.7"[..], "203.0.113.7"),
        (b"192.0.2.1,203.0.113.7,10.9.9.9", "203.0.113.7"),
        (b"203.0.113.7:51234", "203.0.113.7"),
        (b"[2001:db8::1]:443", "2001:db8::"),
        (b"::ffff:203.0.113.7, ::ffff:10.0.0.2", "203.0.113.7"),
        (b"\xff\"junk, 203.0.113.7, ,", "203.0.113.7"),
        (b"192.0.2.1, unknown, 10.0.0.2", "10.0.0.2"),
        (b"192.0.2.1, \xff", "10.0.0.1"),
        (b"", "10.0.0.1"),
    ] {
        assert_eq!(key(&api, &proxied(XFF, header)), client, "{}", header.escape_ascii());
    }
    assert_eq!(
        key(&api, &proxied(XFF, "192.0.2.1").header(XFF, "203.0.113.7").header(XFF, "10.0.0.2")),
        "203.0.113.7"
    );
    assert_eq!(key(&api, &proxied(XFF, "203.0.113.7").from("::ffff:10.0.0.1")), "203.0.113.7");
}

#[test]
fn forwarded_is_read_so_that_a_callers_quotes_swallow_nothing() {
    let api = api(&format!("{TRUSTED}\nheader = 'Forwarded'"));
    for (header, client) in [
        ("for=192.0.2.1, for=203.0.113.7;proto=https", "203.0.113.7"),
        (r#"For="[2001:db8:cafe::17]:4711""#, "2001:db8:cafe::"),
        (r#"by=_a;;for="203.0.113.7:_port", for=10.0.0.2"#, "203.0.113.7"),
        (r#"for="192.0.2.1, for=203.0.113.7"#, "203.0.113.7"),
        (r#"for=203.0.113.7;host="a,for=192.0.2.1;\"b\\""#, "203.0.113.7"),
        (r#"for=203.0.113.7;host="a,for=192.0.2.1;b=\"""#, "203.0.113.7"),
        ("for=192.0.2.1, for=_hidden", "10.0.0.1"),
        ("for=192.0.2.1, proto=https", "10.0.0.1"),
        ("for=192.0.2.1;for=192.0.2.2", "10.0.0.1"),
    ] {
        assert_eq!(
            key(&api, &proxied("forwarded", header).header(XFF, "192.0.2.9")),
            client,
            "{header}"
        );
    }
}

#[test]
fn hops_count_from_the_right_and_need_no_peer() {
    let api = api("hops = 2");
    assert_eq!(
        key(&api, &proxied(XFF, "192.0.2.1, 203.0.113.7,198.51.100.1").without_peer()),
        "203.0.113.7"
    );
    assert_eq!(key(&api, &proxied(XFF, "192.0.2.1")), "10.0.0.1");
}

#[test]
fn a_one_address_header_is_the_only_one_read() {
    let api = api(&format!("{TRUSTED}\nheader = 'CF-Connecting-IP'"));
    assert_eq!(
        key(&api, &proxied("cf-connecting-ip", "203.0.113.7").header(XFF, "192.0.2.1")),
        "203.0.113.7"
    );
}

#[test]
fn ipv6_is_keyed_by_prefix_after_unmapping() {
    let statuses = |api: Api, peers: [&str; 3]| peers.map(|peer| api.status(&get("/").from(peer)));
    assert_eq!(
        statuses(api(""), ["2001:db8:0:1::1", "2001:db8:0:ff::2", "2001:db8:0:100::1"]),
        [200, 429, 200]
    );
    assert_eq!(
        statuses(api(""), ["::ffff:c000:201", "192.0.2.1", "::ffff:192.0.2.2"]),
        [200, 429, 200]
    );
    assert_eq!(statuses(api("ipv6_prefix = 128"), ["::1", "::1", "::2"]), [200, 429, 200]);
}

#[test]
fn ten_thousand_hops_hide_nothing() {
    let api = api(TRUSTED);
    assert_eq!(
        key(&api, &proxied(XFF, "192.0.2.1, ".repeat(10_000) + "203.0.113.7")),
        "203.0.113.7"
    );
    assert_eq!(
        key(&api, &proxied(XFF, "203.0.113.7".to_owned() + &", 10.0.0.2".repeat(10_000))),
        "203.0.113.7"
    );
}

#[test]
fn no_address_is_a_500_and_a_log_line_with_the_fix() {
    let logs = Logs::capture();
    let reply = api("").send(&get("/").without_peer());
    assert_eq!(reply.why(), "500 limiter-misconfigured p");
    assert!(!reply.body.contains("connect_info"));
    assert_eq!(logs.with("into_make_service_with_connect_info").len(), 1);
}

#[test]
fn a_proxy_that_the_file_says_nothing_of_is_a_500_and_a_log_line_with_the_fix() {
    let logs = Logs::capture();
    let private = ["10.0.0.1", "127.0.0.1", "169.254.0.1", "fd00::1", "::1", "fe80::1"];
    for (earlier, proxy) in private.into_iter().enumerate() {
        let api = api("");
        assert_eq!(api.status(&get("/").header(XFF, "192.0.2.7")), 200, "from a public peer");
        assert_eq!(api.status(&get("/").from(proxy)), 200, "with no header");
        for header in [XFF, "forwarded", "x-real-ip", "cf-connecting-ip"] {
            let reply = api.send(&proxied(header, "192.0.2.7").from(proxy));
            assert_eq!(reply.why(), "500 limiter-misconfigured p", "{proxy} {header}");
        }
        assert!(logs.with("trusted_proxies = []").len() > earlier, "{proxy}");
    }
}

#[test]
fn a_proxys_header_is_no_fault_if_the_file_denies_a_proxy_or_no_policy_needs_the_address() {
    let direct = api("trusted_proxies = []");
    assert_eq!(
        ["192.0.2.7", "192.0.2.8"].map(|client| direct.status(&proxied(XFF, client))),
        [200, 429]
    );

    let by_key =
        Api::new(&format!("identity.k = 'header:k'\n{}", one("limit = '1/min'; key = 'k'")));
    assert_eq!(by_key.status(&proxied(XFF, "192.0.2.7").header("k", "a")), 200);
    assert_eq!(by_key.status(&proxied(XFF, "192.0.2.7")), 500, "it falls back to the address");
}

#[test]
fn an_exempt_range_never_reaches_the_store_and_cannot_be_claimed() {
    let api = api("trusted_proxies = '10.0.0.1'\n[[exempt]]\nips = ['::ffff:10.0.0.0/104']");
    assert_eq!(api.admitted(&get("/").from("10.1.2.3"), 100), 100);
    assert_eq!(api.admitted(&proxied(XFF, "10.1.2.3"), 100), 100);
    assert_eq!(api.store.keys(), 0);
    assert_eq!(api.admitted(&get("/").header(XFF, "10.1.2.3"), 3), 1);
    // The proxy is in the exempt range, but it only stands in for a client that it did not name.
    assert_eq!(api.admitted(&proxied(XFF, "unknown"), 3), 1);
}

#[test]
fn an_address_that_carries_a_routed_ipv4_address_is_that_caller() {
    let api = api("");
    for (peer, caller) in [
        ("64:ff9b::192.0.2.1", "192.0.2.1"),
        ("64:ff9b::198.51.100.2", "198.51.100.2"),
        ("64:ff9b:1:fffe::192.0.2.1", "192.0.2.1"),
        ("::ffff:0:192.0.2.1", "192.0.2.1"),
        ("2002:c000:201:1::1", "192.0.2.1"),
        ("2002:c000:201:ff00::2", "192.0.2.1"),
        ("2001:0:4136:e378:8000:63bf:3fff:fdd2", "192.0.2.45"),
        ("2001:0:1:2:3:4:3fff:fdd2", "192.0.2.45"),
        // The translator has picked every bit, but has not said which hold the address.
        ("64:ff9b:1:0:c0:2:100:0", "64:ff9b:1:0:c0:2:100:0"),
        // Routing proves no private address.
        ("64:ff9b::10.0.0.1", "64:ff9b::a00:1"),
        ("2002:7f00:1:5::9", "2002:7f00:1::"),
        ("2001:0:1:2:3:4:f5ff:fffe", "2001::f5ff:fffe"),
        // ISATAP, and other bits that a host picks.
        ("2001:db8::5efe:192.0.2.1", "2001:db8::"),
        ("2001:db8::200:5efe:198.51.100.2", "2001:db8::"),
        ("2001:db8::ffff:192.0.2.1", "2001:db8::"),
    ] {
        assert_eq!(key(&api, &get("/").from(peer)), caller, "{peer}");
    }
}

#[test]
fn a_carried_address_earns_no_trust_exemption_or_private_override() {
    let api = Api::new(&format!(
        "client_ip.trusted_proxies = ['10.0.0.0/8', '192.0.2.9']\n[[exempt]]\nips = ['10.0.0.0/8', '192.0.2.8']\n{}",
        one("limit = '1/min'; overrides.'10.0.0.1' = 'unlimited'")
    ));
    for peer in ["64:ff9b::10.0.0.1", "2002:a00:1::", "2002:c000:208::", "64:ff9b::192.0.2.9"] {
        let forged = |client| get("/").from(peer).header(XFF, client);
        assert_eq!(
            [api.status(&forged("203.0.113.1")), api.status(&forged("203.0.113.2"))],
            [200, 429],
            "{peer}"
        );
    }
}

#[test]
fn cloudfronts_port_is_never_part_of_the_address() {
    const HEADER: &str = "cloudfront-viewer-address";
    let exact = api("hops = 1\nheader = 'CloudFront-Viewer-Address'\nipv6_prefix = 128");
    for (header, client) in [
        ("2001:db8:100:1:2:3:4:5:46532", "2001:db8:100:1:2:3:4:5"),
        ("2001:db8:300::1:52384", "2001:db8:300::1"),
        ("2001:db8::1:2:3:4:443", "2001:db8::1:2:3:4"),
        ("2001:db8:::443", "2001:db8::"),
        ("198.51.100.10:46532", "198.51.100.10"),
    ] {
        assert_eq!(key(&exact, &proxied(HEADER, header)), client);
    }
    let list = api("hops = 1\nipv6_prefix = 128");
    assert_eq!(key(&list, &proxied(XFF, "2001:db8::1:443")), "2001:db8::1:443");
    assert_eq!(key(&list, &proxied(XFF, "2001:db8::1:52384")), "2001:db8::1");
}

#[test]
fn a_header_that_is_steadily_ignored_or_too_short_draws_one_warning() {
    let logs = Logs::capture();
    let tunnel = get("/").from("127.0.0.1").header("cf-connecting-ip", "203.0.113.7");
    let fine = proxied(XFF, "203.0.113.7, 198.51.100.1").header("cf-connecting-ip", "203.0.113.7");
    for (settings, odd, words) in [
        ("trusted_proxies = '10.0.0.0/8'\nheader = 'cf-connecting-ip'", tunnel, "not trusted"),
        (TRUSTED, get("/").header(XFF, "203.0.113.7"), "not trusted"),
        ("hops = 2", proxied(XFF, "203.0.113.7"), "too short"),
        (TRUSTED, proxied("x-real-ip", "203.0.113.7"), "too short"),
        ("hops = 1", proxied(XFF, "203.0.113.7, 172.16.0.1"), "another proxy"),
    ] {
        let (api, before) = (api(settings), (logs.with("WARN").len(), logs.with(words).len()));
        for _ in 0..100 {
            api.admitted(&odd, 1);
            api.admitted(&fine, 2);
        }
        assert_eq!(logs.with("WARN").len(), before.0, "{settings}");
        api.admitted(&odd, 100);
        assert_eq!(
            (logs.with("WARN").len(), logs.with(words).len()),
            (before.0 + 1, before.1 + 1),
            "{settings}"
        );
    }
    assert_eq!(logs.with("203.0.113"), [""; 0]);
}

#[test]
fn an_ignored_header_draws_its_warning_whatever_repeats_in_the_traffic() {
    let (logs, odd) = (Logs::capture(), get("/").header(XFF, "203.0.113.7"));
    for period in [2, 4, 16] {
        for turn in 0..period {
            let (misled, other) = (api(TRUSTED), api(TRUSTED));
            let before = logs.with("not trusted").len();
            for _ in 0..300 {
                other.admitted(&get("/"), turn);
                misled.admitted(&odd, 1);
                other.admitted(&get("/"), period - 1 - turn);
            }
            assert_eq!(logs.with("not trusted").len(), before + 1, "turn {turn} of {period}");
        }
    }
}

#[test]
fn a_limit_on_a_subnet_stands_beside_one_on_an_address() {
    let subnet = policy("subnet", "limit = '3/min'; ipv4_prefix = 24; ipv6_prefix = 48");
    for peers in [
        ["192.0.2.1", "192.0.2.1", "192.0.2.2", "64:ff9b::192.0.2.3", "192.0.2.4", "192.0.3.1"],
        [
            "2001:db8::1",
            "2001:db8::2",
            "2001:db8:0:100::",
            "2001:db8:0:200::",
            "2001:db8:0:300::",
            "2001:db8:1::",
        ],
    ] {
        let api = Api::new(&(one("limit = '1/min'") + &subnet));
        assert_eq!(
            peers.map(|peer| api.status(&get("/").from(peer))),
            [200, 429, 200, 200, 429, 200]
        );
        assert_eq!(
            now(api.layer.limiter().status("subnet", peers[4])).unwrap().unwrap().remaining,
            0
        );
    }
    let api =
        Api::new(&one("limit = '1/min'; ipv4_prefix = 16; overrides.'192.0.0.0/16' = '2/min'"));
    let one_host = one("limit = '1/min'; ipv4_prefix = 16; overrides.'192.0.9.9' = '2/min'");
    assert!(
        one_host
            .parse::<tower_quota::Policies>()
            .unwrap_err()
            .to_string()
            .ends_with("write \"192.0.0.0/16\"")
    );
    assert_eq!(api.admitted(&get("/"), 5), 2);
}

#[test]
fn a_policy_can_be_confined_to_address_ranges() {
    let api = Api::new(&format!(
        "[client_ip]\n{TRUSTED}\n{}",
        one("limit = '99/min'; when.ip = ['192.0.2.0/24', '198.51.100.7', '2001:db8::8/125']")
    ));
    let applies = |client| api.send(&proxied(XFF, client)).headers.contains_key("ratelimit");
    for client in ["192.0.2.200", "::ffff:198.51.100.7", "2001:db8::9", "2002:c000:201::"] {
        assert!(applies(client), "{client}");
    }
    for client in ["192.0.3.1", "198.51.100.8", "2001:db8::1"] {
        assert!(!applies(client), "{client}");
    }
}
