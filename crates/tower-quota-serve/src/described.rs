//! The method and the target of a request that another server has received.

use std::borrow::Cow;

use http::{Method, Uri};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

/// What some servers accept in a target although a URI cannot hold it. Bytes beyond ASCII are escaped too.
const STRAY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Some frameworks take `post` for `POST`.
pub(crate) fn method(name: &[u8]) -> Result<Method, &'static str> {
    let name: Cow<'_, [u8]> = if name.iter().any(u8::is_ascii_lowercase) {
        name.to_ascii_uppercase().into()
    } else {
        name.into()
    };
    Method::from_bytes(&name).map_err(|_| "give a method, like GET")
}

/// The path and the query of a target as the client sent it, which can be a whole URL.
pub(crate) fn target(sent: &[u8]) -> Result<Uri, &'static str> {
    const FIX: &str = "give the path as the client sent it, like /orders/7?page=2";
    let escaped = || Uri::try_from(percent_encode(sent, STRAY).to_string());
    let uri = Uri::try_from(sent).or_else(|_| escaped()).map_err(|_| FIX)?;
    match uri.path_and_query() {
        Some(_) if uri.authority().is_none() => Ok(uri),
        // The host comes from its own header, which the URL may contradict.
        Some(own) if uri.scheme().is_some() => Ok(own.clone().into()),
        _ => Err(FIX),
    }
}
