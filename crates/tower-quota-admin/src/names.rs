//! Which parts of a key are shown as they are, and the values behind the fingerprints in orders.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use tower_quota::{Key, Label, Policy};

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
        self.shown.iter().any(|shown| is_same(shown, name))
    }

    /// Keeps the values in `given` that may be shown, for the fingerprints that `label` has of them.
    pub(crate) fn remember(&self, label: &Label, given: &[String]) {
        let remembered = &mut *lock(&self.remembered);
        for (name, text) in label.parts() {
            if let (Some(print), Some(value)) = (fingerprint(text), self.shown_value(name, given))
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

    /// The caller for display, with a value from `given` or from memory in place of each fingerprint that may go.
    pub(crate) fn display(&self, label: &Label, given: &[String]) -> Label {
        let remembered = lock(&self.remembered);
        let part = |(name, text): (&str, &str)| {
            let value = fingerprint(text).filter(|_| self.shows(name)).and_then(|print| {
                self.shown_value(name, given).or_else(|| Some(remembered.values.get(&print)?))
            });
            (name.to_owned(), value.unwrap_or(text).to_owned())
        };
        label.parts().map(part).collect()
    }

    fn shown_value<'a>(&self, name: &str, given: &'a [String]) -> Option<&'a str> {
        value_of(name, given).filter(|value| self.shows(name) && fingerprint(value).is_none())
    }
}

/// What names the caller of `label` in a request. A value that was `given` is better than its fingerprint,
/// which may need a lookup.
pub(crate) fn values(label: &Label, given: &[String]) -> Vec<String> {
    let pair = |(name, text)| format!("{name}={}", value_of(name, given).unwrap_or(text));
    label.parts().map(pair).collect()
}

/// `given` with a name for each bare value, which are in the order of the policy's key.
pub(crate) fn named(policy: &Policy, given: &[String]) -> Vec<String> {
    let names: Vec<_> = match policy.key == [Key::Manual] {
        true => (1..=given.len())
            .map(|part| if part == 1 { "manual".to_owned() } else { format!("manual-{part}") })
            .collect(),
        false => policy
            .key
            .iter()
            .filter(|part| **part != Key::Global)
            .map(|part| part.name().to_owned())
            .collect(),
    };
    let is_named = |value: &&String| {
        let is_known = |name| {
            names.iter().any(|own| is_same(own, name))
                || policy.key != [Key::Manual] && is_same(name, "ip")
        };
        value.split_once('=').is_some_and(|(name, _)| is_known(name))
    };
    let unnamed = names.iter().filter(|name| value_of(name, given).is_none());
    let paired = unnamed
        .zip(given.iter().filter(|value| !is_named(value)))
        .map(|(name, value)| format!("{name}={value}"));
    given.iter().filter(is_named).cloned().chain(paired).collect()
}

fn value_of<'a>(name: &str, given: &'a [String]) -> Option<&'a str> {
    let mut pairs = given.iter().filter_map(|pair| pair.split_once('='));
    pairs.find(|(other, _)| is_same(other, name)).map(|(_, value)| value)
}

/// The first 16 digits of the fingerprint that `text` ends in, which stand for the one part.
pub(crate) fn fingerprint(text: &str) -> Option<u64> {
    let (_, digits) = text.rsplit_once('#')?;
    let is_hex = digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    if !is_hex || !matches!(digits.len(), 16 | 32 | 48) {
        return None;
    }
    u64::from_str_radix(&digits[..16], 16).ok()
}

/// `manual`, `manual-2` and so on.
pub(crate) fn is_manual(name: &str) -> bool {
    name == "manual" || name.strip_prefix("manual-").is_some_and(|rest| rest.parse::<u8>().is_ok())
}

/// As in a policy file, letter case makes no difference, and nor does `-` for `_`.
pub(crate) fn is_same(one: &str, other: &str) -> bool {
    let canonical = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    one.bytes().map(canonical).eq(other.bytes().map(canonical))
}
