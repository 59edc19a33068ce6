//! `[store.redis]`. No error here repeats a URL, which may hold a password.

use tower_quota_core::OnFailure;

use super::field::{Field, Read};
use crate::policy::Settings;

/// Looks up an environment variable.
pub(super) type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) fn on_failure(field: &Field<'_>) -> Read<OnFailure> {
    field.keyword(&[
        ("local", OnFailure::Local),
        ("open", OnFailure::Open),
        ("closed", OnFailure::Closed),
    ])
}

#[cfg(not(feature = "redis"))]
pub(super) fn read(field: &Field<'_>, _: Env<'_>, _: &mut Settings) -> Read<()> {
    Err(field.place.error("this needs the `redis` feature of tower-quota"))
}

#[cfg(feature = "redis")]
pub(super) fn read(field: &Field<'_>, env: Env<'_>, settings: &mut Settings) -> Read<()> {
    use tower_quota_redis::{RedisConfig, RedisConfigError};

    let checked = |field: &Field<'_>, config: Result<_, RedisConfigError>| {
        config.map_err(|error| field.place.error(error))
    };
    let table = field.table(&[
        "url",
        "url_env",
        "cluster",
        "sentinel",
        "prefix",
        "timeout",
        "on_failure",
    ])?;
    let servers = [
        table.get("url", |field| checked(field, RedisConfig::url(field.text()?)))?,
        table.get("url_env", |field| {
            let name = field.text()?;
            field.place.require(
                crate::word::is_name(name),
                "write the variable's name, like \"REDIS_URL\"",
            )?;
            let url = env(name)
                .ok_or_else(|| field.place.error(format_args!("the variable {name} is not set")))?;
            checked(field, RedisConfig::url(url.trim()))
        })?,
        table.get("cluster", |field| {
            checked(field, RedisConfig::cluster(field.list(Field::string)?))
        })?,
        table.get("sentinel", |field| {
            let sentinel = field.table(&["urls", "master"])?;
            let urls = sentinel
                .need("urls", "[\"redis://sentinel:26379\"]", |field| field.list(Field::string))?;
            checked(
                field,
                RedisConfig::sentinel(
                    urls,
                    sentinel.need("master", "\"mymaster\"", Field::string)?,
                ),
            )
        })?,
    ];
    let mut servers = servers.into_iter().flatten();
    let (Some(mut config), None) = (servers.next(), servers.next()) else {
        return Err(field
            .place
            .error("set exactly one of `url`, `url_env`, `cluster` and `sentinel`"));
    };
    config = table
        .get("prefix", |field| checked(field, config.clone().with_prefix(field.text()?)))?
        .unwrap_or(config);
    config = table
        .get("timeout", |field| checked(field, config.clone().with_timeout(field.duration()?)))?
        .unwrap_or(config);
    settings.redis = Some(config);
    table.set("on_failure", &mut settings.on_failure, on_failure)
}
