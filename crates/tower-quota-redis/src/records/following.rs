//! Keeping this process's copy of the orders in step with Redis, and Redis in step with the copy when it has lost data.

use std::collections::HashMap;

use tower_quota_core::{Micros, Record, StoreError};

use super::{Server, decode, read};
use crate::ledger::report_gaps;
use crate::lock;
use crate::script::NEWS;
use crate::sets::PAGE;

/// This bounds how long one write keeps the server from its other clients.
const WRITTEN_AT_ONCE: usize = 250;

/// How far the copy has got. Times are the server's.
#[derive(Clone, Copy, Default)]
pub(super) struct Following {
    /// `None` until the list has been read, and 0 while Redis has none.
    version: Option<u64>,
    began: u64,
    /// The time of the last change that the copy has.
    changed: u64,
    /// When the copy was last known to be whole.
    copied: u64,
    last_reset: u64,
    /// How many of the probes' losses have been dealt with.
    losses: u64,
}

/// What `news.lua` returns.
struct News {
    time: u64,
    marks: HashMap<String, u64>,
    changes: Vec<(Vec<u8>, u64, Vec<u8>)>,
    resets: Vec<(Vec<u8>, u64)>,
}

impl News {
    fn mark(&self, name: &str) -> u64 {
        self.marks.get(name).copied().unwrap_or(0)
    }

    /// Whether release 0.2 has made the last change, of which there is then no log.
    fn is_from_old_release(&self) -> bool {
        self.mark("version") != self.mark("logged")
    }
}

impl Server<'_> {
    pub(super) async fn follow(&self) -> Result<(), StoreError> {
        let mut known = *lock(&self.link.lists.following);
        loop {
            let has_more = self.take_news(&mut known).await;
            // Progress is kept even if the call has then failed.
            *lock(&self.link.lists.following) = known;
            if !has_more? {
                return Ok(());
            }
        }
    }

    /// Returns whether there is more.
    async fn take_news(&self, known: &mut Following) -> Result<bool, StoreError> {
        let (sets, orders) = (&self.sets, &self.link.lists.orders);
        let mut call =
            NEWS.call(&["list", "version", "changes", "resets"].map(|name| sets.key(name)));
        // A process that has seen nothing yet has no use for what has happened before.
        let since =
            if known.version.is_some() { [known.changed, known.last_reset] } else { [1 << 53; 2] };
        let (time, marks, changes, resets) =
            sets.run(Some(&NEWS), call.arg((&since, PAGE))).await?;
        let news = News { time, marks, changes, resets };
        for (name, time) in &news.resets {
            lock(&self.link.seen_keys).reset(name, Micros(*time));
            known.last_reset = *time;
        }

        let (version, losses) = (news.mark("version"), sets.routes.losses.count());
        if losses != known.losses {
            report_gaps(sets.routes, &self.link.written).await;
        }
        let has_gone_back = version == 0
            || news.mark("changed") < known.changed
            || known.began > 0 && known.began != news.mark("began");
        let had_another_list = known.version.is_some_and(|had| had != 0 && had != version);
        if had_another_list && (has_gone_back || losses != known.losses) {
            self.write_back(known.copied, news.is_from_old_release()).await?;
            // Whatever Redis has now is read whole.
            (known.version, known.changed, known.losses) = (Some(0), 0, losses);
            return Ok(true);
        }
        known.losses = losses;
        if known.version.is_some() && news.mark("busy") > news.time {
            return Ok(false);
        }

        let is_logged = known.version > Some(0)
            && news.mark("unlogged") <= known.changed
            && !news.is_from_old_release();
        if known.version != Some(version) && !is_logged {
            let records = if version == 0 { Vec::new() } else { read(sets, &[]).await? };
            // What was read from a server that has lost data meanwhile must not replace the copy.
            if sets.routes.losses.count() != losses {
                return Ok(true);
            }
            orders.replace(records);
        } else if known.version != Some(version) {
            for (id, time, member) in &news.changes {
                let deleted =
                    || Record { id: id.clone(), value: Vec::new(), expires: Micros::ZERO };
                // A copy that is full has expired orders, which it drops within a second.
                orders.put(decode(member).unwrap_or_else(deleted), self.link.server_now())?;
                known.changed = *time;
            }
            if news.changes.len() == PAGE {
                return Ok(true);
            }
        }
        known.began = news.mark("began");
        if known.version.is_none() {
            known.last_reset = news.time;
        }
        (known.version, known.changed, known.copied) =
            (Some(version), news.mark("changed"), news.time);
        Ok(news.resets.len() == PAGE)
    }

    /// Makes the list what the copy was at the time `copied`, but for the orders that have changed since.
    /// Release 0.2 does not say when it has changed one, so beside it orders are `only_added`.
    async fn write_back(&self, copied: u64, only_added: bool) -> Result<(), StoreError> {
        // A copy that is newer stops this one, and this one stops any that is older.
        if !self.write(&[], Some(copied), true).await? {
            return Ok(());
        }
        let mut stored: HashMap<_, _> = read(&self.sets, &[])
            .await?
            .into_iter()
            .map(|record| (record.id.clone(), record))
            .collect();
        let mut changes = self.link.lists.orders.read(&[]);
        changes.retain(|own| {
            stored.remove(&own.id).is_none_or(|stored| stored != *own && !only_added)
        });
        let lifted = stored.into_values().filter(|_| !only_added);
        changes.extend(lifted.map(|record| Record { expires: Micros::ZERO, ..record }));
        for page in changes.chunks(WRITTEN_AT_ONCE) {
            self.write(page, Some(copied), true).await?;
        }
        if self.write(&[], Some(copied), false).await? && !changes.is_empty() {
            tracing::warn!(target: "tower_quota", count = changes.len(), "Redis had lost changes to the orders, so they are written back");
        }
        Ok(())
    }
}
