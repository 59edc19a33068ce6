//! A caller's name, in a form that is safe to keep and to show.

use std::fmt;

use tower_quota_core::ledger::OVERFLOW;
use tower_quota_core::{Counters, KeyHash, KeyPart};

use crate::config::Key;
use crate::policies::ActivePolicy;
use crate::syntax::word;

const MAX_CHARS: usize = 256;
/// Stands for the callers who came past a day's limit of new ones. No caller's own text is ever this.
const OTHERS: &str = "(other callers, past the limit of new callers in a day)";

/// Who a caller is: a name and a text for each part of the policy's key.
///
/// The text is the part's value if the policy's `label` names the part, and otherwise a fingerprint
/// such as `#3f9a0c51e2b7d846`. A value comes from a request, so escape it for wherever it goes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label(pub(crate) Vec<(String, String)>);

impl Label {
    /// The text of the part `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.parts().find(|(known, _)| word::same(known, name)).map(|(_, text)| text)
    }

    /// Each part's name and text, in the order of the key. A manual key's parts are named `manual`,
    /// `manual-2` and so on.
    pub fn parts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, text)| (&**name, &**text))
    }

    /// Whether it stands for all the callers who came past the ledger's limit of new callers in a day.
    pub fn is_overflow(&self) -> bool {
        self.parts().any(|(_, text)| text == OTHERS)
    }

    /// Without `texts`, each part shows the fingerprint of the whole key.
    pub(crate) fn of(policy: &ActivePolicy, key: KeyHash, texts: Option<Vec<String>>) -> Self {
        let parts = policy.definition.key.iter().filter(|part| **part != Key::Global);
        let texts = texts.unwrap_or_else(|| {
            let text = if key == OVERFLOW { OTHERS.to_owned() } else { fingerprint(key) };
            vec![text; parts.clone().count()]
        });
        let entry = |(index, (part, text)): (usize, (&Key, String))| match (part, index) {
            (Key::Manual, 1..) => (format!("manual-{}", index + 1), text),
            _ => (part.name().to_owned(), text),
        };
        Self(parts.cycle().zip(texts).enumerate().map(entry).collect())
    }

    pub(crate) fn new(policy: &ActivePolicy, key: &[KeyPart<'_>], counters: &dyn Counters) -> Self {
        Self::of(policy, KeyHash::default(), Some(Self::texts(policy, key, counters)))
    }

    /// The text of each part of `key`. `counters` make the fingerprints.
    pub(crate) fn texts(
        policy: &ActivePolicy,
        key: &[KeyPart<'_>],
        counters: &dyn Counters,
    ) -> Vec<String> {
        let parts = policy.definition.key.iter().filter(|part| **part != Key::Global).cycle();
        let text = |(part, value): (&Key, &KeyPart<'_>)| {
            let is_safe =
                policy.definition.label.iter().any(|named| word::same(named.name(), part.name()));
            let fingerprint = || fingerprint(counters.hash(std::slice::from_ref(value)));
            match value {
                // An address that stands in for an identity is not what was named.
                KeyPart::Address(address) if is_safe && !matches!(part, Key::Identity(_)) => {
                    address.to_string()
                }
                KeyPart::Value(bytes) if is_safe => match str::from_utf8(bytes) {
                    Ok(text) if text.chars().count() <= MAX_CHARS && text != OTHERS => {
                        text.to_owned()
                    }
                    _ => String::from_utf8_lossy(bytes)
                        .chars()
                        .take(MAX_CHARS)
                        .chain(fingerprint().chars())
                        .collect(),
                },
                _ => fingerprint(),
            }
        };
        parts.zip(key).map(text).collect()
    }
}

/// Such as `tenant=acme route=/orders`, with control characters escaped.
impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> =
            self.parts().map(|(name, text)| format!("{name}={}", text.escape_debug())).collect();
        if parts.is_empty() { f.write_str("everyone") } else { f.write_str(&parts.join(" ")) }
    }
}

fn fingerprint(key: KeyHash) -> String {
    format!("#{:016x}", key.0[0])
}
