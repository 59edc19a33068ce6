//! The version of the policies that is in force, and how a request gets hold of it.
//!
//! If requests counted their references to it in one place, every core would fight over that count. So each
//! thread has a [`Handle`] with a count of its own. The thread remembers it only weakly, so that an idle thread
//! keeps no old version, and with it no store, alive.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwap;

use super::compiled::Compiled;

/// Further threads share handles.
const HANDLES: usize = 64;
/// For how many limiters a thread remembers its handle.
const REMEMBERED: usize = 4;

thread_local! {
    static THREAD: usize = {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        NEXT.fetch_add(1, Relaxed)
    };
    /// Each with the serial number of its version.
    static LAST_USED: RefCell<[(u64, Weak<Handle>); REMEMBERED]> =
        const { RefCell::new([const { (0, Weak::new()) }; REMEMBERED]) };
}

/// A version of the policies. The alignment gives the count of its `Arc` a cache line of its own.
#[repr(align(128))]
pub(super) struct Handle(Arc<Compiled>);

impl Handle {
    pub(super) fn new(compiled: Arc<Compiled>) -> Arc<Self> {
        Arc::new(Self(compiled))
    }
}

impl Deref for Handle {
    type Target = Arc<Compiled>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Compiled> {
        &self.0
    }
}

struct Version {
    compiled: Arc<Compiled>,
    /// No other version of any limiter has it.
    serial: u64,
    handles: [OnceLock<Arc<Handle>>; HANDLES],
}

impl Version {
    fn new(compiled: Arc<Compiled>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self {
            compiled,
            serial: NEXT.fetch_add(1, Relaxed),
            handles: [const { OnceLock::new() }; HANDLES],
        }
    }
}

pub(super) struct InForce {
    version: ArcSwap<Version>,
    /// A copy of the version's serial number, which is quicker to read here.
    serial: AtomicU64,
    /// This limiter's index in `LAST_USED`, modulo its length.
    place: usize,
}

impl InForce {
    pub(super) fn new(compiled: Arc<Compiled>) -> Self {
        let version = Version::new(compiled);
        Self {
            serial: version.serial.into(),
            place: version.serial as usize,
            version: ArcSwap::from_pointee(version),
        }
    }

    /// Calls to this must not overlap.
    pub(super) fn replace(&self, compiled: Compiled) {
        let version = Arc::new(Version::new(Arc::new(compiled)));
        let serial = version.serial;
        self.version.store(version);
        self.serial.store(serial, Release);
    }

    pub(super) fn compiled(&self) -> Arc<Compiled> {
        Arc::clone(&self.version.load().compiled)
    }

    #[inline(always)]
    pub(super) fn handle(&self) -> Arc<Handle> {
        let serial = self.serial.load(Acquire);
        let remembered = LAST_USED.try_with(|last| {
            let (known, handle) = &last.borrow()[self.place % REMEMBERED];
            if *known == serial { handle.upgrade() } else { None }
        });
        remembered.ok().flatten().unwrap_or_else(|| self.find_handle())
    }

    #[cold]
    fn find_handle(&self) -> Arc<Handle> {
        let version = self.version.load();
        let own = &version.handles[THREAD.with(|thread| thread % HANDLES)];
        let handle = own.get_or_init(|| Handle::new(Arc::clone(&version.compiled)));
        // This fails only while the thread is ending.
        let _ = LAST_USED.try_with(|last| {
            last.borrow_mut()[self.place % REMEMBERED] = (version.serial, Arc::downgrade(handle));
        });
        Arc::clone(handle)
    }
}
