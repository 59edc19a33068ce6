//! Sorted sets that share a hash tag, and so a slot of a cluster. Every call on them can be repeated.

use std::fmt::Display;

use redis::{Cmd, FromRedisValue, cmd};
use tower_quota_core::StoreError;

use crate::keys::hash_slot_of;
use crate::routes::Routes;
use crate::script::{Invocation, Script};

/// This bounds how long one read keeps the server from its other clients.
pub(crate) const PAGE: usize = 1000;

pub(crate) struct Sets<'a> {
    pub(crate) routes: &'a Routes,
    pub(crate) tag: String,
}

impl Sets<'_> {
    pub(crate) fn key(&self, name: impl Display) -> String {
        format!("{}:1:{{{}}}:{name}", self.routes.config.prefix, self.tag)
    }

    pub(crate) async fn run<T: FromRedisValue>(
        &self,
        script: Option<&'static Script>,
        command: &mut Cmd,
    ) -> Result<T, StoreError> {
        let invocation = Invocation { script, command: command.take() };
        Ok(self.routes.run(hash_slot_of(self.tag.as_bytes()), &invocation).await?)
    }

    /// The members of the set `name` from those that start with `first` to those that start with `last`.
    pub(crate) async fn members(
        &self,
        name: &str,
        [first, last]: [&[u8]; 2],
    ) -> Result<Vec<Vec<u8>>, StoreError> {
        let (mut members, mut from) = (Vec::new(), [b"[", first].concat());
        let to = [b"[", last, &[0xff; 65]].concat();
        loop {
            let range = (self.key(name), &from, &to, "LIMIT", 0, PAGE);
            let mut page: Vec<Vec<u8>> = self.run(None, cmd("ZRANGEBYLEX").arg(range)).await?;
            let next = page.get(PAGE - 1).map(|last| [b"(", &last[..]].concat());
            members.append(&mut page);
            let Some(next) = next else { return Ok(members) };
            from = next;
        }
    }
}
