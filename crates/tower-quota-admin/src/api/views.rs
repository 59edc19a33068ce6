//! What a GET shows.

use std::cmp::Reverse;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tower_quota::{Key, Label, LimiterError, Mode, Order, OrderKind, Policy, Settings};
use tower_quota_describe as describe;

use super::body::wrong;
use super::{Api, INSTANCE, time};
use crate::access::Access;
use crate::failure::Failure;
use crate::names::values;
use crate::statistics::{MAX_REFUSALS, POINTS, Ranked, STEP, Tally};

const ORDERS_ON_A_PAGE: usize = 500;
/// The page has to say that the store is down, and not hang with it.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) enum View {
    Policies,
    Traffic,
    Callers,
    Refusals,
    Orders,
}

impl Api {
    pub(crate) async fn view(
        &self,
        view: View,
        query: Option<&str>,
        access: &Access,
    ) -> Result<Value, Failure> {
        let policies = self.limiter.policies();
        let settings = policies.settings();
        Ok(match view {
            View::Policies => self.policies(settings, access).await,
            View::Traffic => self.traffic(settings),
            View::Callers => self.callers(settings),
            View::Refusals => self.refusals(settings),
            View::Orders => self.orders(query.unwrap_or_default()).await?,
        })
    }

    async fn policies(&self, settings: &Settings, access: &Access) -> Value {
        let (store, mut policies) = (self.store(settings).await, Vec::new());
        // The switches are unknown only if the store has been down since they were last needed.
        let mut knows_switches = true;
        for policy in &settings.policies {
            let mut mode = None;
            if knows_switches {
                let asked = tokio::time::timeout(PATIENCE, self.limiter.mode(&policy.name)).await;
                mode = asked.ok().and_then(Result::ok);
                knows_switches = mode.is_some();
            }
            policies.push(self.policy(policy, mode.unwrap_or(policy.mode), settings));
        }
        json!({
            "version": settings.version().to_string(),
            "instance": self.instance,
            "role": if access.may_write { "write" } else { "read" },
            "now": time(SystemTime::now()),
            "store": store,
            "policies": policies,
        })
    }

    fn policy(&self, policy: &Policy, mode: Mode, settings: &Settings) -> Value {
        let key = policy.key.iter().filter(|part| **part != Key::Global).map(Key::name);
        json!({
            "name": policy.name,
            "limit": if policy.is_adaptive() { "adaptive".to_owned() } else { describe::short_limit(policy, policy.effective_limit()) },
            "key": key.collect::<Value>(),
            "mode": mode.name(),
            "file_mode": policy.mode.name(),
            "scope": self.scope_of(policy),
            "metered": policy.is_metered(),
            "plans": policy.plans.keys().cloned().collect::<Value>(),
            "description": describe::policy(policy, settings),
        })
    }

    async fn store(&self, settings: &Settings) -> Value {
        let kind = match (settings.redis.is_some(), self.limiter.may_be_shared()) {
            (true, true) => "redis",
            (false, true) => "custom",
            _ if settings.file.path().is_some() => "file",
            _ => "memory",
        };
        // A flush shows whether the file can be written.
        let probe = async {
            match kind {
                "memory" => Ok(()),
                "file" => self.limiter.flush().await,
                _ => self.limiter.ping().await,
            }
        };
        let start = Instant::now();
        let error = match tokio::time::timeout(PATIENCE, probe).await {
            Ok(Ok(()) | Err(LimiterError::HookTooSlow(_))) => None,
            Ok(Err(error)) => Some(error.to_string()),
            Err(_) => Some("the store has not answered in two seconds".to_owned()),
        };
        json!({
            "kind": kind,
            "scope": self.scope_of_store(),
            "healthy": error.is_none(),
            "latency_ms": start.elapsed().as_micros() as f64 / 1000.0,
            "error": error,
        })
    }

    fn traffic(&self, settings: &Settings) -> Value {
        let (end, all) = self.statistics.read(|current| {
            let points = |policy| current.tally(policy).map(Tally::points);
            (current.end, tallied(settings).map(points).collect::<Vec<_>>())
        });
        let policies = tallied(settings).zip(all).map(|(policy, points)| {
            let points = points.unwrap_or_else(|| vec![<_>::default(); POINTS]);
            json!({
                "policy": policy,
                "admitted": points.iter().map(|point| point.admitted).collect::<Value>(),
                "refused": points.iter().map(|point| point.refused).collect::<Value>(),
                "shadow_refused": points.iter().map(|point| point.shadow_refused).collect::<Value>(),
            })
        });
        json!({
            "scope": INSTANCE,
            "step": STEP,
            "end": time(end),
            "since": time(self.statistics.since),
            "policies": policies.collect::<Value>(),
        })
    }

    fn callers(&self, settings: &Settings) -> Value {
        let row = |Ranked { caller, count, share }| {
            let shown = self.names.display(&caller.label, &Label::default());
            json!({ "caller": describe::caller_json(&shown), "values": caller.values, "label": shown.to_string(), "count": count, "share": share })
        };
        self.statistics.read(|current| {
            let policies = tallied(settings).map(|policy| {
                let [refused, spending] = [Tally::refused, Tally::spending].map(|list| {
                    current.tally(policy).into_iter().flat_map(list).map(row).collect::<Value>()
                });
                json!({ "policy": policy, "refused": refused, "spending": spending })
            });
            json!({ "scope": INSTANCE, "seconds": current.listed_seconds(), "policies": policies.collect::<Value>() })
        })
    }

    fn refusals(&self, settings: &Settings) -> Value {
        let lists: Vec<_> = self.statistics.read(|current| {
            let latest = |name| Some((name, current.tally(name)?.latest()));
            tallied(settings).filter_map(latest).filter(|(_, latest)| !latest.is_empty()).collect()
        });
        // A flood under one policy must not push the others' refusals off the list.
        let (share, mut all) = ((MAX_REFUSALS / lists.len().max(1)).max(1), Vec::new());
        for (name, latest) in lists {
            all.extend(latest.into_iter().take(share).map(|refused| (name, refused)));
        }
        all.sort_by_key(|(_, refused)| Reverse(refused.time));
        let refusals = all.iter().take(MAX_REFUSALS).map(|(policy, refused)| {
            json!({
                "time": time(refused.time),
                "policy": policy,
                "caller": refused.caller.as_ref().map(|caller| describe::caller_json(&self.names.display(&caller.label, &Label::default()))),
                "values": refused.caller.as_ref().map(|caller| &caller.values),
                "reason": refused.reason,
                "status": refused.status.as_u16(),
                "retry_after": refused.retry_after.map(|wait| wait.as_secs()),
                "shadow": refused.is_shadow,
            })
        });
        json!({ "scope": INSTANCE, "refusals": refusals.collect::<Value>() })
    }

    async fn orders(&self, query: &str) -> Result<Value, Failure> {
        let offset = query.split('&').find_map(|pair| pair.strip_prefix("offset="));
        let offset: usize = offset.map_or(Ok(0), str::parse).map_err(wrong("offset"))?;
        let mut orders = self.limiter.orders().await?;
        // Thousands of bans must not push a switch off the first page.
        orders.sort_by_key(|order| !matches!(order.kind, OrderKind::Mode(_)));
        let page = orders.iter().skip(offset).take(ORDERS_ON_A_PAGE);
        Ok(json!({
            "scope": self.scope_of_store(),
            "orders": page.map(|order| self.order(order)).collect::<Value>(),
            "total": orders.len(),
            "next": offset.checked_add(ORDERS_ON_A_PAGE).filter(|&next| next < orders.len()),
        }))
    }

    pub(super) fn order(&self, order: &Order) -> Value {
        let mut shown = order.clone();
        shown.caller = self.names.display(&order.caller, &Label::default());
        let mut json = describe::order_json(&shown);
        json["values"] = values(&order.caller, &Label::default()).into();
        json["label"] = shown.caller.to_string().into();
        let policies = self.limiter.policies();
        json["text"] = describe::order(&shown, policies.settings().find(&order.policy)).into();
        json
    }
}

/// The names under which decisions are counted.
fn tallied(settings: &Settings) -> impl Iterator<Item = &str> {
    settings.policies.iter().map(|policy| &*policy.name).chain([Order::EVERYWHERE])
}
