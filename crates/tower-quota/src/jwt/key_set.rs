//! The keys that verify tokens, each with the one algorithm that it may be used with.

use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind, Validation};
use serde::Deserialize;
use serde_json::Value;

use super::provider::unpadded;
use crate::config::Jwt;

#[derive(Default)]
pub(super) struct KeySet {
    pub(super) keys: Vec<Key>,
    /// The keys as they were written, to tell whether they have changed.
    pub(super) written: Vec<Value>,
    /// It grows with each change, so that what earlier keys have verified counts no longer.
    pub(super) generation: u64,
}

pub(super) struct Key {
    pub(super) id: Option<String>,
    pub(super) algorithm: Algorithm,
    pub(super) material: DecodingKey,
    pub(super) validation: Validation,
}

impl Key {
    fn new(id: Option<String>, algorithm: Algorithm, material: DecodingKey, jwt: &Jwt) -> Self {
        let mut validation = Validation::new(algorithm);
        // A cached token has to expire too, so the times are checked at each use.
        validation.validate_exp = false;
        validation.required_spec_claims.clear();
        // Unless they are required, these are checked only in a token that has them.
        if !jwt.issuer.is_empty() {
            validation.set_issuer(&jwt.issuer);
            validation.required_spec_claims.insert("iss".to_owned());
        }
        validation.validate_aud = !jwt.audience.is_empty();
        if validation.validate_aud {
            validation.set_audience(&jwt.audience);
            validation.required_spec_claims.insert("aud".to_owned());
        }
        Self { id, algorithm, material, validation }
    }

    /// `None` unless it is a public key for signatures, of a kind that is supported and that the settings allow.
    fn read(written: &Value, jwt: &Jwt) -> Option<Self> {
        let jwk = Jwk::deserialize(written).ok()?;
        let (common, material) = (&jwk.common, DecodingKey::from_jwk(&jwk).ok()?);
        let is_for_signatures =
            common.public_key_use.as_ref().is_none_or(|usage| *usage == PublicKeyUse::Signature)
                && common
                    .key_operations
                    .as_ref()
                    .is_none_or(|all| all.contains(&KeyOperations::Verify));
        let possible = match (&jwk.algorithm, material.kind()) {
            (_, DecodingKeyKind::RsaModulusExponent { n, .. }) if unpadded(n).len() >= 256 => {
                AlgorithmFamily::Rsa.algorithms()
            }
            (AlgorithmParameters::EllipticCurve(key), _) => match key.curve {
                EllipticCurve::P256 => &[Algorithm::ES256],
                EllipticCurve::P384 => &[Algorithm::ES384],
                _ => return None,
            },
            (AlgorithmParameters::OctetKeyPair(key), _) if key.curve == EllipticCurve::Ed25519 => {
                &[Algorithm::EdDSA]
            }
            _ => return None,
        };
        let own = common.key_algorithm.map(Algorithm::try_from).transpose().ok()?;
        let algorithm = own.or(chosen(jwt)).unwrap_or(possible[0]);
        let is_allowed =
            possible.contains(&algorithm) && chosen(jwt).is_none_or(|one| one == algorithm);
        (is_for_signatures && is_allowed)
            .then(|| Self::new(common.key_id.clone(), algorithm, material, jwt))
    }
}

fn chosen(jwt: &Jwt) -> Option<Algorithm> {
    jwt.algorithm.as_ref()?.parse().ok()
}

impl KeySet {
    /// It has no key unless the settings have a secret.
    pub(super) fn of_secret(jwt: &Jwt) -> Self {
        let material =
            jwt.secret.as_ref().and_then(|secret| DecodingKey::from_secret(&secret.bytes).ok());
        let key = |material| Key::new(None, chosen(jwt).unwrap_or(Algorithm::HS256), material, jwt);
        Self { keys: material.map(key).into_iter().collect(), ..Self::default() }
    }

    /// Keys of other kinds are passed over, as RFC 7517 asks.
    pub(super) fn read(json: &[u8], jwt: &Jwt) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Written {
            keys: Vec<Value>,
        }

        let Written { keys: written } = serde_json::from_slice(json).map_err(
            |_| "it is not a JSON Web Key Set, which is an object with a list of `keys`",
        )?;
        let keys: Vec<_> = written.iter().filter_map(|key| Key::read(key, jwt)).collect();
        if keys.is_empty() {
            let kinds = "RSA of at least 2,048 bits, P-256, P-384 or Ed25519";
            let kinds = jwt.algorithm.as_deref().unwrap_or(kinds);
            return Err(format!("it has no public key for signatures by {kinds}"));
        }
        Ok(Self { keys, written, generation: 0 })
    }
}
