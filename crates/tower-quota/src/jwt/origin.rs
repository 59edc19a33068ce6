//! Reading a key set from its file or its URL. Both block.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use ureq::Agent;
use ureq::tls::{Certificate, TlsConfig};

use super::key_set::KeySet;
use crate::config::Jwt;

const MAX_BYTES: u64 = 1 << 20;
const FETCH_TIME: Duration = Duration::from_secs(5);

pub(super) fn load(jwt: &Jwt) -> Result<KeySet, String> {
    let json = match (&jwt.jwks_file, &jwt.jwks_url) {
        (Some(path), _) => read(File::open(path).map_err(|error| error.to_string())?)?,
        (None, Some(url)) => fetch(url)?,
        (None, None) => return Ok(KeySet::of_secret(jwt)),
    };
    KeySet::read(&json, jwt)
}

fn read(source: impl Read) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let length =
        source.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if length as u64 > MAX_BYTES { Err("it is over 1 MiB".to_owned()) } else { Ok(bytes) }
}

/// It follows no redirect, so the keys come only from where the settings say.
fn fetch(url: &str) -> Result<Vec<u8>, String> {
    let config = Agent::config_builder()
        .timeout_global(Some(FETCH_TIME))
        .max_redirects(0)
        .http_status_as_error(false);
    // Plain HTTP is for the private network, which the environment's proxy does not lead to.
    let is_plain = url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("http:"));
    let config = if is_plain { config.proxy(None) } else { config.tls_config(tls()) };
    let response = config.build().new_agent().get(url).call().map_err(|error| error.to_string())?;
    if response.status() != 200 {
        return Err(format!("its server answers {}", response.status()));
    }
    read(response.into_body().into_reader())
}

fn tls() -> TlsConfig {
    let system = rustls_native_certs::load_native_certs().certs;
    let roots = system.iter().map(|root| Certificate::from_der(root).to_owned());
    #[allow(deprecated, reason = "the other provider needs a large C build")]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .root_certs(roots.into())
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build()
}
