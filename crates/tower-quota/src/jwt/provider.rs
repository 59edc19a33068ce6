//! `jsonwebtoken`'s signatures through `ring`, which TLS needs anyway. The crate's own backends bring a
//! large C build, or an RSA crate with an open advisory.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::{ErrorKind, Result};
use jsonwebtoken::signature::{Error, Verifier};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::hmac;
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};

static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| {
        let fix = "tower-quota's provider only verifies; turn on a backend of jsonwebtoken";
        Err(ErrorKind::Provider(fix.to_owned()).into())
    },
    verifier_factory: verifier,
    key_utils: KeyUtils::new_unimplemented(),
};

/// A process has one provider. This runs as late as it can, so that one which the app has chosen comes first.
pub(super) fn install_unless_chosen() {
    if CryptoProvider::try_get_default().is_none() {
        let _ = RING.install_default();
    }
}

fn verifier(algorithm: &Algorithm, key: &DecodingKey) -> Result<Box<dyn JwtVerifier>> {
    if key.family() != algorithm.family() {
        return Err(ErrorKind::InvalidAlgorithm.into());
    }
    Ok(Box::new(Ring { algorithm: *algorithm, key: key.clone() }))
}

struct Ring {
    algorithm: Algorithm,
    key: DecodingKey,
}

impl JwtVerifier for Ring {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}

impl Verifier<Vec<u8>> for Ring {
    fn verify(&self, message: &[u8], signed: &Vec<u8>) -> std::result::Result<(), Error> {
        let bytes = || self.key.try_get_as_bytes().ok();
        let by_secret = |hash| hmac::verify(&hmac::Key::new(hash, bytes()?), message, signed).ok();
        let by_curve = |curve: &'static dyn VerificationAlgorithm| {
            UnparsedPublicKey::new(curve, bytes()?).verify(message, signed).ok()
        };
        let by_rsa = |padding| match self.key.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => {
                let key = RsaPublicKeyComponents { n: unpadded(n), e: unpadded(e) };
                key.verify(padding, message, signed).ok()
            }
            DecodingKeyKind::SecretOrDer(der) => {
                UnparsedPublicKey::new(padding, der).verify(message, signed).ok()
            }
        };
        let verified = match self.algorithm {
            Algorithm::HS256 => by_secret(hmac::HMAC_SHA256),
            Algorithm::HS384 => by_secret(hmac::HMAC_SHA384),
            Algorithm::HS512 => by_secret(hmac::HMAC_SHA512),
            Algorithm::RS256 => by_rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
            Algorithm::RS384 => by_rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
            Algorithm::RS512 => by_rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
            Algorithm::PS256 => by_rsa(&signature::RSA_PSS_2048_8192_SHA256),
            Algorithm::PS384 => by_rsa(&signature::RSA_PSS_2048_8192_SHA384),
            Algorithm::PS512 => by_rsa(&signature::RSA_PSS_2048_8192_SHA512),
            Algorithm::ES256 => by_curve(&signature::ECDSA_P256_SHA256_FIXED),
            Algorithm::ES384 => by_curve(&signature::ECDSA_P384_SHA384_FIXED),
            Algorithm::EdDSA => by_curve(&signature::ED25519),
            _ => None,
        };
        verified.ok_or_else(Error::new)
    }
}

/// Some issuers write a number with a leading zero, which `ring` refuses.
pub(super) fn unpadded(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|&&byte| byte == 0).count()..]
}
