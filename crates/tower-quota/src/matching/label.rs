//! A caller's name, in a form that is safe to keep and to show.

use std::fmt;
use std::net::IpAddr;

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
/// such as `#3f9a0c51e2b7d846`. Under a policy with neither `label` nor `meter`, the fingerprint is longer, since
/// it has to lead to the caller with no list to look in. A value comes from a request, so escape it for wherever it goes.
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
        let texts = texts.unwrap_or_else(|| {
            let text = if key == OVERFLOW { OTHERS.to_owned() } else { fingerprint(key) };
            vec![text; policy.definition.key.iter().filter(|part| **part != Key::Global).count()]
        });
        Self::with_texts(policy, texts)
    }

    pub(crate) fn new(policy: &ActivePolicy, key: &[KeyPart<'_>], counters: &dyn Counters) -> Self {
        let texts = match policy.definition.lists_callers() {
            true => Self::texts(policy, key, counters),
            false => key.iter().map(|part| long_fingerprint(part, key, counters)).collect(),
        };
        Self::with_texts(policy, texts)
    }

    /// An address, with the length of the prefix if the policy sets one. Without that, a ban everywhere of this text
    /// would cover less than the caller's range.
    pub(super) fn address(policy: &ActivePolicy, address: IpAddr) -> String {
        policy.own_prefix(address).map_or(address.to_string(), |bits| format!("{address}/{bits}"))
    }

    pub(crate) fn with_texts(policy: &ActivePolicy, texts: Vec<String>) -> Self {
        let with_length = |(name, text): (String, String)| match text.parse() {
            Ok(address) if name == Key::Ip.name() => (name, Self::address(policy, address)),
            _ => (name, text),
        };
        Self(part_names(policy).zip(texts).map(with_length).collect())
    }

    /// Any other value is shown with its fingerprint, so no caller can choose one that passes for another's.
    pub(crate) fn shows_as_it_is(text: &str) -> bool {
        text.chars().count() <= MAX_CHARS && text != OTHERS && Fingerprint::ending(text).is_none()
    }

    /// What is shown before the fingerprint of a value that is not shown as it is.
    pub(super) fn beginning(value: &[u8]) -> String {
        String::from_utf8_lossy(value).chars().take(MAX_CHARS).collect()
    }

    /// The text of each part of `key`. `counters` make the fingerprints.
    pub(crate) fn texts(
        policy: &ActivePolicy,
        key: &[KeyPart<'_>],
        counters: &dyn Counters,
    ) -> Vec<String> {
        let parts = policy.definition.key.iter().filter(|part| **part != Key::Global).cycle();
        let text = |(part, value): (&Key, &KeyPart<'_>)| {
            let is_safe = policy.labels(part.name());
            let fingerprint = || fingerprint(counters.hash(std::slice::from_ref(value)));
            match value {
                // An address that stands in for an identity is not what was named.
                KeyPart::Address(address) if is_safe && !matches!(part, Key::Identity(_)) => {
                    address.to_string()
                }
                KeyPart::Value(bytes) if is_safe => match str::from_utf8(bytes) {
                    Ok(text) if Self::shows_as_it_is(text) => text.to_owned(),
                    _ => Self::beginning(bytes) + &fingerprint(),
                },
                _ => fingerprint(),
            }
        };
        parts.zip(key).map(text).collect()
    }
}

/// From each part's name and text, as for a tool that knows the value behind a fingerprint.
impl FromIterator<(String, String)> for Label {
    fn from_iter<T: IntoIterator<Item = (String, String)>>(parts: T) -> Self {
        Self(parts.into_iter().collect())
    }
}

/// Such as `tenant=acme route=/orders`. A text is quoted where a shell needs that, so it can be pasted into a command.
impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> =
            self.parts().map(|(name, text)| format!("{name}={}", for_a_shell(text))).collect();
        if parts.is_empty() { f.write_str("everyone") } else { f.write_str(&parts.join(" ")) }
    }
}

/// A fingerprint as it is read back from the end of a part's text.
#[derive(Clone, Copy)]
pub(crate) struct Fingerprint<'a>(&'a str);

impl<'a> Fingerprint<'a> {
    pub(crate) fn ending(text: &'a str) -> Option<Self> {
        let (_, digits) = text.rsplit_once('#')?;
        let is_hex = digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        (is_hex && matches!(digits.len(), 16 | 32 | 48)).then_some(Self(digits))
    }

    /// The fingerprint of this part alone.
    pub(crate) fn part(self) -> u64 {
        self.word(0)
    }

    /// The hash of the whole key, if this is the long form for a key of so many `parts`.
    pub(crate) fn key(self, parts: usize) -> Option<KeyHash> {
        let first = usize::from(parts > 1);
        (self.0.len() == 16 * (first + 2))
            .then(|| KeyHash([self.word(first), self.word(first + 1)]))
    }

    fn word(self, index: usize) -> u64 {
        u64::from_str_radix(&self.0[16 * index..][..16], 16).unwrap_or_default()
    }
}

/// The names of the parts of a policy's key. Those of a manual key have no end.
pub(crate) fn part_names(policy: &ActivePolicy) -> impl Iterator<Item = String> {
    let is_manual = policy.definition.key == [Key::Manual];
    let own = policy.definition.key.iter().filter(|part| **part != Key::Global);
    let further =
        (2..).take_while(move |_| is_manual).map(|number: u32| format!("manual-{number}"));
    own.map(|part| part.name().to_owned()).chain(further)
}

fn for_a_shell(text: &str) -> String {
    let is_bare = |c: char| c.is_alphanumeric() || "-_./:@#+=%{}".contains(c);
    let is_printable = |c: char| "'\"\\".contains(c) || c.escape_debug().len() == 1;
    if text.chars().all(is_bare) && !text.contains("..") {
        return text.to_owned();
    }
    if text.chars().all(is_printable) {
        return format!("'{}'", text.replace('\'', "'\\''"));
    }
    format!("$'{}'", text.as_bytes().escape_ascii())
}

fn fingerprint(key: KeyHash) -> String {
    format!("#{:016x}", key.0[0])
}

/// The fingerprint of `part`, and then the hash of its whole `key`. See [`Fingerprint::key`].
pub(super) fn long_fingerprint(
    part: &KeyPart<'_>,
    key: &[KeyPart<'_>],
    counters: &dyn Counters,
) -> String {
    let (own, KeyHash([first, second])) =
        (fingerprint(counters.hash(std::slice::from_ref(part))), counters.hash(key));
    match key {
        // The fingerprint of a key's only part is the first half of its hash.
        [_] => format!("{own}{second:016x}"),
        _ => format!("{own}{first:016x}{second:016x}"),
    }
}

/// The fingerprint of one part, if `text` ends in one.
pub fn fingerprint_in(text: &str) -> Option<u64> {
    Fingerprint::ending(text).map(Fingerprint::part)
}
