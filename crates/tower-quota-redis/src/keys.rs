//! The names of keys in Redis.
//!
//! A name is `PREFIX:1:{HASH}:POLICY:RULE:PERIOD`, where 1 is the layout's version. The braces put
//! all that is kept for one caller in one slot of a cluster.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tower_quota_core::Algorithm::{
    FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket,
};
use tower_quota_core::internal::random;
use tower_quota_core::{Algorithm, Charge, KeyHash, Period, Rule};

pub(crate) type Name = smallvec::SmallVec<[u8; 96]>;

/// Equal for the charges that have one state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StateId {
    pub(crate) rule: u64,
    pub(crate) key: KeyHash,
    pub(crate) period: Period,
}

/// The rule and the key are hashes already, so one word of them is enough.
impl Hash for StateId {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.rule ^ self.key.0[0] ^ u64::from(self.period.code()));
    }
}

/// A rule, with its part of the names.
pub(crate) struct NamedRule {
    pub(crate) rule: Rule,
    /// Stands for the rule's identity.
    pub(crate) id: u64,
    /// The same for its calendar months and lifetimes, which outlast a change of algorithm.
    month_id: u64,
    /// Redis has shown that several limits spend from some of its keys.
    pub(crate) needs_notes: AtomicBool,
    /// `}:POLICY:RULE:`
    middle: String,
    /// `RULE` under a fixed window, and then under each other algorithm that can have months.
    pub(crate) siblings: [u32; 5],
}

/// A charge together with its policy.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) policy: Arc<NamedRule>,
    pub(crate) charge: Charge,
}

impl Deref for Target {
    type Target = Charge;

    fn deref(&self) -> &Charge {
        &self.charge
    }
}

impl NamedRule {
    pub(crate) fn new(rule: &Rule) -> Self {
        let id = |algorithm| words(blake3::hash(rule.identity_under(algorithm).as_bytes()))[0];
        let name = rule
            .name
            .to_ascii_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
        let with_months = [FixedWindow, TokenBucket, LeakyBucket, SlidingWindow, SlidingLog];
        Self {
            rule: rule.clone(),
            id: id(rule.algorithm),
            month_id: id(FixedWindow),
            needs_notes: false.into(),
            middle: format!("}}:{name}:{:08x}:", id(rule.algorithm) as u32),
            siblings: with_months.map(|other| id(other) as u32),
        }
    }
}

impl Target {
    pub(crate) fn rule(&self) -> &Rule {
        &self.policy.rule
    }

    pub(crate) fn id(&self) -> StateId {
        let (policy, period) = (&self.policy, self.limit.period());
        let rule = if period.is_always_fixed() { policy.month_id } else { policy.id };
        StateId { rule, key: self.key, period }
    }

    pub(crate) fn algorithm(&self) -> Algorithm {
        self.rule().algorithm.for_limit(&self.limit)
    }

    /// Whether Redis notes that this charge is in flight, and so needs to hear of its end.
    pub(crate) fn needs_renewal(&self) -> bool {
        self.is_slot() || self.refundable && self.tracks_pending()
    }

    /// Whether it makes a difference to Redis that a refundable charge is in flight.
    pub(crate) fn tracks_pending(&self) -> bool {
        let rule = self.rule();
        rule.block_for.0 > 0
            || rule.expects_refunds_for(self)
            || rule.reports_pending
            || self.algorithm() == TokenBucket
    }

    pub(crate) fn name(&self, prefix: &str, suffix: &str) -> Name {
        let mut digits = itoa::Buffer::new();
        let period = match self.limit.period() {
            Period::Seconds(seconds) => digits.format(seconds),
            Period::Month => "month",
            Period::Quarter => "quarter",
            Period::Year => "year",
            Period::Lifetime => "lifetime",
            Period::AtOnce => "now",
            other => unreachable!("core has this crate's version, but {other:?} has no name here"),
        };
        let (mut name, middle) = (Name::new(), self.policy.middle.as_bytes());
        for piece in [
            prefix.as_bytes(),
            b":1:{",
            &tag(self.key),
            middle,
            period.as_bytes(),
            suffix.as_bytes(),
        ] {
            name.extend_from_slice(piece);
        }
        name
    }
}

pub(crate) fn words(hash: blake3::Hash) -> [u64; 2] {
    let (words, _) = hash.as_bytes().as_chunks();
    [u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1])]
}

/// A name for a journal in the same slot as `key`, which no other process has.
pub(crate) fn journal(prefix: &str, key: KeyHash) -> String {
    format!("{prefix}:1:{{{}}}:{:x}:journal", String::from_utf8_lossy(&tag(key)), random())
}

/// The cluster slot of a caller's keys.
pub(crate) fn hash_slot(key: KeyHash) -> u16 {
    hash_slot_of(&tag(key))
}

pub(crate) fn hash_slot_of(tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag) % 16384
}

/// All 128 bits in 22 characters. The server hashes and compares a name several times a write.
fn tag(key: KeyHash) -> [u8; 22] {
    const DIGITS: &[u8; 64] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz-_";
    let bits = u128::from_be_bytes(key.to_bytes());
    std::array::from_fn(|place| DIGITS[(bits >> (6 * place)) as usize & 63])
}
