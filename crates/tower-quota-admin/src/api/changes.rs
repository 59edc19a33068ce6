//! Giving and lifting orders and switches, and the log of that.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};
use tower_quota::{Allowance, LimiterError, Mode};

use super::body::{Fields, wrong};
use super::{Api, find};
use crate::failure::Failure;
use crate::names;

/// A row of [`CHANGES`].
#[derive(Clone, Copy)]
pub(crate) struct Action {
    change: Change,
    name: &'static str,
    done: &'static str,
    needless: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Caller(CallerChange),
    BanEverywhere,
    UnbanEverywhere,
    Mode,
    LiftMode,
}

/// To one caller under one policy.
#[derive(Clone, Copy, PartialEq)]
enum CallerChange {
    Ban,
    Unban,
    Grant,
    RevokeGrants,
    Override,
    LiftOverride,
    Unblock,
    Reset,
}

/// Each with its path, what is said when it is done, and what is said when there was nothing to do.
#[rustfmt::skip]
const CHANGES: [(Change, &str, &str, &str); 12] = [
    (Change::Caller(CallerChange::Ban), "ban", "Banned.", ""),
    (Change::Caller(CallerChange::Unban), "unban", "The ban is lifted.", "This caller had no ban."),
    (Change::Caller(CallerChange::Grant), "grant", "Granted.", ""),
    (Change::Caller(CallerChange::RevokeGrants), "revoke-grants", "The grants are taken back.", "This caller had no grant."),
    (Change::Caller(CallerChange::Override), "override", "Overridden.", ""),
    (Change::Caller(CallerChange::LiftOverride), "lift-override", "The override is lifted.", "This caller had no override."),
    (Change::Caller(CallerChange::Unblock), "unblock", "The block is lifted.", "This caller had no block."),
    (Change::Caller(CallerChange::Reset), "reset", "This caller's spending is forgotten by the limit.", ""),
    (Change::BanEverywhere, "ban-everywhere", "Banned everywhere.", ""),
    (Change::UnbanEverywhere, "unban-everywhere", "The ban is lifted.", "There was no such ban."),
    (Change::Mode, "mode", "The mode is switched.", ""),
    (Change::LiftMode, "lift-mode", "The policy is in the file's mode again.", "The policy had no switch."),
];

/// Who asks for a change.
pub(crate) struct Author {
    pub(crate) name: String,
    pub(crate) peer: Option<SocketAddr>,
}

/// What the log says of a change. It has a caller only as the store may have it.
#[derive(Default)]
struct Entry {
    policy: Option<String>,
    caller: Option<String>,
    terms: Option<String>,
    span: Option<Duration>,
    note: Option<String>,
}

/// What the limiter has answered to a request that was well formed.
struct Attempt {
    has_changed: Result<bool, LimiterError>,
    standing: Option<Value>,
}

impl Action {
    pub(super) fn named(name: &str) -> Option<Self> {
        let (change, name, done, needless) = CHANGES.into_iter().find(|row| row.1 == name)?;
        Some(Self { change, name, done, needless })
    }
}

impl Change {
    fn takes_span(self) -> bool {
        use CallerChange::{Ban, Override};
        matches!(self, Self::Caller(Ban | Override) | Self::BanEverywhere | Self::Mode)
    }

    fn takes_note(self) -> bool {
        self.takes_span() || self == Self::Caller(CallerChange::Grant)
    }
}

impl Api {
    pub(crate) async fn change(
        &self,
        Action { change, name, done, needless }: Action,
        body: &[u8],
        author: &Author,
    ) -> Result<Value, Failure> {
        let (mut fields, mut entry) = (Fields::of(body)?, Entry::default());
        if change.takes_span() {
            entry.span = fields.span()?;
        }
        if change.takes_note() {
            entry.note = fields.note()?;
        }
        let Attempt { has_changed, standing } = match change {
            Change::Caller(change) => self.change_caller(change, fields, &mut entry).await?,
            Change::Mode | Change::LiftMode => self.switch(change, fields, &mut entry).await?,
            _ => self.change_everywhere(change, fields, &mut entry).await?,
        };
        entry.log(name, author, &has_changed);
        let changed = has_changed?;
        Ok(
            json!({ "changed": changed, "message": if changed { done } else { needless }, "standing": standing }),
        )
    }

    async fn change_caller(
        &self,
        change: CallerChange,
        mut fields: Fields,
        entry: &mut Entry,
    ) -> Result<Attempt, Failure> {
        let (who, mut amount, mut limit) = (fields.who()?, 0, Allowance::Blocked);
        let (limiter, policies) = (&self.limiter, self.limiter.policies());
        let policy = find(policies.settings(), &who.policy)?;
        if change == CallerChange::Grant {
            amount = policy.read_count(&fields.amount()?).map_err(wrong("amount"))?;
            entry.terms = Some(amount.to_string());
        }
        if change == CallerChange::Override {
            limit = policy
                .read_allowance(&fields.required::<String>("limit")?)
                .map_err(wrong("limit"))?;
            entry.terms = Some(limit.to_string());
        }
        fields.end()?;
        let (name, caller) = (&*policy.name, self.caller(policy, &who).await?);
        let (noted, own) =
            (limiter.noted(entry.note.as_deref().unwrap_or_default()), caller.clone());
        let has_changed = match change {
            CallerChange::Ban => noted.ban(name, own, entry.span).await.map(|()| true),
            CallerChange::Unban => limiter.unban(name, own).await,
            CallerChange::Grant => noted.grant(name, own, amount).await.map(|()| true),
            CallerChange::RevokeGrants => limiter.revoke_grants(name, own).await,
            CallerChange::Override => {
                noted.set_override(name, own, limit, entry.span).await.map(|()| true)
            }
            CallerChange::LiftOverride => limiter.lift_override(name, own).await,
            CallerChange::Unblock => limiter.unblock(name, own).await,
            CallerChange::Reset => limiter.reset(name, own).await.map(|()| true),
        };
        let label = limiter.label(name, &caller)?;
        let given = who.given(&label);
        self.names.remember(&label, &given);
        (entry.policy, entry.caller) = (Some(policy.name.clone()), Some(label.to_string()));
        let standing = match limiter.usage(name, caller).await {
            Ok(usage) => Some(self.standing(Some(policy), &usage, &given).await),
            Err(_) => None,
        };
        Ok(Attempt { has_changed, standing })
    }

    async fn switch(
        &self,
        change: Change,
        mut fields: Fields,
        entry: &mut Entry,
    ) -> Result<Attempt, Failure> {
        let (policy, mut mode) = (fields.required::<String>("policy")?, None);
        if change == Change::Mode {
            let named = Mode::from_name(&fields.required::<String>("mode")?);
            mode = Some(named.ok_or_else(|| wrong("mode")("write enforce, shadow or off"))?);
        }
        fields.end()?;
        let noted = self.limiter.noted(entry.note.as_deref().unwrap_or_default());
        let has_changed = match mode {
            Some(mode) => noted.set_mode(&policy, mode, entry.span).await.map(|()| true),
            None => self.limiter.lift_mode(&policy).await,
        };
        (entry.policy, entry.terms) = (Some(policy), mode.map(|mode| mode.name().to_owned()));
        Ok(Attempt { has_changed, standing: None })
    }

    async fn change_everywhere(
        &self,
        change: Change,
        mut fields: Fields,
        entry: &mut Entry,
    ) -> Result<Attempt, Failure> {
        let given = [fields.value()?];
        fields.end()?;
        if let Ok(label) = self.limiter.label_everywhere(&given[0]) {
            self.names.remember(&label, &names::given(&given));
            entry.caller = Some(label.to_string());
        }
        let noted = self.limiter.noted(entry.note.as_deref().unwrap_or_default());
        let has_changed = if change == Change::BanEverywhere {
            noted.ban_everywhere(&given[0], entry.span).await.map(|()| true)
        } else {
            self.limiter.unban_everywhere(&given[0]).await
        };
        Ok(Attempt { has_changed, standing: None })
    }
}

impl Entry {
    fn log(&self, action: &str, author: &Author, has_changed: &Result<bool, LimiterError>) {
        let Self { policy, caller, terms, span, note } = self;
        let (by, peer) = (&*author.name, author.peer.map(tracing::field::display));
        let seconds = span.map(|span| span.as_secs());
        match has_changed {
            Ok(changed) => {
                tracing::info!(target: "tower_quota::admin", action, policy, caller, terms, seconds, note, by, peer, changed, "admin change")
            }
            // The store may have made the change and lost its answer.
            Err(LimiterError::Store(error)) => {
                tracing::warn!(target: "tower_quota::admin", action, policy, caller, terms, seconds, note, by, peer, %error, "admin change not confirmed")
            }
            Err(_) => {}
        }
    }
}
