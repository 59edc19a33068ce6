//! The orders that are not for one caller under one policy: switches of mode, and bans everywhere.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arc_swap::{ArcSwap, Guard};
use tower_quota_core::{KeyHash, Micros, Record};

use super::order::{Order, OrderKind, utc};
use super::{KIND, Orders, Subject};
use crate::config::Mode;
use crate::lock;
use crate::matching::{Banned, Blocklist, EVERYWHERE};
use crate::syntax::address::parse_range;
use crate::syntax::word;

/// What their ids have in place of a policy's.
pub(super) const GENERAL: [u8; 8] = *b"\0general";

/// The mode of each policy that has been switched, by its name in lower case.
pub(crate) type Switches = BTreeMap<String, Mode>;

/// What those that are in force come to.
#[derive(Default)]
pub(crate) struct General {
    pub(crate) switches: Switches,
    pub(crate) blocklist: Blocklist,
    /// Each with what it bans, if it is a ban.
    pub(crate) orders: Vec<(Order, Option<Banned>)>,
    records: Vec<Record>,
    /// In UTC. When the first of them ends.
    first_end: Option<Micros>,
}

/// The latest [`General`], with the version of the list that it is from.
#[derive(Default)]
pub(super) struct KnownGeneral {
    latest: ArcSwap<Latest>,
    renewing: Mutex<()>,
}

#[derive(Default)]
pub(crate) struct Latest {
    version: u64,
    pub(crate) general: Arc<General>,
}

impl General {
    fn new(records: Vec<Record>, now: Micros) -> Self {
        let read = |record: &Record| {
            let order =
                Order::from_record(EVERYWHERE, record).filter(|order| !order.is_over(now))?;
            let banned = banned_by(&order, record);
            Some((order, banned))
        };
        let orders: Vec<_> = records.iter().filter_map(read).collect();
        let switch = |(order, _): &(Order, _)| match order.kind {
            OrderKind::Mode(mode) => Some((order.policy.to_ascii_lowercase(), mode)),
            _ => None,
        };
        Self {
            switches: orders.iter().filter_map(switch).collect(),
            blocklist: Blocklist::new(orders.iter().filter_map(|(_, banned)| banned.clone())),
            first_end: orders.iter().filter_map(|(order, _)| order.until).map(utc).min(),
            orders,
            records,
        }
    }
}

/// A range is in the label. A value's fingerprint is the second half of the id's key.
fn banned_by(order: &Order, record: &Record) -> Option<Banned> {
    let (name, text) = order.caller.parts().next()?;
    Some(match parse_range(text) {
        Ok(range) if name == "ip" => Banned::Range(range),
        _ => Banned::Value(
            word::canonical(name),
            u64::from_be_bytes(*record.id.get(..KIND)?.last_chunk()?),
        ),
    })
}

impl Subject {
    /// Of a switch or a ban everywhere, given two words that stand for what it is about.
    pub(crate) fn general(KeyHash(words): KeyHash) -> Self {
        let mut id = [0; KIND];
        id.copy_from_slice(
            [GENERAL, words[0].to_be_bytes(), words[1].to_be_bytes()].as_flattened(),
        );
        Self(id)
    }
}

impl Orders {
    /// As this process's copy has them now. They are read again only when that changes or one ends.
    #[inline]
    pub(crate) fn general(&self) -> Guard<Arc<Latest>> {
        let latest = self.general.latest.load();
        if latest.version == self.copy.version() && self.holds(&latest.general) {
            return latest;
        }
        self.renew_general();
        self.general.latest.load()
    }

    pub(crate) fn has_other_switches(&self) -> bool {
        self.general().general.switches != self.switches
    }

    fn holds(&self, general: &General) -> bool {
        general.first_end.is_none_or(|end| self.clock.now().utc < end)
    }

    #[cold]
    fn renew_general(&self) {
        let _one_at_a_time = lock(&self.general.renewing);
        let (latest, version) = (self.general.latest.load(), self.copy.version());
        let holds = self.holds(&latest.general);
        if latest.version == version && holds {
            return;
        }
        // Most changes to the list are to other orders.
        let general = match self.copy.read(&GENERAL) {
            records if holds && records == latest.general.records => Arc::clone(&latest.general),
            records => Arc::new(General::new(records, self.clock.now().utc)),
        };
        self.general.latest.store(Arc::new(Latest { version, general }));
    }
}
