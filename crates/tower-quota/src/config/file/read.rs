//! From the tree to [`Settings`]. What concerns more than one value is left to validation.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use http::{HeaderName, Method};
use ipnet::IpNet;
use tower_quota_core::{Algorithm, Limit, Priority};
use tower_quota_wire::Dialect;

use super::field::{Field, Read};
use super::node::Node;
use super::store::{self, Surroundings};
use crate::config::{
    Allowance, Case, ClientIp, Condition, Exemption, Key, MAX_POLICIES, Missing, Mode, Place,
    Policy, Settings, Source,
};
use crate::syntax::{address, word};

const TOP: &[&str] =
    &["policy", "exempt", "identity", "client_ip", "store", "headers", "problem_type", "$schema"];
const POLICY: &[&str] = &[
    "name",
    "limit",
    "key",
    "ipv4_prefix",
    "ipv6_prefix",
    "algorithm",
    "burst",
    "max_wait",
    "max_queue",
    "paths",
    "methods",
    "when",
    "missing",
    "cost",
    "unit",
    "costs",
    "priorities",
    "plans",
    "overrides",
    "count_statuses",
    "block_for",
    "timezone",
    "meter",
    "label",
    "thresholds",
    "lease",
    "mode",
    "advertise",
    "local",
    "on_failure",
    "reason",
    "title",
    "detail",
];

pub(super) fn settings(tree: &Node, surroundings: Surroundings<'_>) -> Read<Settings> {
    let top = Field { node: tree, place: Place::default() }.table(TOP)?;
    let mut settings = Settings::default();
    top.set("problem_type", &mut settings.problem_type, Field::string)?;
    top.set("headers", &mut settings.headers, |field| {
        field.list(|field| field.keyword(&Dialect::ALL.map(|dialect| (dialect.name(), dialect))))
    })?;
    top.set("client_ip", &mut settings.client_ip, client_ip)?;
    top.set("identity", &mut settings.identities, |field| {
        Ok(field.map(Place::setting, source)?.into_iter().collect())
    })?;
    top.get("store", |field| store::read(field, surroundings, &mut settings))?;
    top.set("exempt", &mut settings.exemptions, |field| field.list(exemption))?;
    top.set("policy", &mut settings.policies, |field| match field.node {
        Node::List(items) if items.len() > MAX_POLICIES => {
            Err(field.place.error("there are more than 1,000 policies"))
        }
        _ => field.list(policy),
    })?;
    Ok(settings)
}

fn client_ip(field: &Field<'_>) -> Read<ClientIp> {
    let table = field.table(&["trusted_proxies", "hops", "header", "ipv6_prefix"])?;
    let mut client_ip = ClientIp {
        hops: table.get("hops", Field::count)?,
        header: table.get("header", |field| field.parse(header_name))?,
        ..ClientIp::default()
    };
    table.set("trusted_proxies", &mut client_ip.trusted_proxies, |field| field.list(range))?;
    table.set("ipv6_prefix", &mut client_ip.ipv6_prefix, Field::count)?;
    Ok(client_ip)
}

fn header_name(text: &str) -> Result<HeaderName, &'static str> {
    text.parse().map_err(|_| "write one header's name, like \"x-api-key\"")
}

fn range(field: &Field<'_>) -> Read<IpNet> {
    field.parse(address::parse_range)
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
            _ => return Err("use one of: extension, bearer, host, header:NAME, cookie:NAME, query:NAME, path:PARAM"),
        })
    })
}

fn exemption(field: &Field<'_>) -> Read<Exemption> {
    let table = field.table(&["paths", "methods", "ips", "policies"])?;
    Ok(Exemption {
        paths: table.filter("paths", Field::string)?,
        methods: table.filter("methods", method)?,
        ips: table.filter("ips", range)?,
        policies: table.filter("policies", Field::string)?,
    })
}

fn method(field: &Field<'_>) -> Read<Method> {
    field.parse(|text| {
        text.to_ascii_uppercase()
            .parse()
            .map_err(|_| "write one method, or a list like [\"GET\", \"POST\"]")
    })
}

fn policy(field: &Field<'_>) -> Read<Policy> {
    // The name is found first, so that every error in the policy can give it.
    let place = match field.entries()?.iter().find(|(setting, _)| word::same(setting, "name")) {
        Some((_, Node::Text(name))) => field.place.clone().in_policy(name),
        _ => field.place.clone(),
    };
    let table = Field { node: field.node, place }.table(POLICY)?;
    let name = table.need("name", "\"per-ip\"", Field::string)?;
    let algorithm = table
        .get("algorithm", |field| field.keyword(&Algorithm::ALL.map(|one| (one.name(), one))))?;
    let mut policy = match algorithm {
        Some(Algorithm::Adaptive) => {
            Policy::new(name, table.get("limit", limit)?.unwrap_or(Limit::ANY_AT_ONCE))
        }
        _ => Policy::new(name, table.need("limit", "\"100/min\"", limit)?),
    };
    policy.algorithm = algorithm;

    table.set("key", &mut policy.key, |field| field.list(|part| part.text().map(Key::from)))?;
    policy.ipv4_prefix = table.get("ipv4_prefix", Field::count)?;
    policy.ipv6_prefix = table.get("ipv6_prefix", Field::count)?;
    policy.max_queue = table.get("max_queue", Field::count)?;
    policy.burst = table.get("burst", Field::count)?;
    policy.max_wait = table.get("max_wait", Field::duration)?;
    policy.paths = table.filter("paths", Field::string)?;
    policy.methods = table.filter("methods", method)?;
    table.set("when", &mut policy.when, when)?;
    policy.missing = table.get("missing", |field| {
        field.keyword(&[("ip", Missing::Ip), ("skip", Missing::Skip), ("reject", Missing::Reject)])
    })?;
    policy.cost = table.get("cost", Field::count)?;
    policy.unit = table.get("unit", Field::string)?;
    table.set("costs", &mut policy.costs, |field| {
        field.list(|field| case(field, "cost", "5", Field::count))
    })?;
    table.set("priorities", &mut policy.priorities, |field| {
        field.list(|field| case(field, "priority", "\"critical\"", priority))
    })?;
    table.set("plans", &mut policy.plans, |field| allowances(field, Place::setting))?;
    table.set("overrides", &mut policy.overrides.0, |field| allowances(field, Place::entry))?;
    policy.count_statuses = table.filter("count_statuses", statuses)?;
    policy.block_for = table.get("block_for", Field::duration)?;
    policy.timezone = table.get("timezone", |field| field.parse(str::parse))?;
    table.set("meter", &mut policy.meter, Field::flag)?;
    policy.label = table.filter("label", |part| part.text().map(Key::from))?;
    policy.thresholds = table.filter("thresholds", percent)?;
    table.set("lease", &mut policy.lease, Field::flag)?;
    table.set("mode", &mut policy.mode, |field| {
        field.keyword(&[("enforce", Mode::Enforce), ("shadow", Mode::Shadow)])
    })?;
    table.set("advertise", &mut policy.advertise, Field::flag)?;
    table.set("local", &mut policy.local, Field::flag)?;
    policy.on_failure = table.get("on_failure", store::on_failure)?;
    policy.reason = table.get("reason", Field::string)?;
    policy.title = table.get("title", Field::string)?;
    policy.detail = table.get("detail", Field::string)?;
    Ok(policy)
}

fn limit(field: &Field<'_>) -> Read<Limit> {
    field.parse(str::parse)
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
            let table = field.table(&["limit", "burst"])?;
            let plain = table.need("limit", "\"100/min\"", limit)?;
            let with_burst = |field: &Field<'_>| {
                plain.with_burst(field.count()?).map_err(|error| field.place.error(error))
            };
            Ok(table.get("burst", with_burst)?.unwrap_or(plain).into())
        }
        _ => field.parse(str::parse),
    }
}

fn condition(field: &Field<'_>) -> Read<Condition> {
    match field.node {
        Node::Flag(true) => Ok(Condition::Present),
        Node::Flag(false) => Ok(Condition::Absent),
        _ => field.filter(Field::string).map(Condition::OneOf),
    }
}

fn when(field: &Field<'_>) -> Read<Vec<(String, Condition)>> {
    let optional = |field: &Field<'_>| {
        (!matches!(field.node, Node::Empty)).then(|| condition(field)).transpose()
    };
    let conditions = field.map(Place::setting, optional)?.into_iter();
    Ok(conditions.filter_map(|(name, condition)| Some((name, condition?))).collect())
}

/// An entry whose value is the setting `name`.
fn case<'a, T>(
    field: &Field<'a>,
    name: &str,
    example: &str,
    value: impl FnOnce(&Field<'a>) -> Read<T>,
) -> Read<Case<T>> {
    let table = field.table(&["paths", "methods", "when", name])?;
    let mut case = Case::new(table.need(name, example, value)?);
    (case.paths, case.methods) =
        (table.filter("paths", Field::string)?, table.filter("methods", method)?);
    table.set("when", &mut case.when, when)?;
    Ok(case)
}

fn priority(field: &Field<'_>) -> Read<Priority> {
    field.keyword(&Priority::ALL.map(|priority| (priority.name(), priority)))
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
