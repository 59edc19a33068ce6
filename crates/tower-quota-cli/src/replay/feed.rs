//! A log's entries, made into the requests that the limiter takes.

use std::net::{Ipv4Addr, SocketAddr};

use http::header::{CONTENT_LENGTH, FORWARDED, HOST};
use http::{HeaderName, HeaderValue, Request, Uri};
use tower_quota::{Algorithm, Cost, CountBytes, Identity, Settings, Source};

use crate::Error;
use crate::log::{self, Entry, FIELDS, Options, Summary};

/// The names in `--field` for the sizes that `count_bytes` needs.
pub(super) const REQUEST_BYTES: &str = "request-bytes";
pub(super) const RESPONSE_BYTES: &str = "response-bytes";

pub(super) struct Feed {
    /// What each of an entry's extras is.
    extras: Vec<Extra>,
    /// The header that `[client_ip]` reads, and its `hops`.
    forwarded: HeaderName,
    hops: usize,
    /// The sizes of the request that was last filled in, and of its response.
    pub(super) received: u64,
    pub(super) sent: u64,
}

struct Extra {
    name: String,
    kind: Kind,
    /// The user said where it is. Otherwise it counts only if the logs turn out to have it.
    given: bool,
    used: bool,
    seen: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Identity,
    Host,
    Cost,
    RequestBytes,
    ResponseBytes,
}

impl Feed {
    /// Also returns what to read from the logs. `fields` are the user's.
    pub(super) fn new(
        settings: &Settings,
        fields: &[(String, String)],
    ) -> Result<(Self, Options), Error> {
        let (mut extras, mut options) = (Vec::<Extra>::new(), Options::default());
        let mut add = |name: &str, place, given| {
            let kind = match settings.source(name) {
                Some(Source::Host) => Kind::Host,
                Some(_) => Kind::Identity,
                None if name.eq_ignore_ascii_case(REQUEST_BYTES) => Kind::RequestBytes,
                None if name.eq_ignore_ascii_case(RESPONSE_BYTES) => Kind::ResponseBytes,
                None => Kind::Cost,
            };
            if !extras.iter().any(|extra| extra.name.eq_ignore_ascii_case(name)) {
                extras.push(Extra { name: name.to_owned(), kind, given, used: given, seen: false });
                options.extras.push(place);
            }
        };
        let counts = |has: fn(CountBytes) -> bool| {
            settings.policies.iter().any(|policy| policy.count_bytes.is_some_and(has))
        };
        let mut sizes = Vec::new();
        if counts(CountBytes::has_request) {
            sizes.push((REQUEST_BYTES, log::Extra::RequestBytes));
        }
        if counts(CountBytes::has_response) {
            sizes.push((RESPONSE_BYTES, log::Extra::ResponseBytes));
        }
        for (name, path) in fields {
            let is_size = sizes.iter().any(|(size, _)| size.eq_ignore_ascii_case(name));
            let is_unit = settings.policies.iter().any(|policy| {
                policy.count_bytes.is_none() && policy.effective_unit().eq_ignore_ascii_case(name)
            });
            if settings.source(name).is_some() || is_unit || is_size {
                add(name, log::Extra::Field(path.clone()), true);
            } else if let Some(name) = FIELDS.iter().find(|known| known.eq_ignore_ascii_case(name))
            {
                options.fields.retain(|(earlier, _)| earlier != name);
                options.fields.push(((*name).to_owned(), path.clone()));
            } else {
                return Err(format!(
                    "--field {name}: use {}, or an identity or unit of the file",
                    FIELDS
                        .into_iter()
                        .chain(sizes.iter().map(|&(size, _)| size))
                        .collect::<Vec<_>>()
                        .join(", ")
                )
                .into());
            }
        }
        for (name, place) in sizes {
            add(name, place, false);
        }
        for (name, source) in &settings.identities {
            match source {
                Source::Header(header) => add(name, log::Extra::Header(header.to_string()), false),
                Source::Cookie(cookie) => add(name, log::Extra::Cookie(cookie.clone()), false),
                Source::Host => add(name, log::Extra::Host, false),
                _ => {}
            }
        }
        options.counts_in_flight = settings
            .policies
            .iter()
            .any(|policy| policy.effective_algorithm() == Algorithm::Concurrency);
        options.client_ip = settings.client_ip.clone();
        let forwarded =
            settings.client_ip.header.clone().unwrap_or(HeaderName::from_static("x-forwarded-for"));
        Ok((
            Self {
                extras,
                forwarded,
                hops: settings.client_ip.hops.unwrap_or(0),
                received: 0,
                sent: 0,
            },
            options,
        ))
    }

    /// Takes up the identities that the logs have by themselves.
    pub(super) fn use_what_is_in(&mut self, logs: &Summary) {
        for (index, extra) in self.extras.iter_mut().enumerate() {
            extra.used |= logs.has_extra(index);
        }
    }

    pub(super) fn feeds(&self, name: &str, settings: &Settings) -> bool {
        let same = |extra: &Extra| match (settings.source(&extra.name), settings.source(name)) {
            (Some(one), Some(other)) => std::ptr::eq(one, other),
            _ => extra.name.eq_ignore_ascii_case(name),
        };
        self.extras.iter().any(|extra| extra.used && same(extra))
    }

    /// Makes `request` the one in `entry`. Reusing it saves most of a line's allocations.
    pub(super) fn fill(&mut self, request: &mut Request<()>, entry: Entry<'_>) {
        // No policy that is simulated looks at what stands in for a part that the line lacks.
        *request.method_mut() =
            entry.method.and_then(|method| method.parse().ok()).unwrap_or_default();
        let mut target =
            entry.target.and_then(|target| Uri::try_from(&*target).ok()).unwrap_or_default();
        if target.authority().is_some() {
            // The host comes from its own field, which a proxy's URL may contradict.
            target = target.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        }
        *request.uri_mut() = target;
        let peer = SocketAddr::new(entry.peer.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0);
        *request.extensions_mut().get_or_insert(peer) = peer;
        if !request.headers().is_empty() {
            request.headers_mut().clear();
        }
        // A line with no such header has the client's own address, as if all the hops had named it.
        let as_hop = || {
            if self.forwarded == FORWARDED {
                format!("for=\"{peer}\",")
            } else {
                format!("{peer},")
            }
        };
        let forwarded =
            entry.forwarded.or_else(|| (self.hops > 0).then(|| as_hop().repeat(self.hops).into()));
        if let Some(value) = forwarded
            .and_then(|text| HeaderValue::try_from(text.replace(char::is_control, "?")).ok())
        {
            request.headers_mut().insert(&self.forwarded, value);
        }
        if self.extras.iter().all(|extra| !extra.used) {
            return;
        }
        let (mut identity, mut cost) = (Identity::new(), Cost::default());
        (self.received, self.sent) = (0, 0);
        for (extra, value) in
            self.extras.iter_mut().zip(entry.extras).filter(|(extra, _)| extra.used)
        {
            let Some(value) = value else { continue };
            match (extra.kind, value.trim_end_matches(".0").parse()) {
                (Kind::Identity, _) => {
                    identity = identity.with(extra.name.clone(), value.into_owned())
                }
                (Kind::Host, _) => request
                    .headers_mut()
                    .extend(HeaderValue::try_from(&*value).map(|host| (HOST, host))),
                (Kind::Cost, Ok(amount)) => cost = cost.with(extra.name.clone(), amount),
                (Kind::RequestBytes, Ok(bytes)) => {
                    self.received = bytes;
                    request.headers_mut().insert(CONTENT_LENGTH, HeaderValue::from(bytes));
                }
                (Kind::ResponseBytes, Ok(bytes)) => self.sent = bytes,
                (_, Err(_)) => continue,
            }
            extra.seen = true;
        }
        *request.extensions_mut().get_or_insert_default() = identity;
        *request.extensions_mut().get_or_insert_default() = cost;
    }

    /// A misspelt path would otherwise give a report that is wrong and looks right.
    pub(super) fn check_all_seen(&self) -> Result<(), Error> {
        match self.extras.iter().find(|extra| extra.given && !extra.seen) {
            Some(extra) => {
                Err(format!("--field {}: no line of the logs has a usable value there", extra.name)
                    .into())
            }
            None => Ok(()),
        }
    }
}
