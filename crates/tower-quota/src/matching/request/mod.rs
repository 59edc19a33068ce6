//! What policies need to know of a request, each thing worked out at most once.

mod client;
mod forwarding;
mod length;
mod proxy_check;
mod source;

use std::cell::OnceCell;
use std::sync::Arc;

use http::{Extensions, HeaderMap, Method, Request, Uri};

pub(crate) use self::client::{Client, ClientFinder};
pub(crate) use self::length::{BodyLength, Measured};
pub(crate) use self::source::Value;
use super::skip::Fault;
use crate::extension::{Identity, PublicPath};
use crate::jwt::Claims;
use crate::syntax::path::Forms;

/// A request without its body, so that the code which reads it is compiled once.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    pub(crate) method: &'a Method,
    pub(crate) uri: &'a Uri,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) extensions: &'a Extensions,
    body: &'a dyn Measured,
    /// The app has changed the URI, so what an axum router has noted of it no longer holds.
    is_rewritten: bool,
    /// The claims of its bearer token, once that is verified.
    claims: Option<&'a Arc<Claims>>,
}

/// A copy, for a request that has to wait before it is read.
pub(crate) struct OwnedHead {
    request: Request<()>,
    body: BodyLength,
    is_rewritten: bool,
    claims: Option<Arc<Claims>>,
}

impl OwnedHead {
    pub(crate) fn new(head: &Head<'_>) -> Self {
        let mut request = Request::new(());
        (*request.method_mut(), *request.uri_mut()) = (head.method.clone(), head.uri.clone());
        (*request.headers_mut(), *request.extensions_mut()) =
            (head.headers.clone(), head.extensions.clone());
        Self {
            request,
            body: head.body.length(),
            is_rewritten: head.is_rewritten,
            claims: head.claims.cloned(),
        }
    }

    pub(crate) fn extensions_mut(&mut self) -> &mut Extensions {
        self.request.extensions_mut()
    }

    pub(crate) fn head(&self) -> Head<'_> {
        Head {
            body: &self.body,
            is_rewritten: self.is_rewritten,
            claims: self.claims.as_ref(),
            ..Head::of(&self.request)
        }
    }
}

impl<'a> Head<'a> {
    #[inline]
    pub(crate) fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
            body: &BodyLength::Exact(0),
            is_rewritten: false,
            claims: None,
        }
    }

    #[cfg(feature = "axum")]
    pub(crate) fn of_parts(parts: &'a http::request::Parts) -> Self {
        let http::request::Parts { method, uri, headers, extensions, .. } = parts;
        Self {
            method,
            uri,
            headers,
            extensions,
            body: &BodyLength::Exact(0),
            is_rewritten: false,
            claims: None,
        }
    }

    #[inline]
    pub(crate) fn with_body(self, body: &'a dyn Measured) -> Self {
        Self { body, ..self }
    }

    pub(crate) fn with_claims(self, claims: Option<&'a Arc<Claims>>) -> Self {
        Self { claims, ..self }
    }

    /// For a request that the app passes in itself, and may have given another URI.
    pub(crate) fn from_app<B>(request: &'a Request<B>) -> Self {
        let head = Self::of(request);
        Self {
            body: BodyLength::by_head(request),
            is_rewritten: head.differs_from_original(),
            ..head
        }
    }

    /// Whether the path differs from the original by more than the prefix that a nested router takes off.
    fn differs_from_original(&self) -> bool {
        #[cfg(feature = "axum")]
        if let Some(original) = self.extensions.get::<axum::extract::OriginalUri>() {
            let segments = |path: &'a str| path.split('/').filter(|segment| !segment.is_empty());
            let nested = self.extensions.get::<axum::extract::NestedPath>();
            let prefix = nested.map_or(0, |prefix| segments(prefix.as_str()).count());
            return !segments(original.path()).skip(prefix).eq(segments(self.uri.path()));
        }
        false
    }
}

/// A request's head, with its client and the forms of its path once they have been asked for.
pub(crate) struct View<'a> {
    pub(crate) head: &'a Head<'a>,
    pub(crate) identity: Option<&'a Identity>,
    finder: &'a ClientFinder,
    client: OnceCell<Client>,
    forms: OnceCell<Forms<'a>>,
}

/// What an axum router has made of the request.
pub(crate) enum Routing<'a> {
    Matched(&'a str),
    Fallback,
    NoRouter,
}

impl<'a> View<'a> {
    #[inline(always)]
    pub(crate) fn new(head: &'a Head<'a>, finder: &'a ClientFinder) -> Self {
        Self {
            head,
            identity: head.extensions.get(),
            finder,
            client: OnceCell::new(),
            forms: OnceCell::new(),
        }
    }

    /// `None` if its address is not known, which [`no_client`](Self::no_client) explains.
    #[inline(always)]
    pub(crate) fn client(&self) -> Option<Client> {
        if let Some(&known) = self.client.get() {
            return Some(known);
        }
        let client = self.finder.find(self.head.extensions, self.head.headers)?;
        _ = self.client.set(client);
        Some(client)
    }

    #[cold]
    pub(crate) fn no_client(&self) -> Fault {
        match client::peer(self.head.extensions) {
            Some(_) => Fault::UnknownProxy,
            None => Fault::NoAddress,
        }
    }

    /// The full public path, also inside a nested router.
    #[inline]
    pub(crate) fn path(&self) -> &Forms<'a> {
        self.forms.get_or_init(|| {
            if let Some(stated) = self.head.extensions.get::<PublicPath>() {
                return Forms::stated(&stated.path, stated.is_for_any_router);
            }
            #[cfg(feature = "axum")]
            if let Some(original) = self.head.extensions.get::<axum::extract::OriginalUri>()
                && !self.head.is_rewritten
            {
                return Forms::new(original.path());
            }
            Forms::new(self.head.uri.path())
        })
    }

    pub(crate) fn routing(&self) -> Routing<'a> {
        match self.head.extensions.get::<PublicPath>() {
            Some(PublicPath { route: Some(route), .. }) => return Routing::Matched(route),
            Some(_) => return Routing::Fallback,
            None if self.head.is_rewritten => return Routing::Fallback,
            None => {}
        }
        #[cfg(feature = "axum")]
        if let Some(matched) = self.head.extensions.get::<axum::extract::MatchedPath>() {
            return Routing::Matched(matched.as_str());
        } else if self.head.extensions.get::<axum::extract::OriginalUri>().is_some() {
            return Routing::Fallback;
        }
        Routing::NoRouter
    }

    /// Whether the request's method is among `methods`, as every one is if there are none.
    #[inline]
    pub(crate) fn method_in(&self, methods: &[Method]) -> bool {
        let covers = |method: &Method| {
            method == self.head.method || method == Method::GET && self.head.method == Method::HEAD
        };
        methods.is_empty() || methods.iter().any(covers)
    }
}
