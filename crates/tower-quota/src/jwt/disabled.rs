//! Without the `jwt` feature there is no verifier, so the seam compiles to nothing.

use std::net::IpAddr;
use std::sync::Arc;

use tower_quota_core::Clock;

use super::Checked;
use crate::config::{Jwt, Settings};

#[derive(Default)]
pub(crate) struct KeptKeys {}

pub(crate) enum Verifier {}

impl Verifier {
    pub(crate) fn open(_: &Settings, _: &KeptKeys, _: &Arc<dyn Clock>) -> Option<Self> {
        None
    }

    pub(crate) fn check(&self, _: &[u8], _: &dyn Fn() -> Option<IpAddr>) -> Checked {
        match *self {}
    }
}

pub(crate) fn check_key_file(_: &Jwt) -> Result<(), String> {
    Ok(())
}
