//! The tables of `[store.redis]`, from which a [`RedisConfig`] is built. No error here repeats a URL or a password.

#[cfg(feature = "redis")]
mod connection;

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;
#[cfg(feature = "redis")]
pub(crate) use tower_quota_redis::RedisConfig;

use super::aspect::Breaks::Never;
use super::aspect::FileAspect;
use super::file::field::{Field, Read};
use super::kind::{Custom, Kind, List, Nested, Optional, Span, TEXT};
use super::secret::VARIABLE;
use super::table::{self, settings};

settings! {
    #[derive(PartialEq)]
    pub(super) struct Redis: FileAspect {
        /// `redis://user:password@host:port/db`, or `rediss://` for TLS.
        url: Option<String> = None,
            kind: Optional(TEXT),
            diff: (Store, Never),
            builder: [none];

        /// The environment variable that holds the URL.
        url_env: Option<String> = None,
            kind: Optional(VARIABLE),
            diff: (Store, Never),
            builder: [none];

        /// URLs of some of a cluster's nodes.
        cluster: Option<Vec<String>> = None,
            kind: Optional(URLS),
            diff: (Store, Never),
            builder: [none];

        /// The environment variable that holds those URLs, separated by commas.
        cluster_env: Option<String> = None,
            kind: Optional(VARIABLE),
            diff: (Store, Never),
            builder: [none];

        /// In place of `url`: the sentinels that know the primary.
        sentinel: Option<Sentinel> = None,
            kind: Optional(SENTINEL),
            diff: (Store, Never),
            builder: [none];

        /// The environment variable that holds the servers' password.
        password_env: Option<String> = None,
            kind: Optional(VARIABLE),
            diff: (Store, Never),
            builder: [none];

        /// Certificates for `rediss://`.
        tls: Option<Tls> = None,
            kind: Optional(Nested),
            diff: (Store, Never),
            builder: [none];

        /// What every key starts with. Services with the same prefix and policy names share their quotas.
        prefix: Option<String> = None,
            kind: Optional(TEXT),
            default: "quota",
            diff: (Store, Never),
            builder: [none];

        /// How long Redis may stay silent before that is an outage.
        timeout: Option<Duration> = None,
            kind: Optional(Span),
            default: "100ms",
            diff: (Store, Never),
            builder: [none];
    }
}

settings! {
    #[derive(PartialEq)]
    pub(super) struct Sentinel: FileAspect {
        /// The sentinels.
        urls: Option<Vec<String>> = None,
            kind: Optional(URLS),
            diff: (Store, Never),
            builder: [none];

        /// The environment variable that holds their URLs, separated by commas.
        urls_env: Option<String> = None,
            kind: Optional(VARIABLE),
            diff: (Store, Never),
            builder: [none];

        /// Their name for the primary.
        master: Option<String> = None,
            kind: Optional(TEXT),
            diff: (Store, Never),
            builder: [none];

        /// The sentinels' own user.
        username: Option<String> = None,
            kind: Optional(TEXT),
            diff: (Store, Never),
            builder: [none];

        /// The sentinels' own password.
        password: Option<String> = None,
            kind: Optional(TEXT),
            diff: (Store, Never),
            builder: [none];

        /// The environment variable that holds that password.
        password_env: Option<String> = None,
            kind: Optional(VARIABLE),
            diff: (Store, Never),
            builder: [none];
    }
}

settings! {
    #[derive(PartialEq)]
    pub(super) struct Tls: FileAspect {
        /// The authorities to trust in place of the system's, as PEM.
        ca_file: Option<PathBuf> = None,
            kind: Optional(PATH),
            diff: (Store, Never),
            builder: [none];

        /// The client certificate, as PEM.
        cert_file: Option<PathBuf> = None,
            kind: Optional(PATH),
            diff: (Store, Never),
            builder: [none];

        /// Its private key, as PEM.
        key_file: Option<PathBuf> = None,
            kind: Optional(PATH),
            diff: (Store, Never),
            builder: [none];

        /// The name that the servers' certificates have.
        server_name: Option<String> = None,
            kind: Optional(TEXT),
            diff: (Store, Never),
            builder: [none];
    }
}

const URLS: Custom<Vec<String>> = Custom {
    schema: || List(TEXT).schema(None::<&Vec<String>>),
    ..Custom::text(|field| {
        let urls: Vec<String> = List(TEXT).read(field)?;
        field.place.require(
            !urls.is_empty(),
            "the list is empty; write a URL like \"redis://host:6379\"",
        )?;
        Ok(urls)
    })
};
const PATH: Custom<PathBuf> = Custom::text(|field| field.path());
const SENTINEL: Custom<Sentinel> = Custom {
    check: table::check,
    schema: || table::schema::<Sentinel>(&["master"]),
    ..Custom::text(|field| {
        field.need("master", "\"mymaster\"").and_then(|_| table::read(field, &[]))
    })
};

pub(super) fn schema() -> Value {
    table::schema::<Redis>(&[])
}

/// Without the `redis` feature there is no such thing.
#[cfg(not(feature = "redis"))]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RedisConfig {}

#[cfg(not(feature = "redis"))]
impl RedisConfig {
    /// As with the feature.
    pub fn is_same_store(&self, _: &Self) -> bool {
        match *self {}
    }
}

#[cfg(not(feature = "redis"))]
pub(super) fn read(field: &Field<'_>, _others: &[&str]) -> Read<RedisConfig> {
    Err(field.place.error("this needs the `redis` feature of tower-quota"))
}

/// `others` are the settings in this table that are not about the connection.
#[cfg(feature = "redis")]
pub(super) fn read(field: &Field<'_>, others: &[&str]) -> Read<RedisConfig> {
    let redis = table::read(field, others)?;
    table::check(&redis, &field.place)?;
    connection::build(redis, &field.place)
}
