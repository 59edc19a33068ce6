//! The short way to the usual answer: every key of the request is known, holds a tally and nothing
//! else, and admits.

use super::ledger::Demand;
use super::table::Table;
use crate::charge::Charge;
use crate::time::Now;

/// Admits the request if it is that simple. If not, no entry has been changed.
#[inline]
pub(super) fn admit(charges: &mut [Charge], now: Now) -> bool {
    let admitted = match charges {
        [a] => admit_each([a], now),
        [a, b] => admit_each([a, b], now),
        [a, b, c] => admit_each([a, b, c], now),
        [a, b, c, d] => admit_each([a, b, c, d], now),
        _ => None,
    };
    admitted.is_some()
}

#[inline]
fn admit_each<const N: usize>(charges: [&mut Charge; N], now: Now) -> Option<()> {
    let (mut places, mut lowest_id) = ([const { None }; N], 0);
    for (place, charge) in places.iter_mut().zip(charges) {
        let demand = Demand::new(charge);
        let table = Table::of(&charge.account).filter(|table| table.id >= lowest_id)?;
        let key = Table::key(charge.partition, charge.limit.period());
        (*place, lowest_id) =
            (Some((table.map(key), key, demand, &mut charge.outcome)), table.id + 1);
    }
    // Each look-up usually waits for memory. With nothing between them, they wait together.
    let mut entries = [const { None }; N];
    for (entry, place) in entries.iter_mut().zip(&places) {
        let (map, key, ..) = place.as_ref()?;
        *entry = Some(map.get_mut(key)?);
    }
    let mut spent = [const { None }; N];
    for ((spent, entry), place) in spent.iter_mut().zip(&entries).zip(&mut places) {
        let (.., demand, outcome) = place.as_mut()?;
        *spent = Some(demand.spend_plain(entry.as_ref()?, now, outcome)?);
    }
    for (entry, &(tally, share)) in entries.iter_mut().flatten().zip(spent.iter().flatten()) {
        entry.store(tally, share);
    }
    Some(())
}
