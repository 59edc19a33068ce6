//! Which parts of a key are shown as they are, and the values behind the fingerprints in orders.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use tower_quota::Label;
use tower_quota::internal::{fingerprint_in, is_same_name};

use crate::lock;

const ALWAYS_SHOWN: [&str; 3] = ["ip", "route", "method"];
const MAX_REMEMBERED: usize = 4096;

pub(crate) struct Names {
    shown: Vec<String>,
    remembered: Mutex<Remembered>,
}

/// The store has only a fingerprint for a part with no `label`, even if the order was given by its value.
#[derive(Default)]
struct Remembered {
    values: HashMap<u64, String>,
    oldest_first: VecDeque<u64>,
}

impl Names {
    pub(crate) fn new(shown: &[String]) -> Self {
        let shown = shown.iter().cloned().chain(ALWAYS_SHOWN.map(str::to_owned)).collect();
        Self { shown, remembered: Mutex::default() }
    }

    pub(crate) fn shows(&self, name: &str) -> bool {
        let name = if is_manual(name) { "manual" } else { name };
        self.shown.iter().any(|shown| is_same_name(shown, name))
    }

    /// Keeps the values in `given` that may be shown, for the fingerprints that `label` has of them.
    pub(crate) fn remember(&self, label: &Label, given: &Label) {
        let remembered = &mut *lock(&self.remembered);
        for (name, text) in label.parts() {
            if let (Some(print), Some(value)) =
                (fingerprint_in(text), self.shown_value(name, given))
                && remembered.values.insert(print, value.to_owned()).is_none()
            {
                remembered.oldest_first.push_back(print);
            }
        }
        let excess = remembered.oldest_first.len().saturating_sub(MAX_REMEMBERED);
        for oldest in remembered.oldest_first.drain(..excess) {
            remembered.values.remove(&oldest);
        }
    }

    /// The caller for display, with a value from `given` or from memory in place of each fingerprint whose value
    /// may be shown.
    pub(crate) fn display(&self, label: &Label, given: &Label) -> Label {
        let remembered = lock(&self.remembered);
        let part = |(name, text): (&str, &str)| {
            let value = fingerprint_in(text).filter(|_| self.shows(name)).and_then(|print| {
                self.shown_value(name, given).or_else(|| Some(remembered.values.get(&print)?))
            });
            (name.to_owned(), value.unwrap_or(text).to_owned())
        };
        label.parts().map(part).collect()
    }

    fn shown_value<'a>(&self, name: &str, given: &'a Label) -> Option<&'a str> {
        given.get(name).filter(|value| self.shows(name) && fingerprint_in(value).is_none())
    }
}

/// The values that a request has named a caller by, each with its name.
pub(crate) fn given(pairs: &[String]) -> Label {
    let pairs = pairs.iter().filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// The same where bare values stand for the parts of `caller` that are not named, in order.
pub(crate) fn given_in_order(caller: &Label, values: &[String]) -> Label {
    // A handler's own keys often look like `user=bob`, and `ip=` names a caller who had no identity.
    let is_name = |name: &str| {
        caller.get(name).is_some() || is_same_name(name, "ip") && caller.get("manual").is_none()
    };
    let (mut pairs, bare): (Vec<_>, Vec<_>) = values
        .iter()
        .cloned()
        .partition(|value| value.split_once('=').is_some_and(|(name, _)| is_name(name)));
    let named = given(&pairs);
    let unnamed = caller.parts().filter(|(name, _)| named.get(name).is_none());
    pairs.extend(unnamed.zip(bare).map(|((name, _), value)| format!("{name}={value}")));
    given(&pairs)
}

/// What names the caller of `label` in a request. A value that was `given` is better than its fingerprint,
/// which may need a lookup.
pub(crate) fn values(label: &Label, given: &Label) -> Vec<String> {
    let pair = |(name, text)| format!("{name}={}", given.get(name).unwrap_or(text));
    label.parts().map(pair).collect()
}

/// `manual`, `manual-2` and so on.
pub(crate) fn is_manual(name: &str) -> bool {
    name == "manual" || name.strip_prefix("manual-").is_some_and(|rest| rest.parse::<u8>().is_ok())
}
