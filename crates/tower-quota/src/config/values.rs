//! The kinds of values that are particular to a policy file.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use http::{HeaderName, Method};
use ipnet::IpNet;
use serde_json::{Map, Value, json};
use tower_quota_core::{Limit, MAX_COUNT, OnFailure, parse_count};

use super::allowance::{Allowance, Overrides};
use super::case::Case;
use super::error::{Checked, Place};
use super::file::field::{Field, Read};
use super::file::node::Node;
use super::key::{Key, Source};
use super::kind::{Custom, Keyword, Kind, NonEmpty, TEXT};
use super::read_when::WHEN;
use super::table::object;
use crate::syntax::address;
use crate::syntax::pattern::Pattern;
use crate::syntax::word::{self, quote};

/// IANA's registry and `PURGE`. Anything else is taken for a typing error, which would otherwise
/// turn a policy off in silence.
pub(super) const KNOWN_METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY PURGE ACL \
    BASELINE-CONTROL BIND CHECKIN CHECKOUT COPY LABEL LINK LOCK MERGE MKACTIVITY MKCALENDAR MKCOL \
    MKREDIRECTREF MKWORKSPACE MOVE ORDERPATCH PROPFIND PROPPATCH REBIND REPORT SEARCH UNBIND \
    UNCHECKOUT UNLINK UNLOCK UPDATE UPDATEREDIRECTREF VERSION-CONTROL";

pub(super) const PATHS: NonEmpty<Custom<String>> = NonEmpty(Custom {
    check: |text, place| Pattern::parse(text).map(drop).map_err(|fix| place.error(fix)),
    schema: || json!({ "type": "string", "pattern": "^/" }),
    ..TEXT
});
pub(super) const METHODS: NonEmpty<Custom<Method>> =
    NonEmpty(Custom { check: check_method, ..Custom::text(method) });
pub(super) const KEY: Custom<Key> = Custom::text(|field| field.text().map(Key::from));
pub(super) const RANGE: Custom<IpNet> = Custom::text(|field| field.parse(address::parse_range));
pub(super) const HEADER: Custom<HeaderName> = Custom::text(|field| field.parse(header_name));
pub(super) const ON_FAILURE: Keyword<OnFailure, 3> = Keyword([
    ("local", OnFailure::Local),
    ("open", OnFailure::Open),
    ("closed", OnFailure::Closed),
]);
pub(super) const LIMIT: Custom<Limit> = Custom {
    schema: || json!({ "type": ["string", "integer"], "examples": ["120/min", "5/15min", "1000/day", "5M/month", "1M/year", "100/lifetime", "100MB/day", "unlimited/month", "blocked", 10] }),
    ..Custom::text(|field| field.amount(str::parse))
};
/// A policy's own limit can also be `blocked`.
pub(super) const POLICY_LIMIT: Custom<Limit> = Custom {
    read: |field| match field.text() {
        Ok(text) if text.eq_ignore_ascii_case("blocked") => Ok(Limit::BLOCKED),
        _ => LIMIT.read(field),
    },
    ..LIMIT
};
pub(super) const PLANS: Custom<BTreeMap<String, Allowance>> =
    Custom { schema: allowances_schema, ..Custom::text(|field| allowances(field, Place::setting)) };
pub(super) const OVERRIDES: Custom<Overrides> = Custom {
    schema: allowances_schema,
    ..Custom::text(|field| allowances(field, Place::entry).map(Overrides))
};
pub(super) const PERCENT: Custom<u16> = Custom {
    read: percent,
    check: |percent, place| {
        place.require((1..=100).contains(percent), "write a percentage from 1 to 100, like 80")
    },
    schema: || json!({ "type": ["integer", "string"], "minimum": 1, "maximum": 100 }),
};
pub(super) const STATUSES: Custom<RangeInclusive<u16>> = Custom {
    read: statuses,
    check: |range, place| {
        let is_valid = !range.is_empty() && *range.start() >= 100 && *range.end() <= 599;
        place.require(is_valid, "a status is from 100 to 599, or a class like \"5xx\"")
    },
    schema: || json!({ "type": ["string", "integer"] }),
};
pub(super) const IDENTITIES: Custom<Vec<(String, Source)>> = Custom {
    schema: || {
        let source = json!({ "type": "string", "pattern": "^(extension|bearer|host|(header|cookie|query|path|jwt):.+)$" });
        json!({ "type": "object", "additionalProperties": source })
    },
    ..Custom::text(|field| Ok(field.map(Place::setting, source)?.into_iter().collect()))
};
pub(super) const DAYS_KEPT: Custom<Duration> = Custom {
    check: |span, place| {
        place.require(
            (1..=36_600).contains(&(span.as_secs() / 86_400)),
            "write a span from 1 day to 100 years",
        )
    },
    ..Custom::text(keep_usage)
};

/// A [`Case`] whose value is the setting `name`.
pub(super) struct CaseOf<K> {
    pub(super) name: &'static str,
    pub(super) example: &'static str,
    pub(super) value: K,
}

impl<T, K: Kind<T>> Kind<Case<T>> for CaseOf<K> {
    fn read(&self, field: &Field<'_>) -> Read<Case<T>> {
        field.allow_only(&["paths", "methods", "when", self.name])?;
        let mut case = Case::new(self.value.read(&field.need(self.name, self.example)?)?);
        case.paths = field.get("paths")?.map_or(Ok(Vec::new()), |paths| PATHS.read(&paths))?;
        case.methods =
            field.get("methods")?.map_or(Ok(Vec::new()), |methods| METHODS.read(&methods))?;
        case.when =
            field.get("when")?.map(|when| WHEN.read(&when)).transpose()?.unwrap_or_default();
        Ok(case)
    }

    fn check(&self, case: &Case<T>, place: &Place) -> Checked {
        PATHS.check(&case.paths, &place.setting("paths"))?;
        METHODS.check(&case.methods, &place.setting("methods"))?;
        self.value.check(&case.value, &place.setting(self.name))
    }

    fn schema(&self, _: Option<&Case<T>>) -> Value {
        let mut properties = Map::from_iter([(self.name.to_owned(), self.value.schema(None))]);
        for (name, mut schema, about) in [
            ("paths", PATHS.schema(None), "axum's patterns, such as `/users/{id}`."),
            ("methods", METHODS.schema(None), "Such as `POST`. `GET` covers `HEAD`."),
            ("when", WHEN.schema(None), "Conditions, as in a policy's `when`."),
        ] {
            schema["description"] = about.into();
            properties.insert(name.to_owned(), schema);
        }
        object(properties, &[self.name])
    }
}

fn check_method(method: &Method, place: &Place) -> Checked {
    let (method, known): (_, Vec<_>) = (method.as_str(), KNOWN_METHODS.split(' ').collect());
    if known.contains(&method) {
        return Ok(());
    }
    let fix = word::suggest(method, &known[..7]);
    Err(place.error(format_args!(
        "{} is not a method (for all, leave `methods` out); {fix}",
        quote(method)
    )))
}

fn allowances_schema() -> Value {
    let (limit, burst) = (
        (LIMIT.schema)(),
        json!({ "type": ["integer", "string"], "minimum": 1, "maximum": MAX_COUNT, "description": "The bucket's capacity." }),
    );
    let with_burst = object(
        Map::from_iter([("limit".into(), limit.clone()), ("burst".into(), burst)]),
        &["limit"],
    );
    json!({ "type": "object", "additionalProperties": { "anyOf": [limit, with_burst, { "type": "null" }] } })
}

fn header_name(text: &str) -> Result<HeaderName, &'static str> {
    text.parse().map_err(|_| "write one header's name, like \"x-api-key\"")
}

fn source(field: &Field<'_>) -> Read<Source> {
    field.parse(|text| {
        let (kind, name) = text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
        Ok(match (&*kind.trim().to_ascii_lowercase(), name) {
            ("extension", None) => Source::Extension,
            ("bearer", None) => Source::Bearer,
            ("host", None) => Source::Host,
            ("header", Some(name)) => Source::Header(header_name(name)?),
            ("cookie", Some(name)) => Source::Cookie(name.to_owned()),
            ("query", Some(name)) => Source::Query(name.to_owned()),
            ("path", Some(name)) => Source::Path(name.to_owned()),
            ("jwt", Some(claim)) => Source::Jwt(claim.to_owned()),
            _ => return Err("use one of: extension, bearer, host, header:NAME, cookie:NAME, query:NAME, path:PARAM, jwt:CLAIM"),
        })
    })
}

fn method(field: &Field<'_>) -> Read<Method> {
    field.parse(|text| {
        text.to_ascii_uppercase()
            .parse()
            .map_err(|_| "write one method, or a list like [\"GET\", \"POST\"]")
    })
}

/// An entry that is `null` leaves its callers with the policy's own limit.
fn allowances(
    field: &Field<'_>,
    step: fn(&Place, &str) -> Place,
) -> Read<BTreeMap<String, Allowance>> {
    let optional = |field: &Field<'_>| {
        (!matches!(field.node, Node::Empty)).then(|| allowance(field)).transpose()
    };
    let entries = field.map(step, optional)?.into_iter();
    Ok(entries.filter_map(|(name, allowance)| Some((name, allowance?))).collect())
}

fn allowance(field: &Field<'_>) -> Read<Allowance> {
    match field.node {
        Node::Table(entries) => {
            // TOML reads the unquoted 10.0.0.1 or a.example as tables inside tables.
            let known = |name: &str| word::same(name, "limit") || word::same(name, "burst");
            field.place.require(
                entries.iter().all(|(name, _)| known(name)),
                "expected a limit, \"unlimited\", \"blocked\" or { limit, burst }; a name with a dot needs quotes",
            )?;
            field.allow_only(&["limit", "burst"])?;
            let plain = LIMIT.read(&field.need("limit", "\"100/min\"")?)?;
            let Some(burst) = field.get("burst")? else { return Ok(plain.into()) };
            plain
                .with_burst(burst.amount(parse_count)?)
                .map(Allowance::from)
                .map_err(|error| burst.place.error(error))
        }
        _ => field.amount(str::parse),
    }
}

fn percent(field: &Field<'_>) -> Read<u16> {
    let fix = "write a whole percentage, like 80";
    match field.node {
        Node::Fraction => Err(field.place.error(fix)),
        _ => field.parse(|text| text.trim_end_matches('%').trim().parse().map_err(|_| fix)),
    }
}

fn statuses(field: &Field<'_>) -> Read<RangeInclusive<u16>> {
    field.parse(|text| {
        let range = match text.to_ascii_lowercase().strip_suffix("xx") {
            Some(class) => class
                .parse::<u8>()
                .map(|class| u16::from(class) * 100)
                .map(|first| first..=first + 99),
            None => text.parse().map(|status| status..=status),
        };
        range.map_err(|_| "write a status like 401, or a class like \"5xx\"")
    })
}

/// A month and a year are taken at their longest, so that nothing goes sooner than was meant.
fn keep_usage(field: &Field<'_>) -> Read<Duration> {
    const HOW: &str =
        "write a number of days, weeks, months or years, like \"400d\" or \"7 years\"";
    let text = field.text().map_err(|_| field.place.error(HOW))?.trim().to_ascii_lowercase();
    let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let days = match unit {
        "d" | "day" | "days" => 1,
        "w" | "week" | "weeks" => 7,
        "mo" | "month" | "months" => 31,
        "y" | "yr" | "yrs" | "year" | "years" => 366,
        _ => return Err(field.place.error(HOW)),
    };
    let count = parse_count(count.trim()).map_err(|_| field.place.error(HOW))?;
    Ok(Duration::from_secs(count.saturating_mul(days * 86_400)))
}
