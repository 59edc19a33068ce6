//! `explain`: which policies apply to one request, and why the others do not.

mod responses;

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::SystemTime;

use axum::extract::OriginalUri;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, Method, Request, Uri};
use tower_quota::store::KeyPart;
use tower_quota::{
    Algorithm, CountBytes, Explanation, Identity, Key, ManualClock, Mode, Policy, Settings, Skip,
    Source,
};
use tower_quota_describe::words;

use crate::text::{list, pair, printable};
use crate::{Error, Output, load};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file: .toml, .json or .yaml
    file: PathBuf,
    /// Such as GET
    #[arg(value_parser = |text: &str| text.to_ascii_uppercase().parse::<Method>())]
    method: Method,
    /// Such as '/orders/7?page=2', or a whole URL
    #[arg(value_parser = target)]
    path: Uri,
    /// A request header
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The address of the peer, which may be a proxy
    #[arg(long, default_value = "192.0.2.1", value_name = "ADDR")]
    ip: IpAddr,
    /// A value of the app's `Identity` extension, or of a claim in place of a token
    #[arg(long = "identity", value_name = "NAME=VALUE", value_parser = pair)]
    identities: Vec<(String, String)>,
    /// Match the path as `serve` does, in every form that other routers serve
    #[arg(long)]
    serve: bool,
}

fn target(text: &str) -> Result<Uri, &'static str> {
    text.parse()
        .ok()
        .filter(|uri: &Uri| uri.path().starts_with('/'))
        .ok_or("write a path that starts with \"/\", percent-encoded")
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parse = |(name, value): (&str, &str)| {
        Some((name.trim().parse().ok()?, HeaderValue::from_bytes(value.trim().as_bytes()).ok()?))
    };
    text.split_once(':').and_then(parse).ok_or("write it like 'x-api-key: abc'")
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let written = load::with_secrets(&arguments.file)?;
    let token = token(arguments, &written)?;
    let (settings, clock) = match token {
        // A token is valid only for a while.
        Some(_) => (written, ManualClock::at(SystemTime::now())),
        None => (load::with_stated_claims(written), ManualClock::new()),
    };
    let mut request = request(arguments, &settings)?;
    let limiter = load::in_memory(settings.clone())?.clock(clock.clone()).build();
    let mut text = String::new();
    let counts_uploads = settings
        .policies
        .iter()
        .any(|policy| policy.count_bytes.is_some_and(CountBytes::has_request));
    if counts_uploads && request.headers_mut().remove(TRANSFER_ENCODING).is_some() {
        request.headers_mut().insert(CONTENT_LENGTH, 1.into());
        writeln!(
            text,
            "The body has no length, so its first byte is charged now, and the rest as it arrives.\n"
        )?;
    }
    if let Some(token) = token {
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        match runtime.block_on(limiter.verify_token(token)) {
            Ok(()) if request.headers().get_all(AUTHORIZATION).iter().count() > 1 => {
                writeln!(text, "The first token is valid. A second that differs gets a 400.\n")?
            }
            Ok(()) => writeln!(text, "The token is valid.\n")?,
            Err(cause) => writeln!(text, "The token's claims are absent, because {cause}.\n")?,
        }
    }
    let mut shedding_reason = None;
    for (policy, explanation) in settings.policies.iter().zip(limiter.explain(&request)) {
        if policy.is_adaptive() && policy.mode == Mode::Enforce && explanation.is_ok() {
            shedding_reason.get_or_insert_with(|| policy.effective_reason());
        }
        let verdict = match explanation {
            Ok(explanation) => applies(policy, &settings, &explanation),
            Err(skip) => skipped(policy, &skip),
        };
        writeln!(text, "{}: {verdict}", policy.name)?;
    }
    for variable in load::secrets(&settings).filter(|variable| std::env::var_os(variable).is_none())
    {
        writeln!(
            text,
            "{variable} is not set here, so the request is taken not to have that secret."
        )?;
    }
    text += &responses::describe(&limiter, &request, &clock);
    if let Some(reason) = shedding_reason {
        writeln!(
            text,
            "\nWhile the service is overloaded it may get 503, with the reason {reason} and a Retry-After of up to 3 s."
        )?;
    }
    Ok(text.into())
}

/// The request's bearer token, if the file verifies tokens.
fn token<'a>(arguments: &'a Arguments, settings: &Settings) -> Result<Option<&'a str>, Error> {
    let bearer = |(name, value): &'a (HeaderName, HeaderValue)| {
        let (scheme, token) = value.to_str().ok()?.split_once(' ')?;
        (name == AUTHORIZATION && scheme.eq_ignore_ascii_case("bearer")).then(|| token.trim())
    };
    let (Some(_), Some(token)) = (&settings.jwt, arguments.headers.iter().find_map(bearer)) else {
        return Ok(None);
    };
    match load::token_secret(settings) {
        Some(name) if std::env::var(name).is_err() => Err(format!(
            "set {name} to have the token verified, or give its claims with --identity in its place"
        )
        .into()),
        _ => Ok(Some(token)),
    }
}

fn request(arguments: &Arguments, settings: &Settings) -> Result<Request<()>, Error> {
    let mut identity = Identity::new();
    for (name, value) in &arguments.identities {
        if settings.source(name) != Some(&Source::Extension) {
            return Err(format!("the file has no `extension` identity {name:?}; give other identities with -H or in the path").into());
        }
        identity = identity.with(name.clone(), value);
    }
    let head = Request::builder().method(&arguments.method).uri(&arguments.path);
    // `OriginalUri` makes it a request inside an axum router.
    let mut request = head
        .extension(SocketAddr::new(arguments.ip, 0))
        .extension(OriginalUri(arguments.path.clone()))
        .extension(identity)
        .body(())?;
    request.headers_mut().extend(arguments.headers.iter().cloned());
    if arguments.serve {
        request
            .extensions_mut()
            .insert(tower_quota::PublicPath::new(arguments.path.path()).for_any_router());
    }
    Ok(request)
}

fn applies(policy: &Policy, settings: &Settings, explanation: &Explanation) -> String {
    let value = |(name, part): (&Key, &KeyPart<'_>)| match (name, part) {
        (Key::Ip, KeyPart::Address(address)) => format!("ip {}", words::address(policy, *address)),
        (_, KeyPart::Address(address)) => {
            format!(
                "ip {} in place of the absent {}",
                words::address(policy, *address),
                name.name()
            )
        }
        (Key::Route, _) if policy.paths.is_empty() => {
            "the router's pattern for this path".to_owned()
        }
        (_, KeyPart::Value(value)) => {
            format!("{} \"{}\"", name.name(), printable(&String::from_utf8_lossy(value)))
        }
    };
    let key = list(
        policy.key.iter().filter(|part| **part != Key::Global).zip(&explanation.key).map(value),
        "and",
    );
    let terms = match policy.effective_algorithm() {
        algorithm if algorithm == Algorithm::Adaptive || !policy.priorities.is_empty() => {
            format!("this request's priority is {}", explanation.priority.name())
        }
        _ if policy.count_bytes.is_some_and(CountBytes::has_response) => format!(
            "this request costs {} and its response",
            words::quantity(policy, explanation.cost)
        ),
        _ => format!("this request costs {}", words::quantity(policy, explanation.cost)),
    };
    let zone = policy
        .timezone
        .as_ref()
        .map(|zone| format!(", in the time zone {zone}"))
        .unwrap_or_default();
    let notes: String = words::bookkeeping(policy, settings)
        .iter()
        .map(|sentence| format!("\n  {sentence}"))
        .collect();
    let lease = if policy.lease { ", from a leased share while the key is busy" } else { "" };
    format!(
        "applies{}\n  keyed by {}\n  {}{zone}; {terms}{lease}{notes}",
        shadow_note(policy),
        if key.is_empty() { "nothing: all callers share it" } else { &key },
        words::amount(policy, &explanation.limit),
    )
}

fn shadow_note(policy: &Policy) -> &'static str {
    if policy.mode == Mode::Shadow { ", in shadow mode" } else { "" }
}

fn skipped(policy: &Policy, skip: &Skip) -> String {
    let why = match skip {
        Skip::Path => format!("the path is not {}", printable(&list(&policy.paths, "or"))),
        Skip::Method => format!("the method is not {}", list(&policy.methods, "or")),
        Skip::Condition(index) => match policy.when.alternatives() {
            [only] => format!("it holds only where {}", words::condition(&only[*index], printable)),
            _ => format!("it holds only{}", words::provided(&policy.when, printable)),
        },
        Skip::Exempt => "an exemption covers the request".to_owned(),
        Skip::Missing => "an identity of its key is absent, and `missing` is \"skip\"".to_owned(),
        Skip::Off => "it is off".to_owned(),
        Skip::Unlimited => "this caller's plan or override is unlimited".to_owned(),
        Skip::Blocked if policy.limit.is_blocked() => {
            return format!("applies{}: it blocks the request", shadow_note(policy));
        }
        Skip::Blocked => return "applies: this caller's plan or override is blocked".to_owned(),
        Skip::Fault(tower_quota::Fault::NoIdentity(name)) => {
            return format!(
                "cannot be applied: the app has set no {name}; give one with --identity {name}=VALUE"
            );
        }
        Skip::Fault(fault) => return format!("cannot be applied: {fault}"),
        _ => "only a handler's own check spends it".to_owned(),
    };
    format!("does not apply: {why}")
}
