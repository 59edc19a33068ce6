//! Requests to a server's admin API.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;

use crate::Error;

pub(crate) const TOKEN_VARIABLE: &str = "TOWER_QUOTA_ADMIN_TOKEN";
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER: usize = 64 << 20;

/// It follows no redirect and uses no proxy, so the token goes only where the URL says.
pub(super) struct Client {
    uri: Uri,
    authorization: Option<HeaderValue>,
    runtime: Runtime,
}

impl Client {
    /// `link` is the page's URL, with or without the token in its fragment.
    pub(super) fn new(link: &str) -> Result<Self, Error> {
        let (url, fragment) = link.split_once('#').unwrap_or((link, ""));
        let is_usable = |uri: &Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.query().is_none()
                && uri.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        };
        let uri = url.parse().ok().filter(is_usable).ok_or(
            "write the URL of the admin's page, like http://127.0.0.1:3001 or https://example.com/admin",
        )?;
        let token = match fragment.strip_prefix("token=") {
            Some(token) => Some(percent_decode_str(token).decode_utf8_lossy().into_owned()),
            None => std::env::var(TOKEN_VARIABLE).ok(),
        };
        let authorization =
            token.map(|token| HeaderValue::try_from(format!("Bearer {}", token.trim())));
        Ok(Self {
            uri,
            authorization: authorization
                .transpose()
                .map_err(|_| "the token has a control character")?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    pub(super) fn get(&self, endpoint: &str) -> Result<Value, Error> {
        self.ask(endpoint, None)
    }

    pub(super) fn post(&self, endpoint: &str, body: &Value) -> Result<Value, Error> {
        self.ask(endpoint, Some(body))
    }

    fn ask(&self, endpoint: &str, body: Option<&Value>) -> Result<Value, Error> {
        let mut request = Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("{}/api/{endpoint}", self.uri.path().trim_end_matches('/')))
            .header(HOST, self.uri.authority().map_or("", |authority| authority.as_str()))
            .header(CONTENT_TYPE, "application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request = request.body(Full::from(body.map(Value::to_string).unwrap_or_default()))?;
        let (status, answer) = self
            .runtime
            .block_on(async { tokio::time::timeout(PATIENCE, self.send(request)).await })
            .map_err(|_| {
                format!(
                    "{} has not answered in 30 seconds; a change may still have been made",
                    self.uri
                )
            })?
            .map_err(|error| format!("cannot reach {}: {error}", self.uri))?;
        let answer = serde_json::from_slice(&answer).ok().filter(Value::is_object);
        match (status, answer) {
            (StatusCode::OK, Some(answer)) => Ok(answer),
            (StatusCode::UNAUTHORIZED, _) => Err(format!(
                "this request was not let in; check that the URL is where the admin is mounted, and put its token in {TOKEN_VARIABLE}"
            )
            .into()),
            (_, answer) => Err(match answer.as_ref().and_then(|answer| answer["error"].as_str()) {
                Some(message) => message.into(),
                None => format!(
                    "{} answers {status}, and not as the admin does; check the URL",
                    self.uri
                )
                .into(),
            }),
        }
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> Result<(StatusCode, Bytes), Error> {
        let host = self.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_secure = self.uri.scheme_str() == Some("https");
        let port = self.uri.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        let stream = TcpStream::connect((host, port)).await?;
        if !is_secure {
            return exchange(stream, request).await;
        }
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        #[allow(deprecated, reason = "the other provider needs a large C build")]
        let provider = rustls::crypto::ring::default_provider();
        let config = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        exchange(connector.connect(ServerName::try_from(host.to_owned())?, stream).await?, request)
            .await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, Bytes), Error> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, MAX_ANSWER).collect().await.map_err(|error| error.to_string())?;
    Ok((head.status, body.to_bytes()))
}
