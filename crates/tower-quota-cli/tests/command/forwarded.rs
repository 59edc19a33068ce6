//! Logs from behind a proxy.

use serde_json::json;
use tower_quota_tests::api::{Api, get, one};

use crate::Folder;

const MAIN: &str = r#"PEER - - [02/Mar/2026:10:00:00 +0000] "GET / HTTP/1.1" 200 1 "-" "a" "LIST""#;

fn file(client_ip: &str) -> String {
    format!("client_ip = {{ {client_ip} }}\n{}", one("limit = '1/day'"))
}

fn line(template: &str, peer: &str, list: &str) -> String {
    template.replace("PEER", peer).replace("LIST", list) + "\n"
}

/// Who a line is counted for.
fn caller(client_ip: &str, arguments: &str, line: &str) -> String {
    let report = Folder::new(&file(client_ip)).replay(arguments, line.repeat(2));
    report["policies"]["p"]["hardest_hit"][0]["caller"].as_str().unwrap().to_owned()
}

#[test]
fn the_client_is_the_one_that_the_layer_finds() {
    let templates = [
        MAIN,
        r#"{"ts":1772445600,"request":{"remote_ip":"PEER","method":"GET","uri":"/","headers":{"X-Forwarded-For":["LIST"]}}}"#,
        r#"PEER:4000 [02/Mar/2026:10:00:00.000] fe be/s 0/0/0/0/1 200 1 - - ---- 1/1/0/0/0 0/0 {a.example|LIST} "GET / HTTP/1.1""#,
        "#Fields: date time c-ip cs-method cs-uri-stem cs(X-Forwarded-For)\n2026-03-02\t10:00:00\tPEER\tGET\t/\tLIST",
    ];
    for client_ip in
        ["trusted_proxies = []", "trusted_proxies = '10.0.0.0/8'", "hops = 1", "hops = 2"]
    {
        for (peer, list) in [
            ("10.0.0.9", "192.0.2.1"),
            ("10.0.0.9", "203.0.113.66, 192.0.2.1, 10.0.0.8"),
            ("10.0.0.9", "made up, 192.0.2.1:4000"),
            ("10.0.0.9", "192.0.2.1, unknown"),
            ("198.51.100.2", "203.0.113.66"),
        ] {
            for template in templates {
                let (api, found) = (
                    Api::new(&file(client_ip)),
                    caller(client_ip, "-", &line(template, peer, list)),
                );
                api.send(&get("/").from(peer).header("x-forwarded-for", list));
                assert_eq!(
                    api.send(&get("/").from(&found)).status,
                    429,
                    "{client_ip}: {peer}, {list}: {found}, in {template}"
                );
            }
        }
    }
}

#[test]
fn a_line_with_only_one_of_the_two_and_other_headers() {
    let (trusted, envoy) = (
        "trusted_proxies = '10.0.0.0/8'",
        r#"[2026-03-02T10:00:00.000Z] "GET / HTTP/2" 200 - 0 1 1 1 "LIST" "a""#,
    );
    let nginx = r#"{"msec":1772445600,"remote_addr":"PEER","request":"GET /","http_x_forwarded_for":"LIST","http_cf_connecting_ip":"192.0.2.7"}"#;
    let caddy = r#"{"ts":1772445600,"request":{"remote_ip":"PEER","client_ip":"192.0.2.8","method":"GET","uri":"/","headers":{"X-Forwarded-For":["LIST"]}}}"#;
    let cloudfront = "#Fields: date time x-edge-location c-ip cs-method cs-uri-stem x-forwarded-for\n2026-03-02\t10:00:00\tA\tPEER\tGET\t/\tLIST";
    for (client_ip, arguments, line, expected) in [
        (trusted, "-", line(envoy, "", "203.0.113.66, 192.0.2.1, 10.0.0.9"), "192.0.2.1"),
        ("", "-", line(envoy, "", "203.0.113.66, 192.0.2.1"), "192.0.2.1"),
        (trusted, "-", line(MAIN, "203.0.113.66, 192.0.2.1, 10.0.0.9", "-"), "192.0.2.1"),
        ("hops = 2", "-", line(MAIN, "2001:db8::1", "-"), "2001:db8::"),
        (
            &format!("{trusted}, header = 'cf-connecting-ip'"),
            "-",
            line(nginx, "10.0.0.9", "192.0.2.1"),
            "192.0.2.7",
        ),
        (trusted, "--field ip=remote_addr", line(nginx, "10.0.0.9", "192.0.2.1"), "10.0.0.9"),
        (
            trusted,
            "--field forwarded=http_cf_connecting_ip",
            line(nginx, "10.0.0.9", "192.0.2.1"),
            "192.0.2.7",
        ),
        ("", "-", line(caddy, "10.0.0.9", "192.0.2.1"), "192.0.2.8"),
        (trusted, "-", line(caddy, "10.0.0.9", "192.0.2.1"), "192.0.2.1"),
        // CloudFront logs the header as the viewer sent it, and passes it on with the viewer added.
        ("hops = 1", "-", line(cloudfront, "192.0.2.1", "203.0.113.66"), "192.0.2.1"),
    ] {
        assert_eq!(
            caller(client_ip, arguments, &line),
            expected,
            "{client_ip} {arguments}: {line}"
        );
    }
}

#[test]
fn an_exemption_by_address_holds_in_a_log_that_has_the_clients_own_address() {
    let folder = Folder::new(&format!("exempt.ips = '192.0.2.1'\n{}", file("hops = 2")));
    assert_eq!(folder.replay("-", line(MAIN, "192.0.2.1", "-").repeat(2))["refused"], 0);
}

#[test]
fn a_proxy_that_is_taken_for_the_caller_is_the_first_thing_in_the_report() {
    let log = |peers: [&str; 2], lists: [&str; 2]| {
        line(MAIN, peers[0], lists[0]) + &line(MAIN, peers[1], lists[1])
    };
    let clients = ["192.0.2.1", "192.0.2.2"];
    for (client_ip, log, words) in [
        (
            "",
            log(["10.0.0.9"; 2], clients),
            ["one private address, 10.0.0.9", "Set `trusted_proxies`"],
        ),
        ("", log(["172.17.0.1"; 2], ["-"; 2]), ["one private address", "Log X-Forwarded-For"]),
        (
            "hops = 1",
            log(["10.0.0.9"; 2], ["10.0.0.8"; 2]),
            ["one private address, 10.0.0.8", "leads no further"],
        ),
        (
            "",
            log(["203.0.113.1", "203.0.113.2"], clients),
            ["counted for a proxy", "Set `trusted_proxies`"],
        ),
    ] {
        let out = Folder::new(&file(client_ip)).run_on("replay p.toml", log.as_bytes()).out;
        assert!(words.iter().all(|words| out.lines().next().unwrap().contains(words)), "{out}");
    }
    let folder = Folder::new(&file("trusted_proxies = '10.0.0.0/8'"));
    for log in [
        log(["10.0.0.9"; 2], clients),
        log(["192.0.2.1"; 2], ["-"; 2]),
        log(["10.0.0.1", "10.0.0.2"], ["-"; 2]),
    ] {
        assert_eq!(folder.replay("-", log)["warnings"], json!([]));
    }
    let out = folder.run_on("replay p.toml", log(["10.0.0.9"; 2], clients).as_bytes()).out;
    assert!(
        out.contains(
            "as combined. The client comes from `http_x_forwarded_for` as X-Forwarded-For"
        ),
        "{out}"
    );
}
