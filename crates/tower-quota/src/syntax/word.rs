//! Keywords and names, in which letter case is free and `_` and `-` are alike.

/// Whether they differ only in letter case, or in `_` for `-`.
#[inline]
pub fn same(a: &str, b: &str) -> bool {
    a == b || a.len() == b.len() && a.bytes().zip(b.bytes()).all(|(a, b)| fold(a) == fold(b))
}

/// The one spelling of all words that are the [`same`] as this ASCII one.
pub(crate) fn canonical(word: &str) -> String {
    word.bytes().map(|byte| char::from(fold(byte))).collect()
}

#[inline]
fn fold(byte: u8) -> u8 {
    if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() }
}

/// Whether `word` can stand in a header, a log line or a Redis key with no escaping.
pub(crate) fn is_name(word: &str) -> bool {
    (1..=128).contains(&word.len())
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// A user's text for a message: quoted, with control characters escaped, and cut short.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// What to write in place of a `word` that is none of `known`.
pub(crate) fn suggest(word: &str, known: &[&str]) -> String {
    let word = canonical(word);
    let close = |known: &&&str| word.len() < 64 && strsim::jaro(&word, &canonical(known)) > 0.8;
    let distance = |known: &&&str| strsim::damerau_levenshtein(&word, &canonical(known));
    match known.iter().filter(close).min_by_key(distance) {
        Some(meant) => format!("did you mean \"{meant}\"?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
