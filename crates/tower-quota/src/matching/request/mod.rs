//! What policies need to know of a request, each thing worked out at most once.

mod client;
mod forwarding;
mod proxy_check;
mod source;

use std::cell::{Cell, OnceCell};

use http::{Extensions, HeaderMap, Method, Request, Uri};

pub(crate) use self::client::{Client, ClientFinder};
pub(crate) use self::source::{Ambiguous, Value};
use crate::extension::Identity;
use crate::syntax::path::Forms;

/// A request without its body, so that the code which reads it is compiled once.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    pub(crate) method: &'a Method,
    pub(crate) uri: &'a Uri,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) extensions: &'a Extensions,
}

impl<'a> Head<'a> {
    #[inline]
    pub(crate) fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }
}

pub(crate) struct View<'a> {
    pub(crate) head: &'a Head<'a>,
    pub(crate) identity: Option<&'a Identity>,
    finder: &'a ClientFinder,
    client: Cell<Option<Client>>,
    forms: OnceCell<Forms<'a>>,
}

/// What an axum router has made of the request.
#[cfg_attr(not(feature = "axum"), expect(dead_code))]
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
            client: Cell::new(None),
            forms: OnceCell::new(),
        }
    }

    /// `None` if the server supplies no address.
    #[inline(always)]
    pub(crate) fn client(&self) -> Option<Client> {
        if let Some(known) = self.client.get() {
            return Some(known);
        }
        let client = self.finder.find(self.head.extensions, self.head.headers);
        self.client.set(client);
        client
    }

    /// The full public path, also inside a nested router.
    #[inline]
    pub(crate) fn path(&self) -> &Forms<'a> {
        self.forms.get_or_init(|| {
            #[cfg(feature = "axum")]
            if let Some(original) = self.head.extensions.get::<axum::extract::OriginalUri>() {
                return Forms::new(original.path());
            }
            Forms::new(self.head.uri.path())
        })
    }

    pub(crate) fn routing(&self) -> Routing<'a> {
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
