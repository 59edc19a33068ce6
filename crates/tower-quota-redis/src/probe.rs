//! Checking that a node takes writes, and noticing when it may have lost them.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use redis::cmd;
use tower_quota_core::internal::random;

use crate::config::RedisConfig;
use crate::health::{Failure, Health, Loss};
use crate::keys::hash_slot_of;
use crate::lock;
use crate::node::Node;

/// Each node has two keys that are never read, and live for these seconds. One is seldom written and
/// the other soon expires, so whatever a server evicts by, one of them is among the first to go.
const LIVES: [u64; 2] = [3600, 20];

#[derive(Default)]
pub(crate) struct Probes {
    /// Gives this process's keys their name.
    name: OnceLock<u64>,
    /// By the hash tag of the keys.
    nodes: Mutex<HashMap<String, Probed>>,
}

/// What is known of whichever node serves some slots.
#[derive(Clone, Default)]
struct Probed {
    written: [Option<Instant>; 2],
    answered: Option<Instant>,
    /// Changes when the server restarts or another takes its place. A user may not be allowed to ask for it.
    run_id: Option<String>,
    evicts: bool,
}

/// Some slots may have lost what was written to them.
pub(crate) struct Lost {
    pub(crate) slots: Vec<RangeInclusive<u16>>,
    pub(crate) last_intact: Instant,
}

/// The losses that probes have found.
#[derive(Default)]
pub(crate) struct Losses {
    count: AtomicU64,
    is_pending: AtomicBool,
    pending: Mutex<Vec<Lost>>,
}

impl Losses {
    pub(crate) fn add(&self, lost: Lost) {
        lock(&self.pending).push(lost);
        self.is_pending.store(true, Relaxed);
        self.count.fetch_add(1, Relaxed);
    }

    /// How many there have been.
    pub(crate) fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.is_pending.load(Relaxed)
    }

    pub(crate) fn take(&self) -> Vec<Lost> {
        self.is_pending.store(false, Relaxed);
        std::mem::take(&mut lock(&self.pending))
    }
}

impl Probes {
    /// A node that `is_new` has to take a write, and in time: one too slow for the timeout would
    /// only fail again. If the node may have lost data, this returns when it last had not.
    pub(crate) async fn check(
        &self,
        node: &Node,
        is_new: bool,
        slots: &RangeInclusive<u16>,
        config: &RedisConfig,
        health: Option<&Health>,
    ) -> Result<Option<Instant>, Failure> {
        let tag = (0..1_000_000)
            .map(|n: u32| n.to_string())
            .find(|tag| slots.contains(&hash_slot_of(tag.as_bytes())))
            .unwrap_or_default();
        let mut probed = lock(&self.nodes).get(&tag).cloned().unwrap_or_default();
        let name = format!("{}:1:{{{tag}}}:{:x}", config.prefix, self.name.get_or_init(random));
        let mut probe = cmd("EVAL");
        probe
            .arg(include_str!("lua/probe.lua"))
            .arg(2)
            .arg(&LIVES.map(|life| format!("{name}:{life}:probe")));
        for (written, life) in probed.written.into_iter().zip(LIVES) {
            let is_due = is_new
                || written.is_some_and(|time| time.elapsed() > Duration::from_secs(life / 4));
            probe.arg(u8::from(is_due)).arg(life);
        }
        let patience = if is_new { config.timeout } else { config.patience() };
        // For each key, whether it existed and whether it is written now.
        let (long, short, info): ((bool, bool), _, String) =
            match node.ask(probe.arg(u8::from(is_new)), patience).await? {
                // The slot has moved or is moving, which says nothing against the node.
                Err(error) if matches!(error.code(), Some("MOVED" | "ASK" | "TRYAGAIN")) => {
                    return Ok(None);
                }
                answer => answer?,
            };

        // After a long idle time the keys have expired, so a flush in that time would leave no trace.
        let cannot_tell = !long.0 && probed.written[0].is_some();
        let mut was_dropped = false;
        for ((written, life), (existed, is_written)) in
            probed.written.iter_mut().zip(LIVES).zip([long, short])
        {
            let is_early = |time: Instant| time.elapsed() < Duration::from_secs(life * 3 / 4);
            was_dropped |= !existed && written.take().is_some_and(is_early);
            if is_written {
                *written = Some(Instant::now());
            }
        }
        // Writing back what a full server has evicted would only have it evict more.
        let mut may_have_lost = (was_dropped || cannot_tell) && !probed.evicts;
        if is_new {
            let value =
                |name: &str| info.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            let policy = value("maxmemory_policy:")
                .filter(|&policy| policy != "noeviction" && value("maxmemory:") != Some("0"));
            if let (Some(health), Some(policy)) = (health, policy) {
                health.warn_of_eviction(policy);
            }
            may_have_lost |=
                probed.run_id.is_none() || probed.run_id.as_deref() != value("run_id:");
            (probed.run_id, probed.evicts) =
                (value("run_id:").map(str::to_owned), policy.is_some());
        }
        if let Some(health) = health {
            health.lost(Loss::Dropped, was_dropped.into());
        }
        let last_answer = probed.answered.replace(Instant::now());
        lock(&self.nodes).insert(tag, probed);
        Ok(last_answer.filter(|_| may_have_lost))
    }
}
