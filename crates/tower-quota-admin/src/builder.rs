use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use http::request::Parts;
use http::uri::Authority;
use tower_quota::Limiter;
use tower_quota::internal::is_strong_token;

use crate::access::{Access, Guard};
use crate::api::Api;
use crate::names::Names;
use crate::service::Admin;
use crate::statistics::Statistics;

/// Says who may use an [`Admin`], and what it shows.
#[must_use]
pub struct Builder {
    limiter: Limiter,
    guard: Guard,
    shown: Vec<String>,
    instance: Option<String>,
}

/// Why an [`Admin`] could not be built.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// Nothing says who may use it.
    #[error("the admin needs a `token`, a `read_token` or the app's own `check`")]
    Unguarded,
    /// A token could be guessed, or cannot be sent in a header.
    #[error(
        "a token needs at least 32 random characters of visible ASCII; make one with `openssl rand -hex 16`"
    )]
    WeakToken,
    /// One token was given twice, so its role is in doubt.
    #[error("each of the admin's tokens has to differ from the others")]
    RepeatedToken,
    /// [`Builder::host`] was given something other than a host name.
    #[error(
        "{0:?} is not a host name; write one like \"admin.example.com\", with no scheme or port"
    )]
    Host(String),
    /// [`Builder::show`] was given a name that the policies do not declare.
    #[error("the policies declare no identity {0:?} to show")]
    UnknownIdentity(String),
    /// A limiter has one observer, and this one has it already.
    #[error(
        "this limiter already has an admin or another observer; to mount an admin twice, clone it"
    )]
    AlreadyObserved,
    /// The thread that keeps the statistics could not be started.
    #[error("cannot start the admin's thread: {0}")]
    Thread(#[source] std::io::Error),
}

/// `main` prints an error in this form, so it is the message too.
impl fmt::Debug for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Builder {
    pub(crate) fn new(limiter: Limiter) -> Self {
        Self { limiter, guard: Guard::default(), shown: Vec::new(), instance: None }
    }

    /// A bearer token that may read and change. It needs at least 32 random characters. Give two while you
    /// replace one with the other.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.guard.tokens.push((token.into(), Access::write("token")));
        self
    }

    /// A bearer token that may only read.
    pub fn read_token(mut self, token: impl Into<String>) -> Self {
        self.guard.tokens.push((token.into(), Access::read()));
        self
    }

    /// The app's own check of each request to the API that has no valid token. `None` refuses it with 401.
    ///
    /// ```
    /// # use tower_quota_admin::{Access, Admin};
    /// /// What the app's own authentication has found.
    /// #[derive(Clone)]
    /// struct Staff {
    ///     name: String,
    ///     is_on_call: bool,
    /// }
    ///
    /// # fn build(limiter: &tower_quota::Limiter) -> Result<Admin, tower_quota_admin::BuildError> {
    /// Admin::builder(limiter)
    ///     .check(async |request: http::request::Parts| {
    ///         let staff = request.extensions.get::<Staff>()?;
    ///         Some(if staff.is_on_call { Access::write(&staff.name) } else { Access::read() })
    ///     })
    ///     .host("app.example.com")
    ///     .build()
    /// # }
    /// ```
    pub fn check<F>(mut self, check: impl Fn(Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Option<Access>> + Send + 'static,
    {
        self.guard.check = Some(Box::new(move |request| Box::pin(check(request))));
        self
    }

    /// Allows a name in `Host`, on any port. By default only IP addresses and `localhost` are allowed, so that
    /// no site can reach the admin by pointing its own name at it.
    pub fn host(mut self, name: impl Into<String>) -> Self {
        self.guard.hosts.push(name.into());
        self
    }

    /// Shows the values of these identities in place of fingerprints; `manual` stands for every manual key.
    /// Whoever may read then sees them, so do not name a credential such as an API key.
    pub fn show(mut self, identities: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.shown.extend(identities.into_iter().map(Into::into));
        self
    }

    /// What the page calls this instance. By default it is `HOSTNAME` from the environment, or else the
    /// process's id.
    pub fn instance(self, name: impl Into<String>) -> Self {
        Self { instance: Some(name.into()), ..self }
    }

    /// Makes the admin, and starts counting the limiter's decisions. This needs no runtime.
    pub fn build(self) -> Result<Admin, BuildError> {
        self.validate()?;
        let names = Arc::new(Names::new(&self.shown));
        let statistics = Statistics::start(Arc::clone(&names)).map_err(BuildError::Thread)?;
        let observed = Arc::clone(&statistics);
        if !self.limiter.observe(move |policy| observed.tally(policy)) {
            return Err(BuildError::AlreadyObserved);
        }
        let instance = self.instance.or_else(|| std::env::var("HOSTNAME").ok());
        let instance = instance.unwrap_or_else(|| format!("process {}", std::process::id()));
        Ok(Admin::new(self.guard, Api { limiter: self.limiter, statistics, names, instance }))
    }

    fn validate(&self) -> Result<(), BuildError> {
        let Guard { tokens, check, hosts } = &self.guard;
        if tokens.is_empty() && check.is_none() {
            return Err(BuildError::Unguarded);
        }
        let mut seen = HashSet::new();
        for (token, _) in tokens {
            if !is_strong_token(token) {
                return Err(BuildError::WeakToken);
            }
            if !seen.insert(token) {
                return Err(BuildError::RepeatedToken);
            }
        }
        let is_name = |host: &str| {
            host.parse::<Authority>()
                .is_ok_and(|parsed| parsed.host() == host && !host.contains('*'))
        };
        if let Some(host) = hosts.iter().find(|host| !is_name(host)) {
            return Err(BuildError::Host(host.clone()));
        }
        let policies = self.limiter.policies();
        let is_known = |name: &str| {
            policies.settings().source(name).is_some()
                || !matches!(name.into(), tower_quota::Key::Identity(_))
        };
        match self.shown.iter().find(|name| !is_known(name)) {
            Some(name) => Err(BuildError::UnknownIdentity(name.clone())),
            None => Ok(()),
        }
    }
}

/// Hides the tokens.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("hosts", &self.guard.hosts)
            .field("shown", &self.shown)
            .finish_non_exhaustive()
    }
}
