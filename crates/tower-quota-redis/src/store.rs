use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use smallvec::SmallVec;
use tower_quota_core::{
    Adjust, Algorithm, Answer, Charge, Clock, Counters, End, GrantEnd, KeyHash, KeyPart, Micros,
    Offences, Outcome, Receipt, Records, Reply, Rule, Store, StoreError, SystemClock,
};

use crate::admit::Request;
use crate::config::RedisConfig;
use crate::exit::flushed;
use crate::job::{Operation, Scope};
use crate::keys::{NamedRule, Target, words};
use crate::link::Link;
use crate::lock;
use crate::records::RedisRecords;
use crate::remembered::{memory_of, name_of};

/// Keeps spending in Redis or Valkey, so that many processes enforce one limit. Clones share
/// their connections.
///
/// It connects on first use, from a task on the caller's tokio runtime, and a limiter uses it at once. When that runtime
/// shuts down, it first delivers what Redis is still owed.
#[derive(Clone)]
pub struct RedisStore {
    in_use: Arc<InUse>,
    clock: Arc<dyn Clock>,
}

/// Lets the driver end once the store and all its counters are gone.
struct InUse(Arc<Link>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.is_closed.store(true, SeqCst);
    }
}

/// The store's [`Counters`].
pub(crate) struct Opened {
    pub(crate) link: Arc<Link>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) rules: Vec<Rule>,
    policies: Vec<Arc<NamedRule>>,
    hash_key: [u8; 32],
    _in_use: Arc<InUse>,
}

struct Handle(Arc<Opened>);

impl RedisStore {
    /// A store that decides on the server's clock. This needs no runtime.
    pub fn new(config: RedisConfig) -> Self {
        Self::with_local_clock(config, Arc::new(SystemClock::new()))
    }

    /// The same, with `clock` to time the wait for a slot.
    pub fn with_local_clock(config: RedisConfig, clock: Arc<dyn Clock>) -> Self {
        Self { in_use: Arc::new(InUse(Arc::new(Link::new(config, None)))), clock }
    }
}

/// A store that has the server decide on `clock` too. This is for tests: processes whose
/// clocks differ would refill each other's quotas.
pub fn simulated(config: RedisConfig, clock: Arc<dyn Clock>) -> RedisStore {
    let link = Arc::new(Link::new(config, Some(Arc::clone(&clock))));
    RedisStore { in_use: Arc::new(InUse(link)), clock }
}

impl Store for RedisStore {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        let link = Arc::clone(&self.in_use.0);
        link.health.declare_metrics();
        let hash_key = blake3::derive_key("tower-quota partition 1", link.config.prefix.as_bytes());
        Arc::new(Handle(Arc::new(Opened {
            link,
            _in_use: Arc::clone(&self.in_use),
            clock: Arc::clone(&self.clock),
            rules: rules.to_vec(),
            policies: rules.iter().map(NamedRule::new).map(Arc::new).collect(),
            hash_key,
        })))
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        Some(Arc::new(RedisRecords(Arc::clone(&self.in_use.0))))
    }

    fn flush(&self) -> Reply<()> {
        let (link, serial) = (Arc::clone(&self.in_use.0), self.in_use.0.serial());
        Answer::Pending(Box::pin(async move { flushed(&link, serial).await }))
    }
}

pub(crate) fn unavailable() -> StoreError {
    StoreError::new("Redis cannot be reached")
}

pub(crate) fn out_of_memory() -> StoreError {
    StoreError::new("Redis is out of memory")
}

impl Opened {
    pub(crate) fn target(&self, charge: &Charge) -> Target {
        Target { policy: Arc::clone(&self.policies[charge.policy]), charge: *charge }
    }

    /// Sends `operation` now.
    fn ask(&self, operation: Operation, charge: &Charge) -> Reply<Outcome> {
        let (mut receiver, link) =
            (self.link.ask(operation, vec![self.target(charge)]), Arc::clone(&self.link));
        Answer::Pending(Box::pin(async move {
            let reply = link.reply(&mut receiver).await;
            reply.and_then(|mut reply| reply.take().pop()).ok_or_else(unavailable)
        }))
    }

    /// Other instances are told too, or they would write back what it forgets if Redis lost its data.
    fn reset(&self, charge: &Charge, scope: Scope) -> Reply<()> {
        let (target, link) = (self.target(charge), Arc::clone(&self.link));
        let life = memory_of(&target);
        let reset = self
            .ask(Operation::Reset { scope, remembered_until: link.server_now() + life }, charge);
        if charge.is_slot() {
            return reset.map(|reply| reply.map(drop));
        }
        let name = name_of(&target, scope);
        Answer::Pending(Box::pin(async move {
            reset.await?;
            // Redis could lose its data before this instance has read the list.
            lock(&link.seen_keys).reset(&name, link.server_now());
            RedisRecords(link).announce_reset(name, life).await
        }))
    }

    pub(crate) fn end(
        self: &Arc<Self>,
        charge: &Charge,
        receipt: Receipt,
        end: End,
    ) -> Reply<Outcome> {
        let target = self.target(charge);
        if charge.is_slot() {
            self.link.release(receipt.id, target);
        } else if target.needs_renewal() || end != End::Price(charge.cost) {
            if target.needs_renewal() {
                lock(&self.link.holds).release(receipt.id, &target);
            }
            return self.ask(Operation::End { receipt, end, at: self.link.server_now() }, charge);
        }
        // Redis is asked where the key stands only if somebody wants to know.
        let (opened, charge) = (Arc::clone(self), *charge);
        Answer::Pending(Box::pin(async move { opened.ask(Operation::Peek, &charge).await }))
    }
}

impl Counters for Handle {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        let mut bytes = SmallVec::<[u8; 128]>::new();
        key.iter().for_each(|part| part.write(|piece| bytes.extend_from_slice(piece)));
        KeyHash(words(blake3::keyed_hash(&self.0.hash_key, &bytes)))
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        let mut request = Request::new(Arc::clone(&self.0), charges);
        Answer::Pending(Box::pin(async move { request.decide().await }))
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.0.end(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.0.ask(Operation::Peek, charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        let (link, mut target) = (&self.0.link, self.0.target(charge));
        match change {
            Adjust::Reset => return self.0.reset(charge, Scope::Everything),
            Adjust::Unblock => return self.0.reset(charge, Scope::Block),
            Adjust::Excuse(span) => {
                link.tell(Operation::Excuse { until: link.server_now() + span }, target)
            }
            Adjust::Block(span) => {
                let at = link.server_now();
                link.tell(Operation::Block { until: at + span, at }, target)
            }
            Adjust::Offences { count, span } => {
                let at = link.server_now();
                link.tell(
                    Operation::Offences { offences: Offences { count, until: at + span }, at },
                    target,
                )
            }
            Adjust::Spend { .. } | Adjust::Refund { .. } if charge.is_slot() => {}
            Adjust::Refund { amount, age } => {
                link.tell(Operation::Refund { amount, at: link.server_now() - age }, target)
            }
            Adjust::Spend { amount, age, refill_delay } => {
                let is_bucket =
                    matches!(target.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket);
                let at =
                    link.server_now() - age + if is_bucket { refill_delay } else { Micros::ZERO };
                if link.server_now() - age >= charge.open_grant.at {
                    target.charge.open_grant = GrantEnd::default();
                }
                link.tell(Operation::Spend { amount, at }, target);
            }
            Adjust::Hold(id) => lock(&link.holds).hold(id, target, false),
            Adjust::Release(id) => link.release(id, target),
            _ => return Answer::Ready(Err(StoreError::new("Redis cannot make this change"))),
        }
        Answer::Ready(Ok(()))
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisStore").field(&self.in_use.0.config).finish()
    }
}
