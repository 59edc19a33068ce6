//! What a store's handles share with its [driver](crate::driver).

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use tower_quota_core::internal::random;
use tower_quota_core::{Charge, Clock, Micros};

use crate::config::{RedisConfig, Topology};
use crate::driver::{Driver, Lanes};
use crate::exit::{DriverGuard, Exit};
use crate::health::Health;
use crate::holds::Holds;
use crate::job::{Job, JobReply, Operation};
use crate::keys::{self, Target};
use crate::ledger::Written;
use crate::lock;
use crate::records::ListQueue;
use crate::remembered::SeenKeys;
use crate::routes::Routes;

/// The one lane of a server that is no cluster, where any keys can share a call.
pub(crate) const ANY_SLOT: u16 = u16::MAX;
/// A waiting caller checks the driver's heartbeat this often, and starts a new driver after three misses.
const DRIVER_CHECK: Duration = Duration::from_millis(100);

pub(crate) struct Link {
    pub(crate) config: RedisConfig,
    /// Replaces the server's clock.
    pub(crate) simulated: Option<Arc<dyn Clock>>,
    pub(crate) health: Arc<Health>,
    /// Names this process to Redis. It fits a double.
    pub(crate) name: u64,
    /// It may become true at the first call, if `url` leads to a cluster.
    pub(crate) is_cluster: Arc<AtomicBool>,
    pub(crate) lanes: Mutex<Lanes>,
    pub(crate) holds: Mutex<Holds>,
    pub(crate) lists: ListQueue,
    pub(crate) seen_keys: Mutex<SeenKeys>,
    pub(crate) written: Arc<Written>,
    inbox: Mutex<Inbox>,
    pub(crate) has_jobs: Notify,
    /// The driver has no call in flight.
    pub(crate) idle: Notify,
    pub(crate) has_driver: AtomicBool,
    pub(crate) heartbeat: AtomicU64,
    /// The last handle has been dropped.
    pub(crate) is_closed: AtomicBool,
    pub(crate) exit: Mutex<Exit>,
    /// Starts at a random number, so that no two processes give out the same ticket.
    tickets: AtomicU64,
    origin: Instant,
    /// What the server's clock read at `origin`, as far as is known.
    server_origin: AtomicU64,
}

#[derive(Default)]
struct Inbox {
    jobs: Vec<Job>,
    serial: u64,
}

impl Link {
    pub(crate) fn new(config: RedisConfig, simulated: Option<Arc<dyn Clock>>) -> Self {
        let utc = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self {
            is_cluster: Arc::new((config.topology == Topology::Cluster).into()),
            config,
            simulated,
            health: Arc::default(),
            name: random() >> 12,
            lanes: Mutex::default(),
            holds: Mutex::default(),
            lists: ListQueue::default(),
            seen_keys: Mutex::default(),
            written: Arc::default(),
            inbox: Mutex::default(),
            has_jobs: Notify::new(),
            idle: Notify::new(),
            has_driver: false.into(),
            heartbeat: 0.into(),
            is_closed: false.into(),
            exit: Mutex::default(),
            tickets: (random() >> 1).into(),
            origin: Instant::now(),
            server_origin: Micros::from(utc).0.into(),
        }
    }

    pub(crate) fn routes(&self) -> Routes {
        Routes::new(self.config.clone(), Some(self.health.clone()), self.is_cluster.clone())
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.is_cluster.load(Relaxed)
    }

    /// Charges with the same number can share a script call.
    pub(crate) fn hash_slot(&self, charge: &Charge) -> u16 {
        if self.is_cluster() { keys::hash_slot(charge.key) } else { ANY_SLOT }
    }

    pub(crate) fn next_ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Relaxed)
    }

    /// What the server's clock reads now, going by its last answer.
    pub(crate) fn server_now(&self) -> Micros {
        let estimate = || Micros(self.server_origin.load(Relaxed)) + self.origin.elapsed().into();
        self.simulated.as_ref().map_or_else(estimate, |clock| clock.now().utc)
    }

    pub(crate) fn set_server_now(&self, now: Micros) {
        self.server_origin.store((now - self.origin.elapsed().into()).0, Relaxed);
    }

    /// Sends an operation on `charges`, which share a slot.
    pub(crate) fn ask(
        self: &Arc<Self>,
        operation: Operation,
        charges: Vec<Target>,
    ) -> oneshot::Receiver<JobReply> {
        let (reply, receiver) = oneshot::channel();
        self.submit(Job { reply: Some(reply), ..Job::new(operation, charges, 0) });
        receiver
    }

    /// `None` if Redis fails. Only the driver can tell Redis's delay from our own, so there is no
    /// deadline here.
    pub(crate) async fn reply<T>(
        self: &Arc<Self>,
        receiver: &mut oneshot::Receiver<T>,
    ) -> Option<T> {
        let (mut heartbeat, mut silences) = (self.heartbeat.load(Relaxed), 0);
        loop {
            if let Ok(reply) = timeout(DRIVER_CHECK, &mut *receiver).await {
                return reply.ok();
            }
            let last = std::mem::replace(&mut heartbeat, self.heartbeat.load(Relaxed));
            silences = if heartbeat == last { silences + 1 } else { 0 };
            if silences >= 3
                && self.heartbeat.compare_exchange(last, last + 1, Relaxed, Relaxed).is_ok()
            {
                self.start_driver();
            }
        }
    }

    /// Sends an operation that nobody waits for.
    pub(crate) fn tell(self: &Arc<Self>, operation: Operation, charge: Target) {
        self.submit(Job::new(operation, vec![charge], 0));
    }

    /// Frees a slot or a place in its queue.
    pub(crate) fn release(self: &Arc<Self>, ticket: u64, charge: Target) {
        let redis_knows = lock(&self.holds).release(ticket, &charge);
        if redis_knows {
            self.tell(Operation::Release(ticket), charge);
        }
    }

    pub(crate) fn submit(self: &Arc<Self>, job: Job) {
        let is_owed = job.is_owed();
        let mut inbox = lock(&self.inbox);
        let (serial, was_empty) = (inbox.serial, inbox.jobs.is_empty());
        inbox.serial += 1;
        inbox.jobs.push(Job { serial, ..job });
        drop(inbox);
        if was_empty {
            self.has_jobs.notify_one();
        }
        self.ensure_driver(is_owed);
    }

    /// With no runtime, a change that `is_owed` is delivered at once, and any other job waits until its
    /// future is polled in one.
    pub(crate) fn ensure_driver(self: &Arc<Self>, is_owed: bool) {
        if !self.has_driver.load(SeqCst)
            && (is_owed || Handle::try_current().is_ok())
            && !self.has_driver.swap(true, SeqCst)
        {
            self.start_driver();
        }
    }

    pub(crate) fn take_jobs(&self, empty: &mut Vec<Job>) {
        std::mem::swap(&mut lock(&self.inbox).jobs, empty);
    }

    pub(crate) fn renew_holds(&self, can_send: impl Fn(&Target) -> bool) {
        // Under the lock, so that no renewal is sent after its release.
        let mut holds = lock(&self.holds);
        lock(&self.inbox).jobs.extend(holds.renewals(can_send));
    }

    /// The serial number of the next job.
    pub(crate) fn serial(&self) -> u64 {
        lock(&self.inbox).serial
    }

    /// How many of the jobs from before `serial` Redis has yet to confirm.
    pub(crate) fn unconfirmed(&self, serial: u64) -> usize {
        let (lanes, inbox) = (lock(&self.lanes), lock(&self.inbox));
        lanes.unconfirmed(serial)
            + inbox.jobs.iter().filter(|job| job.is_owed() && job.serial < serial).count()
    }

    /// If there is no runtime, or it is shutting down, the task is dropped and its guard does the work.
    fn start_driver(self: &Arc<Self>) {
        self.has_driver.store(true, SeqCst);
        let mut guard = DriverGuard { link: Arc::clone(self), driver: None };
        let task = async move {
            let link = Arc::clone(&guard.link);
            let number = guard.take_over();
            Driver::run(&link, &link.routes(), number, false).await;
        };
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(task);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exit::flushed;

    /// It believes that it has a driver, so it never connects.
    fn link() -> Link {
        let link = Link::new(RedisConfig::url("redis://127.0.0.1:1").unwrap(), None);
        Link { has_driver: true.into(), origin: link.origin - Duration::from_secs(60), ..link }
    }

    #[test]
    fn the_servers_clock_runs_on_from_its_last_answer() {
        let (link, time) = (link(), Micros::from_seconds(1000));
        link.set_server_now(time);
        assert!((time..time + Micros::from_seconds(59)).contains(&link.server_now()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_flush_waits_for_as_long_as_earlier_changes_are_being_confirmed() {
        let link = Arc::new(link());
        (0..6).for_each(|_| link.submit(crate::lane::tests::job(Operation::Release(1), 0, 0)));
        let confirm = async {
            for _ in 0..5 {
                tokio::time::sleep(Duration::from_secs(1)).await;
                lock(&link.inbox).jobs.remove(0);
            }
        };
        tokio::join!(flushed(&link, 5), confirm).0.unwrap();
    }
}
