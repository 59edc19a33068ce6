//! Replacing the policies, without taking away one that the app's code names.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::{Compiled, Limiter, LimiterError};
use crate::config::{Key, Policy};
use crate::lock;
use crate::policies::{NameHash, Policies};

/// The policies of an `only` layer.
#[derive(Debug)]
pub(crate) struct Subset {
    names: Vec<String>,
    pub(super) hashes: Vec<NameHash>,
}

/// What the app's code may name.
#[derive(Default)]
pub(super) struct Named {
    subsets: Vec<Weak<Subset>>,
    /// The manual policies that reloads have dropped before any handler used them, each with the last
    /// version that had it.
    dropped: Vec<(String, Arc<Compiled>)>,
}

impl Limiter {
    /// Replaces the policies. Each request sees the old ones or the new ones, never a mix, and a
    /// policy that keeps its name, algorithm, key and period keeps its spending.
    ///
    /// It fails, changing nothing, if it would take away a policy that a layer mounts with `only` or that a
    /// handler has checked, or if the store file or the connection to Redis would change. A manual policy
    /// that is dropped before its first check still answers later ones.
    pub fn reload(&self, policies: Policies) -> Result<(), LimiterError> {
        let (mut named, old) = (lock(&self.0.named), self.compiled());
        let attempt = self.0.shared.telemetry.reloading();
        let (before, after) = (old.source.settings(), policies.settings());
        named.subsets.retain(|subset| subset.strong_count() > 0);
        for subset in named.subsets.iter().filter_map(Weak::upgrade) {
            if let Some(lost) = subset.names.iter().find(|name| after.find(name).is_none()) {
                return Err(LimiterError::PolicyInUse(lost.clone()));
            }
        }
        let checked: Vec<_> =
            old.policies.iter().filter(|policy| policy.is_checked.load(Relaxed)).collect();
        for policy in &checked {
            if !after
                .find(policy.name())
                .is_some_and(|new| takes_callers_of(new, &policy.definition))
            {
                return Err(LimiterError::PolicyInUse(policy.name().to_owned()));
            }
        }
        if before.file.path() != after.file.path() || before.redis != after.redis {
            return Err(LimiterError::StoreChanged);
        }

        named.dropped.retain(|(name, _)| after.find(name).is_none());
        for policy in &before.policies {
            if policy.key == [Key::Manual] && after.find(&policy.name).is_none() {
                named.dropped.push((policy.name.clone(), Arc::clone(&old)));
            }
        }
        let mut new = Compiled::new(policies, Arc::clone(&self.0.shared));
        new.has_dropped_policies = !named.dropped.is_empty();
        for policy in checked.iter().filter_map(|policy| new.matcher.find(policy.name()).ok()) {
            policy.is_checked.store(true, Relaxed);
        }
        attempt.applied(new.source.settings());
        self.0.compiled.store(Arc::new(new));
        Ok(())
    }

    /// The policies in force or, if one of `names` has been dropped, the last that had it.
    pub(super) fn version_with<'a>(
        &self,
        mut names: impl Iterator<Item = &'a str>,
    ) -> Arc<Compiled> {
        let current = self.compiled();
        if !current.has_dropped_policies {
            return current;
        }
        let named = lock(&self.0.named);
        let earlier = |name: &str| {
            named.dropped.iter().find(|(dropped, _)| dropped.eq_ignore_ascii_case(name))
        };
        names.find_map(earlier).map_or(current, |(_, version)| Arc::clone(version))
    }

    /// Checks the names of a subset, and keeps reloads from dropping them while it lives.
    pub(crate) fn subset(&self, names: Vec<String>) -> Result<Arc<Subset>, LimiterError> {
        let (mut named, compiled) = (lock(&self.0.named), self.compiled());
        if names.is_empty() {
            return Err(LimiterError::EmptySubset);
        }
        for name in &names {
            if compiled.matcher.find(name)?.definition.key == [Key::Manual] {
                return Err(LimiterError::ManualInSubset(name.clone()));
            }
        }
        named.subsets.retain(|subset| subset.strong_count() > 0);
        let hashes = names.iter().map(|name| NameHash::of(name)).collect();
        let subset = Arc::new(Subset { hashes, names });
        named.subsets.push(Arc::downgrade(&subset));
        Ok(subset)
    }
}

/// Whether every caller that fits the key of `old` fits that of `new`.
fn takes_callers_of(new: &Policy, old: &Policy) -> bool {
    let parts = |policy: &Policy| {
        policy.key.iter().filter(|part| **part != Key::Global).cloned().collect::<Vec<_>>()
    };
    let (new, old) = (parts(new), parts(old));
    let fits = |(new, old): (&Key, &Key)| new == old || *new != Key::Ip && *old != Key::Manual;
    new == [Key::Manual] || new.len() == old.len() && new.iter().zip(&old).all(fits)
}
