//! `--url`: the support commands against a server that counts in memory.

use std::net::SocketAddr;

use axum::Router;
use serde_json::Value;
use tokio::runtime::Runtime;
use tower_quota::Limiter;
use tower_quota_admin::Admin;
use tower_quota_tests::server::{listen, serve};

use crate::Folder;

const TOKEN: &str = "0123456789abcdef0123456789abc+/=";
const POLICIES: &str = "identity.tenant = 'header:x-tenant'
    [[policy]]\nname = 'rate'\nkey = 'tenant'\nlimit = '2/hour'\nblock_for = '1h'";

struct Server {
    runtime: Runtime,
    limiter: Limiter,
    admin: Admin,
    address: SocketAddr,
}

impl Server {
    fn start() -> Self {
        Self::with(POLICIES)
    }

    fn with(policies: &str) -> Self {
        let (runtime, limiter) = (Runtime::new().unwrap(), Limiter::new(policies.parse().unwrap()));
        let admin = Admin::builder(&limiter).token(TOKEN).show(["tenant"]).build().unwrap();
        let address = runtime.block_on(serve(Router::new().nest_service("/admin", admin.clone())));
        Self { runtime, limiter, admin, address }
    }

    fn run(&self, line: &str) -> String {
        let link = self.admin.link(&format!("http://{}/admin", self.address));
        let ran = Folder::new("").run(&format!("{line} --url {link}"));
        assert_eq!(ran.code, 0, "{line}: {}", ran.err);
        ran.out
    }

    fn status(&self) -> u16 {
        let checked = self.runtime.block_on(self.limiter.check("rate", "acme"));
        checked.map_or_else(|refusal| refusal.status().as_u16(), |_| 200)
    }
}

#[test]
fn each_order_reaches_a_memory_store_and_can_be_undone() {
    let server = Server::start();
    assert_eq!([(); 3].map(|()| server.status()), [200, 200, 429]);
    assert!(server.run("why tenant=acme").starts_with("rate refuses tenant=acme"));
    let top = server.run("top rate");
    assert!(top.contains("Refused most") && top.contains("tenant=acme"), "{top}");

    assert!(server.run("unblock rate acme").starts_with("The block is lifted."));
    server.run("grant rate tenant=acme --amount 1");
    assert_eq!(server.status(), 200);
    assert!(server.run("grant rate acme --revoke").starts_with("The grants are taken back."));
    server.run("reset rate acme");
    let standing: Value = serde_json::from_str(&server.run("status rate acme --json")).unwrap();
    assert_eq!(standing["remaining"], 2);

    for (give, status, lift) in [
        ("ban rate acme --for 1h --note abuse", 403, "unban rate acme"),
        ("ban --everywhere tenant=acme --note abuse", 403, "unban --everywhere tenant=acme"),
        ("override rate acme --limit blocked --note abuse", 403, "override rate acme --lift"),
        ("mode rate off --for 90s --note abuse", 200, "mode rate --lift"),
    ] {
        server.run(give);
        assert_eq!(server.run("why tenant=acme").contains("with 403"), status == 403, "{give}");
        assert!(server.run("list rate").contains("\"abuse\""), "{give}");
        server.run(lift);
        assert_eq!(server.run("list"), "No grant, override or ban is in force.\n", "{lift}");
    }
    assert_eq!(server.run("mode rate"), "The mode is enforce.\n");
}

#[test]
fn a_listed_caller_can_be_pasted() {
    let server = Server::start();
    server.run("ban rate acme");
    let listed = server.run("list");
    let caller = listed.split(": ").nth(1).unwrap();
    assert!(server.run(&format!("unban rate {caller}")).starts_with("The ban is lifted."));
}

#[test]
fn it_has_the_same_doubts_as_with_a_file_and_takes_as_long_a_note() {
    let server =
        Server::with(&format!("identity.plan = 'extension'\n{POLICIES}\nplans.pro = '9/hour'"));
    let out = server.run("why tenant=acme");
    assert!(out.starts_with("Whether this caller is refused depends on its plan."), "{out}");
    let out = server.run(&format!("ban rate amce --no-plan --note {}", "a".repeat(500)));
    assert!(out.contains("never seen this caller"), "{out}");
}

#[test]
fn the_token_can_come_from_the_environment() {
    let server = Server::start();
    let mut command =
        Folder::new("").command(&format!("list --url=http://{}/admin/", server.address));
    let output = command.current_dir("/").env("TOWER_QUOTA_ADMIN_TOKEN", TOKEN).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_failure_says_what_to_mend() {
    let (server, folder) = (Server::start(), Folder::new(""));
    let (address, link) =
        (server.address, server.admin.link(&format!("http://{}/admin", server.address)));
    let closed = server.runtime.block_on(listen()).1;
    for (line, error) in [
        (
            format!("list --url http://{address}/admin#token=wrong"),
            "put its token in TOWER_QUOTA_ADMIN_TOKEN",
        ),
        (format!("list --url http://{address}/other"), "answers 404 Not Found"),
        (format!("list --url https://{address}/admin"), "cannot reach"),
        (format!("list --url http://{closed}"), "cannot reach"),
        (format!("list --url {address}"), "write the URL"),
        (format!("status raet acme --url {link}"), "there is no policy \"raet\""),
    ] {
        let ran = folder.run(&line);
        assert!(ran.code == 1 && ran.err.contains(error), "{line}: {}", ran.err);
    }
    assert_eq!(folder.run(&format!("check p.toml --url {link}")).code, 2);
}

#[test]
fn https_needs_a_certificate_that_is_trusted() {
    let server = Server::start();
    let [genuine, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(genuine.signing_key.serialize_der());
    #[allow(deprecated, reason = "the other provider needs a large C build")]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ServerConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![genuine.cert.der().clone()], key.into()).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(config));
    let ((listener, address), behind) = (server.runtime.block_on(listen()), server.address);
    server.runtime.spawn(async move {
        for _ in 0..2 {
            if let Ok(mut outer) = acceptor.accept(listener.accept().await.unwrap().0).await {
                let mut inner = tokio::net::TcpStream::connect(behind).await.unwrap();
                let _ = tokio::io::copy_bidirectional(&mut outer, &mut inner).await;
            }
        }
    });
    let link = server.admin.link(&format!("https://{address}/admin"));
    for (trusted, gets_in) in [(other, false), (genuine, true)] {
        let folder = Folder::new("").with("roots.pem", trusted.cert.pem());
        let output = folder
            .command(&format!("list --url {link}"))
            .env("SSL_CERT_FILE", "roots.pem")
            .output()
            .unwrap();
        assert_eq!(output.status.success(), gets_in, "{output:?}");
    }
}
