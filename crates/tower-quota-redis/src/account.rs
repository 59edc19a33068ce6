//! What this store keeps for a rule, and the names of its keys.
//!
//! A name is `PREFIX:1:{PARTITION}:POLICY:RULE:PERIOD`, where 1 is the layout's version. The
//! braces put a partition's keys in one slot of a cluster.

use std::io::Write;

use std::sync::Arc;

use tower_quota_core::{Account, Charge, KeyPart, MemoryStore, Partition, Period, Rule, Store};

pub(crate) struct Shared {
    /// The same rule in memory, for `local` policies and for outages.
    local: Account,
    /// Stands for the rule's identity.
    pub(crate) id: u64,
    /// `}:POLICY:RULE:`
    middle: String,
}

impl Shared {
    pub(crate) fn open(rule: Rule, memory: &MemoryStore) -> Account {
        let [id, _] = words(blake3::hash(rule.identity().as_bytes()));
        let name = rule
            .name
            .to_ascii_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
        let middle = format!("}}:{name}:{:08x}:", id as u32);
        Account::new(rule.clone(), Arc::new(Self { local: memory.open(rule), id, middle }))
    }

    pub(crate) fn of(charge: &Charge) -> Option<&Self> {
        charge.account.state()
    }
}

pub(crate) fn words(hash: blake3::Hash) -> [u64; 2] {
    let (words, _) = hash.as_bytes().as_chunks();
    [u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1])]
}

/// The same charge for the memory store. The partition is hashed again with that store's secret
/// key, since anyone who knows the prefix can work out this one.
pub(crate) fn in_memory(charge: &Charge, memory: &MemoryStore) -> Charge {
    let mut local = charge.clone();
    if let Some(shared) = Shared::of(charge) {
        local.account = shared.local.clone();
        local.partition = memory.partition(&[KeyPart::Value(tag(charge.partition)[..].into())]);
    }
    local
}

pub(crate) fn write_key(name: &mut Vec<u8>, prefix: &str, charge: &Charge, suffix: &str) {
    let middle = Shared::of(charge).map_or("}", |shared| &shared.middle);
    for piece in [prefix.as_bytes(), b":1:{", &tag(charge.partition), middle.as_bytes()] {
        name.extend_from_slice(piece);
    }
    // Writing to memory cannot fail.
    let _ = match charge.limit.period() {
        Period::Seconds(seconds) => write!(name, "{seconds}{suffix}"),
        Period::Month => write!(name, "month{suffix}"),
        Period::AtOnce => write!(name, "now{suffix}"),
    };
}

/// The cluster slot of a partition's keys.
pub(crate) fn slot(partition: Partition) -> u16 {
    slot_of(&tag(partition))
}

pub(crate) fn slot_of(tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag) % 16384
}

/// All 128 bits in 22 characters. The server hashes and compares a name several times a write.
fn tag(Partition([high, low]): Partition) -> [u8; 22] {
    const DIGITS: &[u8; 64] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz-_";
    let bits = u128::from(high) << 64 | u128::from(low);
    std::array::from_fn(|place| DIGITS[(bits >> (6 * place)) as usize & 63])
}
