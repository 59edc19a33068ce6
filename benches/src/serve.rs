//! `tower-quota serve` over loopback: the servers on one core, and `wrk` on another.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::report::{Report, median};
use crate::wrk::requests_a_second;
use crate::{Error, command};

const ROUNDS: usize = 21;
const MANUAL: &str = include_str!("../../docs/serve.md");
const POLICIES: &str = r#"
client_ip.trusted_proxies = "127.0.0.1"
policy = [{ name = "per-ip", limit = "1000000/min" }, { name = "manual", key = "manual", limit = "1000000/min" }]
"#;

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn on_core(core: u8, program: impl Into<PathBuf>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &core.to_string()]).arg(program.into());
    command
}

fn free_address() -> Result<SocketAddr, Error> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

fn start(server: &mut Command, address: SocketAddr) -> Result<Process, Error> {
    let process = Process(server.stdout(Stdio::null()).spawn()?);
    for _ in 0..100 {
        if TcpStream::connect(address).is_ok() {
            return Ok(process);
        }
        thread::sleep(Duration::from_millis(50));
    }
    Err(format!("{server:?} does not listen").into())
}

fn start_ours(folder: &Path) -> Result<(Process, SocketAddr), Error> {
    command::build()?;
    let (file, address) = (folder.join("policies.toml"), free_address()?);
    fs::write(&file, POLICIES)?;
    let mut server = on_core(0, command::path()?);
    server.env("RUST_LOG", "error").arg("serve").arg(file).args([
        "--forward-auth",
        "--listen",
        &address.to_string(),
    ]);
    Ok((start(&mut server, address)?, address))
}

fn post(path: &str, json: &str) -> String {
    // Every key has the same length.
    let length = json.replace("KEY", "10.0.100.100").len();
    format!(
        "POST {path} HTTP/1.1\r\nhost: HOST\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{json}"
    )
}

/// A refusal can be a 200 too, so `wrk` would not notice one.
fn require(wanted: &str, address: SocketAddr, request: &str) -> Result<(), Error> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    let request =
        request.replace("KEY", "10.0.100.100").replacen("\r\n", "\r\nconnection: close\r\n", 1);
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut answer)?;
    if answer.contains(wanted) { Ok(()) } else { Err(format!("not admitted: {answer}").into()) }
}

pub(crate) fn beside_throttlecrab(report: &mut Report) -> Result<(), Error> {
    let (folder, peer) = (tempfile::tempdir()?, free_address()?);
    let mut throttlecrab = on_core(0, command::installed("throttlecrab")?);
    throttlecrab.args([
        "--http",
        "--http-host",
        "127.0.0.1",
        "--http-port",
        &peer.port().to_string(),
    ]);
    let (_peer, (_ours, ours)) = (start(&mut throttlecrab, peer)?, start_ours(folder.path())?);

    let throttle = r#"{"key":"KEY","max_burst":1000000,"count_per_period":1000000,"period":60}"#;
    let auth = "GET /auth HTTP/1.1\r\nhost: HOST\r\nx-forwarded-method: GET\r\nx-forwarded-uri: /orders/7\r\n\
                x-forwarded-host: example.com\r\nx-forwarded-for: KEY\r\n\r\n";
    let (allowed, admitted) = (r#""allowed":true"#, r#""admitted":true"#);
    let cases = [
        ("throttlecrab-server", peer, post("/throttle", throttle), allowed),
        ("`/v1/check`", ours, post("/v1/check", r#"{"policy":"manual","key":"KEY"}"#), admitted),
        (
            "`/v1/admit`",
            ours,
            post("/v1/admit", r#"{"method":"GET","path":"/orders/7","ip":"KEY"}"#),
            admitted,
        ),
        ("`/auth`", ours, auth.to_owned(), "ratelimit:"),
    ];
    let (script, mut rounds) = (folder.path().join("requests.lua"), Vec::new());
    for _ in 0..ROUNDS {
        let mut rates = Vec::new();
        for (_, address, request, wanted) in &cases {
            let request = &request.replace("HOST", &address.to_string());
            fs::write(&script, over_many_keys(request))?;
            let mut wrk = on_core(1, "wrk");
            rates.push(requests_a_second(
                wrk.args(["-c64", &format!("http://{address}"), "-s"]).arg(&script),
            )?);
            require(wanted, *address, request)?;
        }
        rounds.push(rates);
    }
    let row = |index: usize| {
        let rate = median(rounds.iter().map(|rates| rates[index]).collect());
        let ratio = median(rounds.iter().map(|rates| rates[index] / rates[0]).collect());
        format!("{} | {rate:.0} | {ratio:.2}", cases[index].0)
    };
    report.table("Server | Requests a second | Ratio", &Vec::from_iter((0..cases.len()).map(row)))
}

fn over_many_keys(request: &str) -> String {
    format!(
        "local requests, sent = {{}}, 0
         for n = 0, 9999 do
             requests[n] = string.gsub({request:?}, 'KEY', string.format('10.0.%d.%d', 100 + n / 100, 100 + n % 100))
         end
         function request() sent = sent + 1; return requests[sent % 10000] end"
    )
}

pub(crate) fn behind_nginx(report: &mut Report) -> Result<(), Error> {
    let folder = tempfile::tempdir()?;
    let (_ours, ours) = start_ours(folder.path())?;
    let [bare, limited, asking] = [free_address()?, free_address()?, free_address()?];
    let manual = MANUAL
        .split("```")
        .find_map(|block| block.strip_prefix("nginx"))
        .ok_or("the manual has no nginx block")?;
    let manual = manual
        .replace("127.0.0.1:8429", &ours.to_string())
        .replace("listen 8080", &format!("listen {asking}"))
        .replace("proxy_pass http://127.0.0.1:3000", "empty_gif");
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .concat();
    let configuration = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{
             access_log off; {folders}
             limit_req_zone $binary_remote_addr zone=all:1m rate=1000000r/s;
             server {{ listen {bare}; location / {{ empty_gif; }} }}
             server {{ listen {limited}; limit_req zone=all burst=1000000 nodelay; location / {{ empty_gif; }} }}
             {manual}
         }}"
    );
    fs::write(folder.path().join("nginx.conf"), configuration)?;
    let mut nginx = on_core(0, command::installed("nginx")?);
    nginx.env_remove("NGINX").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
    let _nginx = start(&mut nginx, asking)?;

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut rates = Vec::new();
        for address in [bare, limited, asking] {
            let rate = |connections| {
                requests_a_second(
                    on_core(1, "wrk").arg(connections).arg(format!("http://{address}/")),
                )
            };
            rates.push((1e6 / rate("-c1")?, rate("-c64")?));
        }
        rounds.push(rates);
    }
    let row = |(index, name): (usize, &str)| {
        let added = median(rounds.iter().map(|rates| rates[index].0 - rates[0].0).collect());
        let rate = median(rounds.iter().map(|rates| rates[index].1).collect());
        format!("{name} | {added:.1} µs | {rate:.0}")
    };
    let rows = ["alone", "with `limit_req`", "with `/auth`"].into_iter().enumerate().map(row);
    report.table("nginx | Time added | Requests a second", &Vec::from_iter(rows))
}
