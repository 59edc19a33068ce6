//! All the lanes of a store.

use std::collections::BTreeMap;

use crate::lane::Lane;

#[derive(Default)]
pub(crate) struct Lanes {
    pub(super) by_slot: BTreeMap<u16, Lane>,
    /// The size of all their backlogs.
    pub(super) records: usize,
    /// The number of the driver that is in charge.
    pub(crate) driver: u64,
}

impl Lanes {
    pub(crate) fn unconfirmed(&self, serial: u64) -> usize {
        self.by_slot.values().map(|lane| lane.unconfirmed(serial)).sum()
    }

    pub(crate) fn len(&self) -> usize {
        self.by_slot.len()
    }

    /// Makes a new driver the one in charge, and returns its number.
    pub(crate) fn take_over(&mut self) -> u64 {
        self.by_slot.values_mut().for_each(Lane::mark_calls_unconfirmed);
        self.driver += 1;
        self.driver
    }

    /// Changes a lane, and keeps count of the records.
    pub(super) fn change<T>(&mut self, slot: u16, change: impl FnOnce(&mut Lane) -> T) -> T {
        let lane = self.by_slot.entry(slot).or_default();
        let before = lane.backlog.len();
        let result = change(lane);
        self.records = self.records + lane.backlog.len() - before;
        result
    }
}
