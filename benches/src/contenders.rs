//! The same router under each limiter, with default settings and its headers on.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::routing::get;
use axum_governor::extractor::{Header, PeerIp, SmartIp};
use http::{HeaderName, Request, StatusCode};
use tower::Service;
use tower::util::MapRequestLayer;
use tower_governor::GovernorError;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::{KeyExtractor, PeerIpKeyExtractor, SmartIpKeyExtractor};
use tower_quota::RateLimitLayer;

use crate::plain::{self, Plain};

pub(crate) static API_KEY: HeaderName = HeaderName::from_static("x-api-key");

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Contender {
    Bare,
    Nothing,
    Plain,
    TowerQuota,
    TowerGovernor,
    AxumGovernor,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) policies: usize,
    pub(crate) by_api_key: bool,
    /// The limit is this many a day, so that keys stay in the store. It decides admitted or refused.
    pub(crate) burst: u32,
    pub(crate) feature: Feature,
}

/// What the setup uses beyond a limit. A peer that lacks it runs without it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Feature {
    None,
    /// The first policy is in an `only` layer outside the full one.
    Only,
    /// The client's address is in `X-Forwarded-For`.
    Proxy,
    /// Only a 401 counts, so every charge is refunded.
    CountStatuses,
}

impl Setup {
    pub(crate) const ADMITTING: Self =
        Self { policies: 1, by_api_key: false, burst: 1000, feature: Feature::None };

    pub(crate) fn request(&self, key: u32) -> Request<Body> {
        let address = SocketAddr::from(((0xc612_0000 + key).to_be_bytes(), 4000));
        let mut request = Request::get("/").extension(ConnectInfo(address));
        if self.feature == Feature::Proxy {
            let proxy = ConnectInfo(SocketAddr::from(([10, 0, 0, 1], 4000)));
            request = request.extension(proxy).header("x-forwarded-for", address.ip().to_string());
        }
        if self.by_api_key {
            request = request.header(&API_KEY, format!("key_{key:036}"));
        }
        request.body(Body::empty()).expect("a valid request")
    }

    pub(crate) fn policy_file(&self) -> String {
        let key = if self.by_api_key { "api_key" } else { "ip" };
        let statuses =
            if self.feature == Feature::CountStatuses { "count_statuses = 401\n" } else { "" };
        let proxy = if self.feature == Feature::Proxy {
            "client_ip.trusted_proxies = '10.0.0.0/8'\n"
        } else {
            ""
        };
        let policy = |n| {
            format!(
                "[[policy]]\nname = 'policy-{n}'\nkey = '{key}'\nlimit = '{}/day'\n{statuses}",
                self.burst
            )
        };
        format!(
            "identity.api_key = 'header:x-api-key'\n{proxy}{}",
            (0..self.policies).map(policy).collect::<String>()
        )
    }
}

impl Contender {
    pub(crate) const ALL: [Self; 6] = [
        Self::Bare,
        Self::Nothing,
        Self::Plain,
        Self::TowerQuota,
        Self::TowerGovernor,
        Self::AxumGovernor,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Bare => "bare axum",
            Self::Nothing => "empty layer",
            Self::Plain => "plain layer",
            Self::TowerQuota => "tower-quota",
            Self::TowerGovernor => "tower_governor",
            Self::AxumGovernor => "axum-governor",
        }
    }

    /// Call this inside a runtime: axum-governor starts a task.
    pub(crate) fn router(self, setup: Setup) -> Router {
        let router = match (self, setup.by_api_key) {
            (Self::Bare, _) => hello(),
            (Self::Nothing, _) => {
                hello().layer(MapRequestLayer::new(|request: Request<Body>| request))
            }
            (Self::Plain, _) => {
                let policies = plain::policies(setup);
                hello().layer(tower::layer::layer_fn(move |inner| Plain(inner, policies.clone())))
            }
            (Self::TowerQuota, _) if setup.feature == Feature::Only => {
                let layer =
                    RateLimitLayer::new(setup.policy_file().parse().expect("valid policies"));
                hello().layer(layer.clone()).layer(layer.only(["policy-0"]).expect("a policy"))
            }
            (Self::TowerGovernor, _) if setup.feature == Feature::Proxy => {
                tower_governor(setup, &SmartIpKeyExtractor)
            }
            (Self::AxumGovernor, _) if setup.feature == Feature::Proxy => {
                axum_governor(setup, || {
                    SmartIp::new().with_trusted_proxies(["10.0.0.0/8".parse().expect("a range")])
                })
            }
            (Self::TowerQuota, _) => return tower_quota(&setup.policy_file()),
            (Self::TowerGovernor, false) => tower_governor(setup, &PeerIpKeyExtractor),
            (Self::TowerGovernor, true) => tower_governor(setup, &ApiKey),
            (Self::AxumGovernor, false) => axum_governor(setup, PeerIp::default),
            (Self::AxumGovernor, true) => axum_governor(setup, || Header(&API_KEY)),
        };
        // Until it has its state, a router applies its layers again on every request.
        router.with_state(())
    }
}

pub(crate) fn hello() -> Router {
    Router::new().route("/", get(async || "hello")).route("/v1/orders/{id}", get(async || "hello"))
}

pub(crate) fn tower_quota(file: &str) -> Router {
    hello().layer(RateLimitLayer::new(file.parse().expect("valid policies"))).with_state(())
}

/// It has one limit to a layer, so several policies are stacked layers.
fn tower_governor<K>(setup: Setup, key: &K) -> Router
where
    K: KeyExtractor<Key: Send + Sync> + Send + Sync + 'static,
{
    (0..setup.policies).fold(hello(), |router, _| {
        let mut builder = GovernorConfigBuilder::default().key_extractor(key.clone()).use_headers();
        let config = builder
            .period(Duration::from_secs(86_400) / setup.burst)
            .burst_size(setup.burst)
            .finish();
        router.layer(tower_governor::GovernorLayer::new(config.expect("a valid quota")))
    })
}

fn axum_governor<K>(setup: Setup, key: impl Fn() -> K) -> Router
where
    K: axum_governor::extractor::KeyExtractor,
{
    let burst = NonZeroU32::new(setup.burst).expect("a burst above 0");
    let quota = axum_governor::Quota::seconds_per_request(
        NonZeroU32::new(86_400 / setup.burst).unwrap_or(NonZeroU32::MIN),
    )
    .burst(burst);
    let first = axum_governor::GovernorConfigBuilder::default()
        .with_extractor(key())
        .expect_connect_info()
        .quota_default(quota);
    let all = ["policy-1", "policy-2"]
        .into_iter()
        .take(setup.policies - 1)
        .fold(first, |builder, name| builder.stack(name, key(), quota));
    hello().layer(axum_governor::GovernorLayer::new(all.finish().expect("a valid quota")))
}

#[derive(Clone)]
struct ApiKey;

impl KeyExtractor for ApiKey {
    type Key = String;

    fn extract<T>(&self, request: &Request<T>) -> Result<String, GovernorError> {
        let key = request.headers().get(&API_KEY).and_then(|key| key.to_str().ok());
        key.map(str::to_owned).ok_or(GovernorError::UnableToExtractKey)
    }
}

/// Runs one request to its response, with no executor in between.
#[inline]
pub(crate) fn respond(router: &mut Router, request: Request<Body>) -> StatusCode {
    match pin!(router.call(request)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(response)) => response.status(),
        Poll::Pending => unreachable!("nothing here waits"),
    }
}
