//! The table of a policy file's top level.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use tower_quota_core::{DEFAULT_MAX_KEYS, OnFailure};
use tower_quota_wire::{Dialect, QUOTA_EXCEEDED};

use super::aspect::Breaks::{IfTighter, Never};
use super::aspect::FileAspect;
use super::definition::Policy;
use super::file::field::{Field, Read};
use super::file::node::Node;
use super::jwt::Jwt;
use super::key::Source;
use super::kind::{Count, Custom, Keyword, Kind, List, Nested, Optional, TEXT};
use super::redis::{self, RedisConfig};
use super::requests::{CLIENT_IP, ClientIp, Exemption};
use super::table::{self, Section, settings};
use super::values::{DAYS_KEPT, IDENTITIES, ON_FAILURE};
use crate::syntax::word;

const MAX_POLICIES: usize = 1000;
const TOO_MANY: &str = "there are more than 1,000 policies";

settings! {
    /// Everything in a policy file, not yet validated: the builder of [`Policies`](crate::Policies).
    ///
    /// ```
    /// use tower_quota::{Limit, Policies, Policy, Source};
    ///
    /// let policies = Policies::builder()
    ///     .identity("tenant", Source::Extension)
    ///     .policy(Policy::new("per-ip", Limit::per_minute(300)?).burst(50))
    ///     .policy(Policy::new("per-tenant", Limit::per_day(100_000)?).key(["tenant"]))
    ///     .build()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[derive(Clone, Debug, PartialEq)]
    #[non_exhaustive]
    #[must_use]
    pub struct Settings: FileAspect {
        /// The policies, up to 1,000. Every one that matches a request applies to it. All admit it, or none is
        /// charged.
        policies as "policy": Vec<Policy> = Vec::new(),
            kind: POLICIES,
            diff: (Policies, IfTighter),
            builder: [policy(policy: Policy) += policy];

        /// Requests that skip policies.
        exemptions as "exempt": Vec<Exemption> = Vec::new(),
            kind: List(Nested),
            diff: (Exemptions, IfTighter),
            builder: [exempt(exemption: Exemption) += exemption];

        /// The source of each name that keys and conditions use. The name `plan` selects from `plans`.
        identities as "identity": Vec<(String, Source)> = Vec::new(),
            kind: IDENTITIES,
            diff: (Identities, IfTighter),
            builder: [identity(name: impl Into<String>, source: Source) += (name.into(), source)];

        /// How bearer tokens are verified, for identities that are read from their claims.
        jwt: Option<Jwt> = None,
            kind: Optional(Nested),
            diff: (Tokens, Never),
            builder: [jwt(jwt: Jwt) = Some(jwt)];

        /// How the client's address is found; it is the peer's by default.
        client_ip: ClientIp = ClientIp::default(),
            kind: CLIENT_IP,
            diff: (Proxies, Never),
            builder: [client_ip(client_ip: ClientIp) = client_ip];

        /// The keys kept in memory for each policy, apart from lifetimes; a million by default. Past it, the
        /// lightest callers' spending is forgotten.
        max_keys as "store.max_keys": usize = DEFAULT_MAX_KEYS,
            kind: Count(1, 100_000_000, "write a number from 1 to 100,000,000"),
            diff: (MaxKeys, Never),
            builder: [max_keys(max_keys: usize) = max_keys];

        /// How long the ledger keeps a day's usage, such as `7 years`; 400 days by default, and never less than two
        /// of a policy's periods. Lowering it removes older usage for good.
        keep_usage as "store.keep_usage": Duration = Duration::from_secs(400 * 86_400),
            kind: DAYS_KEPT,
            default: "400d",
            diff: (Policies, Never),
            builder: [keep_usage(keep_usage: Duration) = keep_usage];

        /// The file in which spending and blocks are saved, so that a restart keeps them. With Redis, it is for
        /// `local` policies. `file = false` accepts that a restart forgets them.
        ///
        /// [`build`](Self::build) opens it, or creates it.
        file as "store.file": StoreFile = StoreFile::Unset,
            kind: STORE_FILE,
            diff: (Store, Never),
            builder: [#[cfg(feature = "file")] file(path: impl Into<PathBuf>) = StoreFile::Path(path.into())];

        /// Keeps spending in Redis, shared with every process that has the same settings. It is in
        /// memory by default.
        redis as "store.redis": Option<RedisConfig> = None,
            kind: Optional(REDIS),
            diff: (Store, Never),
            builder: [#[cfg(feature = "redis")] redis(redis: RedisConfig) = Some(redis)];

        /// What decides while Redis is down. By default this process carries on from what it last saw (`local`);
        /// `open` admits, and `closed` answers 503.
        on_failure as "store.redis.on_failure": OnFailure = OnFailure::Local,
            kind: ON_FAILURE,
            diff: (Policies, IfTighter),
            builder: [on_failure(on_failure: OnFailure) = on_failure];

        /// The dialects of the response headers: at most one draft, 11 by default, and `x-ratelimit` if you like.
        /// With none, clients cannot pace themselves.
        headers: Vec<Dialect> = vec![Dialect::Draft11],
            kind: List(Keyword(Dialect::ALL.map(|one| (one.name(), one)))),
            default: "draft-11",
            diff: (Dialects, Never),
            builder: [headers(dialects: impl IntoIterator<Item = Dialect>) = dialects.into_iter().collect()];

        /// The `type` of a 429's body; IANA's `quota-exceeded` by default.
        problem_type: String = QUOTA_EXCEEDED.to_owned(),
            kind: URI,
            diff: (ProblemType, Never),
            builder: [problem_type(uri: impl Into<String>) = uri.into()];
    }
}

/// Each policy is checked later, with the rest of the file at hand.
const POLICIES: Custom<Vec<Policy>> = Custom {
    read: |field| match field.node {
        Node::List(items) if items.len() > MAX_POLICIES => Err(field.place.error(TOO_MANY)),
        _ => field.list(Policy::read),
    },
    check: |policies, place| place.require(policies.len() <= MAX_POLICIES, TOO_MANY),
    schema: || {
        List(Custom { schema: || json!({ "$ref": "#/definitions/policy" }), ..TEXT }).schema(None)
    },
};

const STORE_FILE: Custom<StoreFile> = Custom {
    schema: || json!({ "anyOf": [{ "type": "string" }, { "const": false }] }),
    ..Custom::text(StoreFile::read)
};

const REDIS: Custom<RedisConfig> = Custom {
    schema: redis::schema,
    ..Custom::text(|field| redis::read(field, &table::names::<Settings>("store.redis.")))
};

const URI: Custom<String> = Custom {
    check: |uri, place| {
        place.require(
            !uri.is_empty() && !uri.contains(|c: char| c.is_whitespace() || c.is_control()),
            "this is not a URI; write one like \"https://api.example.com/problems/rate-limit\"",
        )
    },
    ..TEXT
};

impl Default for Settings {
    fn default() -> Self {
        Self::defaults()
    }
}

impl Settings {
    /// Accepts that a restart forgets what is in memory, or says that a store is given in code.
    /// A period of more than a day is an error unless you call this, or set a file or Redis.
    pub fn no_file(self) -> Self {
        Self { file: StoreFile::Off, ..self }
    }

    /// Promises that the limiter will be [given a store](crate::LimiterBuilder::store) that outlasts a restart, as
    /// a lifetime limit needs. There is then no store file.
    pub fn store_in_code(self) -> Self {
        Self { file: StoreFile::InCode, ..self }
    }

    /// The source of the identity `name`, if it is declared.
    pub fn source(&self, name: &str) -> Option<&Source> {
        self.identities.iter().find(|(known, _)| word::same(known, name)).map(|(_, source)| source)
    }

    /// The policy with this name, in any letter case.
    pub fn find(&self, name: &str) -> Option<&Policy> {
        self.policies.iter().find(|policy| policy.name.eq_ignore_ascii_case(name))
    }

    /// The JSON Schema of a policy file, for editors. It describes the usual spelling; the loader takes more.
    pub fn schema() -> serde_json::Value {
        let mut schema = table::schema::<Self>(&["policy"]);
        schema["properties"]["$schema"] = table::or_null(TEXT.schema(None));
        schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
        schema["title"] = "tower-quota policy file".into();
        schema["definitions"] = json!({ "policy": Policy::schema() });
        schema
    }
}

/// The setting `store.file`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreFile {
    /// No choice has been made.
    Unset,
    /// `file = false`.
    Off,
    /// There is none, and [the app gives a store](Settings::store_in_code) that outlasts a restart.
    InCode,
    /// Where the file is.
    Path(PathBuf),
}

impl StoreFile {
    /// The path, if there is one.
    pub fn path(&self) -> Option<&PathBuf> {
        if let Self::Path(path) = self { Some(path) } else { None }
    }

    fn read(field: &Field<'_>) -> Read<Self> {
        match (field.flag(), field.node) {
            (Ok(false), _) => Ok(Self::Off),
            (Err(_), Node::Text(text))
                if !["off", "none", ":memory:"].contains(&&*text.to_lowercase()) =>
            {
                field.path().map(Self::Path)
            }
            _ => Err(field.place.error("write a path like \"quota.db\", or false for none")),
        }
    }
}
