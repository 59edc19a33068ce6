//! The [`Store`](tower_quota_core::Store) for Redis and Valkey: standalone, Sentinel and Cluster.
//!
//! A service gets it by turning on `tower-quota`'s `redis` feature and adding `[store.redis]` to
//! its policy file. Use this crate directly to share a client's budget.
//!
//! ```
//! use tower_quota_redis::{RedisConfig, RedisStore};
//!
//! let config = RedisConfig::url("redis://:secret@127.0.0.1:6379")?.with_prefix("shop")?;
//! assert!(!format!("{config:?}").contains("secret"));
//!
//! // This does not connect, so a server can start while Redis is down.
//! let store = RedisStore::new(config);
//! # Ok::<(), tower_quota_redis::RedisConfigError>(())
//! ```
//!
//! # When Redis loses data
//!
//! An instance notices within a second that Redis has restarted, failed over or been flushed; an idle one
//! does so at its next request. It then writes back the orders, and the spending, blocks and offences that
//! Redis had last reported to it, for up to 250,000 keys. If there were more, it has kept those that were
//! blocked or had spent most. Usage is never written back.
//!
//! - Of several instances' counters, the highest counts, and never their sum.
//! - A `reset`, an `unblock` or a change to an order that is later than an instance's copy stands, as long as
//!   Redis or another instance still knows of it.
//! - A sliding log comes back as one entry, so it frees all of its spending at once, a period after its last
//!   request.
//!
//! # An idle instance
//!
//! A limiter connects as soon as it is built inside a tokio runtime, and otherwise at its first request. It
//! then sends about four commands a second, to follow the orders and check the server. After a minute with no
//! request and no open permit it sends none, which matters where each command is billed. Its next request
//! waits for the orders, up to the [timeout](RedisConfig::with_timeout).
//!
//! # Differences from the memory store
//!
//! - **In a cluster, a request is not one atomic step.** One caller's keys are in one hash slot. If a request's
//!   policies have different keys, it is charged in each hash slot and refunded if any refuses. So another
//!   request can briefly be refused for a charge that is about to be refunded, but none is admitted over a
//!   limit. The same holds when some policies are `local`.
//! - **Refusals are cached.** An instance repeats a rate refusal to the same caller without asking Redis, until
//!   the wait is over or for one second at most. So a reset by another process takes up to a second. Refusals
//!   that leave some quota, those under concurrency policies, and those of charges that can be refunded are never
//!   cached.
//! - **Waiting for a concurrency slot** is first come, first served across the fleet. A waiting request asks
//!   Redis again every 10 to 250 ms, more often near the front of the queue. An instance renews its slots every
//!   second, and Redis frees one that has not been renewed for five.
//! - **Long sliding logs.** One call of the script reads about 10,000 entries at most. Past that, `Retry-After`
//!   may be longer than it has to be, but is never too short.
//!
//! # What is stored
//!
//! A caller's spending under one policy is one Redis key, named `PREFIX:1:{HASH}:POLICY:RULE:PERIOD`:
//!
//! | Part | Meaning |
//! |---|---|
//! | `1` | The layout's version |
//! | `HASH` | 128 bits of BLAKE3 over the key's value, keyed from the prefix. The value itself is never sent |
//! | `RULE` | A hash of the policy's name, algorithm and key |
//! | `PERIOD` | Seconds, `month`, `quarter`, `year`, `lifetime`, or `now` for concurrency |
//!
//! It expires within a minute of the quota having refilled. A fixed window of whole days stays for up to two
//! days more, and a metered one for another period. A lifetime's has no TTL, or one of two centuries if the
//! user may not `SET`. A month or longer outlasts a change of algorithm: it moves to its new name when it is
//! next written. Events are counted under the policy name `POLICY_events`.
//!
//! The value is five or ten little-endian doubles, which `lua/prelude.lua` describes. The key can have others
//! beside it, with these endings:
//!
//! | Ending | Holds |
//! |---|---|
//! | `:log`, `:settled` | A sliding log's entries, as sorted sets |
//! | `:slots`, `:queue`, `:waiting` | Concurrency slots and the requests that wait for one, as sorted sets |
//! | `:notes` | For a key that was reset or unblocked, is shared by several plans, or has offences or refundable charges in flight: see `lua/notes.lua`. A key with such a charge is kept for at least ten minutes |
//! | `:import` | For 100 days, a metered total as release 0.2 left it |
//!
//! **Orders** (grants, overrides, bans and switches of mode) are in `PREFIX:1:{orders}:list`, which does not
//! expire. Beside it are `:version`, and `:changes` and `:resets`, which name the last 10,000 orders that have
//! changed and keys that were reset or unblocked. Each instance asks every 0.4 s for what is new in those.
//!
//! **The ledger** of a policy with `label` or `meter`, or whose callers have limits of their own, is in 64
//! parts, `PREFIX:1:{ledger:ID:PART}`. Each has a sorted set for every day, such as `:2026-01-31`, and
//! `:callers`, `:days`, `:writers` and `:gaps`: see `lua/ledger.lua`. Under `meter` none has a TTL: instances
//! remove the days that are too old. A caller takes about 120 bytes for each day on which it calls. An instance
//! has a second connection for the ledger. The orders and `:callers` hold the key parts that `label` names, and
//! no other.
//!
//! **Each instance** has keys of its own. A `:journal` key holds the answer to its last call, so that it can ask
//! again for an answer that was lost. An instance usually has two, or in a cluster one or two for each hash slot
//! in use. They are deleted after an idle minute; any that an instance leaves behind expire in a day. Two
//! `:probe` keys on each node show whether Redis drops keys.
#![forbid(unsafe_code)]

mod admit;
mod answers;
mod backlog;
mod config;
mod discover;
mod driver;
mod exit;
mod health;
mod holds;
mod job;
mod keys;
mod lane;
mod ledger;
mod link;
mod node;
mod packing;
mod probe;
mod protocol;
mod records;
mod remembered;
mod routes;
mod script;
mod sets;
mod store;
mod telemetry;
mod tls;

pub use config::{RedisConfig, RedisConfigError};
pub use store::RedisStore;
pub use tls::RedisTls;

/// What tower-quota's own tests need. It can change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::store::simulated;
}

/// Locks a mutex whose contents a panic cannot leave half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
