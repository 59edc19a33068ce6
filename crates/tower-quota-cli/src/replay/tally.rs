//! What a replay counts as it goes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use tower_quota::store::{Charge, KeyPart, Micros};

use super::callers::Callers;
use super::peak::Logged;
use super::timeline::Timeline;

const MAX_ADDRESSES: usize = 8;

#[derive(Default)]
pub(super) struct Tally {
    pub(super) requests: u64,
    pub(super) refused: u64,
    pub(super) reasons: BTreeMap<String, u64>,
    pub(super) first: Micros,
    pub(super) current: Logged,
    /// The store has yet to be asked about the current request. Any other that asks has waited, and is trying again.
    pub(super) is_unasked: bool,
    /// The current request's charges that may wait for refunds, so that their refusal is not final.
    pub(super) held_up: Vec<Charge>,
    /// For each policy, whether it is in shadow mode, where nothing waits.
    pub(super) shadows: Vec<bool>,
    /// For each policy, the bodies whose bytes it counts.
    pub(super) count_bytes: Vec<Option<tower_quota::CountBytes>>,
    pub(super) timeline: Timeline,
    pub(super) callers: Callers,
    /// The first few different addresses that keys have held, with how often, and how many keys held any.
    pub(super) addresses: Vec<(IpAddr, u64)>,
    pub(super) address_keys: u64,
}

impl Tally {
    pub(super) fn begin(&mut self, logged: Logged) {
        if self.requests == 0 {
            self.first = logged.time;
        }
        (self.requests, self.current) = (self.requests + 1, logged);
        self.is_unasked = true;
        self.timeline.bin(logged.time).0 += 1;
    }

    pub(super) fn note_key(&mut self, key: &[KeyPart<'_>]) {
        for part in key {
            let KeyPart::Address(address) = part else { continue };
            self.address_keys += 1;
            match self.addresses.iter().position(|(known, _)| known == address) {
                Some(index) => self.addresses[index].1 += 1,
                None if self.addresses.len() < MAX_ADDRESSES => self.addresses.push((*address, 1)),
                None => {}
            }
        }
    }

    pub(super) fn refuse(&mut self, time: Micros, reason: &str, held_up: &[Charge]) {
        for charge in held_up {
            self.callers.refuse_later(charge);
        }
        self.refused += 1;
        self.timeline.bin(time).1 += 1;
        match self.reasons.get_mut(reason) {
            Some(count) => *count += 1,
            None => drop(self.reasons.insert(reason.to_owned(), 1)),
        }
    }
}
