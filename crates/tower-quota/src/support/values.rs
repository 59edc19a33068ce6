//! From the values that a person types or pastes to a caller.

use std::collections::HashSet;
use std::net::IpAddr;

use tower_quota_core::{Day, KeyHash};

use super::{Cursor, Page, Snapshot};
use crate::config::{Key, Missing, Settings};
use crate::limiter::{Limiter, LimiterError};
use crate::matching::{Caller, Fault, Fingerprint, Label, part_names};
use crate::policies::ActivePolicy;
use crate::syntax::address::parse_range;
use crate::syntax::word::{self, quote};

/// The text of one part of a key.
#[derive(Clone)]
pub(super) struct Part {
    text: String,
    /// It is an address in place of an identity.
    pub(super) stands_in: bool,
}

impl Limiter {
    /// How a caller is listed under a policy. This does not ask the store.
    pub fn label(&self, policy: &str, caller: &Caller) -> Result<Label, LimiterError> {
        Ok(Snapshot::of(self).as_given(policy, caller)?.label)
    }

    /// The caller whom `values` name under a policy, for the methods of support.
    ///
    /// Each is a bare value, in the order of the key, or is as a [`Label`] shows it: `tenant=acme`, or a name and a
    /// fingerprint. `ip=` also names a caller who had no identity. A short fingerprint is looked for among the orders and
    /// then in the ledger, which takes about as long as an export.
    pub async fn find_caller(
        &self,
        policy: &str,
        values: &[impl AsRef<str>],
    ) -> Result<Caller, LimiterError> {
        let snapshot = Snapshot::of(self);
        let (settings, policy) = (snapshot.source.settings(), snapshot.matcher.find(policy)?);
        let is_manual = policy.definition.key == [Key::Manual];
        let (mut by_name, mut bare) = (Vec::new(), Vec::new());
        for value in values.iter().map(AsRef::as_ref) {
            // A handler's own keys often look like `user=bob`.
            match named(settings, value)
                .ok()
                .filter(|(name, _)| is_manual == name.starts_with(Key::Manual.name()))
            {
                Some(pair) => by_name.push(pair),
                None if value == Label::default().to_string()
                    && part_names(policy).next().is_none() => {}
                None => bare.push(value),
            }
        }
        let mut unused = bare.into_iter();
        let (parts, used) =
            fit(policy, &by_name, &mut unused).ok_or(LimiterError::Caller(Fault::WrongCaller))?;
        if let Some((_, (name, _))) =
            by_name.iter().enumerate().find(|(index, _)| !used.contains(index))
        {
            let key = part_names(policy).take(parts.len()).collect::<Vec<_>>().join(", ");
            return Err(LimiterError::Values(format!(
                "{} is given twice, or is not in the policy's key, which is [{key}]",
                quote(name)
            )));
        }
        if unused.next().is_some() {
            return Err(LimiterError::Caller(Fault::WrongCaller));
        }
        let unknown = "no order and no list of callers has this fingerprint; give the value itself";
        snapshot
            .caller_of(policy, parts)
            .await?
            .ok_or_else(|| LimiterError::Values(unknown.to_owned()))
    }
}

/// Reads `NAME=VALUE`, and spells the name as the policies do.
pub(super) fn named(settings: &Settings, value: &str) -> Result<(String, String), LimiterError> {
    let identities = settings.identities.iter().map(|(name, _)| &**name);
    let known: Vec<_> = identities.chain(["ip", "route", "method", "manual"]).collect();
    // The value may be a credential, so no message repeats it.
    let Some((name, text)) = value.split_once('=').filter(|(_, text)| !text.is_empty()) else {
        return Err(LimiterError::Values(
            "write each value as NAME=VALUE, such as ip=192.0.2.1".to_owned(),
        ));
    };
    let is_further_part =
        name.strip_prefix("manual-").is_some_and(|number| number.parse::<u8>().is_ok());
    match known.iter().find(|known| word::same(known, name)) {
        Some(known) => Ok((known.to_string(), text.to_owned())),
        None if is_further_part => Ok((name.to_owned(), text.to_owned())),
        None => Err(LimiterError::Values(format!(
            "the policies have no identity {}; {}",
            quote(name),
            word::suggest(name, &known)
        ))),
    }
}

/// The value of `ip`, or the first address of its range.
pub(super) fn address_in(values: &[(String, String)]) -> Option<IpAddr> {
    let (_, text) = values.iter().find(|(name, _)| Key::from(&**name) == Key::Ip)?;
    Some(parse_range(text).ok()?.addr())
}

/// A range stands for an address only under a policy to which it is one caller.
fn as_one_caller(policy: &ActivePolicy, name: &str, text: String) -> Option<String> {
    match parse_range(&text) {
        Ok(range) if Key::from(name) == Key::Ip && text.contains('/') => {
            let bits = policy.own_prefix(range.addr()).unwrap_or(range.max_prefix_len());
            (range.prefix_len() >= bits).then(|| range.addr().to_string())
        }
        _ => Some(text),
    }
}

/// The parts of the policy's key, and the places of the named values that they took. `None` if one is missing.
pub(super) fn fit(
    policy: &ActivePolicy,
    by_name: &[(String, String)],
    bare: &mut dyn Iterator<Item = &str>,
) -> Option<(Vec<Part>, HashSet<usize>)> {
    let (mut parts, mut used) = (Vec::new(), HashSet::new());
    let takes_address = matches!(policy.definition.missing, None | Some(Missing::Ip));
    for name in part_names(policy) {
        let mut take = |name: &str| {
            let index = by_name.iter().position(|(given, _)| word::same(given, name))?;
            used.insert(index);
            Some(by_name[index].1.clone())
        };
        let part = match take(&name).or_else(|| bare.next().map(str::to_owned)) {
            Some(text) => Part { text: as_one_caller(policy, &name, text)?, stands_in: false },
            None if policy.definition.key == [Key::Manual] => {
                return (!parts.is_empty()).then_some((parts, used));
            }
            None if takes_address && matches!(Key::from(&*name), Key::Identity(_)) => Part {
                text: as_one_caller(policy, Key::Ip.name(), take(Key::Ip.name())?)?,
                stands_in: true,
            },
            None => return None,
        };
        parts.push(part);
    }
    Some((parts, used))
}

impl Snapshot {
    /// `None` for a fingerprint that leads to nobody.
    pub(super) async fn caller_of(
        &self,
        policy: &ActivePolicy,
        parts: Vec<Part>,
    ) -> Result<Option<Caller>, LimiterError> {
        let fingerprints: Vec<_> =
            parts.iter().filter_map(|part| Fingerprint::ending(&part.text)).collect();
        if fingerprints.is_empty() {
            let caller = |Part { text, stands_in }| match stands_in {
                true => text
                    .parse::<IpAddr>()
                    .map(Caller::from)
                    .map_err(|_| LimiterError::Caller(Fault::WrongCaller)),
                false => Ok(Caller::from(text)),
            };
            return parts
                .into_iter()
                .try_fold(Caller::default(), |all, part| Ok(all.and(caller(part)?)))
                .map(Some);
        }
        let label = Label::with_texts(policy, parts.iter().map(|part| part.text.clone()).collect());
        let found = match fingerprints.iter().find_map(|fingerprint| fingerprint.key(parts.len())) {
            Some(key) => Some((key, self.without_unlabelled(policy, label))),
            None => self.search(policy, &label).await?,
        };
        Ok(found.map(|(key, label)| Caller::with_key(key, label)))
    }

    /// A value that was typed beside a fingerprint is not stored, unless the policy's `label` names it.
    fn without_unlabelled(&self, policy: &ActivePolicy, mut label: Label) -> Label {
        for (name, text) in &mut label.0 {
            if !policy.labels(name) && Fingerprint::ending(text).is_none() {
                *text = format!("#{:016x}", self.matcher.fingerprint(text.as_str().into()));
            }
        }
        label
    }

    /// Looks under every policy that has the same key, since a caller has one hash under them all.
    async fn search(
        &self,
        policy: &ActivePolicy,
        given: &Label,
    ) -> Result<Option<(KeyHash, Label)>, LimiterError> {
        let alike = || self.policies.iter().filter(|other| other.rule.key == policy.rule.key);
        let fingerprint = |text: &str| {
            Fingerprint::ending(text)
                .map_or_else(|| self.matcher.fingerprint(text.into()), Fingerprint::part)
        };
        let wanted: Vec<_> = given.parts().map(|(_, text)| fingerprint(text)).collect();
        let is_wanted = |(_, label): &(KeyHash, Label)| {
            label.parts().map(|(_, text)| fingerprint(text)).eq(wanted.iter().copied())
        };
        let as_shown_here = |(key, label)| (key, self.without_unlabelled(policy, label));
        self.orders.load().await?;
        if let Some(found) = alike().flat_map(|policy| self.orders.callers(policy)).find(is_wanted)
        {
            return Ok(Some(as_shown_here(found)));
        }
        for (policy, book) in
            alike().filter_map(|policy| Some((policy, self.books.of(policy.index)?)))
        {
            let (days, mut next) =
                (book.zone.day(self.utc())..Day(u32::MAX), Some(Cursor::default()));
            while let Some(cursor) = next {
                let part = self.books.keeper.part(book, cursor.shard(), |_| days.clone()).await?;
                let mut callers = part.into_iter().map(|(key, account)| {
                    (key, Label::of(policy, key, account.note.map(|note| note.profile().texts)))
                });
                if let Some(found) = callers.find(is_wanted) {
                    return Ok(Some(as_shown_here(found)));
                }
                next = Page::<()>::at(cursor).next;
            }
        }
        Ok(None)
    }
}
