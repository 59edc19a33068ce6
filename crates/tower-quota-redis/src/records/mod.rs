//! The list of orders, and the task that carries its operations and watches it.
//!
//! Orders are few, so each instance keeps all of them and polls for those that have changed. Each change has
//! the server's time, which also settles whose copy is written back after Redis has lost data.

mod following;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::BufMut;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};
use tower_quota_core::internal::{MAX_ORDERS, ORDERS, random};
use tower_quota_core::ledger::Ledger;
use tower_quota_core::{Answer, Micros, Orders, Record, Records, Reply, StoreError};

use self::following::Following;
use crate::ledger::RedisLedger;
use crate::link::Link;
use crate::lock;
use crate::routes::Routes;
use crate::script::{RECORDS, RESETS};
use crate::sets::Sets;
use crate::store::unavailable;

type Asker = oneshot::Sender<Result<Vec<Record>, StoreError>>;

/// With the time to read them, a change to the orders is in force within a second.
const POLL: Duration = Duration::from_millis(400);

/// What the lists share with the driver.
#[derive(Default)]
pub(crate) struct ListQueue {
    orders: Arc<Orders>,
    is_watched: AtomicBool,
    /// Those that somebody waits for.
    asked: Mutex<Vec<(ListRequest, Asker)>>,
    has_news: Notify,
    /// It is kept here, so that a driver on another runtime can go on from it.
    following: Mutex<Following>,
}

enum ListRequest {
    PutOrder(Record),
    Read(Vec<u8>),
    LoadOrders,
    /// A key's name, and for how long its spending could be remembered.
    AnnounceReset(Vec<u8>, Micros),
}

pub(crate) struct RedisRecords(pub(crate) Arc<Link>);

impl RedisRecords {
    pub(crate) fn announce_reset(&self, name: Vec<u8>, life: Micros) -> Reply<()> {
        self.ask(ListRequest::AnnounceReset(name, life)).map(|reply| reply.map(drop))
    }

    fn ask(&self, request: ListRequest) -> Reply<Vec<Record>> {
        let ((reply, mut receiver), link) = (oneshot::channel(), Arc::clone(&self.0));
        lock(&link.lists.asked).push((request, reply));
        link.lists.has_news.notify_one();
        link.ensure_driver(false);
        Answer::Pending(Box::pin(async move {
            link.reply(&mut receiver).await.unwrap_or_else(|| Err(unavailable()))
        }))
    }
}

impl Records for RedisRecords {
    fn put(&self, record: Record) -> Reply<()> {
        self.ask(ListRequest::PutOrder(record)).map(|reply| reply.map(drop))
    }

    fn read(&self, prefix: &[u8]) -> Reply<Vec<Record>> {
        self.ask(ListRequest::Read(prefix.to_owned()))
    }

    fn ledger(&self) -> Option<Arc<dyn Ledger>> {
        Some(Arc::new(RedisLedger::new(&self.0)))
    }

    fn orders(&self) -> Arc<Orders> {
        self.0.lists.is_watched.store(true, Relaxed);
        Arc::clone(&self.0.lists.orders)
    }

    fn load_orders(&self) -> Reply<()> {
        self.0.lists.is_watched.store(true, Relaxed);
        self.ask(ListRequest::LoadOrders).map(|reply| reply.map(drop))
    }
}

/// Runs for as long as it is polled.
pub(crate) async fn serve(link: &Link, routes: &Routes) {
    let (server, lists) = (Server { link, sets: Sets { routes, tag: ORDERS.into() } }, &link.lists);
    let mut next_poll = Instant::now();
    loop {
        let asked = std::mem::take(&mut *lock(&lists.asked));
        if lists.orders.was_used() || !asked.is_empty() {
            routes.note_use();
        }
        let is_idle = routes.is_unused() && lists.orders.let_go_stale();
        let mut is_loaded = Ok(());
        if lists.is_watched.load(Relaxed)
            && !is_idle
            && (lists.orders.is_unknown() || Instant::now() >= next_poll)
        {
            // If Redis cannot be reached, the orders stay as they were last seen.
            is_loaded = server.follow().await;
            lists.orders.mark_known();
            next_poll = Instant::now() + POLL;
        }
        for (request, reply) in asked.into_iter().filter(|(_, reply)| !reply.is_closed()) {
            let nothing = |()| Vec::new();
            drop(reply.send(match request {
                ListRequest::LoadOrders => is_loaded.clone().map(nothing),
                ListRequest::Read(prefix) => read(&server.sets, &prefix).await,
                ListRequest::PutOrder(record) => server.put_order(record).await.map(nothing),
                ListRequest::AnnounceReset(name, life) => {
                    server.announce_reset(&name, life).await.map(nothing)
                }
            }));
        }
        let _ = timeout(POLL / 2, lists.has_news.notified()).await;
    }
}

struct Server<'a> {
    link: &'a Link,
    sets: Sets<'a>,
}

impl Server<'_> {
    /// The orders never expire as a whole, so no eviction by expiry can take them.
    async fn put_order(&self, record: Record) -> Result<(), StoreError> {
        if !self.write(std::slice::from_ref(&record), None, false).await? {
            return Err(Orders::full());
        }
        self.link.lists.orders.put(record, self.link.server_now())?;
        // The copy is now newer than its last poll says, which matters if it has to be written back.
        if self.link.lists.is_watched.load(Relaxed) {
            drop(self.follow().await);
        }
        Ok(())
    }

    /// See `records.lua`. A record that has expired deletes its id.
    async fn write(
        &self,
        records: &[Record],
        copied: Option<u64>,
        has_more: bool,
    ) -> Result<bool, StoreError> {
        let now = self.link.server_now();
        let mut call =
            RECORDS.call(&["list", "version", "changes", "none"].map(|name| self.sets.key(name)));
        call.arg((
            now.0,
            MAX_ORDERS,
            (random() >> 16).max(1),
            copied.unwrap_or(0),
            u8::from(has_more),
        ));
        for record in records {
            call.arg((&record.id, if record.expires > now { encode(record) } else { Vec::new() }));
        }
        self.sets.run(Some(&RECORDS), &mut call).await
    }

    async fn announce_reset(&self, name: &[u8], life: Micros) -> Result<(), StoreError> {
        let mut call = RESETS.call(&["resets", "none"].map(|name| self.sets.key(name)));
        self.sets.run(Some(&RESETS), call.arg((name, life.ceil_seconds()))).await
    }
}

/// The records of a list whose ids start with `prefix`.
pub(crate) async fn read(list: &Sets<'_>, prefix: &[u8]) -> Result<Vec<Record>, StoreError> {
    Ok(list.members("list", [prefix; 2]).await?.iter().filter_map(|bytes| decode(bytes)).collect())
}

fn encode(Record { id, value, expires }: &Record) -> Vec<u8> {
    let mut member = [&id[..], value].concat();
    member.put_f64(expires.0 as f64);
    member.put_u8(id.len() as u8);
    member
}

fn decode(member: &[u8]) -> Option<Record> {
    let (&length, rest) = member.split_last()?;
    let (rest, expires) = rest.split_last_chunk()?;
    let (id, value) = rest.split_at_checked(length.into())?;
    Some(Record {
        id: id.into(),
        value: value.into(),
        expires: Micros(f64::from_be_bytes(*expires) as u64),
    })
}
