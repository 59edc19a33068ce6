use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use tokio::net::TcpListener;
use tower_quota::internal::is_strong_token;
use tower_quota::{Limiter, LimiterError};

use crate::access::Guard;
use crate::fitness;
use crate::forward_auth::ForwardAuth;
use crate::permits::Permits;
use crate::routes::{Metrics, Routes};
use crate::server::Server;

/// Says what a [`Server`] offers, and to whom.
#[must_use]
pub struct Builder {
    limiter: Limiter,
    token: Option<String>,
    /// The policies that `/auth` applies, if it is offered. With none, it applies all.
    forwarded: Option<Vec<String>>,
    metrics: Option<Metrics>,
    permit_timeout: Duration,
}

/// Why a [`Server`] could not start.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The address is not loopback, and there is no token.
    #[error("whoever can reach {0} could spend any caller's quota, so it needs a token")]
    Unguarded(SocketAddr),
    /// The token could be guessed, or cannot be sent in a header.
    #[error(
        "a token needs at least 32 random characters of visible ASCII; make one with `openssl rand -hex 16`"
    )]
    WeakToken,
    /// [`Builder::permit_timeout`] is out of range.
    #[error("a permit's timeout has to be from 2 seconds to a day")]
    PermitTimeout,
    /// The policies cannot be served in this way. The text names the one that is at fault.
    #[error(transparent)]
    Policies(#[from] LimiterError),
    /// The address is taken, or is not this machine's.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, #[source] io::Error),
}

/// `main` prints an error in this form, so it is the message too.
impl fmt::Debug for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Builder {
    pub(crate) fn new(limiter: Limiter) -> Self {
        let permit_timeout = Duration::from_secs(60);
        Self { limiter, token: None, forwarded: None, metrics: None, permit_timeout }
    }

    /// What callers have to send in the header `Tower-Quota-Token`: at least 32 random characters.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Offers `/auth`, which applies the policies in `only`, or all if that is empty. None of them may need to know
    /// how a request ends, now or after a reload.
    pub fn forward_auth(self, only: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { forwarded: Some(only.into_iter().map(Into::into).collect()), ..self }
    }

    /// Offers `/metrics`, with the Prometheus text that `render` gives.
    pub fn metrics(self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { metrics: Some(Box::new(render)), ..self }
    }

    /// How long a permit stays open with no word from its app; a minute by default. An app that has crashed holds
    /// its slots for this long.
    pub fn permit_timeout(self, permit_timeout: Duration) -> Self {
        Self { permit_timeout, ..self }
    }

    /// Checks all this and the policies, and only then listens.
    pub async fn bind(self, address: SocketAddr) -> Result<Server, BuildError> {
        let Self { limiter, token, forwarded, metrics, permit_timeout } = self;
        match &token {
            Some(token) if !is_strong_token(token) => return Err(BuildError::WeakToken),
            None if !address.ip().to_canonical().is_loopback() => {
                return Err(BuildError::Unguarded(address));
            }
            _ => {}
        }
        if !(Duration::from_secs(2)..=Duration::from_secs(86_400)).contains(&permit_timeout) {
            return Err(BuildError::PermitTimeout);
        }
        limiter.require(fitness::check_settings)?;
        let forward_auth = forwarded.map(|only| ForwardAuth::new(&limiter, only)).transpose()?;

        let unbound = |error| BuildError::Listen(address, error);
        let listener = TcpListener::bind(address).await.map_err(unbound)?;
        let address = listener.local_addr().map_err(unbound)?;
        let (guard, permits) = (Guard::new(token, address), Permits::new(permit_timeout));
        Ok(Server::new(
            listener,
            address,
            Routes { limiter, guard, permits, forward_auth, metrics },
        ))
    }
}

/// Hides the token.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("forwarded", &self.forwarded)
            .field("permit_timeout", &self.permit_timeout)
            .finish_non_exhaustive()
    }
}
