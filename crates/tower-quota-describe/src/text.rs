//! Numbers and other people's text, for a terminal or a page.
//!
//! It is shared with the command, and can change in any release.

use std::time::Duration;

/// `text` with nothing in it that could move a cursor or turn the line around.
pub fn printable(text: &str) -> String {
    let steers = |c: char| {
        c.is_control()
            || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|c| if steers(c) { c.escape_unicode().to_string() } else { c.to_string() })
        .collect()
}

/// Such as 1,234,567.
pub fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

/// Such as "100 MB" or "1 GiB", in the largest unit that divides it.
pub fn bytes(bytes: u64) -> String {
    let units = [
        ("TB", 1_000_000_000_000),
        ("GiB", 1 << 30),
        ("GB", 1_000_000_000),
        ("MiB", 1 << 20),
        ("MB", 1_000_000),
        ("KiB", 1 << 10),
        ("kB", 1000),
    ];
    match units.into_iter().find(|(_, size)| bytes > 0 && bytes.is_multiple_of(*size)) {
        Some((unit, size)) => format!("{} {unit}", number(bytes / size)),
        None => counted(bytes, "byte"),
    }
}

/// Such as "1 line" or "2 lines".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// Such as "15 minutes", in the largest unit that divides it.
pub fn span(span: Duration) -> String {
    let millis = span.as_millis() as u64;
    let units = [(86_400_000, "day"), (3_600_000, "hour"), (60_000, "minute"), (1000, "second")];
    let (length, unit) = units
        .into_iter()
        .find(|(length, _)| millis > 0 && millis.is_multiple_of(*length))
        .unwrap_or((1, "millisecond"));
    counted(millis / length, unit)
}

/// Such as "a, b and c".
pub fn list(items: impl IntoIterator<Item = impl AsRef<str>>, last: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    match &items[..] {
        [most @ .., end] if !most.is_empty() => format!("{} {last} {end}", most.join(", ")),
        _ => items.concat(),
    }
}
