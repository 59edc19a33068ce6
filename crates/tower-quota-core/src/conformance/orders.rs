//! The list of orders, in a store that has [`Records`](crate::Records).

use super::Subject;
use crate::{Clock, Micros, Record};

/// A store with no records has nothing to get wrong here: the limiter then keeps the orders.
pub async fn orders_are_kept_replaced_and_deleted(s: &Subject) {
    let Some(records) = s.store.records() else { return };
    let later = s.clock.now().utc + Micros::DAY;
    let record =
        |id: &str, value: &str, expires| Record { id: id.into(), value: value.into(), expires };
    let values = |mut records: Vec<Record>| {
        records.retain(|record| record.expires == later);
        records.sort_by(|a, b| a.id.cmp(&b.id));
        records.into_iter().map(|record| record.value).collect::<Vec<_>>().concat()
    };
    records.load_orders().await.expect("the orders load");
    assert!(!records.orders().has(b"") && !records.orders().is_unknown());
    for (id, value) in [("a1", "1"), ("a2", "2"), ("b1", "3"), ("a1", "4")] {
        records.put(record(id, value, later)).await.expect("a record is put");
    }
    assert_eq!(values(records.read(b"a").await.expect("a list")), b"42");
    assert_eq!(values(records.orders().read(b"")), b"423", "a process sees its own orders at once");

    records.put(record("a2", "2", Micros::ZERO)).await.expect("a record is deleted");
    assert_eq!(values(records.read(b"").await.expect("a list")), b"43");
    assert!(records.orders().has(b"a1") && !records.orders().has(b"a2"));
}
