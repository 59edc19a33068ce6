//! Signs tokens, with no help from the library that verifies them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::hmac;
use ring::rand::SystemRandom;
use ring::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use serde_json::{Value, json};

pub const SECRET: &str = "a secret of thirty-two bytes, or more";

pub struct Issuer {
    /// The header of its tokens.
    pub header: Value,
    /// Its public key, as in a key set.
    pub jwk: Value,
    sign: Sign,
}

type Sign = Box<dyn Fn(&[u8]) -> Vec<u8>>;

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// Claims for the issuer `us` and the audience `api`, which last until the year 2100.
pub fn claims(user: &str) -> Value {
    json!({ "sub": user, "iss": "us", "aud": "api", "exp": 4_102_444_800_u64 })
}

impl Issuer {
    pub fn with_secret(secret: &[u8]) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let sign = Box::new(move |message: &[u8]| hmac::sign(&key, message).as_ref().to_vec());
        Self { header: json!({ "alg": "HS256" }), jwk: Value::Null, sign }
    }

    /// Every RSA issuer has the same key, and any other a new one.
    pub fn new(algorithm: &str, id: &str) -> Self {
        let random = SystemRandom::new();
        let (mut jwk, sign): (Value, Sign) = match algorithm {
            "RS256" | "PS256" => {
                let key = RsaKeyPair::from_pkcs8(include_bytes!("issuer.pk8")).unwrap();
                let public = ring::rsa::PublicKeyComponents::<Vec<u8>>::from(key.public());
                let padding: &dyn signature::RsaEncoding = match algorithm {
                    "RS256" => &signature::RSA_PKCS1_SHA256,
                    _ => &signature::RSA_PSS_SHA256,
                };
                let sign = move |message: &[u8]| {
                    let mut signed = vec![0; 256];
                    key.sign(padding, &random, message, &mut signed).unwrap();
                    signed
                };
                (
                    json!({ "kty": "RSA", "n": encode(public.n), "e": encode(public.e) }),
                    Box::new(sign),
                )
            }
            "ES256" | "ES384" => {
                let (curve, name) = match algorithm {
                    "ES256" => (&signature::ECDSA_P256_SHA256_FIXED_SIGNING, "P-256"),
                    _ => (&signature::ECDSA_P384_SHA384_FIXED_SIGNING, "P-384"),
                };
                let saved = EcdsaKeyPair::generate_pkcs8(curve, &random).unwrap();
                let key = EcdsaKeyPair::from_pkcs8(curve, saved.as_ref(), &random).unwrap();
                let point = &key.public_key().as_ref()[1..];
                let (x, y) = point.split_at(point.len() / 2);
                let jwk = json!({ "kty": "EC", "crv": name, "x": encode(x), "y": encode(y) });
                (
                    jwk,
                    Box::new(move |message| key.sign(&random, message).unwrap().as_ref().to_vec()),
                )
            }
            _ => {
                let saved = Ed25519KeyPair::generate_pkcs8(&random).unwrap();
                let key = Ed25519KeyPair::from_pkcs8(saved.as_ref()).unwrap();
                let jwk = json!({ "kty": "OKP", "crv": "Ed25519", "x": encode(key.public_key()) });
                (jwk, Box::new(move |message| key.sign(message).as_ref().to_vec()))
            }
        };
        jwk["kid"] = id.into();
        Self { header: json!({ "alg": algorithm, "kid": id }), jwk, sign }
    }

    pub fn token(&self, claims: &Value) -> String {
        let signed = [&self.header, claims].map(|part| encode(part.to_string())).join(".");
        format!("{signed}.{}", encode((self.sign)(signed.as_bytes())))
    }
}

pub fn key_set(issuers: &[&Issuer]) -> String {
    json!({ "keys": issuers.iter().map(|issuer| &issuer.jwk).collect::<Vec<_>>() }).to_string()
}
