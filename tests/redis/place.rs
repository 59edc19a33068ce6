//! Runs one test in each store, on a manual clock.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tower::{Layer, Service, service_fn};
use tower_quota::{
    Caller, FileStore, Limiter, LimiterBuilder, ManualClock, RateLimitLayer, RedisConfig,
};
use tower_quota_tests::api::{Call, Reply, handler, policies, send};
use tower_quota_tests::redis::Redis;

macro_rules! in_both_stores {
    ($($name:ident)*) => {
        mod memory {
            $(#[tokio::test]
            async fn $name() {
                super::$name(&crate::place::Place::memory()).await;
            })*
        }
        mod redis {
            $(#[tokio::test]
            #[ignore = "needs Redis; run scripts/test"]
            async fn $name() {
                super::$name(&crate::place::Place::redis()).await;
            })*
        }
    };
}

/// The same, and in a store file.
macro_rules! in_every_store {
    ($($name:ident)*) => {
        crate::place::in_both_stores! { $($name)* }
        mod file {
            $(#[tokio::test]
            async fn $name() {
                super::$name(&crate::place::Place::file()).await;
            })*
        }
    };
}

pub(crate) use {in_both_stores, in_every_store};

#[derive(Default)]
pub(crate) struct Place {
    pub(crate) redis: Option<Redis>,
    pub(crate) folder: Option<tempfile::TempDir>,
}

pub(crate) struct App {
    pub(crate) layer: RateLimitLayer,
    pub(crate) limiter: Limiter,
    pub(crate) clock: ManualClock,
}

const IDENTITIES: &str = "identity.plan = 'extension'\n";
pub(crate) const RATES: [&str; 4] =
    ["token-bucket", "fixed-window", "sliding-window", "sliding-log"];

/// The caller `acme` with this billing day. Day 0 is none.
pub(crate) fn billed_on(day: u8) -> Caller {
    if day == 0 { "acme".into() } else { Caller::from("acme").billing_day(day) }
}

impl Place {
    pub(crate) fn memory() -> Self {
        Self::default()
    }

    pub(crate) fn redis() -> Self {
        Self { redis: Some(Redis::start()), folder: None }
    }

    pub(crate) fn file() -> Self {
        Self { redis: None, folder: Some(tempfile::tempdir().unwrap()) }
    }

    pub(crate) fn app(&self, file: &str) -> App {
        self.app_with(file, |builder| builder)
    }

    pub(crate) fn app_with(
        &self,
        file: &str,
        prepare: impl FnOnce(LimiterBuilder) -> LimiterBuilder,
    ) -> App {
        let clock = ManualClock::new();
        let mut builder = prepare(
            Limiter::builder(policies(&format!("{IDENTITIES}{file}"))).clock(clock.clone()),
        );
        if let Some(folder) = &self.folder {
            let file = FileStore::open(folder.path().join(fastrand::u64(..).to_string())).unwrap();
            builder = builder.store(file.with_clock(Arc::new(clock.clone())));
        }
        if let Some(server) = &self.redis {
            let config = RedisConfig::url(&server.url()).unwrap();
            let config = config.with_prefix(fastrand::u64(..).to_string()).unwrap();
            let config = config.with_timeout(Duration::from_secs(30)).unwrap();
            builder = builder
                .store(tower_quota_redis::internal::simulated(config, Arc::new(clock.clone())));
        }
        let limiter = builder.build();
        App { layer: limiter.clone().into(), limiter, clock }
    }
}

impl App {
    pub(crate) async fn send(&self, call: &Call) -> Reply {
        send(&self.layer.layer(service_fn(handler)), call).await
    }

    pub(crate) async fn admitted(&self, call: &Call, times: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..times {
            admitted += usize::from(self.send(call).await.status != 429);
        }
        admitted
    }

    pub(crate) async fn remaining(&self, policy: &str, caller: impl Into<Caller>) -> u64 {
        self.limiter.status(policy, caller).await.unwrap().unwrap().remaining
    }

    /// Lets the store catch up with all that was sent to it.
    pub(crate) async fn catch_up(&self) {
        let first = &self.limiter.policies().settings().policies[0].clone();
        let global = first.key == [tower_quota::Key::Global];
        let caller = if global { Caller::default() } else { "192.0.2.99".into() };
        self.limiter.status(&first.name, caller).await.unwrap();
    }

    pub(crate) fn reload(&self, file: &str) {
        self.limiter.reload(policies(&format!("{IDENTITIES}{file}"))).unwrap();
    }

    pub(crate) async fn advance(&self, seconds: u64) {
        self.catch_up().await;
        self.clock.advance(Duration::from_secs(seconds));
    }

    /// Starts a request, and leaves it wherever it comes to wait.
    pub(crate) async fn start(&self, call: &Call) -> BoxFuture<'static, Reply> {
        let response = self.layer.layer(service_fn(handler)).call(call.request());
        let mut reply = async { Reply::read(response.await.unwrap()).await }.boxed();
        for _ in 0..2 {
            if let Some(reply) = (&mut reply).now_or_never() {
                return std::future::ready(reply).boxed();
            }
            self.catch_up().await;
        }
        reply
    }
}
