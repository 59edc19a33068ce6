//! Each thread's emptied lists of charges, so that a request need not allocate one.

use std::cell::RefCell;

use tower_quota_core::Charge;

const MAX_LISTS: usize = 16;

thread_local! {
    static SPARE: RefCell<Vec<Vec<Charge>>> = const { RefCell::new(Vec::new()) };
}

#[inline]
pub(super) fn take() -> Vec<Charge> {
    SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default()
}

#[inline]
pub(super) fn give_back(mut charges: Vec<Charge>) {
    charges.clear();
    // This fails only while the thread ends, when the list is simply freed.
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < MAX_LISTS && charges.capacity() > 0 {
            spare.push(charges);
        }
    });
}
