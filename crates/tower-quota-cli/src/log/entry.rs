use std::net::{IpAddr, SocketAddr};

use http::{Method, Uri};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tower_quota::store::Micros;

/// One request in a log.
#[derive(Debug)]
pub(crate) struct Entry {
    /// Since the Unix epoch.
    pub(crate) time: Micros,
    pub(crate) ip: IpAddr,
    pub(crate) method: Method,
    pub(crate) target: Uri,
    pub(crate) status: Option<u16>,
    pub(crate) duration: Option<Micros>,
    /// One for each of the mapping's `extras`.
    pub(crate) extras: Vec<Option<String>>,
}

/// Why a line cannot be read. It never quotes the line, which may hold a credential.
pub(super) type Unreadable = &'static str;

/// Where a line has each thing: for JSON, paths such as `request.uri`, of which the first that is
/// there counts.
#[derive(Clone, Debug)]
pub(crate) struct Mapping {
    pub(super) time: Vec<String>,
    pub(super) ip: Vec<String>,
    pub(super) method: Vec<String>,
    pub(super) path: Vec<String>,
    pub(super) status: Vec<String>,
    pub(super) duration: Vec<String>,
    pub(super) duration_unit: Micros,
    /// Identities and costs.
    pub(crate) extras: Vec<String>,
    /// Servers log a request when it ends. Only a count of those in flight needs its start.
    pub(crate) from_start: bool,
}

impl Mapping {
    pub(crate) fn caddy() -> Self {
        let paths = |paths: &[&str]| paths.iter().map(|&path| path.to_owned()).collect();
        Self {
            time: paths(&["ts"]),
            ip: paths(&["request.client_ip", "request.remote_ip", "request.remote_addr"]),
            method: paths(&["request.method"]),
            path: paths(&["request.uri"]),
            status: paths(&["status"]),
            duration: paths(&["duration"]),
            duration_unit: Micros::SECOND,
            extras: Vec::new(),
            from_start: false,
        }
    }

    /// Sets where one of the request's own fields is. Returns false if `name` is none of them.
    pub(crate) fn set(&mut self, name: &str, path: &str) -> bool {
        let paths = match name {
            "time" => &mut self.time,
            "ip" => &mut self.ip,
            "method" => &mut self.method,
            "path" => &mut self.path,
            "status" => &mut self.status,
            "duration" => &mut self.duration,
            "duration_ms" => {
                self.duration_unit = Micros(1000);
                &mut self.duration
            }
            _ => return false,
        };
        *paths = vec![path.to_owned()];
        true
    }
}

pub(super) fn address(text: &[u8]) -> Option<IpAddr> {
    let text = std::str::from_utf8(text).ok()?;
    text.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|address| address.ip()))
}

pub(super) fn method(text: &[u8]) -> Result<Method, Unreadable> {
    let method = Method::from_bytes(text)
        .ok()
        .filter(|_| text.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-'));
    let method = method.ok_or("the request has no method")?;
    Ok(if text.iter().any(u8::is_ascii_lowercase) {
        Method::from_bytes(&text.to_ascii_uppercase()).unwrap_or(method)
    } else {
        method
    })
}

/// A log has what the client sent, which need not be a valid URI or even UTF-8.
pub(super) fn target(text: &[u8]) -> Result<Uri, Unreadable> {
    const FORBIDDEN: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
    let uri =
        Uri::try_from(text).or_else(|_| Uri::try_from(percent_encode(text, FORBIDDEN).to_string()));
    uri.map_err(|_| "the request has no valid path")
}

pub(super) fn status(text: &[u8]) -> Option<u16> {
    http::StatusCode::from_bytes(text).ok().map(|status| status.as_u16())
}
