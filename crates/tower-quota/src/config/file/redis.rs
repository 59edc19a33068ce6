//! `[store.redis]`. No error here repeats a URL or a password.

use tower_quota_redis::{RedisConfig, RedisConfigError, RedisTls};

use super::field::{Field, Read, Table};
use super::store::{Surroundings, on_failure};
use crate::config::Settings;

const SETTINGS: &[&str] = &[
    "url",
    "url_env",
    "cluster",
    "cluster_env",
    "sentinel",
    "password_env",
    "tls",
    "prefix",
    "timeout",
    "on_failure",
];

pub(super) fn read(
    field: &Field<'_>,
    surroundings: Surroundings<'_>,
    settings: &mut Settings,
) -> Read<()> {
    let table = field.table(SETTINGS)?;
    let variable = |field: &Field<'_>| variable(field, surroundings);
    let servers = [
        table.get("url", |field| checked(field, RedisConfig::url(field.text()?)))?,
        table.get("url_env", |field| checked(field, RedisConfig::url(variable(field)?.trim())))?,
        table.get("cluster", |field| {
            checked(field, RedisConfig::cluster(field.list(Field::string)?))
        })?,
        table.get("cluster_env", |field| {
            checked(field, RedisConfig::cluster(urls(&variable(field)?)))
        })?,
        table.get("sentinel", |field| sentinel(field, surroundings))?,
    ];
    let mut config =
        exactly_one(field, servers, "`url`, `url_env`, `cluster`, `cluster_env` and `sentinel`")?;
    change(&table, "password_env", &mut config, |field, config| {
        Ok(config.with_password(&variable(field)?))
    })?;
    change(&table, "tls", &mut config, |field, config| {
        Ok(config.with_tls(tls(field, surroundings)?))
    })?;
    change(&table, "prefix", &mut config, |field, config| Ok(config.with_prefix(field.text()?)))?;
    change(&table, "timeout", &mut config, |field, config| {
        Ok(config.with_timeout(field.duration()?))
    })?;
    settings.redis = Some(config);
    table.set("on_failure", &mut settings.on_failure, on_failure)
}

fn sentinel(field: &Field<'_>, surroundings: Surroundings<'_>) -> Read<RedisConfig> {
    let table =
        field.table(&["urls", "urls_env", "master", "username", "password", "password_env"])?;
    let lists = [
        table.get("urls", |field| field.list(Field::string))?,
        table.get("urls_env", |field| Ok(urls(&variable(field, surroundings)?)))?,
    ];
    let urls = exactly_one(field, lists, "`urls` and `urls_env`")?;
    let config = checked(
        field,
        RedisConfig::sentinel(urls, table.need("master", "\"mymaster\"", Field::string)?),
    )?;
    let passwords = [
        table.get("password", Field::string)?,
        table.get("password_env", |field| variable(field, surroundings))?,
    ];
    let username = table.get("username", Field::string)?;
    if username.is_none() && passwords == [None, None] {
        return Ok(config);
    }
    let password = exactly_one(field, passwords, "`password` and `password_env`")?;
    checked(field, config.with_sentinel_login(username.as_deref(), &password))
}

fn tls(field: &Field<'_>, surroundings: Surroundings<'_>) -> Read<RedisTls> {
    let table = field.table(&["ca_file", "cert_file", "key_file", "server_name"])?;
    let path = |setting| table.get(setting, |field| surroundings.path(field));
    let tls = path("ca_file")?.into_iter().fold(RedisTls::default(), RedisTls::ca_file);
    let tls = table.get("server_name", Field::string)?.into_iter().fold(tls, RedisTls::server_name);
    match (path("cert_file")?, path("key_file")?) {
        (Some(cert_file), Some(key_file)) => Ok(tls.client_certificate(cert_file, key_file)),
        (None, None) => Ok(tls),
        _ => Err(field.place.error("a client certificate needs both `cert_file` and `key_file`")),
    }
}

/// The value of the variable that `field` names, less the line end that a secret's file often has.
fn variable(field: &Field<'_>, surroundings: Surroundings<'_>) -> Read<String> {
    let name = field.text()?;
    field.place.require(
        crate::syntax::word::is_name(name),
        "write the variable's name, like \"REDIS_URL\"",
    )?;
    let value = (surroundings.env)(name)
        .ok_or_else(|| field.place.error(format_args!("the variable {name} is not set")))?;
    Ok(value.trim_end_matches(['\r', '\n']).to_owned())
}

fn urls(text: &str) -> Vec<String> {
    text.split([',', ' ', '\n', '\r', '\t'])
        .filter(|url| !url.is_empty())
        .map(str::to_owned)
        .collect()
}

fn exactly_one<T>(
    field: &Field<'_>,
    choices: impl IntoIterator<Item = Option<T>>,
    names: &str,
) -> Read<T> {
    let mut given = choices.into_iter().flatten();
    given
        .next()
        .filter(|_| given.next().is_none())
        .ok_or_else(|| field.place.error(format_args!("set exactly one of {names}")))
}

fn change(
    table: &Table<'_>,
    setting: &str,
    config: &mut RedisConfig,
    change: impl FnOnce(&Field<'_>, RedisConfig) -> Read<Result<RedisConfig, RedisConfigError>>,
) -> Read<()> {
    let before = config.clone();
    table.set(setting, config, |field| checked(field, change(field, before)?))
}

fn checked(field: &Field<'_>, config: Result<RedisConfig, RedisConfigError>) -> Read<RedisConfig> {
    config.map_err(|error| field.place.error(error))
}
