//! What concerns more than one setting of the top level. Each setting's own range is in its table.

use ipnet::IpNet;
use tower_quota_core::Micros;
use tower_quota_wire::Dialects;

use super::error::{ConfigError, Place};
use super::jwt::check_jwt;
use super::key::{Key, Source};
use super::kind::NAME_RULE;
use super::lifetime::check_lifetime_store;
use super::requests::ClientIp;
use super::settings::{Settings, StoreFile};
use super::table;
use super::validate_exemption::check_exemption;
use super::validate_policy::check_policy;
use crate::syntax::{address, word};

const MAX_IDENTITIES: usize = 1000;

impl Settings {
    pub(crate) fn validate(mut self) -> Result<Self, ConfigError> {
        table::check(&self, &Place::default())?;
        Dialects::new(self.headers.iter().copied())
            .map_err(|conflict| Place::top("headers").error(conflict))?;
        unmap(&mut self.client_ip.trusted_proxies);
        check_client_ip(&self.client_ip)?;
        check_identities(&self.identities)?;
        check_jwt(&self)?;

        let list = Place::top("policy");
        Place::default().require(
            !self.policies.is_empty(),
            "there is no policy; add a [[policy]] with a name and a limit",
        )?;
        for (index, policy) in self.policies.iter().enumerate() {
            let place = list.item(index).in_policy(&policy.name);
            check_policy(policy, &self, &place)?;
            place.setting("name").require(
                self.find(&policy.name).is_some_and(|first| std::ptr::eq(first, policy)),
                "an earlier policy has this name, ignoring case; rename one",
            )?;
        }
        for (index, exemption) in self.exemptions.iter().enumerate() {
            check_exemption(exemption, &self, &Place::top("exempt").item(index))?;
        }
        self.exemptions.iter_mut().for_each(|exemption| unmap(&mut exemption.ips));
        self.respell_identities();
        Ok(self)
    }

    pub(crate) fn has_redis(&self) -> bool {
        self.redis.is_some()
    }

    pub(crate) fn check_file_feature(&self) -> Result<(), ConfigError> {
        Place::top("store").setting("file").require(
            self.file.path().is_none() || cfg!(feature = "file"),
            "this needs the `file` feature of tower-quota",
        )
    }

    /// Rejects a period of more than a day that only memory would keep, since each restart would reset it.
    pub(crate) fn check_long_periods(self) -> Result<Self, ConfigError> {
        let has_redis = self.has_redis();
        for (index, policy) in self.policies.iter().enumerate() {
            let place = Place::top("policy").item(index).in_policy(&policy.name).setting("limit");
            check_lifetime_store(policy, &self, &place)?;
            let long = policy.limits().find(|limit| limit.period().longest() > Micros::DAY);
            if let Some(long) =
                long.filter(|_| self.file == StoreFile::Unset && (policy.local || !has_redis))
            {
                let redis = if has_redis {
                    "drop `local` to keep it in Redis"
                } else {
                    "add [store.redis]"
                };
                return Err(place.error(format_args!(
                    "{long} is kept only in memory, so each restart would forget it; set `store.file = \"quota.db\"` (feature \
                     `file`), {redis}, or set `file = false` under [store] to accept that or to give a store in code"
                )));
            }
        }
        Ok(self)
    }

    /// Clients see a key's names in `scope`, so each has one spelling: the declared one.
    fn respell_identities(&mut self) {
        for part in self.policies.iter_mut().flat_map(|policy| &mut policy.key) {
            let mut declared = self.identities.iter().map(|(name, _)| name);
            if let Some(name) = declared.find(|name| word::same(name, part.name())) {
                *part = Key::Identity(name.clone());
            }
        }
    }
}

fn unmap(ranges: &mut [IpNet]) {
    ranges.iter_mut().for_each(|range| *range = address::unmapped(*range));
}

fn check_client_ip(client_ip: &ClientIp) -> Result<(), ConfigError> {
    let at = |setting| Place::top("client_ip").setting(setting);
    let ClientIp { trusted_proxies, hops, header, .. } = client_ip;
    at("hops").require(
        hops.is_none() || trusted_proxies.is_empty(),
        "set `hops` or `trusted_proxies`, not both",
    )?;
    at("header").require(
        header.is_none() || client_ip.has_proxy(),
        "any caller could send this header; add `trusted_proxies`, or `hops = 1` if only the proxy can reach the server",
    )
}

fn check_identities(identities: &[(String, Source)]) -> Result<(), ConfigError> {
    let table = Place::top("identity");
    table.require(identities.len() <= MAX_IDENTITIES, "there are more than 1,000 identities")?;
    for (index, (name, source)) in identities.iter().enumerate() {
        let place = table.setting(name);
        place.require(word::is_name(name), NAME_RULE)?;
        place.require(
            matches!(Key::from(&**name), Key::Identity(_)),
            "this name is a built-in key; choose another",
        )?;
        place.require(
            !identities[..index].iter().any(|(earlier, _)| word::same(earlier, name)),
            "this identity is declared twice; it can have only one source",
        )?;
        if let Source::Cookie(name) | Source::Query(name) | Source::Path(name) | Source::Jwt(name) =
            source
        {
            place.require(
                !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control()),
                "write one name after the colon, like \"query:api_key\"",
            )?;
        }
    }
    Ok(())
}
