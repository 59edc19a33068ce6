//! An app with a limiter, and its admin page on loopback under a prefix.

use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::Request;
use axum::{Router, routing::get};
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_quota::{Limiter, RateLimitLayer};
use tower_quota_admin::Admin;

pub(crate) const TOKEN: &str = "the-token-of-the-person-on-call-0123456789";
pub(crate) const READ_TOKEN: &str = "the-token-of-someone-who-watches-0123456789";

const POLICIES: &str = r#"
[identity]
tenant = "header:x-tenant"

[[policy]]
name = "per-ip"
limit = "1000/hour"

[[policy]]
name = "per-tenant"
key = "tenant"
paths = ["/orders"]
limit = "5/hour"
algorithm = "sliding-log"

[[policy]]
name = "export"
key = "tenant"
paths = ["/export"]
limit = "1/hour"
algorithm = "sliding-log"
block_for = ["6h", "1day"]

[[policy]]
name = "trial"
key = "global"
paths = ["/trial"]
limit = "1/lifetime"
"#;

pub(crate) struct App {
    api: Router,
    /// The page's address, with no token.
    pub(crate) page: String,
}

impl App {
    pub(crate) async fn start() -> Self {
        let limiter = Limiter::new(tower_quota_tests::api::policies(POLICIES));
        let admin = Admin::builder(&limiter).token(TOKEN).read_token(READ_TOKEN).show(["tenant"]);
        let site = Router::new().nest_service("/ops/limits", admin.build().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let page = format!("http://{}/ops/limits", listener.local_addr().unwrap());
        tokio::spawn(async { axum::serve(listener, site).await });
        let api = Router::new().fallback(get(async || "ok")).layer(RateLimitLayer::from(limiter));
        Self { api, page }
    }

    pub(crate) fn link(&self, token: &str) -> String {
        format!("{}/#token={token}", self.page)
    }

    /// The status of a request, made in this process, that seems to come from `ip`.
    pub(crate) async fn status(&self, path: &str, tenant: &str, ip: &str) -> u16 {
        let peer = ConnectInfo(SocketAddr::new(ip.parse().unwrap(), 4000));
        let request = Request::get(path).header("x-tenant", tenant).extension(peer);
        let response = self.api.clone().oneshot(request.body(Body::empty()).unwrap()).await;
        response.unwrap().status().as_u16()
    }

    pub(crate) async fn order(&self, tenant: &str) -> u16 {
        self.status("/orders", tenant, "192.0.2.1").await
    }

    /// Spends a tenant's limit, and has it refused as often again.
    pub(crate) async fn exhaust(&self, tenant: &str) {
        for expected in [[200; 5], [429; 5]].concat() {
            assert_eq!(self.order(tenant).await, expected);
        }
    }
}
