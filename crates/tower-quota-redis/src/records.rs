//! The list of orders, and the task that carries its operations and watches it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::BufMut;
use redis::cmd;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use tower_quota_core::internal::{MAX_ORDERS, ORDERS, random};
use tower_quota_core::ledger::Ledger;
use tower_quota_core::{Answer, Micros, Orders, Record, Records, Reply, StoreError};

use crate::ledger::RedisLedger;
use crate::link::Link;
use crate::lock;
use crate::routes::Routes;
use crate::script::RECORDS;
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
}

enum ListRequest {
    PutOrder(Record),
    Read(Vec<u8>),
    LoadOrders,
}

pub(crate) struct RedisRecords(pub(crate) Arc<Link>);

impl RedisRecords {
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
    let (mut version, mut next_poll) = (None, tokio::time::Instant::now());
    loop {
        let asked = std::mem::take(&mut *lock(&lists.asked));
        let mut is_loaded = Ok(());
        if lists.is_watched.load(Relaxed)
            && (lists.orders.is_unknown() || tokio::time::Instant::now() >= next_poll)
        {
            is_loaded = server.refresh(&mut version).await;
            next_poll = tokio::time::Instant::now() + POLL;
        }
        for (request, reply) in asked.into_iter().filter(|(_, reply)| !reply.is_closed()) {
            drop(reply.send(match request {
                ListRequest::LoadOrders => is_loaded.clone().map(|()| Vec::new()),
                ListRequest::Read(prefix) => read(&server.sets, &prefix).await,
                ListRequest::PutOrder(record) => {
                    server.put_order(record).await.map(|()| Vec::new())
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
    /// If Redis cannot be reached, the orders stay as they were last seen.
    async fn refresh(&self, known: &mut Option<Option<f64>>) -> Result<(), StoreError> {
        let (sets, orders) = (&self.sets, &self.link.lists.orders);
        let refresh = async {
            let version =
                sets.run(None, cmd("ZSCORE").arg((sets.key("version"), "version"))).await?;
            if *known != Some(version) {
                orders.replace(if version.is_none() {
                    Vec::new()
                } else {
                    read(sets, &[]).await?
                });
                *known = Some(version);
            }
            Ok(())
        };
        let result = refresh.await;
        if orders.is_unknown() {
            orders.replace(Vec::new());
        }
        result
    }

    /// The orders never expire as a whole, so no eviction by expiry can take them.
    async fn put_order(&self, record: Record) -> Result<(), StoreError> {
        let now = self.link.server_now();
        let member = if record.expires > now { encode(&record) } else { Vec::new() };
        let mut call = RECORDS.call(&["list", "version"].map(|name| self.sets.key(name)));
        call.arg((&record.id, member, now.0, MAX_ORDERS, random() >> 16));
        match self.sets.run(Some(&RECORDS), &mut call).await? {
            true => self.link.lists.orders.put(record, self.link.server_now()),
            false => Err(Orders::full()),
        }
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
