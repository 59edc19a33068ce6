//! From a token to its claims, at a bounded cost.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use base64::engine::general_purpose::{GeneralPurpose, NO_PAD, URL_SAFE_NO_PAD};
use base64::{Engine, alphabet};
use jsonwebtoken::errors::{Error, ErrorKind};
use serde_json::Value;
use siphasher::sip128::SipHasher13;
use tower_quota_core::{Clock, Micros, Now};

use super::cache::Cache;
use super::failures::Failures;
use super::key_set::KeySet;
use super::keys::{KeptKeys, Keys};
use super::{Checked, Claims, TokenError, provider};
use crate::config::{Settings, Source};

const MAX_TOKEN_BYTES: usize = 16 * 1024;
/// A token that names no key is tried with this many.
const MAX_TRIES: usize = 4;
/// How far the issuer's clock may be from ours, in seconds.
const LEEWAY: f64 = 60.0;

pub(crate) struct Verifier {
    keys: Arc<Keys>,
    wanted: Vec<Arc<str>>,
    hasher: SipHasher13,
    /// Each result has the generation of the keys that gave it. There are two caches, so that bad tokens cannot push
    /// out good ones.
    signed: Cache<(u64, Signed)>,
    failed: Cache<(u64, TokenError)>,
    failures: Failures,
    /// A bit for each kind of failure that has been logged.
    logged: AtomicU32,
    clock: Arc<dyn Clock>,
}

/// A token that is valid from one time to another, in Unix seconds.
#[derive(Clone)]
struct Signed {
    claims: Arc<Claims>,
    from: f64,
    until: f64,
}

impl Verifier {
    pub(crate) fn open(
        settings: &Settings,
        kept: &KeptKeys,
        clock: &Arc<dyn Clock>,
    ) -> Option<Self> {
        let keys = kept.open(settings.jwt.as_ref()?, clock);
        let claim = |(_, source): &(_, Source)| match source {
            Source::Jwt(claim) => Some(Arc::from(&**claim)),
            _ => None,
        };
        let mut wanted: Vec<_> = settings.identities.iter().filter_map(claim).collect();
        wanted.sort();
        wanted.dedup();
        let random = RandomState::new();
        Some(Self {
            keys,
            wanted,
            hasher: SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1)),
            signed: Cache::new(65_536),
            failed: Cache::new(4_096),
            failures: Failures::default(),
            logged: 0.into(),
            clock: Arc::clone(clock),
        })
    }

    /// `sender` gives the address against which a bad signature counts.
    pub(crate) fn check(&self, token: &[u8], sender: &dyn Fn() -> Option<IpAddr>) -> Checked {
        let now = self.clock.now();
        self.keys.refresh_if_stale(now.monotonic);
        let checked = self.find(token, sender, now);
        if let Checked::Failed(error) = checked {
            let bit = 1 << error as u32;
            if self.logged.load(Relaxed) & bit == 0 && self.logged.fetch_or(bit, Relaxed) & bit == 0
            {
                tracing::info!(target: "tower_quota", cause = %error, "a bearer token has failed, so its claims are absent");
            }
        }
        checked
    }

    fn find(&self, token: &[u8], sender: &dyn Fn() -> Option<IpAddr>, now: Now) -> Checked {
        let (keys, hash) = (self.keys.current.load(), self.hasher.hash(token).as_u128());
        if let Some((_, signed)) = self.signed.get(hash).filter(|known| known.0 == keys.generation)
        {
            return signed.at(now.utc);
        }
        if let Some((_, error)) = self.failed.get(hash).filter(|known| known.0 == keys.generation) {
            return Checked::Failed(error);
        }
        match usual_spelling(token) {
            None => return Checked::Failed(TokenError::Malformed),
            Some(usual) if usual != token => return self.find(&usual, sender, now),
            Some(_) => {}
        }
        // A secret's signature is checked in less time than the request is read.
        let address = if self.keys.is_secret() { None } else { sender() };
        if address.is_some_and(|address| self.failures.are_too_many(address, now.monotonic)) {
            return Checked::Unchecked;
        }
        match self.verify(token, &keys) {
            Ok(signed) => {
                self.signed.insert(hash, (keys.generation, signed.clone()));
                signed.at(now.utc)
            }
            Err(TokenError::UnknownKey) => {
                self.keys.refresh(now.monotonic);
                match self.keys.loaded(now.monotonic) {
                    Some(loaded) => Checked::AwaitsKeys(loaded),
                    // A load may have ended just now.
                    None if self.keys.current.load().generation != keys.generation => {
                        self.find(token, sender, now)
                    }
                    None => Checked::Failed(TokenError::UnknownKey),
                }
            }
            Err(error) => {
                if error == TokenError::Signature {
                    // A key may have been replaced under its old id.
                    self.keys.refresh(now.monotonic);
                    if let Some(address) = address {
                        self.failures.add(address, now.monotonic);
                    }
                }
                self.failed.insert(hash, (keys.generation, error));
                Checked::Failed(error)
            }
        }
    }

    fn verify(&self, token: &[u8], keys: &KeySet) -> Result<Signed, TokenError> {
        provider::install_unless_chosen();
        let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Malformed)?;
        let named = keys
            .keys
            .iter()
            .filter(|key| key.id.is_none() || header.kid.is_none() || key.id == header.kid);
        let mut error = if named.clone().next().is_some() {
            TokenError::Algorithm
        } else {
            TokenError::UnknownKey
        };
        for key in named.filter(|key| key.algorithm == header.alg).take(MAX_TRIES) {
            match jsonwebtoken::decode::<Value>(token, &key.material, &key.validation) {
                Ok(decoded) => return Signed::of(&decoded.claims, &self.wanted),
                Err(cause) => error = failure(&cause),
            }
            if error != TokenError::Signature {
                break;
            }
        }
        Err(error)
    }
}

impl Signed {
    fn of(payload: &Value, wanted: &[Arc<str>]) -> Result<Self, TokenError> {
        let time =
            |claim| payload.get(claim).map(|time| time.as_f64().ok_or(TokenError::Malformed));
        Ok(Self {
            from: time("nbf").unwrap_or(Ok(0.0))? - LEEWAY,
            until: time("exp").unwrap_or(Err(TokenError::NoExpiry))? + LEEWAY,
            claims: Arc::new(Claims::read(payload, wanted)),
        })
    }

    fn at(self, utc: Micros) -> Checked {
        match utc.0 as f64 / 1e6 {
            now if now < self.from => Checked::Failed(TokenError::Early),
            now if now > self.until => Checked::Failed(TokenError::Expired),
            _ => Checked::Valid(self.claims),
        }
    }
}

fn failure(error: &Error) -> TokenError {
    match error.kind() {
        ErrorKind::InvalidSignature => TokenError::Signature,
        ErrorKind::InvalidIssuer => TokenError::Issuer,
        ErrorKind::InvalidAudience => TokenError::Audience,
        ErrorKind::MissingRequiredClaim(claim) if claim == "iss" => TokenError::Issuer,
        ErrorKind::MissingRequiredClaim(_) => TokenError::Audience,
        _ => TokenError::Malformed,
    }
}

/// Many libraries take a signature with padding, stray characters or unused bits set. If such a token failed here
/// and passed in the app, its owner could choose not to be counted by name.
fn usual_spelling(token: &[u8]) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurpose =
        GeneralPurpose::new(&alphabet::URL_SAFE, NO_PAD.with_decode_allow_trailing_bits(true));
    let (signed, signature) = token.split_at(token.iter().rposition(|&byte| byte == b'.')? + 1);
    let digit = |&byte: &u8| match byte {
        b'+' | b'-' => Some(b'-'),
        b'/' | b'_' => Some(b'_'),
        _ => byte.is_ascii_alphanumeric().then_some(byte),
    };
    let signature = LENIENT.decode(signature.iter().filter_map(digit).collect::<Vec<_>>()).ok()?;
    let usual = [signed, URL_SAFE_NO_PAD.encode(signature).as_bytes()].concat();
    (usual.len() <= MAX_TOKEN_BYTES).then_some(usual)
}
