//! The table of `[jwt]`, and its validation.

use std::path::PathBuf;

use http::Uri;
use serde_json::json;

use super::aspect::Breaks::When;
use super::aspect::FileAspect;
use super::error::{Checked, Place};
use super::key::Source;
use super::kind::{Custom, NonEmpty, Optional, TEXT};
use super::secret::{SECRET, Secret};
use super::settings::Settings;
use super::table::{Section, settings};
use crate::syntax::{address, word};

/// RFC 7518 asks for this much. Whoever has one token can try shorter secrets at leisure.
const SHORTEST_SECRET: usize = 32;
const ALGORITHMS: [&str; 12] = [
    "HS256", "HS384", "HS512", "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256",
    "ES384", "EdDSA",
];

settings! {
    /// How bearer tokens are verified, for identities whose source is [`Source::Jwt`]. It needs the `jwt` feature,
    /// and exactly one of a secret, a file and a URL.
    ///
    /// The token is taken from `Authorization` under any scheme, and a second token or word after it gets a 400. It
    /// needs `exp`; that and `nbf` have a minute's leeway. The claims of a token that fails are absent, so the
    /// limiter does not authenticate: the app still has to.
    ///
    /// Up to 65,536 verified tokens are cached. With a key set, after 100 bad signatures from one address in a
    /// second, its uncached tokens get a 429 for the rest of that second.
    ///
    /// Unless the app has chosen a backend for `jsonwebtoken` by then, the first token installs one that only
    /// verifies.
    ///
    /// ```
    /// use tower_quota::{Jwt, Policies, Source};
    ///
    /// let jwt = Jwt::default()
    ///     .jwks_url("https://login.example.com/.well-known/jwks.json")
    ///     .issuer("https://login.example.com/")
    ///     .audience("orders");
    /// let settings = Policies::builder().jwt(jwt).identity("user", Source::Jwt("sub".into()));
    /// ```
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    #[must_use]
    pub struct Jwt: FileAspect {
        /// The secret that signs the tokens, of at least 32 bytes. A file names the environment variable that holds
        /// it.
        secret as "secret_env": Option<Secret> = None,
            kind: Optional(LONG_SECRET),
            diff: (Tokens, When(|old, new| old.secret != new.secret)),
            builder: [secret(secret: impl Into<Vec<u8>>) = Some(Secret::new(secret))];

        /// A file with a JSON Web Key Set of RSA, P-256, P-384 or Ed25519 keys. It is read again every ten seconds
        /// while tokens arrive.
        jwks_file: Option<PathBuf> = None,
            kind: Optional(Custom::text(|field| field.path())),
            diff: (Tokens, When(|old, new| old.jwks_file != new.jwks_file)),
            builder: [jwks_file(path: impl Into<PathBuf>) = Some(path.into())];

        /// The URL of such a key set. Only a private host can have `http://`, and no redirect is followed.
        ///
        /// While tokens arrive it is fetched again every five minutes, and for an unknown key or a wrong signature,
        /// but at most every ten seconds. A request whose key is unknown waits up to two seconds for that. If a
        /// fetch fails, the old keys stay.
        jwks_url: Option<String> = None,
            kind: Optional(URL),
            diff: (Tokens, When(|old, new| old.jwks_url != new.jwks_url)),
            builder: [jwks_url(url: impl Into<String>) = Some(url.into())];

        /// A token's `iss` has to be one of these. A key set needs it.
        issuer: Vec<String> = Vec::new(),
            kind: NonEmpty(CLAIMED),
            diff: (Tokens, When(|old, new| takes_fewer(&old.issuer, &new.issuer))),
            builder: [issuer(issuer: impl Into<String>) += issuer.into()];

        /// A token's `aud` has to include one of these. A key set needs it.
        audience: Vec<String> = Vec::new(),
            kind: NonEmpty(CLAIMED),
            diff: (Tokens, When(|old, new| takes_fewer(&old.audience, &new.audience))),
            builder: [audience(audience: impl Into<String>) += audience.into()];

        /// The only algorithm that is accepted, such as `PS256`. By default each key has its own: the one that it
        /// names, or else `HS256` for a secret, `RS256` for an RSA key, and that of its curve for any other. The
        /// token never chooses.
        algorithm: Option<String> = None,
            kind: Optional(ALGORITHM),
            diff: (Tokens, When(|old, new| old.algorithm != new.algorithm)),
            builder: [algorithm(name: impl Into<String>) = Some(name.into())];
    }
}

impl Default for Jwt {
    fn default() -> Self {
        Self::defaults()
    }
}

const LONG_SECRET: Custom<Secret> = Custom {
    check: |secret, place| {
        place.require(
            secret.bytes.len() >= SHORTEST_SECRET,
            "the secret has under 32 bytes, so whoever has a token could find it; use a longer one",
        )
    },
    ..SECRET
};

const CLAIMED: Custom<String> = Custom {
    check: |text, place| place.require(!text.is_empty(), "write the value that tokens have"),
    ..TEXT
};

const ALGORITHM: Custom<String> = Custom {
    read: |field| field.keyword(&ALGORITHMS.map(|name| (name, name))).map(str::to_owned),
    check: |name, place| {
        place.require(ALGORITHMS.contains(&&**name), word::suggest(name, &ALGORITHMS))
    },
    schema: || json!({ "enum": ALGORITHMS }),
};

const URL: Custom<String> = Custom { check: |url, place| check_url(url, place), ..TEXT };

/// Whoever can change the keys on their way can forge any identity.
fn check_url(url: &str, place: &Place) -> Checked {
    let uri = url.parse::<Uri>().unwrap_or_default();
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
    place.require(
        matches!(uri.scheme_str(), Some("http" | "https"))
            && !host.is_empty()
            && uri.authority().is_some_and(|authority| !authority.as_str().contains('@')),
        "write a URL with no user, like \"https://login.example.com/.well-known/jwks.json\"",
    )?;
    let is_private = match host.parse() {
        Ok(address) => address::is_private(address),
        Err(_) => {
            host.rsplit_once('.').is_none_or(|(_, top)| ["local", "internal", "svc"].contains(&top))
        }
    };
    place.require(
        is_private || uri.scheme_str() == Some("https"),
        "keys that cross the internet need https://; http:// is only for a private address or name",
    )
}

fn takes_fewer(old: &[String], new: &[String]) -> bool {
    !new.is_empty() && (old.is_empty() || old.iter().any(|one| !new.contains(one)))
}

pub(super) fn check_jwt(settings: &Settings) -> Checked {
    let place = Place::top("jwt");
    let reader = settings.identities.iter().find(|(_, source)| matches!(source, Source::Jwt(_)));
    let jwt = match (&settings.jwt, reader) {
        (Some(jwt), Some(_)) => jwt,
        (None, None) => return Ok(()),
        (Some(_), None) => {
            return Err(place.error(
                "no identity reads a claim; add one under [identity], like user = \"jwt:sub\"",
            ));
        }
        (None, Some((name, _))) => {
            return Err(Place::top("identity").setting(name).error(
                "a claim counts only once its token is verified; add [jwt], with `secret_env`, `jwks_file` or `jwks_url`",
            ));
        }
    };
    place.require(cfg!(feature = "jwt"), "this needs the `jwt` feature of tower-quota")?;
    let given = [jwt.secret.is_some(), jwt.jwks_file.is_some(), jwt.jwks_url.is_some()];
    place.require(
        given.iter().filter(|&&is_given| is_given).count() == 1,
        "set exactly one of `secret_env`, `jwks_file` and `jwks_url`",
    )?;
    place.require(
        jwt.secret.is_some() || !(jwt.issuer.is_empty() || jwt.audience.is_empty()),
        "a key set needs `issuer` and `audience`, since its keys may also sign tokens for other services",
    )?;
    place.setting("algorithm").require(
        jwt.algorithm.as_ref().is_none_or(|name| name.starts_with("HS") == jwt.secret.is_some()),
        "HS256, HS384 and HS512 go with `secret_env`, and the others with a key set",
    )
}
