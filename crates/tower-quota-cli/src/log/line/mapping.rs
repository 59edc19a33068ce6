//! What each field of one format is used for: its row of the table, with the user's `--field`s on top.

use smallvec::SmallVec;
use tower_quota::ClientIp;

use super::apache;
use super::format::{Format, Layout, Role, Unit};
use super::kind::Kind;
use super::names::{Name, Names, same};
use super::nginx::NGINX;
use super::parts::Parts;
use super::picked::Slot;

/// What `--field` can name, other than identities and units.
pub(crate) const FIELDS: [&str; 11] = [
    "time",
    "start",
    "ip",
    "forwarded",
    "method",
    "path",
    "status",
    "duration",
    "duration_ms",
    "duration_us",
    "duration_ns",
];
/// What each of [`FIELDS`] is.
pub(super) const ROLES: [Role; 11] = [
    Role::End,
    Role::Start,
    Role::Client,
    Role::Forwarded,
    Role::Method,
    Role::Target,
    Role::Status,
    Role::Duration(Unit::Seconds),
    Role::Duration(Unit::Milliseconds),
    Role::Duration(Unit::Microseconds),
    Role::Duration(Unit::Nanoseconds),
];

/// Where logs have the size of a body, best first. The last few of each include the headers.
const REQUEST_BYTES: &str = "content_length RequestContentSize http.request.body.size bytes_read bytes_received cs-bytes request_length httpRequest.requestSize ClientRequestBytes";
const RESPONSE_BYTES: &str = "body_bytes_sent DownstreamContentSize http.response.body.size size EdgeResponseBodyBytes bytes_sent sc-bytes httpRequest.responseSize EdgeResponseBytes";

/// How logs are to be read.
#[derive(Default)]
pub(crate) struct Options {
    /// A name in the table, nginx's `log_format` or Apache's `LogFormat`.
    pub(crate) format: Option<String>,
    /// Names from [`FIELDS`], each with the field that holds it.
    pub(crate) fields: Vec<(String, String)>,
    pub(crate) extras: Vec<Extra>,
    pub(crate) client_ip: ClientIp,
    /// A policy counts requests in flight.
    pub(crate) counts_in_flight: bool,
}

/// Where an identity or a price is.
pub(crate) enum Extra {
    Field(String),
    Header(String),
    Cookie(String),
    Host,
    RequestBytes,
    ResponseBytes,
}

/// One use of a field.
pub(super) struct Use {
    pub(super) slot: usize,
    pub(super) role: Option<Role>,
    /// As the table or the user writes it.
    pub(super) field: String,
    /// Its place in `Options::fields`, if it comes from there.
    pub(super) given: Option<usize>,
    /// Its place in `Mapping::uses`. Of two for one slot, the lower counts.
    pub(super) rank: usize,
}

pub(super) struct Mapping {
    pub(super) format: &'static Format,
    pub(super) uses: Vec<Use>,
    /// For each name, its places in `uses`.
    by_name: Vec<SmallVec<[usize; 2]>>,
    pub(super) extras: usize,
}

impl Format {
    fn role(&self, field: &str) -> Option<Role> {
        self.fields
            .iter()
            .find(|(_, names)| names.iter().any(|name| same(name, field)))
            .map(|(role, _)| *role)
    }

    /// What the variable's value looks like in this format's templates.
    pub(super) fn kind(&self, variable: &str) -> Kind {
        match (variable, self.role(variable)) {
            ("pairs" | "json", _) => Kind::Rest,
            ("alb_type", _) => Kind::OneOf(&["http", "https", "h2", "grpcs", "ws", "wss"]),
            ("vhost", _) => Kind::VirtualHost,
            ("bytes_received" | "bytes_sent", _) => Kind::Number,
            (_, Some(Role::Start | Role::End | Role::Date)) => Kind::Time,
            (_, Some(Role::PeerAndPort)) => Kind::Socket,
            (_, Some(Role::Peer | Role::Viewer | Role::Client)) => Kind::Address,
            (_, Some(Role::Status | Role::Duration(_) | Role::MoreDuration(_))) => Kind::Number,
            (_, Some(Role::Request)) => Kind::RequestLine,
            (_, Some(Role::Target)) => Kind::Path,
            _ => Kind::Any,
        }
    }

    /// What may come before the name of a field.
    fn prefixes(&self) -> &'static [&'static str] {
        match self.layouts {
            [Layout::Events(prefixes)] => prefixes,
            _ => &[""],
        }
    }

    /// The variable that the user means by `$name`, or by a directive of Apache.
    fn variable(&self, field: &str) -> String {
        let directive = apache::variable(field).filter(|_| self.name == apache::LOG_FORMAT.name);
        directive.unwrap_or_else(|| field.trim_start_matches('$').to_owned())
    }

    /// The names that a field may have, as the user or a policy calls it.
    fn spellings(&self, field: &str) -> Vec<String> {
        let name = self.variable(field);
        self.prefixes().iter().map(|prefix| format!("{prefix}{name}")).collect()
    }

    fn any_of(&self, fields: &str) -> Vec<String> {
        fields.split(' ').flat_map(|field| self.spellings(field)).collect()
    }

    /// The fields in which a header may be. Some formats write `User-Agent` as `userAgent`.
    fn header_fields(&self, header: &str) -> Vec<String> {
        let spellings = |pattern: &&str| {
            [header.to_owned(), header.replace('-', "")]
                .map(|header| pattern.replace("{}", &header))
        };
        self.headers.iter().flat_map(spellings).flat_map(|name| self.spellings(&name)).collect()
    }
}

impl Mapping {
    pub(super) fn new(format: &'static Format, options: &Options, names: &mut Names) -> Self {
        let extras = Slot::Extras as usize;
        let mut mapping =
            Self { format, uses: Vec::new(), by_name: Vec::new(), extras: options.extras.len() };
        let mut add = |slot: usize, role, field: &str, given| {
            let (name, rank) = (names.add(field), mapping.uses.len());
            mapping.by_name.resize_with(mapping.by_name.len().max(name + 1), SmallVec::new);
            mapping.by_name[name].push(rank);
            mapping.uses.push(Use { slot, role, field: field.to_owned(), given, rank });
        };
        let is_own = |(name, field): &(String, String)| {
            !matches!(&**name, "time" | "start") || format.role(&format.variable(field)).is_some()
        };
        let has_own_time = options.fields.iter().all(is_own);
        for (index, (name, field)) in options.fields.iter().enumerate() {
            let Some((_, asked)) = FIELDS.into_iter().zip(ROLES).find(|(known, _)| known == name)
            else {
                continue;
            };
            // The format knows best what its own field counts, or whether it is the start.
            let role = match (&**name, format.role(&format.variable(field))) {
                ("duration", Some(own @ Role::Duration(_))) | ("time", Some(own @ Role::Start))
                    if has_own_time && own != Role::Duration(Unit::Written) =>
                {
                    own
                }
                _ => asked,
            };
            for field in format.spellings(field) {
                add(role.slot() as usize, Some(role), &field, Some(index));
            }
        }
        let rows = format.prefixes().iter().map(|prefix| (*prefix, format.fields));
        // An event has its time, and any of the usual short names, outside all prefixes.
        let usual = matches!(format.layouts, [Layout::Events(_)]).then_some(("", NGINX.fields));
        for (prefix, row) in rows.chain(usual) {
            for (role, fields) in row {
                for field in *fields {
                    add(role.slot() as usize, Some(*role), &format!("{prefix}{field}"), None);
                }
            }
        }
        let header = options
            .client_ip
            .header
            .as_ref()
            .map(|header| header.as_str())
            .filter(|header| *header != "x-forwarded-for");
        for (slot, header) in
            [(Slot::Forwarded, Some("x-forwarded-for")), (Slot::ProxyHeader, header)]
        {
            for field in header.iter().flat_map(|header| format.header_fields(header)) {
                add(slot as usize, None, &field, None);
            }
        }
        for (slot, extra) in (extras..).zip(&options.extras) {
            let fields = match extra {
                Extra::Field(field) if field == "user" => {
                    [format.spellings(field), format.spellings("remote_user")].concat()
                }
                Extra::Field(field) => format.spellings(field),
                Extra::Cookie(name) => format.spellings(&format!("cookie_{name}")),
                Extra::Header(header) => format.header_fields(header),
                Extra::Host => Vec::new(),
                Extra::RequestBytes => {
                    [format.header_fields("content-length"), format.any_of(REQUEST_BYTES)].concat()
                }
                Extra::ResponseBytes => format.any_of(RESPONSE_BYTES),
            };
            for field in fields {
                add(slot, None, &field, None);
            }
        }
        mapping
    }

    pub(super) fn uses_of(&self, name: Name) -> impl Iterator<Item = &Use> {
        self.by_name.get(name).into_iter().flatten().map(|&rank| &self.uses[rank])
    }

    /// Whether one of `names` is for one of `slots`.
    pub(super) fn fills(&self, names: &[Name], slots: &[Slot]) -> bool {
        names
            .iter()
            .flat_map(|&name| self.uses_of(name))
            .any(|one| slots.iter().any(|&slot| slot as usize == one.slot))
    }

    /// The parts of a request that a line with these fields can have.
    pub(super) fn offers(&self, names: impl Iterator<Item = Name>) -> Parts {
        let names: Vec<_> = names.collect();
        Parts::of(
            self.fills(&names, &[Slot::Peer, Slot::Client, Slot::Forwarded, Slot::ProxyHeader]),
            self.fills(&names, &[Slot::Request, Slot::Method]),
            self.fills(&names, &[Slot::Request, Slot::Target]),
        )
    }

    /// Whether its row has the field for a part of the request.
    pub(super) fn knows(&self, name: Name) -> bool {
        self.uses_of(name)
            .any(|one| !matches!(one.role, None | Some(Role::Only(_))) && one.given.is_none())
    }
}
