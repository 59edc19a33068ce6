//! Whom a credential speaks for, without the parts that are made anew for each request.
//!
//! Nothing is verified: the credentials are the caller's own, and only choose whose pace is kept.

use std::borrow::Cow;
use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Map, Value};

/// The parameters that name the signer in a signed `Authorization`: OAuth 1's, HTTP
/// Signatures', Hawk's, Digest's and Akamai's.
const SIGNER: &str = "oauth_consumer_key oauth_token keyid id username client_token access_token";
/// The parameters that show such a header to be signed.
const SIGNATURE: &str = "signature oauth_signature mac response";

/// A claim with one of these words in its name is about one token or one request.
const PER_REQUEST: &str = "iat exp nbf jti uti aio rh nonce time timestamp ts date expires issued \
                       session request trace qsh htm htu ath";
/// So is one with these, unless it names an owner too, as `store_hash` and `account_sid` do.
const OFTEN_PER_REQUEST: &str = "sid hash digest uri url path method";
/// A claim with one of these words in its name says whose quota is spent.
const OWNER: &str = "iss sub act azp cid oid tid uid acct app application client user username email \
                     tenant org organization organisation account installation install workspace team \
                     project customer company merchant shop store realm";

/// The same bytes for all credentials of one subject. One that has no known form stands for itself.
pub(crate) fn subject_of(credential: &[u8]) -> Cow<'_, [u8]> {
    let text = str::from_utf8(credential).unwrap_or_default().trim();
    let after_scheme = text.split_once(' ').map_or(text, |(_, rest)| rest.trim_start());
    match jwt_claims(after_scheme).or_else(|| signer(after_scheme)) {
        // No header holds a line break, so this equals no credential.
        Some(parts) => format!("\n{}", Vec::from_iter(parts).join("\n")).into_bytes().into(),
        None => credential.into(),
    }
}

/// With a `sub`, only the claims that name an owner count. Without one, the owner may be in any
/// claim, so all count that are not known to change with each token.
fn jwt_claims(token: &str) -> Option<BTreeSet<String>> {
    let [header, claims, _signature] = token.split('.').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (header, claims) = (json_object(header)?, json_object(claims)?);
    let mut kept = BTreeSet::new();
    keep_claims(&claims, "", !claims.contains_key("sub"), &mut kept);
    // An issuer changes its keys, so the key's id counts only where nothing else names the sender.
    if !claims.contains_key("sub") && !claims.contains_key("iss") {
        kept.extend(header.get("kid").map(Value::to_string));
    }
    Some(kept)
}

fn json_object(part: &str) -> Option<Map<String, Value>> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok()?).ok()
}

fn keep_claims(
    claims: &Map<String, Value>,
    path: &str,
    keeps_all: bool,
    kept: &mut BTreeSet<String>,
) {
    for (name, value) in claims {
        let words = words_of(name);
        // As in `tenantid` and `installations`.
        let stems = words.split('_').flat_map(|word| {
            [Some(word), word.strip_suffix("id"), word.strip_suffix('s')].into_iter().flatten()
        });
        let has_word_in = |list| stems.clone().any(|stem| is_in(list, stem));
        let is_owner = has_word_in(OWNER);
        let is_per_request =
            has_word_in(PER_REQUEST) || has_word_in(OFTEN_PER_REQUEST) && !is_owner;
        let (path, counts) = (format!("{path}/{name}"), !is_per_request && (keeps_all || is_owner));
        match value {
            // An object that is made for one request, such as a session, may still name its owner.
            Value::Object(inner) => keep_claims(inner, &path, counts, kept),
            _ if counts => drop(kept.insert(format!("{path}={value}"))),
            _ => {}
        }
    }
}

/// `tenant_id` for `tenantId`, `tenant-id` or `https://acme.example/tenant_id`.
fn words_of(name: &str) -> String {
    let (mut words, mut follows_lower_case) = (String::new(), false);
    for letter in name.rsplit('/').next().unwrap_or_default().chars() {
        if follows_lower_case && letter.is_ascii_uppercase() {
            words.push('_');
        }
        words.push(if letter.is_ascii_alphanumeric() { letter } else { '_' });
        follows_lower_case = letter.is_ascii_lowercase();
    }
    words
}

fn signer(parameters: &str) -> Option<BTreeSet<String>> {
    let (mut kept, mut is_signed) = (BTreeSet::new(), false);
    for (name, value) in parameters.split([',', ';', '&']).filter_map(|part| part.split_once('=')) {
        let (name, value) = (name.trim().to_ascii_lowercase(), value.trim().trim_matches('"'));
        is_signed |= is_in(SIGNATURE, &name);
        if name == "credential" {
            // AWS follows the key's id with the date, the region and the service.
            let scope = value.split('/').enumerate().filter(|&(index, _)| index != 1);
            kept.insert(scope.flat_map(|(_, part)| ["/", part]).collect());
        } else if is_in(SIGNER, &name) {
            kept.insert(format!("{name}={value}"));
        }
    }
    Some(kept).filter(|kept| is_signed && !kept.is_empty())
}

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}
