//! From the settings of `[store.redis]` to a connection. Each struct is taken apart whole, so none is overlooked.

use tower_quota_redis::{RedisConfig, RedisConfigError, RedisTls};

use super::{Redis, Sentinel, Tls};
use crate::config::error::Place;
use crate::config::file::field::Read;

pub(super) fn build(redis: Redis, place: &Place) -> Read<RedisConfig> {
    let Redis { url, url_env, cluster, cluster_env, sentinel, password_env, tls, prefix, timeout } =
        redis;
    let at = |setting: &str, config: Result<RedisConfig, RedisConfigError>| {
        config.map_err(|error| place.setting(setting).error(error))
    };
    let servers = [
        url.map(|url| at("url", RedisConfig::url(&url))),
        url_env.map(|url| at("url_env", RedisConfig::url(url.trim()))),
        cluster.map(|urls| at("cluster", RedisConfig::cluster(urls))),
        cluster_env.map(|text| at("cluster_env", RedisConfig::cluster(urls_in(&text)))),
        sentinel.map(|sentinel| through_sentinels(sentinel, &place.setting("sentinel"))),
    ];
    let mut config =
        exactly_one(servers, place, "`url`, `url_env`, `cluster`, `cluster_env` and `sentinel`")??;
    if let Some(password) = password_env {
        config = at("password_env", config.with_password(&password))?;
    }
    if let Some(tls) = tls {
        config = at("tls", config.with_tls(certificates(tls, &place.setting("tls"))?))?;
    }
    if let Some(prefix) = prefix {
        config = at("prefix", config.with_prefix(&*prefix))?;
    }
    if let Some(timeout) = timeout {
        config = at("timeout", config.with_timeout(timeout))?;
    }
    Ok(config)
}

fn through_sentinels(sentinel: Sentinel, place: &Place) -> Read<RedisConfig> {
    let Sentinel { urls, urls_env, master, username, password, password_env } = sentinel;
    let urls =
        exactly_one([urls, urls_env.as_deref().map(urls_in)], place, "`urls` and `urls_env`")?;
    let config = RedisConfig::sentinel(urls, master.unwrap_or_default())
        .map_err(|error| place.error(error))?;
    if username.is_none() && password.is_none() && password_env.is_none() {
        return Ok(config);
    }
    let password = exactly_one([password, password_env], place, "`password` and `password_env`")?;
    config.with_sentinel_login(username.as_deref(), &password).map_err(|error| place.error(error))
}

fn certificates(
    Tls { ca_file, cert_file, key_file, server_name }: Tls,
    place: &Place,
) -> Read<RedisTls> {
    let mut tls = RedisTls::default();
    if let Some(ca_file) = ca_file {
        tls = tls.ca_file(ca_file);
    }
    if let Some(server_name) = server_name {
        tls = tls.server_name(server_name);
    }
    match (cert_file, key_file) {
        (Some(cert_file), Some(key_file)) => Ok(tls.client_certificate(cert_file, key_file)),
        (None, None) => Ok(tls),
        _ => Err(place.error("a client certificate needs both `cert_file` and `key_file`")),
    }
}

fn urls_in(text: &str) -> Vec<String> {
    text.split([',', ' ', '\n', '\r', '\t'])
        .filter(|url| !url.is_empty())
        .map(str::to_owned)
        .collect()
}

fn exactly_one<T>(
    choices: impl IntoIterator<Item = Option<T>>,
    place: &Place,
    names: &str,
) -> Read<T> {
    let mut given = choices.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some(only), None) => Ok(only),
        _ => Err(place.error(format_args!("set exactly one of {names}"))),
    }
}
