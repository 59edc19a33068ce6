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
        url: Option<String> = None,
            kind: Optional(TEXT),
            about: "redis:// or rediss://",
            diff: (Store, Never),
            builder: [none];

        url_env: Option<String> = None,
            kind: Optional(VARIABLE),
            about: "The environment variable that holds the URL.",
            diff: (Store, Never),
            builder: [none];

        cluster: Option<Vec<String>> = None,
            kind: Optional(URLS),
            about: "URLs of some of a cluster's nodes.",
            diff: (Store, Never),
            builder: [none];

        cluster_env: Option<String> = None,
            kind: Optional(VARIABLE),
            about: "The environment variable that holds those URLs, separated by commas.",
            diff: (Store, Never),
            builder: [none];

        sentinel: Option<Sentinel> = None,
            kind: Optional(SENTINEL),
            about: "",
            diff: (Store, Never),
            builder: [none];

        password_env: Option<String> = None,
            kind: Optional(VARIABLE),
            about: "The environment variable that holds the servers' password.",
            diff: (Store, Never),
            builder: [none];

        tls: Option<Tls> = None,
            kind: Optional(Nested),
            about: "",
            diff: (Store, Never),
            builder: [none];

        prefix: Option<String> = None,
            kind: Optional(TEXT),
            about: "What every key starts with. The default is quota.",
            diff: (Store, Never),
            builder: [none];

        timeout: Option<Duration> = None,
            kind: Optional(Span),
            about: "How long Redis may stay silent before that is an outage. The default is 100ms.",
            diff: (Store, Never),
            builder: [none];
    }
}

settings! {
    #[derive(PartialEq)]
    pub(super) struct Sentinel: FileAspect {
        urls: Option<Vec<String>> = None,
            kind: Optional(URLS),
            about: "The sentinels.",
            diff: (Store, Never),
            builder: [none];

        urls_env: Option<String> = None,
            kind: Optional(VARIABLE),
            about: "The environment variable that holds their URLs, separated by commas.",
            diff: (Store, Never),
            builder: [none];

        master: Option<String> = None,
            kind: Optional(TEXT),
            about: "Their name for the primary.",
            diff: (Store, Never),
            builder: [none];

        username: Option<String> = None,
            kind: Optional(TEXT),
            about: "The sentinels' own user.",
            diff: (Store, Never),
            builder: [none];

        password: Option<String> = None,
            kind: Optional(TEXT),
            about: "The sentinels' own password.",
            diff: (Store, Never),
            builder: [none];

        password_env: Option<String> = None,
            kind: Optional(VARIABLE),
            about: "The environment variable that holds that password.",
            diff: (Store, Never),
            builder: [none];
    }
}

settings! {
    #[derive(PartialEq)]
    pub(super) struct Tls: FileAspect {
        ca_file: Option<PathBuf> = None,
            kind: Optional(PATH),
            about: "The authorities to trust in place of the system's, as PEM.",
            diff: (Store, Never),
            builder: [none];

        cert_file: Option<PathBuf> = None,
            kind: Optional(PATH),
            about: "The client certificate, as PEM.",
            diff: (Store, Never),
            builder: [none];

        key_file: Option<PathBuf> = None,
            kind: Optional(PATH),
            about: "Its private key, as PEM.",
            diff: (Store, Never),
            builder: [none];

        server_name: Option<String> = None,
            kind: Optional(TEXT),
            about: "The name that the servers' certificates have.",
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
