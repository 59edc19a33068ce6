//! What the values of a template's variables look like.

use std::net::IpAddr;

use jiff::fmt::strtime::BrokenDownTime;

use super::values;

/// That tells formats apart, and says where a value with spaces ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Any,
    /// A name with no space in it, such as a container's.
    Word,
    Words,
    OneOf(&'static [&'static str]),
    /// A name or an address, perhaps with a port, that comes before the client.
    VirtualHost,
    Address,
    /// An address with a port, which is never a list.
    Socket,
    /// An address, or the name that the server has looked up for it.
    AddressOrName,
    Time,
    /// A collector's time, which a tab ends.
    Stamp,
    /// A time or a part of one, in the variable's own pattern.
    Strftime,
    Digits(usize),
    Number,
    RequestLine,
    Path,
    /// Nothing, or `?` and the query.
    Query,
    /// The rest of the line.
    Rest,
}

impl Kind {
    /// `after` is the line from the next variable on.
    #[inline]
    pub(super) fn fits(self, value: &str, after: &str) -> bool {
        let is_word = |word: &str| !word.is_empty() && !word.contains([' ', '"', ',', '{']);
        match self {
            Self::Any | Self::RequestLine | Self::Path | Self::Rest | Self::Strftime => true,
            Self::Word => is_word(value.trim_end()),
            Self::Words => value.len() < 256 && !value.contains(['"', '{']),
            Self::OneOf(words) => words.contains(&value),
            Self::VirtualHost => is_virtual_host(value, after),
            // In Common format a dash follows the client, which tells its name from a collector's prefix.
            Self::Address => is_address(value) || after.starts_with("- ") && is_domain(value),
            Self::Socket => is_address(value),
            Self::AddressOrName => is_address(value) || is_domain(value),
            Self::Time => values::may_be_time(value),
            Self::Stamp => values::may_be_time(value) && !value.contains('\t'),
            Self::Digits(count) => {
                value.len() == count && value.bytes().all(|byte| byte.is_ascii_digit())
            }
            Self::Number => matches!(value.as_bytes(), [b'0'..=b'9' | b'-' | b'+', ..]),
            Self::Query => matches!(value.as_bytes(), [] | [b'-'] | [b'?', ..]),
        }
    }

    /// A quick test of a line that starts with such a value.
    #[inline]
    pub(super) fn may_start(self, line: &str) -> bool {
        match self {
            Self::OneOf(_) => line.as_bytes().first().is_some_and(u8::is_ascii_alphabetic),
            Self::Time => values::may_be_time(line),
            // Most lines start with an IPv4 client and a dash.
            Self::VirtualHost => {
                let end = line.bytes().position(|byte| !matches!(byte, b'0'..=b'9' | b'.'));
                !matches!(line.as_bytes()[end.unwrap_or(0)..], [b' ', b'-', ..])
            }
            _ => true,
        }
    }

    /// Whether the value itself shows where it ends.
    pub(super) fn has_own_length(self) -> bool {
        matches!(self, Self::Strftime | Self::Digits(_))
    }

    /// How much of `text` is part of the value, whatever follows the variable.
    #[inline]
    pub(super) fn least_length(self, text: &str, pattern: &str) -> usize {
        match self {
            // The zone of `10/Oct/2026:13:55:36 +0000`.
            Self::Time | Self::Stamp
                if matches!(text.as_bytes().get(20..22), Some(b" +" | b" -"))
                    && text.as_bytes()[2] == b'/'
                    && text.as_bytes().get(22).is_some_and(u8::is_ascii_digit) =>
            {
                22
            }
            Self::RequestLine => text.find(" HTTP/").map_or(0, |version| version + 1),
            Self::Digits(count) => text.bytes().take(count).take_while(u8::is_ascii_digit).count(),
            Self::Strftime => {
                BrokenDownTime::parse_prefix(pattern, text).map_or(0, |(_, length)| length)
            }
            _ => 0,
        }
    }
}

/// A list may begin with anything that a caller has sent.
#[inline]
fn is_address(value: &str) -> bool {
    values::nearest(value).is_some() || matches!(value, "-" | "") || value.starts_with("unix")
}

fn is_name(value: &str) -> bool {
    value.chars().all(|c| c.is_alphanumeric() || matches!(c, '.' | '-' | '_' | '*'))
        && value.contains(|c: char| c.is_alphabetic() || c == '_')
}

fn is_domain(value: &str) -> bool {
    is_name(value) && (value.contains('.') || value == "localhost")
}

fn is_virtual_host(value: &str, after: &str) -> bool {
    let is_ip = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let with_port = value.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = with_port.map_or(value, |(host, _)| host);
    // With a dash in the client's place, the first word is the client itself, unless another dash follows a name.
    let has_client = !after.starts_with("- ");
    if is_name(host) {
        return has_client || after.starts_with("- - ") && !after.starts_with("- - [");
    }
    has_client && (value == "-" || is_ip(host) || is_ip(value))
}
