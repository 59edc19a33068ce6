//! Giving and lifting switches of mode, and bans everywhere.

use std::net::IpAddr;
use std::time::Duration;

use tower_quota_core::{KeyHash, KeyPart, Micros};

use super::values::{address_in, named};
use super::{Noted, Snapshot};
use crate::config::{Key, Mode, PLAN, as_read};
use crate::limiter::{Limiter, LimiterError};
use crate::matching::{Banned, EVERYWHERE, Fingerprint, Label};
use crate::orders::{General, Order, OrderKind, Subject};
use crate::syntax::address::{Prefixes, is_within, parse_range};
use crate::syntax::spelling::any_case;
use crate::syntax::word::{self, quote};

/// These too are in force on every instance within a second, and are kept in Redis or the store file.
impl Limiter {
    /// Switches a policy to `mode`, for `span` or until [`lift_mode`](Self::lift_mode). That changes only its own
    /// verdict: its orders, its blocked plans and its `meter` go on. The switch outlasts reloads.
    pub async fn set_mode(
        &self,
        policy: &str,
        mode: Mode,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        self.noted("").set_mode(policy, mode, span).await
    }

    /// Gives a policy the file's mode again. Returns whether it had been switched.
    pub async fn lift_mode(&self, policy: &str) -> Result<bool, LimiterError> {
        let snapshot = Snapshot::of(self);
        let like = OrderKind::Mode(Mode::Off);
        let had_one = snapshot.orders.lift(snapshot.switch_subject(policy), like).await?;
        // A switch can outlive its policy.
        if !had_one {
            snapshot.matcher.find(policy)?;
        }
        Ok(had_one)
    }

    /// The mode that a policy is in now.
    pub async fn mode(&self, policy: &str) -> Result<Mode, LimiterError> {
        Ok(Snapshot::switched(self).await?.matcher.find(policy)?.definition.mode)
    }

    /// Refuses with 403 every request that has `value` and is not exempt from all policies, for `span` or until
    /// [`unban_everywhere`](Self::unban_everywhere).
    ///
    /// `value` is such as `tenant=acme`, `ip=192.0.2.1`, `ip=192.0.2.0/24`, or a name and a fingerprint. An IPv6
    /// address with no length stands for its subscriber's prefix. Addresses are stored as they are.
    ///
    /// It also refuses a [`check`](Self::check) whose caller names the value.
    pub async fn ban_everywhere(
        &self,
        value: &str,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        self.noted("").ban_everywhere(value, span).await
    }

    /// How a ban everywhere of `value` is listed. This does not ask the store.
    pub fn label_everywhere(&self, value: &str) -> Result<Label, LimiterError> {
        Ok(Snapshot::of(self).read_ban(value)?.1)
    }

    /// Ends the ban of exactly this value or range. Returns whether it had one.
    pub async fn unban_everywhere(&self, value: &str) -> Result<bool, LimiterError> {
        let snapshot = Snapshot::switched(self).await?;
        let is_listed_as = |(order, _): &&(Order, _)| {
            order.caller.parts().any(|(name, text)| value == format!("{name}={text}"))
        };
        // A ban can outlive the identity that it names.
        let listed = snapshot
            .orders
            .general()
            .general
            .orders
            .iter()
            .find(is_listed_as)
            .and_then(|(_, banned)| banned.clone());
        let banned = match listed {
            Some(banned) => banned,
            None => snapshot.read_ban(value)?.0,
        };
        Ok(snapshot.orders.lift(snapshot.ban_subject(&banned), OrderKind::Ban).await?)
    }
}

impl Noted<'_> {
    /// As [`Limiter::set_mode`].
    pub async fn set_mode(
        &self,
        policy: &str,
        mode: Mode,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        let snapshot = Snapshot::of(self.limiter);
        let policy = snapshot.matcher.find(policy)?.name();
        let order = Order::new(
            policy,
            Label::default(),
            OrderKind::Mode(mode),
            snapshot.utc(),
            snapshot.after(span)?,
        );
        self.give(&snapshot, snapshot.switch_subject(policy), order, Micros::ZERO).await
    }

    /// As [`Limiter::ban_everywhere`].
    pub async fn ban_everywhere(
        &self,
        value: &str,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        let snapshot = Snapshot::of(self.limiter);
        let (banned, label) = snapshot.read_ban(value)?;
        let order =
            Order::new(EVERYWHERE, label, OrderKind::Ban, snapshot.utc(), snapshot.after(span)?);
        self.give(&snapshot, snapshot.ban_subject(&banned), order, Micros::ZERO).await
    }
}

impl Snapshot {
    pub(super) fn switch_of(&self, policy: &str) -> Option<Order> {
        let latest = self.orders.general();
        let mut orders = latest.general.orders.iter().map(|(order, _)| order);
        orders.find(|order| order.policy.eq_ignore_ascii_case(policy)).cloned()
    }

    /// The bans everywhere that a request with these values would meet.
    pub(super) fn bans_everywhere_of(&self, values: &[(String, String)]) -> Vec<Order> {
        let (latest, address) = (self.orders.general(), address_in(values));
        let General { blocklist, orders, .. } = &*latest.general;
        if blocklist.is_empty()
            || address.is_some_and(|address| self.matcher.exempts(address, None))
        {
            return Vec::new();
        }
        let is_address =
            |name: &str, text: &str| Key::from(name) == Key::Ip && parse_range(text).is_ok();
        let others = values.iter().filter(|(name, text)| !is_address(name, text));
        let mut own: Vec<_> =
            others.filter_map(|(name, text)| self.banned(name, text).ok()).collect();
        if let Some(address) = address {
            own.push(Banned::Range(address.into()));
            let identities = self.source.settings().identities.iter().map(|(name, _)| &**name);
            let is_absent = |name: &&str| !values.iter().any(|(given, _)| word::same(given, name));
            for name in identities.filter(is_absent).chain([Key::Ip.name()]) {
                own.extend(
                    self.matcher
                        .fingerprints_of(name, address)
                        .map(|one| Banned::Value(word::canonical(name), one)),
                );
            }
        }
        // An export asks this of every caller, and few are banned.
        if !own.iter().any(|one| blocklist.has(one)) {
            return Vec::new();
        }
        let is_met = |banned: &Banned| match banned {
            Banned::Range(range) => address.is_some_and(|address| is_within(address, &[*range])),
            Banned::Value(..) => own.contains(banned),
        };
        let met = orders.iter().filter(|(_, banned)| banned.as_ref().is_some_and(is_met));
        met.map(|(order, _)| order.clone()).collect()
    }

    fn read_ban(&self, value: &str) -> Result<(Banned, Label), LimiterError> {
        let settings = self.source.settings();
        let (name, text) = named(settings, value)?;
        let banned = self.banned(&name, &text)?;
        // A subnet has the fingerprint of its first address.
        if Key::from(&*name) == Key::Ip
            && matches!(banned, Banned::Value(..))
            && self.matcher.prefixes_under(&name).len() > 1
        {
            let cause = "the policies have prefixes of several lengths, so a fingerprint does not say how many addresses are meant";
            return Err(LimiterError::Values(format!(
                "{cause}; give the address, or ban it under one policy"
            )));
        }
        let is_labelled = settings
            .policies
            .iter()
            .flat_map(|policy| &policy.label)
            .any(|part| word::same(part.name(), &name));
        let shown = match &banned {
            Banned::Range(range) if range.addr().is_ipv4() && range.prefix_len() == 32 => {
                range.addr().to_string()
            }
            Banned::Range(range) => range.to_string(),
            Banned::Value(..) if is_labelled && Label::shows_as_it_is(&text) => text,
            Banned::Value(_, fingerprint) => format!("#{fingerprint:016x}"),
        };
        Ok((banned, Label(vec![(name, shown)])))
    }

    fn banned(&self, name: &str, text: &str) -> Result<Banned, LimiterError> {
        let (settings, fail) =
            (self.source.settings(), |message| Err(LimiterError::Values(message)));
        let value = |fingerprint| Ok(Banned::Value(word::canonical(name), fingerprint));
        match (Key::from(name), Fingerprint::ending(text)) {
            (Key::Ip | Key::Identity(_), Some(fingerprint)) => value(fingerprint.part()),
            (Key::Identity(_), None) => {
                let read = as_read(text, settings.source(name));
                let read =
                    if word::same(name, PLAN) { any_case(&read) } else { read.as_slice().into() };
                value(self.matcher.fingerprint(KeyPart::Value(read)))
            }
            (Key::Ip, None) => match (text.parse::<IpAddr>(), parse_range(text)) {
                (Ok(address), _) => Ok(Banned::Range(
                    Prefixes { v4: 32, v6: settings.client_ip.ipv6_prefix }.range(address),
                )),
                (_, Ok(range)) => Ok(Banned::Range(range.trunc())),
                (_, Err(fix)) => fail(format!("cannot use {}: {fix}", quote(text))),
            },
            _ => fail(format!(
                "a ban everywhere takes `ip` or an identity, and {} is neither",
                quote(name)
            )),
        }
    }

    fn ban_subject(&self, banned: &Banned) -> Subject {
        Subject::general(match banned {
            Banned::Range(range) => {
                self.counters.hash(&["range".into(), range.to_string().as_str().into()])
            }
            Banned::Value(name, fingerprint) => {
                KeyHash([self.matcher.fingerprint(name.as_str().into()), *fingerprint])
            }
        })
    }

    /// By the name alone, so that a new key does not end a switch.
    fn switch_subject(&self, policy: &str) -> Subject {
        Subject::general(self.counters.hash(&[policy.to_ascii_lowercase().as_str().into()]))
    }
}
