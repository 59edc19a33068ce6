//! One log in each format and each wrapper, written as its maker documents.

use serde_json::json;

/// A format's name, its header and a line. In the line, `START` and `END` are times of day with milliseconds,
/// `START0` and `END0` without, and `SECS`, `MILLIS` and `NANOS` the duration.
pub(crate) const FORMATS: &[(&str, &str, &str)] = &[
    (
        "alb",
        "",
        r#"h2 2026-03-02TENDZ app/lb/1 ADDR:4000 10.0.0.5:80 0.000 SECS 0.000 CODE CODE 9 30 "VERB https://a.example:443PATH HTTP/2.0" "a b" C TLSv1.2 arn "Root=1" "a.example" "arn" 0 2026-03-02TSTARTZ "forward" "-" "-""#,
    ),
    (
        "alb",
        "",
        r#"http 2026-03-02TENDZ app/lb/1 ADDR:4000 - -1 -1 -1 CODE - 9 30 "VERB http://a.example:80PATH HTTP/1.1" "a b" - - - "-" "-" "-" 0 2026-03-02TSTARTZ "forward""#,
    ),
    (
        "elb",
        "",
        r#"2026-03-02TSTARTZ lb ADDR:4000 10.0.0.5:80 SECS 0.000000 0.000000 CODE CODE 0 29 "VERB http://a.example:80PATH HTTP/1.1" "a b" - -"#,
    ),
    (
        "cloudfront",
        "#Version: 1.0\n#Fields: date time x-edge-location c-ip cs-method cs-uri-stem sc-status cs(User-Agent) cs-uri-query time-taken x-forwarded-for\n",
        "2026-03-02\tEND0\tAAA1\tADDR\tVERB\tSTEM\tCODE\ta%20b\tQUERY\tSECS\t-",
    ),
    (
        "cloudfront",
        "",
        "2026-03-02\tEND0\tAAA1\t39\tADDR\tVERB\td.example\tSTEM\tCODE\t-\ta%20b\tQUERY\t-\tHit\tid\ta.example\thttps\t2\tSECS\t-\tTLSv1.3",
    ),
    (
        "cloudfront",
        "",
        r#"{"date":"2026-03-02","time":"END0","c-ip":"ADDR","cs-method":"VERB","cs-uri-stem":"STEM","cs-uri-query":"QUERY","sc-status":"CODE","time-taken":"SECS","cs(User-Agent)":"a%20b"}"#,
    ),
    (
        "iis",
        "#Software: Microsoft Internet Information Services 10.0\n#Date: 2026-03-02 10:00:00\n#Fields: date time s-ip cs-method cs-uri-stem cs-uri-query c-ip cs(User-Agent) sc-status time-taken\n",
        "2026-03-02 END0 10.0.0.1 VERB STEM QUERY ADDR a+b CODE MILLIS",
    ),
    (
        "w3c",
        "#Fields: c-ip date time cs-method cs-uri cs(User-Agent) sc-status time-taken\n",
        r#"ADDR 2026-03-02 END VERB PATH "a b" CODE SECS"#,
    ),
    (
        "haproxy",
        "",
        r#"ADDR:4000 [02/Mar/2026:START] fe~ be/s1 0/0/1/9/MILLIS CODE 275 - - ---- 1/1/0/0/0 0/0 "VERB PATH HTTP/1.1""#,
    ),
    (
        "haproxy",
        "",
        r#"ADDR:4000 [02/Mar/2026:START] fe be/<NOSRV> 0/-1/-1/-1/+MILLIS CODE +2 - - SC-- 1/1/0/0/0 0/0 {a.example|a b} {x} "VERB https://a.examplePATH HTTP/2.0" 0/0/0/0/0 a/TLSv1.3/C"#,
    ),
    (
        "envoy",
        "",
        r#"[2026-03-02TSTARTZ] "VERB PATH HTTP/2" CODE - 0 154 MILLIS 1 "ADDR" "a b" "id" "a.example" "10.0.2.1:80""#,
    ),
    (
        "envoy",
        "",
        r#"[2026-03-02TSTARTZ] "VERB PATH HTTP/1.1" CODE - via_upstream - "-" 0 154 MILLIS 1 "-" "a b" "id" "a.example" "10.0.2.1:80" inbound|80|| 10.0.0.1:1 10.0.0.2:80 ADDR:40000 - default"#,
    ),
    (
        "envoy",
        "",
        r#"[2026-03-02TSTARTZ] "VERB PATH HTTP/1.1" CODE - "-" "-" 0 154 MILLIS 1 "ADDR" "a b" "id" "a.example" "-""#,
    ),
    (
        "envoy",
        "",
        r#"{"start_time":"2026-03-02TSTARTZ","downstream_remote_address":"SOCKET","method":"VERB","path":"PATH","response_code":CODE,"duration":MILLIS,"x_forwarded_for":null,"user_agent":"a b"}"#,
    ),
    (
        "envoy",
        "",
        r#"{"start_time":"2026-03-02TSTARTZ","x-forwarded-for":"ADDR","method":"VERB","x-envoy-origin-path":"PATH","response_code":"CODE","duration":"MILLIS","user-agent":"a b"}"#,
    ),
    (
        "envoy",
        "",
        r#"{"@timestamp":"2026-03-02TSTARTZ","downstream_remote_address":"SOCKET","method":"VERB","path":"PATH","response_code":CODE,"duration":MILLIS,"user_agent":"a b"}"#,
    ),
    (
        "traefik",
        "",
        r#"ADDR - - [02/Mar/2026:START0 +0000] "VERB PATH HTTP/1.1" CODE 12 "-" "a b" 42 "web@docker" "http://10.0.0.2:80" MILLISms"#,
    ),
    (
        "traefik",
        "",
        r#"{"ClientAddr":"SOCKET","ClientHost":"ADDR","DownstreamStatus":CODE,"Duration":NANOS,"RequestMethod":"VERB","RequestPath":"PATH","StartUTC":"2026-03-02TSTARTZ","request_User-Agent":"a b","msg":"","time":"2026-03-02TEND0Z"}"#,
    ),
    (
        "ingress-nginx",
        "",
        r#"ADDR - - [02/Mar/2026:END0 +0000] "VERB PATH HTTP/1.1" CODE 12 "-" "a b" 90 SECS [ns-cms-80] [] 10.0.0.2:80, 10.0.0.3:80 0, 12 0.1, 0.1 502, 200 id"#,
    ),
    (
        "combined",
        "",
        r#"ADDR - - [02/Mar/2026:END0 +0000] "VERB PATH HTTP/1.1" CODE 12 "-" "a\x20b" "-" rt=SECS uct="0.001""#,
    ),
    (
        "uwsgi",
        "",
        "[pid: 7|app: 0|req: 1/1] ADDR () {38 vars in 696 bytes} [Mon Mar  2 START0 2026] VERB PATH => generated 5 bytes in MILLIS msecs (HTTP/1.1 CODE) 2 headers in 70 bytes (1 switches on core 0)",
    ),
    (
        "uwsgi",
        "",
        "{address space usage: 9 bytes/0MB} {rss usage: 9 bytes/0MB} [pid: 7|app: -1|req: -1/2] ADDR (ann) {26 vars in 294 bytes} [Mon Mar  2 START0 2026] VERB PATH => generated 3 bytes in MILLIS000 micros via sendfile() (HTTP/1.1 CODE) 2 headers in 84 bytes (0 switches on core 0)",
    ),
    (
        "tracing",
        "",
        r#"{"timestamp": "2026-03-02TENDZ", "level": "INFO", "fields": {"message": "finished processing request", "latency": "MILLIS ms", "status": CODE}, "span": {"method": "VERB", "uri": "PATH", "client.address": "ADDR", "user_agent.original": "a b", "name": "request"}}"#,
    ),
    (
        "nginx-json",
        "",
        r#"{"time_local":"02/Mar/2026:END0 +0000","remote_addr":"ADDR","request":"VERB PATH HTTP/1.1","status":"CODE","request_time":"SECS","http_user_agent":"a\x20b"}"#,
    ),
    (
        "nginx-json",
        "",
        r#"{"time":"2026-03-02TEND0+00:00","remote_addr":"","x_forwarded_for":"ADDR","status":CODE,"path":"STEM","request_query":"QUERY","duration":SECS,"method":"VERB","http_user_agent":"a b"}"#,
    ),
    (
        "caddy",
        "",
        r#"{"ts":"2026-03-02TENDZ","logger":"http.log.access.log0","request":{"remote_ip":"ADDR","method":"VERB","uri":"PATH","headers":{"User-Agent":["a b"]}},"duration":"MILLISms","status":CODE}"#,
    ),
    (
        "caddy",
        "",
        "2026/03/02 END\t\x1b[34mINFO\x1b[0m\thttp.log.access\thandled request\t{\"request\": {\"client_ip\": \"ADDR\", \"method\": \"VERB\", \"uri\": \"PATH\", \"headers\": {\"User-Agent\": [\"a b\"]}}, \"duration\": SECS, \"status\": CODE}",
    ),
    (
        "google-cloud",
        "",
        r#"{"timestamp":"2026-03-02TSTARTZ","httpRequest":{"requestMethod":"VERB","requestUrl":"https://a.examplePATH","status":CODE,"remoteIp":"ADDR","latency":"SECSs","userAgent":"a b"},"jsonPayload":{"statusDetails":"x"}}"#,
    ),
    (
        "google-cloud",
        "",
        r#"{"protoPayload":{"ip":"ADDR","startTime":"2026-03-02TSTARTZ","latency":"SECSs","method":"VERB","resource":"PATH","status":CODE,"userAgent":"a b"}}"#,
    ),
    (
        "cloudflare",
        "",
        r#"{"ClientIP":"ADDR","ClientRequestMethod":"VERB","ClientRequestURI":"PATH","ClientRequestUserAgent":"a b","EdgeStartTimestamp":"2026-03-02TSTARTZ","EdgeEndTimestamp":"2026-03-02TENDZ","EdgeResponseStatus":CODE}"#,
    ),
];

/// A wrapper's name, and a wrapped line. `STRING` is the line as JSON.
pub(crate) const WRAPPERS: &[(&str, &str)] = &[
    ("docker", r#"{"log":STRING,"stream":"stdout","time":"2027-01-01T00:00:00.1Z"}"#),
    (
        "google-cloud",
        r#"{"textPayload":STRING,"timestamp":"2027-01-01T00:00:00Z","severity":"INFO"}"#,
    ),
    ("message", r#"{"__REALTIME_TIMESTAMP":"1798761600000000","MESSAGE":STRING}"#),
    ("message", r#"{"host":"a","message":STRING,"timestamp":"2027-01-01T00:00:00Z"}"#),
    ("loki", r#"2027-01-01T00:00:00Z {app="web", pod="a"}  LINE"#),
    ("cri", "2027-01-01T00:00:00.000000001Z stdout F LINE"),
    ("kubectl", "[pod/web-5d-x/nginx] LINE"),
    ("compose", "web-1  | LINE"),
    ("compose", "\x1b[36;1mweb_1 | \x1b[0mLINE"),
    ("syslog", "Jan  1 00:00:00 host web[7]: LINE"),
    ("syslog", "<134>Jan 11 00:00:00 web: LINE"),
    ("syslog", "2027-01-01T00:00:00.1+01:00 host web[7]: LINE"),
    ("syslog", "<134>1 2027-01-01T00:00:00Z host web 7 - - LINE"),
    ("syslog", r#"<134>1 2027-01-01T00:00:00Z host web 7 - [a b="c d"] LINE"#),
    ("syslog", "<6>LINE"),
    ("fluentd", "2027-01-01T00:00:00+00:00\tweb.access\tLINE"),
    ("compose", "web.1.abc@node1 | LINE"),
    ("timestamp", "2027-01-01T00:00:00.000000001Z LINE"),
    ("a prefix of names", "ecs/web/1 LINE"),
    ("a prefix of names", "web-5d-x nginx LINE"),
    ("a prefix of names", "shop web-5d-x nginx LINE"),
];

/// Each request's start and duration in seconds, its address, its request line and its status.
const REQUESTS: [(u32, u32, &str, &str, &str); 7] = [
    (0, 10, "192.0.2.1", "GET /a?k=1", "200"),
    (2, 1, "192.0.2.1", "POST /a?k=1", "401"),
    (8, 1, "192.0.2.1", "POST /a?k=1", "401"),
    (11, 1, "192.0.2.1", "GET /b?k=2", "200"),
    (13, 1, "2001:db8::1", "POST /b?k=2", "200"),
    (15, 1, "2001:db8::1", "POST /a?k=3", "200"),
    (17, 1, "198.51.100.2", "GET /a?k=3", "200"),
];

pub(crate) fn log(header: &str, template: &str) -> String {
    let line = |(start, seconds, address, request, status): (u32, u32, &str, &str, &str)| {
        let ((method, path), end) = (request.split_once(' ').unwrap(), start + seconds);
        let ((stem, query), socket) = (
            path.split_once('?').unwrap(),
            std::net::SocketAddr::new(address.parse().unwrap(), 4000),
        );
        let words = [
            ("START0", format!("10:00:{start:02}")),
            ("END0", format!("10:00:{end:02}")),
            ("START", format!("10:00:{start:02}.000")),
            ("END", format!("10:00:{end:02}.000")),
            ("SECS", format!("{seconds}.000")),
            ("MILLIS", format!("{seconds}000")),
            ("NANOS", format!("{seconds}000000000")),
            ("SOCKET", socket.to_string()),
        ];
        let more = [
            ("ADDR", address),
            ("VERB", method),
            ("PATH", path),
            ("STEM", stem),
            ("QUERY", query),
            ("CODE", status),
        ];
        let words = words.iter().map(|(word, value)| (*word, &**value)).chain(more);
        words.fold(template.to_owned(), |line, (word, value)| line.replace(word, value)) + "\n"
    };
    header.to_owned() + &REQUESTS.map(line).concat()
}

pub(crate) fn wrapped(wrapper: &str, log: &str) -> String {
    let wrap = |line: &str| {
        wrapper.replace("STRING", &json!(format!("{line}\n")).to_string()).replace("LINE", line)
            + "\n"
    };
    log.lines().map(wrap).collect()
}
