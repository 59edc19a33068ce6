//! A grant for a day, a week or a month ends with the window in which it is spent. A change of billing
//! day, time zone or plan can move that window's end, and the next request then moves the grant's too.

use tower_quota_core::{
    Algorithm, Charge, Dates, Micros, ORDERS, QUARTER_HOUR, StoreError, Verdict,
};

use super::active::ActivePolicies;
use super::orders::{Order, granted, system_time, utc};

impl ActivePolicies {
    /// When the key's fixed window ends, if the store can say. The billing day may be unknown, and it or
    /// the time zone may have changed, so the calendar can be wrong.
    pub(super) async fn stored_end(&self, charge: &Charge) -> Result<Option<Micros>, StoreError> {
        if !charge.limit.period().is_dated() {
            return Ok(None);
        }
        let mut unlimited = *charge;
        unlimited.limit = charge.limit.unlimited();
        let outcome = self.counters.peek(&unlimited).await?;
        let Some(standing) = outcome.standing else { return Ok(None) };
        // Under a block, `reset` is the time until the block ends. `Dates` rounds away the clocks' difference.
        let by_reset = matches!(outcome.verdict, Verdict::Admitted { .. })
            .then(|| Dates::new([self.lasting.clock.now().utc + standing.reset; 3]));
        let dates = standing.dates.bounds().or_else(|| by_reset?.bounds());
        Ok(dates.map(|[.., end]| end))
    }

    /// Whether the key has a grant that does not end when the calendar says that its window does.
    pub(super) fn has_stray_grant(&self, charge: &Charge) -> bool {
        let rule = &self.rules[charge.policy];
        let is_stray = |(_, order): &(_, Order)| {
            let by_calendar = || rule.windows(charge, self.lasting.clock.now().utc)[2];
            self.movable_end(order).is_some_and(|end| end != by_calendar())
        };
        rule.algorithm.for_limit(&charge.limit) == Algorithm::FixedWindow
            && charge.limit.period().is_dated()
            && self.orders_of(charge).iter().any(is_stray)
    }

    /// Makes the key's grants end with its window.
    pub(super) async fn move_grants(&self, charge: &Charge) -> Result<(), StoreError> {
        let Some(window_end) = self.stored_end(charge).await? else { return Ok(()) };
        let moved = |order: Order| {
            let end = self.movable_end(&order)?;
            // A grant for another period is only cut short, or changing between two plans could renew it for ever.
            let is_extended = window_end > end && order.period == charge.limit.period().length();
            (window_end < end || is_extended)
                .then(|| Order { until: Some(system_time(window_end)), ..order })
        };
        if !self.orders_of(charge).into_iter().any(|(_, order)| moved(order).is_some()) {
            return Ok(());
        }
        // This process's copy may still have a grant that has been revoked.
        for record in self.lasting.records.read(ORDERS, &self.order_prefix(charge)).await? {
            if let Some(order) =
                Order::from_record(&self.policies[charge.policy], &record).and_then(moved)
            {
                self.lasting.records.put(ORDERS, order.to_record(record.id, Micros::ZERO)).await?;
            }
        }
        Ok(())
    }

    /// When a grant ends, unless that is so soon that the store, by its own clock, may be in the next window.
    fn movable_end(&self, order: &Order) -> Option<Micros> {
        let end = order.until.filter(|_| granted(order) > 0).map(utc)?;
        (end > self.lasting.clock.now().utc + QUARTER_HOUR).then_some(end)
    }
}
