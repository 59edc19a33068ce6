//! Replacing the policies, without taking away one that the app's code names.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::{Compiled, Limiter, LimiterError};
use crate::config::{Key, Policy, Settings};
use crate::lock;
use crate::policies::{ActivePolicy, NameHash, Policies};

/// The policies of an `only` layer, or of the layer before authentication.
#[derive(Debug)]
pub(crate) struct Subset {
    /// Empty for the layer before authentication, whose policies the file picks.
    names: Vec<String>,
    hashes: Vec<NameHash>,
}

impl Subset {
    #[inline]
    pub(super) fn has(&self, policy: &ActivePolicy) -> bool {
        self.hashes.contains(&policy.name_hash)
            || self.is_before_auth() && policy.definition.before_auth
    }

    #[inline]
    pub(super) fn is_before_auth(&self) -> bool {
        self.names.is_empty()
    }
}

/// What the app's code may name.
#[derive(Default)]
pub(super) struct Named {
    subsets: Vec<Weak<Subset>>,
    /// The manual policies that reloads have dropped before any handler used them, each with the last
    /// version that had it.
    dropped: Vec<(String, Arc<Compiled>)>,
    requirements: Vec<Requirement>,
}

type Requirement = Box<dyn Fn(&Settings) -> Result<(), String> + Send>;

impl Limiter {
    /// Replaces the policies. Each request sees the old ones or the new ones, never a mix, and a
    /// policy that keeps its name, algorithm, key and period keeps its spending.
    ///
    /// A new count applies at once. A period of a month or longer keeps its spending under another algorithm too.
    /// Changing `local` or an address prefix starts afresh, and for shorter periods so does adding or removing `meter`
    /// or `timezone`, if that changes the algorithm. Orders and usage go by the policy's name and key.
    ///
    /// It fails, changing nothing, if it would take away a policy that a layer mounts with `only` or that a
    /// handler has checked, or if the store file or the connection to Redis would change. A manual policy
    /// that is dropped before its first check still answers later ones.
    pub fn reload(&self, policies: Policies) -> Result<(), LimiterError> {
        let (mut named, old) = (lock(&self.0.named), self.compiled());
        let attempt = self.0.shared.telemetry.reloading();
        let (before, after) = (old.source.settings(), policies.settings());
        named
            .requirements
            .iter()
            .try_for_each(|check| check(after))
            .map_err(LimiterError::Unfit)?;
        named.subsets.retain(|subset| subset.strong_count() > 0);
        for subset in named.subsets.iter().filter_map(Weak::upgrade) {
            if let Some(lost) = subset.names.iter().find(|name| after.find(name).is_none()) {
                return Err(LimiterError::PolicyInUse(lost.clone()));
            }
        }
        for policy in old.policies.iter().filter(|policy| policy.is_checked.load(Relaxed)) {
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
        attempt.applied(after);
        self.install(old.reloaded(policies), &named);
        self.0.layers.are_checked.store(false, Relaxed);
        Ok(())
    }

    /// Holds the policies in force, and those of every later reload, to a rule of the app's own. `check` says why
    /// settings do not meet it. It must not call the limiter.
    pub fn require(
        &self,
        check: impl Fn(&Settings) -> Result<(), String> + Send + 'static,
    ) -> Result<(), LimiterError> {
        let mut named = lock(&self.0.named);
        check(self.compiled().source.settings()).map_err(LimiterError::Unfit)?;
        named.requirements.push(Box::new(check));
        Ok(())
    }

    /// The policies with the switches that are in force now. A change makes a new version, as a reload does.
    #[cold]
    pub(crate) fn switched(&self) -> Arc<Compiled> {
        let named = lock(&self.0.named);
        if let Some(new) = self.compiled().switched() {
            self.install(new, &named);
        }
        self.compiled()
    }

    /// `named` is held, so no other version comes between.
    fn install(&self, mut new: Compiled, named: &Named) {
        let old = self.compiled();
        new.has_dropped_policies = !named.dropped.is_empty();
        let checked = old.policies.iter().filter(|policy| policy.is_checked.load(Relaxed));
        for policy in checked.filter_map(|policy| new.matcher.find(policy.name()).ok()) {
            policy.is_checked.store(true, Relaxed);
        }
        self.0.in_force.replace(new);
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
        Ok(named.add(names))
    }

    pub(crate) fn subset_before_auth(&self) -> Arc<Subset> {
        lock(&self.0.named).add(Vec::new())
    }
}

impl Named {
    fn add(&mut self, names: Vec<String>) -> Arc<Subset> {
        self.subsets.retain(|subset| subset.strong_count() > 0);
        let hashes = names.iter().map(|name| NameHash::of(name)).collect();
        let subset = Arc::new(Subset { hashes, names });
        self.subsets.push(Arc::downgrade(&subset));
        subset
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
