//! One caller's standing under every policy.

use super::values::{address_in, fit, named};
use super::{Snapshot, Usage};
use crate::config::{Key, PLAN};
use crate::limiter::{Limiter, LimiterError};
use crate::matching::Fingerprint;
use crate::syntax::address::parse_range;
use crate::syntax::word::{self, quote};

impl Limiter {
    /// A caller's [`usage`](Self::usage) under every policy that `values` give a key for, those that refuse it first.
    ///
    /// Each value is such as `tenant=acme` or `ip=192.0.2.1`, and `plan=pro` gives the plan. A policy under which the address
    /// stands in for an absent identity is there only if it has seen that address. `paths` and `when` play no part, but a policy that exempts the
    /// address is left out.
    pub async fn why(&self, values: &[impl AsRef<str>]) -> Result<Vec<Usage>, LimiterError> {
        let snapshot = Snapshot::switched(self).await?;
        let settings = snapshot.source.settings();
        let values: Vec<_> =
            values.iter().map(|value| named(settings, value.as_ref())).collect::<Result<_, _>>()?;
        for (index, (name, text)) in values.iter().enumerate() {
            if values[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(LimiterError::Values(format!(
                    "{} is given twice; ask about one caller at a time",
                    quote(name)
                )));
            }
            let is_address = parse_range(text).is_ok() || Fingerprint::ending(text).is_some();
            if Key::from(&**name) == Key::Ip && !is_address {
                return Err(LimiterError::Values(format!("{} is not an IP address", quote(text))));
            }
        }
        let (plan, mut all) = (values.iter().find(|(name, _)| word::same(name, PLAN)), Vec::new());
        let is_exempt = |policy| {
            address_in(&values)
                .is_some_and(|address| snapshot.matcher.exempts(address, Some(policy)))
        };
        for policy in snapshot.policies.iter().filter(|policy| !is_exempt(policy.name())) {
            let Some((parts, _)) = fit(policy, &values, &mut std::iter::empty()) else { continue };
            let is_anonymous = parts.iter().any(|part| part.stands_in);
            let Some(mut caller) = snapshot.caller_of(policy, parts).await? else { continue };
            if let Some((_, plan)) = plan {
                caller = caller.plan(plan);
            }
            let usage = snapshot.usage(policy.name(), &caller, &values).await?;
            let has_own_order = usage
                .orders
                .iter()
                .any(|order| order.caller == usage.caller && order.policy == usage.policy);
            if !is_anonymous || usage.is_seen || has_own_order {
                all.push(usage);
            }
        }
        if all.is_empty() {
            all.extend(Usage::banned(snapshot.bans_everywhere_of(&values)));
        }
        all.sort_by_key(|usage| !usage.is_refused);
        Ok(all)
    }
}
