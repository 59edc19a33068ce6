//! TLS beyond what a `rediss://` URL says.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use redis::io::AsyncDNSResolver;
use redis::{ClientTlsConfig, RedisFuture, TlsCertificates};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// Certificates and names for `rediss://`. The files are PEM, and are read again for each
/// connection, so they can be renewed in place.
///
/// TLS uses rustls's `ring` provider, unless the app has installed another before the first connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct RedisTls {
    ca_file: Option<PathBuf>,
    client: Option<(PathBuf, PathBuf)>,
    pub(crate) server_name: Option<String>,
}

impl RedisTls {
    /// Trusts the authorities in this file, in place of the system's or those in `SSL_CERT_FILE`.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// Shows this certificate to the server; none by default.
    pub fn client_certificate(
        self,
        cert_file: impl Into<PathBuf>,
        key_file: impl Into<PathBuf>,
    ) -> Self {
        Self { client: Some((cert_file.into(), key_file.into())), ..self }
    }

    /// The name that every server's certificate has to have. By default it is the server's host,
    /// and for a node that announces an IP address, the host of a configured URL will do too.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    /// The error names the file and what is wrong with it.
    pub(crate) fn read(&self) -> Result<TlsCertificates, String> {
        let read = |path: &Path, what: &str, is_valid: fn(&[u8]) -> bool| {
            let bytes =
                std::fs::read(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
            is_valid(&bytes)
                .then_some(bytes)
                .ok_or_else(|| format!("{path:?} holds no {what} in PEM format"))
        };
        let certificate =
            |path| read(path, "certificate", |bytes| CertificateDer::from_pem_slice(bytes).is_ok());
        let key = |path| {
            read(path, "unencrypted private key", |bytes| {
                PrivateKeyDer::from_pem_slice(bytes).is_ok()
            })
        };
        let mut certificates = TlsCertificates {
            root_cert: self.ca_file.as_deref().map(certificate).transpose()?,
            client_tls: None,
        };
        if let Some((cert_file, key_file)) = &self.client {
            certificates.client_tls = Some(ClientTlsConfig {
                client_cert: certificate(cert_file)?,
                client_key: key(key_file)?,
            });
        }
        Ok(certificates)
    }
}

/// Leads any name to one host, so that a certificate can be checked against another name.
pub(crate) struct FixedHostResolver(pub(crate) String);

impl AsyncDNSResolver for FixedHostResolver {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(
            async move { Ok(Box::new(tokio::net::lookup_host((&*self.0, port)).await?) as Box<_>) },
        )
    }
}

pub(crate) fn is_address(host: &str) -> bool {
    host.parse::<IpAddr>().is_ok()
}
