//! The same router under each limiter, with default settings and its headers on.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, MatchedPath};
use axum::routing::get;
use axum_governor::ExtractionError;
use axum_governor::extractor::{Header, KeyOutcome, PeerIp, SmartIp};
use http::{Extensions, HeaderName, HeaderValue, Request, StatusCode};
use tower::Service;
use tower::util::MapRequestLayer;
use tower_governor::GovernorError;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::{KeyExtractor, PeerIpKeyExtractor, SmartIpKeyExtractor};
use tower_quota::{Identity, RateLimitLayer};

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
    /// A browser behind a proxy, under three limits: by address in an `only` layer, by API key, and by
    /// tenant and route.
    Service,
}

const BROWSER: [(&str, &str); 11] = [
    ("host", "api.example.com"),
    ("user-agent", "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"),
    ("accept", "application/json, text/plain, */*"),
    ("accept-language", "en-GB,en;q=0.5"),
    ("accept-encoding", "gzip, deflate, br, zstd"),
    ("referer", "https://app.example.com/orders"),
    ("cookie", "theme=dark; session=6f1c0e7a9b2d4c58a3e1f0b7d9c2a4e6"),
    ("sec-fetch-dest", "empty"),
    ("sec-fetch-mode", "cors"),
    ("sec-fetch-site", "same-site"),
    ("x-forwarded-proto", "https"),
];

impl Setup {
    pub(crate) const ADMITTING: Self =
        Self { policies: 1, by_api_key: false, burst: 1000, feature: Feature::None };

    pub(crate) const THREE: Self = Self { policies: 3, ..Self::ADMITTING };
    pub(crate) const REFUSING: Self = Self { burst: 1, ..Self::ADMITTING };
    pub(crate) const SERVICE: Self = Self { feature: Feature::Service, ..Self::THREE };

    fn has_proxy(&self) -> bool {
        matches!(self.feature, Feature::Proxy | Feature::Service)
    }

    /// What each policy is keyed by.
    pub(crate) fn keys(&self) -> Vec<By> {
        match self.feature {
            Feature::Service => vec![By::ForwardedAddress, By::ApiKey, By::TenantAndRoute],
            Feature::Proxy => vec![By::ForwardedAddress; self.policies],
            _ => vec![if self.by_api_key { By::ApiKey } else { By::Address }; self.policies],
        }
    }

    pub(crate) fn request(&self, key: u32) -> Request<Body> {
        let address = SocketAddr::from(((0xc612_0000 + key).to_be_bytes(), 4000));
        let mut request = Request::get("/").extension(ConnectInfo(address));
        if self.feature == Feature::Service {
            let identity = Identity::new().with("tenant", format_args!("tenant-{key}"));
            request = request.uri("/v1/orders/7").extension(identity);
            for (name, value) in BROWSER {
                request =
                    request.header(HeaderName::from_static(name), HeaderValue::from_static(value));
            }
        }
        if self.has_proxy() {
            let proxy = ConnectInfo(SocketAddr::from(([10, 0, 0, 1], 4000)));
            request = request.extension(proxy).header("x-forwarded-for", address.ip().to_string());
        }
        if self.by_api_key || self.feature == Feature::Service {
            request = request.header(&API_KEY, format!("key_{key:036}"));
        }
        request.body(Body::empty()).expect("a valid request")
    }

    pub(crate) fn policy_file(&self) -> String {
        let mut file =
            "identity = { api_key = 'header:x-api-key', tenant = 'extension' }\n".to_owned();
        if self.has_proxy() {
            file += "client_ip.trusted_proxies = '10.0.0.0/8'\n";
        }
        for (n, by) in self.keys().into_iter().enumerate() {
            let key = match by {
                By::Address | By::ForwardedAddress => "'ip'",
                By::ApiKey => "'api_key'",
                By::TenantAndRoute => "['tenant', 'route']",
            };
            file += &format!(
                "[[policy]]\nname = 'policy-{n}'\nkey = {key}\nlimit = '{}/day'\n",
                self.burst
            );
            if self.feature == Feature::CountStatuses {
                file += "count_statuses = 401\n";
            }
        }
        file
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum By {
    Address,
    ForwardedAddress,
    ApiKey,
    TenantAndRoute,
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
        let router = match self {
            Self::Bare => hello(),
            Self::Nothing => hello().layer(MapRequestLayer::new(|request: Request<Body>| request)),
            Self::Plain => {
                let policies = plain::policies(setup);
                hello().layer(tower::layer::layer_fn(move |inner| Plain(inner, policies.clone())))
            }
            Self::TowerQuota if matches!(setup.feature, Feature::Only | Feature::Service) => {
                let layer =
                    RateLimitLayer::new(setup.policy_file().parse().expect("valid policies"));
                hello().layer(layer.clone()).layer(layer.only(["policy-0"]).expect("a policy"))
            }
            Self::TowerQuota => return tower_quota(&setup.policy_file()),
            Self::TowerGovernor => tower_governor(setup),
            Self::AxumGovernor => axum_governor(setup),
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
fn tower_governor(setup: Setup) -> Router {
    fn layer<K>(router: Router, burst: u32, key: K) -> Router
    where
        K: KeyExtractor<Key: Send + Sync> + Send + Sync + 'static,
    {
        let mut builder = GovernorConfigBuilder::default().key_extractor(key).use_headers();
        let config = builder.period(Duration::from_secs(86_400) / burst).burst_size(burst).finish();
        router.layer(tower_governor::GovernorLayer::new(config.expect("a valid quota")))
    }
    setup.keys().into_iter().rfold(hello(), |router, by| match by {
        By::Address => layer(router, setup.burst, PeerIpKeyExtractor),
        By::ForwardedAddress => layer(router, setup.burst, SmartIpKeyExtractor),
        By::ApiKey => layer(router, setup.burst, ApiKey),
        By::TenantAndRoute => layer(router, setup.burst, TenantAndRoute),
    })
}

fn axum_governor(setup: Setup) -> Router {
    fn layer<K: axum_governor::extractor::KeyExtractor>(setup: Setup, first: K) -> Router {
        let burst = NonZeroU32::new(setup.burst).expect("a burst above 0");
        let seconds = NonZeroU32::new(86_400 / setup.burst).unwrap_or(NonZeroU32::MIN);
        let quota = axum_governor::Quota::seconds_per_request(seconds).burst(burst);
        let mut builder = axum_governor::GovernorConfigBuilder::default()
            .with_extractor(first)
            .expect_connect_info()
            .quota_default(quota);
        for (name, by) in ["policy-1", "policy-2"].into_iter().zip(&setup.keys()[1..]) {
            builder = match by {
                By::Address => builder.stack(name, PeerIp::default(), quota),
                By::ForwardedAddress => builder.stack(name, behind_proxy(), quota),
                By::ApiKey => builder.stack(name, Header(&API_KEY), quota),
                By::TenantAndRoute => builder.stack(name, TenantAndRoute, quota),
            };
        }
        hello().layer(axum_governor::GovernorLayer::new(builder.finish().expect("a valid quota")))
    }
    fn behind_proxy() -> SmartIp {
        SmartIp::new().with_trusted_proxies(["10.0.0.0/8".parse().expect("a range")])
    }
    match setup.keys()[0] {
        By::Address => layer(setup, PeerIp::default()),
        By::ForwardedAddress => layer(setup, behind_proxy()),
        By::ApiKey => layer(setup, Header(&API_KEY)),
        By::TenantAndRoute => layer(setup, TenantAndRoute),
    }
}

pub(crate) fn tenant_and_route(extensions: &Extensions) -> Option<(&str, &str)> {
    Some((extensions.get::<Identity>()?.get("tenant")?, extensions.get::<MatchedPath>()?.as_str()))
}

/// One allocation, which is the least for the peers' owned keys.
fn joined(extensions: &Extensions) -> Option<String> {
    tenant_and_route(extensions).map(|(tenant, route)| [tenant, " ", route].concat())
}

#[derive(Clone)]
struct TenantAndRoute;

impl KeyExtractor for TenantAndRoute {
    type Key = String;

    fn extract<T>(&self, request: &Request<T>) -> Result<String, GovernorError> {
        joined(request.extensions()).ok_or(GovernorError::UnableToExtractKey)
    }
}

impl axum_governor::extractor::KeyExtractor for TenantAndRoute {
    type Key = String;

    fn extract(&self, parts: &http::request::Parts) -> Result<KeyOutcome<String>, ExtractionError> {
        let key = joined(&parts.extensions).ok_or(ExtractionError::MissingHeader("tenant"))?;
        Ok(KeyOutcome { key, quota_override: None })
    }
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
