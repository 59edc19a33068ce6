//! One order, and the JSON in which a store keeps it.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tower_quota_core::{Micros, Period, Record};

use crate::config::{Allowance, Mode, StoredAllowance};
use crate::matching::{EVERYWHERE, Label};

const NEVER: Micros = Micros(1 << 62);

/// A grant, an override, a ban or a switch of mode.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Order {
    /// The policy's name, or [`EVERYWHERE`](Self::EVERYWHERE).
    pub policy: String,
    /// Whom it is for.
    pub caller: Label,
    /// What it does.
    pub kind: OrderKind,
    /// When it was given.
    pub since: SystemTime,
    /// When it ends, unless it lasts until it is lifted.
    pub until: Option<SystemTime>,
    /// What was [noted](crate::Limiter::noted) with it.
    pub note: Option<String>,
    /// The period that a grant was given for.
    pub(crate) period: Option<Period>,
    /// A time in UTC at which a grant's fixed window had yet to open, so that `until` may not be its end.
    pub(crate) unopened: Option<Micros>,
}

/// What an [`Order`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OrderKind {
    /// This many extra units.
    Grant(u64),
    /// This allowance, in place of any other.
    Override(Allowance),
    /// Every request is refused with 403.
    Ban,
    /// The policy is in this mode for everyone, whatever the file says.
    Mode(Mode),
}

impl OrderKind {
    pub(crate) fn tag(self) -> u8 {
        match self {
            Self::Grant(_) => b'g',
            Self::Override(_) => b'o',
            Self::Ban => b'b',
            Self::Mode(_) => b'm',
        }
    }
}

/// Times are microseconds of UTC. It has one of `ban`, `grant`, `mode` and `override`.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    #[serde(skip_serializing_if = "Option::is_none")]
    ban: Option<bool>,
    caller: Vec<(String, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    grant: Option<u64>,
    /// The policy's name and its mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    mode: Option<(String, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#override: Option<StoredAllowance>,
    /// A million times its code.
    #[serde(skip_serializing_if = "Option::is_none")]
    period: Option<u64>,
    since: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    unopened: Option<u64>,
    until: Option<u64>,
}

impl Order {
    /// The `policy` of a [ban everywhere](crate::Limiter::ban_everywhere).
    pub const EVERYWHERE: &str = EVERYWHERE;

    pub(crate) fn new(
        policy: &str,
        caller: Label,
        kind: OrderKind,
        now: Micros,
        until: Option<Micros>,
    ) -> Self {
        let (since, until) = (system_time(now), until.map(system_time));
        Self {
            policy: policy.to_owned(),
            caller,
            kind,
            since,
            until,
            note: None,
            period: None,
            unopened: None,
        }
    }

    /// The store may drop the record once the order has been over for `lingers`.
    pub(super) fn to_record(&self, id: Vec<u8>, lingers: Micros) -> Record {
        let until = self.until.map(utc);
        let mut stored = Stored {
            caller: self.caller.0.clone(),
            note: self.note.clone(),
            since: utc(self.since).0,
            until: until.map(|until| until.0),
            ..Stored::default()
        };
        match self.kind {
            OrderKind::Grant(amount) => {
                stored.grant = Some(amount);
                stored.period =
                    self.period.map(|period| Micros::from_seconds(period.code().into()).0);
                stored.unopened = self.unopened.map(|time| time.0);
            }
            OrderKind::Override(allowance) => {
                stored.r#override = Some(StoredAllowance::of(allowance))
            }
            OrderKind::Ban => stored.ban = Some(true),
            OrderKind::Mode(mode) => {
                stored.mode = Some((self.policy.clone(), mode.name().to_owned()))
            }
        }
        Record {
            id,
            // Strings and numbers written to memory cannot fail.
            value: serde_json::to_vec(&stored).unwrap_or_default(),
            expires: until.map_or(NEVER, |until| until + lingers).min(NEVER),
        }
    }

    /// `None` for a kind that another release has written.
    pub(super) fn from_record(policy: &str, record: &Record) -> Option<Self> {
        let stored: Stored = serde_json::from_slice(&record.value).ok()?;
        let kind = match (stored.grant, stored.r#override, &stored.mode, stored.ban) {
            (Some(amount), ..) => OrderKind::Grant(amount),
            (_, Some(allowance), ..) => OrderKind::Override(allowance.read()?),
            (.., Some((_, mode)), _) => OrderKind::Mode(Mode::from_name(mode)?),
            (.., ban) => ban.map(|_| OrderKind::Ban)?,
        };
        Some(Self {
            policy: stored.mode.map_or_else(|| policy.to_owned(), |(name, _)| name),
            note: stored.note,
            caller: Label(stored.caller),
            kind,
            since: system_time(Micros(stored.since)),
            until: stored.until.map(|until| system_time(Micros(until))),
            period: stored.grant.map(|_| {
                Period::from_code(Micros(stored.period.unwrap_or(0)).ceil_seconds() as u32)
            }),
            unopened: stored.unopened.map(Micros),
        })
    }

    pub(crate) fn is_over(&self, now: Micros) -> bool {
        self.until.is_some_and(|until| utc(until) <= now)
    }
}

pub(crate) fn granted(order: &Order) -> u64 {
    if let OrderKind::Grant(amount) = order.kind { amount } else { 0 }
}

pub(crate) fn system_time(utc: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from(utc.min(NEVER))
}

pub(crate) fn utc(time: SystemTime) -> Micros {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().into()
}
