//! The list of orders, and the task that carries its operations and watches it.
//!
//! Every operation can be repeated, so none needs a journal.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Buf, BufMut};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use tower_quota_core::ledger::Ledger;
use tower_quota_core::{
    Answer, MAX_ORDERS, Micros, ORDERS, Orders, Record, Records, Reply, StoreError,
};

use crate::keys;
use crate::ledger::RedisLedger;
use crate::link::Link;
use crate::lock;
use crate::routes::Routes;
use crate::script::{Invocation, RECORDS};
use crate::store::{out_of_memory, unavailable};

type Asker = oneshot::Sender<Result<Vec<Record>, StoreError>>;

/// With the time to read them, a change to the orders is in force within a second.
const POLL: Duration = Duration::from_millis(400);
const PAGE: usize = 1000;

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
    fn put(&self, _: &str, record: Record) -> Reply<()> {
        self.ask(ListRequest::PutOrder(record)).map(|reply| reply.map(drop))
    }

    fn read(&self, _: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        self.ask(ListRequest::Read(prefix.to_owned()))
    }

    fn ledger(&self) -> Option<Arc<dyn Ledger>> {
        Some(Arc::new(RedisLedger::new(&self.0.config)))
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
    let (server, lists) = (Server { link, routes }, &link.lists);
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
                ListRequest::Read(prefix) => server.list().read(&prefix).await,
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
    routes: &'a Routes,
}

impl Server<'_> {
    fn list(&self) -> List<'_> {
        List { routes: self.routes, prefix: &self.link.config.prefix, name: ORDERS }
    }

    /// If Redis cannot be reached, the orders stay as they were last seen.
    async fn refresh(&self, known: &mut Option<Vec<u8>>) -> Result<(), StoreError> {
        let orders = &self.link.lists.orders;
        let refresh = async {
            let version = self.list().call(vec!["version".into()]).await?;
            if known.as_ref() != Some(&version) {
                orders.replace(if version.is_empty() {
                    Vec::new()
                } else {
                    self.list().read(&[]).await?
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
        let numbers =
            [now.0, MAX_ORDERS as u64, keys::random() >> 16].map(|n| n.to_string().into());
        let arguments = ["put".into(), record.id.clone(), member].into_iter().chain(numbers);
        match &self.list().call(arguments.collect()).await?[..] {
            b"" => self.link.lists.orders.put(record, self.link.server_now()),
            b"oom" => Err(out_of_memory()),
            _ => Err(Orders::full()),
        }
    }
}

/// One list in Redis.
pub(crate) struct List<'a> {
    pub(crate) routes: &'a Routes,
    pub(crate) prefix: &'a str,
    pub(crate) name: &'a str,
}

impl List<'_> {
    async fn call(&self, arguments: Vec<Vec<u8>>) -> Result<Vec<u8>, StoreError> {
        let keys = ["list", "version"]
            .map(|suffix| format!("{}:1:{{{}}}:{suffix}", self.prefix, self.name));
        let (slot, call) = (
            keys::hash_slot_of(self.name.as_bytes()),
            Invocation::of_keys(&RECORDS, &keys, arguments),
        );
        self.routes.run(slot, &call).await.map_err(|_| unavailable())
    }

    pub(crate) async fn read(&self, prefix: &[u8]) -> Result<Vec<Record>, StoreError> {
        let (mut records, mut last) = (Vec::new(), Vec::new());
        loop {
            let page = self
                .call(vec!["read".into(), prefix.into(), last.clone(), PAGE.to_string().into()])
                .await?;
            let (mut page, mut members) = (&page[..], 0);
            while let Some(member) =
                page.try_get_u32().ok().and_then(|length| page.split_off(..length as usize))
            {
                (last, members) = (member.to_vec(), members + 1);
                records.extend(decode(member));
            }
            if members < PAGE {
                return Ok(records);
            }
        }
    }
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

impl fmt::Debug for RedisRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisRecords").field(&self.0.config).finish()
    }
}
