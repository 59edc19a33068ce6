//! How many bad signatures each address has sent in the current second.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;

use tower_quota_core::Micros;

use crate::lock;

/// Checking this many takes under a hundredth of a core, with the usual algorithms.
const MOST_IN_A_SECOND: u32 = 100;
const MAX_ADDRESSES: usize = 65_536;

#[derive(Default)]
pub(super) struct Failures(Mutex<Second>);

#[derive(Default)]
struct Second {
    ends: Micros,
    counts: HashMap<IpAddr, u32>,
}

impl Failures {
    pub(super) fn are_too_many(&self, address: IpAddr, now: Micros) -> bool {
        let second = lock(&self.0);
        now < second.ends && second.counts.get(&address) >= Some(&MOST_IN_A_SECOND)
    }

    pub(super) fn add(&self, address: IpAddr, now: Micros) {
        let mut second = lock(&self.0);
        if now >= second.ends || second.counts.len() >= MAX_ADDRESSES {
            *second = Second { ends: now + Micros::SECOND, counts: HashMap::new() };
        }
        *second.counts.entry(address).or_default() += 1;
    }
}
