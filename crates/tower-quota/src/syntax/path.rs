//! The forms of a request's path. A router, a proxy or a file server behind the limiter may each
//! read a path its own way, so a policy has to hold under all of them.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

#[derive(Debug)]
pub(crate) struct Forms<'a> {
    pub(crate) sent: &'a str,
    /// Without repeated and trailing slashes and dot segments, if that is any different.
    pub(crate) tidy: Option<String>,
    /// Percent-decoded and then tidied, if there was anything to decode.
    pub(crate) decoded: Option<String>,
    /// What other routers may make of the path, to be matched in any letter case. There are none for axum's.
    pub(crate) loose: Vec<String>,
}

impl<'a> Forms<'a> {
    #[inline]
    pub(crate) fn new(sent: &'a str) -> Self {
        let bytes = sent.as_bytes();
        // No early exit, so that the loop is vectorised.
        let pairs = bytes.iter().zip(bytes.iter().skip(1));
        let odd = pairs.fold(false, |odd, (&a, &b)| {
            odd | (b == b'%') | (a == b'/') & ((b == b'/') | (b == b'.'))
        });
        if sent == "/" || sent.starts_with('/') && !sent.ends_with('/') && !odd {
            return Self { sent, tidy: None, decoded: None, loose: Vec::new() };
        }
        let tidied = Some(tidy(sent)).filter(|tidied| tidied != sent);
        let decoded = sent.contains('%').then(|| tidy(&decode(sent)));
        Self { sent, tidy: tidied, decoded, loose: Vec::new() }
    }

    #[inline(never)]
    pub(crate) fn stated(sent: &'a str, is_for_any_router: bool) -> Self {
        let mut forms = Self::new(sent);
        if is_for_any_router {
            forms.loose = forms.iter().map(str::to_owned).collect();
            add_loose_forms(sent, &mut forms.loose);
        }
        forms
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &str> {
        [Some(self.sent), self.tidy.as_deref(), self.decoded.as_deref()].into_iter().flatten()
    }

    /// Whether some readers take the path to end before its last character, as a servlet does at `;`, or a server behind a
    /// proxy that decodes `%3F`. What follows is then the caller's free choice.
    pub(crate) fn may_end_early(&self) -> bool {
        let is_end = |c: char| c.is_control() || c.is_whitespace() || ";?#".contains(c);
        let decoded = self.decoded.as_deref().unwrap_or_default();
        // No early exit, so that the loop is vectorised.
        let is_odd =
            |byte: u8| !byte.is_ascii_graphic() | (byte == b';') | (byte == b'?') | (byte == b'#');
        self.sent.bytes().fold(false, |odd, byte| odd | is_odd(byte)) && self.sent.contains(is_end)
            || decoded.contains(|c| c != ' ' && is_end(c))
    }

    /// Whether every reader sees the same segments: only what has to be escaped is.
    pub(crate) fn is_normal(&self) -> bool {
        let needless = |escape: &str| {
            let byte = escape.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok());
            byte.is_none_or(|byte| byte.is_ascii_alphanumeric() || b"-._~/\\%".contains(&byte))
        };
        self.tidy.is_none()
            && !self.sent.contains('\\')
            && (self.loose.is_empty() || !self.may_end_early())
            && !self.sent.split('%').skip(1).any(needless)
    }
}

/// IIS reads `\` as `/`. A servlet drops `;x` from each segment, and others end the path there. Rails takes the last
/// suffix for a format, and older Spring all of them.
fn add_loose_forms(sent: &str, forms: &mut Vec<String>) {
    let add = |forms: &mut Vec<String>, form: String| {
        if !forms.contains(&form) {
            forms.push(form);
        }
    };
    if sent.contains(['\\', ';', '%']) {
        for text in [sent, &decode(sent)].map(|text| text.replace('\\', "/")) {
            let segments: Vec<_> = text.split('/').map(|segment| up_to(segment, &[';'])).collect();
            add(forms, tidy(&segments.join("/")));
            add(forms, tidy(up_to(&text, &[';', '?', '#', '\0'])));
        }
    }
    for index in 0..forms.len() {
        let (folder, name) = forms[index].rsplit_once('/').unwrap_or_default();
        let dots = [name.rfind('.'), name.find('.')];
        let stem = |dot: usize| (dot > 0).then(|| format!("{folder}/{}", &name[..dot]));
        for form in dots.map(|dot| stem(dot?)).into_iter().flatten() {
            add(forms, form);
        }
    }
}

pub(crate) fn up_to<'t>(text: &'t str, ends: &[char]) -> &'t str {
    &text[..text.find(ends).unwrap_or(text.len())]
}

pub(crate) fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

/// `path` with one leading slash, no empty segment, and its dot segments resolved.
pub(crate) fn tidy(path: &str) -> String {
    let mut tidied = String::with_capacity(path.len() + 1);
    for segment in path.split('/') {
        match &*if segment.len() <= "%2e%2e".len() { decode(segment) } else { segment.into() } {
            "" | "." => {}
            ".." => tidied.truncate(tidied.rfind('/').unwrap_or(0)),
            _ => tidied.extend(["/", segment]),
        }
    }
    if tidied.is_empty() {
        tidied.push('/');
    }
    tidied
}
