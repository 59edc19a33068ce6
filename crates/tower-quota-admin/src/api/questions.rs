//! Where a caller stands, and what it has used.

use std::net::IpAddr;
use std::time::SystemTime;

use serde_json::{Value, json};
use tower_quota::internal::is_same_name;
use tower_quota::{
    Caller, DailyUsage, Day, Key, Label, LimiterError, Policy, Settings, TimeZone, Usage,
};
use tower_quota_describe as describe;

use super::body::{Fields, Who, missing, wrong};
use super::{Api, find};
use crate::failure::Failure;
use crate::names::{self, is_manual, values};

const USUAL_DAYS: u32 = 30;
const MAX_DAYS: u32 = 366;

#[derive(Clone, Copy)]
pub(crate) enum Question {
    Why,
    Status,
    Usage,
}

impl Api {
    pub(crate) async fn answer(&self, question: Question, body: &[u8]) -> Result<Value, Failure> {
        let (policies, mut fields) = (self.limiter.policies(), Fields::of(body)?);
        match question {
            Question::Why => self.why(policies.settings(), fields).await,
            Question::Usage => self.usage(policies.settings(), fields).await,
            Question::Status => {
                let who = fields.who()?;
                fields.end()?;
                let policy = find(policies.settings(), &who.policy)?;
                let usage =
                    self.limiter.usage(&policy.name, self.caller(policy, &who).await?).await?;
                Ok(self.standing(Some(policy), &usage, &who.given(&usage.caller)).await)
            }
        }
    }

    pub(super) async fn caller(&self, policy: &Policy, who: &Who) -> Result<Caller, Failure> {
        let mut caller = self.limiter.find_caller(&policy.name, &who.values).await?;
        if who.anonymous {
            caller = caller.anonymous();
        }
        if let Some(plan) = &who.plan {
            if !plan.is_empty() && policy.allowance_of_plan(plan).is_none() {
                return Err(Failure::bad_request(format!("the policy has no plan {plan:?}")));
            }
            caller = caller.plan(plan);
        }
        if let Some(day) = who.billing_day {
            if !(1..=31).contains(&day) {
                return Err(wrong("billing_day")("it is not from 1 to 31"));
            }
            caller = caller.billing_day(day);
        }
        if let Some(date) = who.start_date {
            if who.billing_day.is_some() {
                return Err(wrong("start_date")("it sets the billing day; drop `billing_day`"));
            }
            caller = caller.start_date(date);
        }
        if let Some(text) = &who.own_limit {
            caller = caller.limit(policy.read_allowance(text).map_err(wrong("own_limit"))?);
        }
        Ok(caller)
    }

    /// `given` are the values that the request named the caller by. A ban everywhere has no policy.
    pub(super) async fn standing(
        &self,
        policy: Option<&Policy>,
        usage: &Usage,
        given: &Label,
    ) -> Value {
        let mut json = describe::usage_json(usage);
        let shown = self.names.display(&usage.caller, given);
        json["caller"] = describe::caller_json(&shown).into();
        json["values"] = values(&usage.caller, given).into();
        json["label"] = shown.to_string().into();
        json["scope"] = policy.map_or(self.scope_of_store(), |policy| self.scope_of(policy)).into();
        json["orders"] = usage.orders.iter().map(|order| self.order(order)).collect();
        json["has_block"] = match policy {
            Some(policy) => self.has_block(policy, usage, given).await.ok().into(),
            None => false.into(),
        };
        let in_force = |order| format!("In force: {}.\n", describe::order(order, None));
        json["text"] = match policy {
            Some(policy) => describe::usage(
                policy,
                usage,
                "name it, as in plan=NAME, or give the policy a `label`, which remembers it",
            ),
            None => usage.orders.iter().map(in_force).collect(),
        }
        .into();
        json
    }

    /// Whether `block_for` is what makes the caller wait, and not its spending.
    async fn has_block(
        &self,
        policy: &Policy,
        usage: &Usage,
        given: &Label,
    ) -> Result<bool, LimiterError> {
        let has_to_wait = |usage: &Usage| {
            usage.standing.as_ref().is_some_and(|standing| standing.retry_after.is_some())
        };
        if policy.block_for.is_none() || !has_to_wait(usage) {
            return Ok(false);
        }
        let values = values(&usage.caller, given);
        let mut caller = self.limiter.find_caller(&policy.name, &values).await?;
        if let Some(allowance) = usage.allowance {
            caller = caller.limit(allowance);
        }
        // Only a block refuses a request that costs nothing.
        Ok(has_to_wait(&self.limiter.usage(&policy.name, caller.cost(0)).await?))
    }

    async fn why(&self, settings: &Settings, mut fields: Fields) -> Result<Value, Failure> {
        let given = fields.values()?.ok_or_else(|| missing("values"))?;
        fields.end()?;
        let (guesses, mut found, mut failure) = (guesses(settings, given)?, Vec::new(), None);
        for values in &guesses {
            match self.limiter.why(values).await {
                Ok(all) => found.extend(all.into_iter().map(|usage| (usage, values))),
                // A guess may well be a name that no policy has for its whole key.
                Err(error) if guesses.len() > 1 && !matches!(error, LimiterError::Store(_)) => {
                    failure = Some(error)
                }
                Err(error) => return Err(error.into()),
            }
        }
        if let Some(error) = failure.filter(|_| found.is_empty()) {
            return Err(error.into());
        }
        if guesses.len() > 1 {
            found.sort_by_key(|(usage, _)| (!usage.is_refused, !usage.is_seen));
        }
        let mut standings = Vec::new();
        for (index, (usage, values)) in found.iter().enumerate() {
            let is_repeat = found[..index]
                .iter()
                .any(|(other, _)| other.policy == usage.policy && other.caller == usage.caller);
            if !is_repeat {
                let (policy, given) = (settings.find(&usage.policy), names::given(values));
                standings.push(self.standing(policy, usage, &given).await);
            }
        }
        Ok(json!({ "standings": standings }))
    }

    async fn usage(&self, settings: &Settings, mut fields: Fields) -> Result<Value, Failure> {
        let policy = find(settings, &fields.required::<String>("policy")?)?;
        let zone = policy.timezone.as_ref().unwrap_or(TimeZone::utc());
        let today = zone.day(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into());
        let to = fields.parsed("to")?.unwrap_or(today);
        let from = fields.parsed("from")?.unwrap_or(Day(to.0.saturating_sub(USUAL_DAYS)));
        let (given, cursor) = (fields.values()?, fields.parsed("cursor")?.unwrap_or_default());
        fields.end()?;
        if to.0.saturating_sub(from.0) >= MAX_DAYS {
            return Err(Failure::bad_request("ask for at most 366 days at a time"));
        }
        let (rows, next, warnings) = match &given {
            Some(values) => {
                let caller = self.limiter.find_caller(&policy.name, values).await?;
                let usage = self.limiter.usage_by_day(&policy.name, caller, from..=to).await?;
                (vec![usage], None, Vec::new())
            }
            None => {
                let page = self.limiter.usage_between(&policy.name, from..=to, cursor).await?;
                (page.rows, page.next, page.warnings)
            }
        };
        let given = names::given(&given.unwrap_or_default());
        let row = |usage: &DailyUsage| {
            let days = usage
                .days
                .iter()
                .map(|(day, used)| json!({ "day": day.to_string(), "used": used }));
            json!({
                "caller": describe::caller_json(&self.names.display(&usage.caller, &given)),
                "values": values(&usage.caller, &given),
                "used": usage.used,
                "days": days.collect::<Value>(),
            })
        };
        Ok(json!({
            "scope": self.scope_of_store(),
            "rows": rows.iter().map(row).collect::<Value>(),
            "next": next.map(|cursor| cursor.to_string()),
            "warnings": warnings.iter().map(ToString::to_string).collect::<Value>(),
        }))
    }
}

/// What a person may have meant by `given`: an address with no name is `ip`, and another value with no
/// name is tried under each name that some key has.
fn guesses(settings: &Settings, given: Vec<String>) -> Result<Vec<Vec<String>>, Failure> {
    let has_name = |value: &String| {
        value.split_once('=').is_some_and(|(name, _)| {
            is_manual(name)
                || settings.source(name).is_some()
                || !matches!(name.into(), Key::Identity(_))
        })
    };
    let with_ip = |value: String| match value.parse::<IpAddr>() {
        Ok(_) => format!("ip={value}"),
        Err(_) => value,
    };
    let (named, bare): (Vec<_>, Vec<_>) = given.into_iter().map(with_ip).partition(has_name);
    let value = match &bare[..] {
        [] => return Ok(vec![named]),
        [value] => value,
        _ => return Err(Failure::bad_request("give the values their names, as in `tenant=acme`")),
    };
    let mut names: Vec<&str> =
        named.iter().filter_map(|pair| Some(pair.split_once('=')?.0)).collect();
    let mut guesses = Vec::new();
    for part in settings.policies.iter().flat_map(|policy| &policy.key) {
        let may_fit = match part {
            Key::Global | Key::Method => false,
            Key::Route => value.starts_with('/'),
            _ => true,
        };
        if may_fit && !names.iter().any(|name| is_same_name(name, part.name())) {
            names.push(part.name());
            guesses.push([&named[..], &[format!("{}={value}", part.name())]].concat());
        }
    }
    Ok(guesses)
}
