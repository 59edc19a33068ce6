//! Checking that a node takes writes, and that it keeps them.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use redis::cmd;

use crate::config::RedisConfig;
use crate::health::{Failure, Health, Loss};
use crate::keys::hash_slot_of;
use crate::lock;
use crate::node::Node;

/// Says whether the key existed, and whether it is written now. A replica and a user without the
/// rights refuse the write. A full server still serves the keys that it has.
const SCRIPT: &str = "
    redis.call('TIME')
    local existed = redis.call('EXISTS', KEYS[1])
    if existed == 1 and ARGV[1] == '0' then return { 1, 0 } end
    local refusal = redis.pcall('SETEX', KEYS[1], ARGV[2], '').err
    if refusal and not string.find(refusal, 'OOM', 1, true) then return { err = refusal } end
    return { existed, refusal and 0 or 1 }";
/// Each node has two keys that are never read, and live for these seconds. One is seldom written and
/// the other soon expires, so whatever a server evicts by, one of them is among the first to go.
const LIVES: [u64; 2] = [3600, 20];

#[derive(Default)]
pub(crate) struct Probes {
    /// Gives this process's keys their name.
    name: OnceLock<u64>,
    written: Mutex<HashMap<String, Instant>>,
}

impl Probes {
    /// A node that `is_new` has to take a write, and in time: one too slow for the timeout would
    /// only fail again.
    pub(crate) async fn check(
        &self,
        node: &Node,
        is_new: bool,
        slots: &RangeInclusive<u16>,
        config: &RedisConfig,
        health: Option<&Health>,
    ) -> Result<(), Failure> {
        let tag = (0..1_000_000)
            .map(|n: u32| n.to_string())
            .find(|tag| slots.contains(&hash_slot_of(tag.as_bytes())))
            .unwrap_or_default();
        let patience = if is_new { config.timeout } else { config.patience() };
        let name = format!(
            "{}:1:{{{}}}:{:x}",
            config.prefix,
            tag,
            self.name.get_or_init(tower_quota_core::internal::random)
        );
        let touch = |life| self.touch(node, format!("{name}:{life}:probe"), life, is_new, patience);
        let policy = async { if is_new { eviction_policy(node, patience).await } else { None } };
        let (long, short, policy) = tokio::join!(touch(LIVES[0]), touch(LIVES[1]), policy);
        let was_dropped = long? | short?;
        if let Some(health) = health {
            policy.inspect(|policy| health.warn_of_eviction(policy));
            health.lost(Loss::Dropped, was_dropped.into());
        }
        Ok(())
    }

    /// Writes the key if it is due, and returns whether it had gone before its time.
    async fn touch(
        &self,
        node: &Node,
        key: String,
        life: u64,
        must_write: bool,
        patience: Duration,
    ) -> Result<bool, Failure> {
        let age = lock(&self.written).get(&key).map(Instant::elapsed);
        let is_due = must_write || age > Some(Duration::from_secs(life / 4));
        let mut probe = cmd("EVAL");
        probe.arg(SCRIPT).arg(1).arg(&key).arg(u8::from(is_due)).arg(life);
        let (existed, is_written) = match node.ask::<(bool, bool)>(&probe, patience).await? {
            // The slot has moved or is moving, which says nothing against the node.
            Err(error) if matches!(error.code(), Some("MOVED" | "ASK" | "TRYAGAIN")) => {
                return Ok(false);
            }
            answer => answer?,
        };
        let mut written = lock(&self.written);
        let is_early = |time: Instant| time.elapsed() < Duration::from_secs(life * 3 / 4);
        let was_dropped = !existed && written.remove(&key).is_some_and(is_early);
        written.extend(is_written.then(|| (key, Instant::now())));
        Ok(was_dropped)
    }
}

/// The server's policy, if it would evict and this user may ask.
async fn eviction_policy(node: &Node, patience: Duration) -> Option<String> {
    let info: String = node.ask(cmd("INFO").arg("memory"), patience).await.ok()?.ok()?;
    let value = |name: &str| info.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let policy = value("maxmemory_policy:").filter(|&policy| policy != "noeviction");
    policy.filter(|_| value("maxmemory:") != Some("0")).map(str::to_owned)
}
