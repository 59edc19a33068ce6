//! Support's orders. Grants, overrides and bans attach at [`Orders::adjust`], before the store is asked. Switches and
//! bans everywhere attach at [`Orders::general`], before the policies are matched.
//!
//! Orders are few, so each instance keeps a copy of all of them, and polls for those that have changed. A request pays
//! one atomic load to learn that there are none, or one lookup for each charge to learn that none is for its caller.
//! A switch makes a new version of the policies, as a reload does, so no stage has a branch for it. A request that has
//! waited for the orders is therefore matched again.
//!
//! An order's id is its policy (8 bytes), its key (16), its kind (1) and, so that grants add up, a
//! number (8).

mod effect;
mod general;
mod order;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tower_quota_core::internal::random;
use tower_quota_core::{Charge, Clock, KeyHash, Micros, Record, Records, StoreError};

use self::effect::KnownEffects;
pub(crate) use self::effect::OrderEffect;
use self::general::{GENERAL, KnownGeneral};
pub(crate) use self::general::{General, Switches};
pub use self::order::{Order, OrderKind};
pub(crate) use self::order::{granted, system_time};
use crate::matching::{EVERYWHERE, Label};
use crate::policies::ActivePolicy;

/// Where an id has the order's kind, after the policy and the key.
const KIND: usize = 24;

/// What an order is about, which is how its id begins.
pub(crate) struct Subject([u8; KIND]);

/// The orders under one version of the policies.
pub(crate) struct Orders {
    policies: Vec<Arc<ActivePolicy>>,
    records: Arc<dyn Records>,
    /// This process's copy of the list.
    copy: Arc<tower_quota_core::Orders>,
    clock: Arc<dyn Clock>,
    effects: KnownEffects,
    general: KnownGeneral,
    /// Those that this version was made with.
    pub(crate) switches: Switches,
    has_asked: AtomicBool,
}

impl Orders {
    pub(crate) fn new(
        policies: &[Arc<ActivePolicy>],
        switches: Switches,
        records: Arc<dyn Records>,
        clock: Arc<dyn Clock>,
    ) -> Self {
        Self {
            policies: policies.to_vec(),
            copy: records.orders(),
            records,
            clock,
            effects: KnownEffects::default(),
            general: KnownGeneral::default(),
            switches,
            has_asked: false.into(),
        }
    }

    /// Whether it is known that there are none, and nothing has to be noted.
    #[inline]
    pub(crate) fn can_be_skipped(&self) -> bool {
        self.copy.can_be_skipped() && self.switches.is_empty()
    }

    /// Whether the charge has an order.
    pub(crate) fn may_concern(&self, charge: &Charge) -> bool {
        self.copy.note_use();
        !self.can_be_skipped() && self.copy.has(&self.subject(charge).0)
    }

    /// Whether a request with these charges has to wait for the orders to load. One that is only under local or
    /// adaptive policies starts the very first load and does not wait for it.
    pub(crate) fn are_awaited_by<'a>(&self, mut charges: impl Iterator<Item = &'a Charge>) -> bool {
        self.copy.note_use();
        if !self.copy.is_unknown() {
            return false;
        }
        if self.copy.version() > 0 {
            return true;
        }
        let is_remote = charges.any(|charge| {
            let policy = &self.policies[charge.policy].definition;
            !policy.local && !policy.is_adaptive()
        });
        if !is_remote && !self.has_asked.swap(true, Relaxed) {
            drop(self.records.load_orders());
        }
        is_remote
    }

    pub(crate) async fn load(&self) -> Result<(), StoreError> {
        self.copy.note_use();
        if self.copy.is_unknown() { self.records.load_orders().await } else { Ok(()) }
    }

    /// If the store fails, requests go on with the orders that they had until it is back.
    pub(crate) async fn load_or_go_without(&self) {
        if self.load().await.is_err() {
            self.copy.mark_known();
        }
    }

    /// Those in force: switches and bans everywhere, and then by policy. Each group is from the oldest.
    pub(crate) async fn list(&self) -> Result<Vec<Order>, StoreError> {
        let (records, now, mut all) =
            (self.records.read(&[]).await?, self.clock.now().utc, Vec::new());
        let policies = self.policies.iter().map(|policy| (policy.id.to_be_bytes(), policy.name()));
        for (id, name) in [(GENERAL, EVERYWHERE)].into_iter().chain(policies) {
            let first = all.len();
            let own = records.iter().filter(|record| record.id.starts_with(&id));
            all.extend(
                own.filter_map(|record| Order::from_record(name, record))
                    .filter(|order| !order.is_over(now)),
            );
            all[first..].sort_by_key(|order: &Order| order.since);
        }
        Ok(all)
    }

    /// Those who have an order under `policy`, in this process's copy.
    pub(crate) fn callers(&self, policy: &ActivePolicy) -> Vec<(KeyHash, Label)> {
        let caller = |record: &Record| {
            let key = KeyHash::from_bytes(*record.id.get(..KIND)?.last_chunk()?);
            Some((key, Order::from_record(policy.name(), record)?.caller))
        };
        self.copy.read(&policy.id.to_be_bytes()).iter().filter_map(caller).collect()
    }

    /// Keeps an order until it has been over for `lingers`.
    pub(crate) async fn give(
        &self,
        subject: Subject,
        order: &Order,
        lingers: Micros,
    ) -> Result<(), StoreError> {
        let number = if granted(order) > 0 { random() } else { 0 };
        let id = [&subject.0[..], &[order.kind.tag()], &number.to_be_bytes()].concat();
        self.records.put(order.to_record(id, lingers)).await
    }

    /// Deletes the subject's orders that are of the same kind as `like`. Returns whether it had one.
    pub(crate) async fn lift(&self, subject: Subject, like: OrderKind) -> Result<bool, StoreError> {
        let (prefix, mut had_one) = ([&subject.0[..], &[like.tag()]].concat(), false);
        for record in self.records.read(&prefix).await? {
            if Order::from_record("", &record)
                .is_some_and(|order| !order.is_over(self.clock.now().utc))
            {
                self.records.put(Record { expires: Micros::ZERO, ..record }).await?;
                had_one = true;
            }
        }
        // A store that has just lost the order may be given it again. This tells it that the order was lifted since.
        if !had_one || matches!(like, OrderKind::Grant(_)) {
            let id = [&prefix[..], &[0; 8]].concat();
            self.records.put(Record { id, value: Vec::new(), expires: Micros::ZERO }).await?;
        }
        Ok(had_one)
    }

    /// After a reset, the caller's next window may have another end than the one that its grants were given in.
    pub(crate) async fn free_grants_from_their_window(
        &self,
        charge: &Charge,
    ) -> Result<(), StoreError> {
        let now = self.clock.now().utc;
        let is_tied =
            |order: &Order| granted(order) > 0 && !order.is_over(now) && order.unopened.is_none();
        for record in self.records.read(&self.subject(charge).0).await? {
            if let Some(order) = self.read(charge, &record).filter(is_tied) {
                let value = Order { unopened: Some(now), ..order }
                    .to_record(Vec::new(), Micros::ZERO)
                    .value;
                self.records.put(Record { value, ..record }).await?;
            }
        }
        Ok(())
    }

    /// The charge's caller under its policy.
    pub(crate) fn subject(&self, charge: &Charge) -> Subject {
        let mut prefix = [0; KIND];
        prefix[..8].copy_from_slice(&self.policies[charge.policy].id.to_be_bytes());
        prefix[8..].copy_from_slice(&charge.key.to_bytes());
        Subject(prefix)
    }

    /// The caller's orders in this process's copy, those that are over too.
    fn orders_of(&self, charge: &Charge) -> Vec<Order> {
        if self.copy.can_be_skipped() {
            return Vec::new();
        }
        self.copy
            .read(&self.subject(charge).0)
            .iter()
            .filter_map(|record| self.read(charge, record))
            .collect()
    }

    fn read(&self, charge: &Charge, record: &Record) -> Option<Order> {
        Order::from_record(self.policies[charge.policy].name(), record)
    }
}
