//! A grant for a day, a week or a month ends with the window in which it is spent. A change of billing
//! day or time zone can move that window's end, and the next request then moves the grant's too.

use tower_quota_core::{
    Algorithm, Charge, Micros, ORDERS, QUARTER_HOUR, Record, StoreError, Verdict,
};

use super::active::ActivePolicies;
use super::orders::{KIND, Order, granted, system_time, utc};

/// The most by which the store's clock is taken to differ from this one, and the longest that a move takes.
const MINUTE: Micros = Micros::from_seconds(60);

impl ActivePolicies {
    /// When a grant ends that is given now under a fixed window.
    pub(super) async fn grant_end(&self, mut charge: Charge) -> Result<Micros, StoreError> {
        // An open month takes a new billing day only from a request, which then moves the grant too.
        let by_calendar = self.calendar_end(&charge);
        if charge.billing_day > 0 {
            let standing = self.counters.peek(&charge).await?.standing;
            if standing.is_some_and(|standing| standing.used > 0) {
                charge.billing_day = 0;
            }
        }
        Ok(self.stored_end(&charge).await?.unwrap_or(by_calendar))
    }

    /// Whether the key has a grant that does not end when the calendar says that its window does. The
    /// store may yet agree with the grant, so the same difference is reported only once a minute.
    pub(super) fn has_stray_grant(&self, charge: &Charge) -> bool {
        let algorithm = self.rules[charge.policy].algorithm.for_limit(&charge.limit);
        if algorithm != Algorithm::FixedWindow || !charge.limit.period().is_dated() {
            return false;
        }
        let ends: Vec<_> = self
            .orders_of(charge)
            .iter()
            .filter_map(|(_, order)| self.movable_end(order, charge))
            .collect();
        let is_news = |claim: Charge| {
            let now = self.lasting.clock.now().monotonic;
            self.recent.is_news(charge.policy, claim.key, (&ends, self.calendar_end(charge)), now)
        };
        ends.iter().any(|&end| end != self.calendar_end(charge))
            && self.claim(charge.policy, charge, "grant").is_some_and(is_news)
    }

    /// Makes the key's grants end with its window.
    pub(super) async fn move_grants(&self, charge: &Charge) -> Result<(), StoreError> {
        let Some(window_end) = self.stored_end(charge).await? else { return Ok(()) };
        let (records, policy) = (&self.lasting.records, &self.policies[charge.policy]);
        for record in records.read(ORDERS, &self.order_prefix(charge)).await? {
            let is_stray = |order: &Order| {
                self.movable_end(order, charge).is_some_and(|end| end != window_end)
            };
            let Some(order) = Order::from_record(policy, &record).filter(is_stray) else {
                continue;
            };
            let moved = Order { until: Some(system_time(window_end)), ..order };
            records.put(ORDERS, moved.to_record(record.id.clone(), Micros::ZERO)).await?;
            if !records.read(ORDERS, &revocation_id(&record)).await?.is_empty() {
                self.delete_order(record).await?;
            }
        }
        Ok(())
    }

    /// Comes before a grant is deleted, and tells a move that is under way not to bring it back. A full
    /// list must not stop the deletion, so a failure is ignored.
    pub(super) async fn note_revocation(&self, grant: &Record) {
        let expires = self.lasting.clock.now().utc + MINUTE;
        let note = Record { id: revocation_id(grant), value: "{}".into(), expires };
        drop(self.lasting.records.put(ORDERS, note).await);
    }

    /// When a grant for the charge's period ends, unless that is so soon that the store may be in the next window.
    fn movable_end(&self, order: &Order, charge: &Charge) -> Option<Micros> {
        let is_for_it = granted(order) > 0 && order.period == charge.limit.period().length();
        let end = order.until.filter(|_| is_for_it).map(utc)?;
        (end > self.lasting.clock.now().utc + MINUTE).then_some(end)
    }

    fn calendar_end(&self, charge: &Charge) -> Micros {
        self.rules[charge.policy].windows(charge, self.lasting.clock.now().utc)[2]
    }

    /// When the key's day, week or month ends, if the store can say.
    async fn stored_end(&self, charge: &Charge) -> Result<Option<Micros>, StoreError> {
        if !charge.limit.period().is_dated() {
            return Ok(None);
        }
        let mut unlimited = *charge;
        unlimited.limit = charge.limit.unlimited();
        let outcome = self.counters.peek(&unlimited).await?;
        let Some(standing) = outcome.standing else { return Ok(None) };
        Ok(match (standing.dates.bounds(), outcome.verdict) {
            (Some([.., end]), _) => Some(end),
            // It ends on a quarter of an hour, and the two clocks were read a moment apart.
            (None, Verdict::Admitted { .. }) => {
                let (end, step) = (self.lasting.clock.now().utc + standing.reset, QUARTER_HOUR.0);
                Some(Micros((end.0 + step / 2) / step * step))
            }
            // Under a block, `reset` is the time until the block ends.
            (None, _) => None,
        })
    }
}

/// The grant's id, with `r` for its kind.
fn revocation_id(grant: &Record) -> Vec<u8> {
    let mut id = grant.id.clone();
    id[KIND] = b'r';
    id
}
