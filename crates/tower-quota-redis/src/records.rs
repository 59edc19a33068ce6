//! The store's lists, and the task that carries their operations and watches the orders.
//!
//! Every operation can be repeated, so none needs a journal.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Buf, BufMut};
use futures_util::future::join_all;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};
use tower_quota_core::{
    Answer, DEFAULT_MAX_KEYS, MAX_ORDERS, Micros, ORDERS, Orders, Record, Records, Reply,
    StoreError,
};

use crate::backlog::MAX_BACKLOG;
use crate::health::Loss;
use crate::keys;
use crate::link::Link;
use crate::lock;
use crate::routes::Routes;
use crate::script::Invocation;
use crate::store::unavailable;

type Asker = oneshot::Sender<Result<Vec<Record>, StoreError>>;

/// With the time to read them, a change to the orders is in force within a second.
const POLL: Duration = Duration::from_millis(400);
const PAGE: usize = 1000;
const AT_ONCE: usize = 64;

/// What the lists share with the driver.
#[derive(Default)]
pub(crate) struct ListQueue {
    orders: Arc<Orders>,
    is_watched: AtomicBool,
    /// Those that somebody waits for.
    asked: Mutex<Vec<(ListRequest, Asker)>>,
    /// Records that have to reach Redis however long that takes. They stay here until they have.
    owed: Mutex<VecDeque<(String, Record)>>,
    has_news: Notify,
}

enum ListRequest {
    PutOrder(Record),
    Read(String, Vec<u8>),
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
    fn put(&self, list: &str, record: Record) -> Reply<()> {
        if list == ORDERS {
            return self.ask(ListRequest::PutOrder(record)).map(|reply| reply.map(drop));
        }
        let mut owed = lock(&self.0.lists.owed);
        if owed.len() >= MAX_BACKLOG {
            self.0.health.lost(Loss::BacklogFull, 1);
            return Answer::Ready(Err(unavailable()));
        }
        owed.push_back((list.to_owned(), record));
        drop(owed);
        self.0.lists.has_news.notify_one();
        self.0.ensure_driver(true);
        Answer::Ready(Ok(()))
    }

    fn read(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        self.ask(ListRequest::Read(list.to_owned(), prefix.to_owned()))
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

impl ListQueue {
    pub(crate) fn owed(&self) -> usize {
        lock(&self.owed).len()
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
                ListRequest::Read(list, prefix) => {
                    // A long list must not hold up a ban.
                    let watch = async {
                        loop {
                            sleep(POLL).await;
                            drop(server.refresh(&mut version).await);
                        }
                    };
                    tokio::select! {
                        biased;
                        read = server.read(&list, &prefix) => read,
                        never = watch => never,
                    }
                }
                ListRequest::PutOrder(record) => {
                    server.put_order(record).await.map(|()| Vec::new())
                }
            }));
        }
        let owed: Vec<_> = lock(&lists.owed).iter().take(AT_ONCE).cloned().collect();
        let results = join_all(owed.iter().map(|(list, record)| server.put(list, record))).await;
        link.health
            .lost(Loss::ListFull, results.iter().filter(|put| matches!(put, Ok(false))).count());
        for (sent, _) in owed.iter().zip(&results).filter(|(_, result)| result.is_ok()) {
            let mut owed = lock(&lists.owed);
            owed.iter()
                .take(AT_ONCE)
                .position(|record| record == sent)
                .and_then(|index| owed.remove(index));
        }
        if results.iter().any(Result::is_err) {
            sleep(POLL / 4).await;
        } else if results.is_empty() {
            let _ = timeout(POLL / 2, lists.has_news.notified()).await;
        } else {
            link.idle.notify_waiters();
        }
    }
}

struct Server<'a> {
    link: &'a Link,
    routes: &'a Routes,
}

impl Server<'_> {
    async fn call(&self, list: &str, arguments: Vec<Vec<u8>>) -> Result<Vec<u8>, StoreError> {
        let name = |suffix| format!("{}:1:{{{list}}}:{suffix}", self.link.config.prefix);
        let invocation = Invocation::records(&[name("list"), name("version")], arguments);
        self.routes
            .run(keys::hash_slot_of(list.as_bytes()), &invocation)
            .await
            .map_err(|_| unavailable())
    }

    /// If Redis cannot be reached, the orders stay as they were last seen.
    async fn refresh(&self, known: &mut Option<Vec<u8>>) -> Result<(), StoreError> {
        let orders = &self.link.lists.orders;
        let refresh = async {
            let version = self.call(ORDERS, vec!["version".into()]).await?;
            if known.as_ref() != Some(&version) {
                orders.replace(if version.is_empty() {
                    Vec::new()
                } else {
                    self.read(ORDERS, &[]).await?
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

    async fn read(&self, list: &str, prefix: &[u8]) -> Result<Vec<Record>, StoreError> {
        let (mut records, mut last) = (Vec::new(), Vec::new());
        loop {
            let page = self
                .call(
                    list,
                    vec!["read".into(), prefix.into(), last.clone(), PAGE.to_string().into()],
                )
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

    async fn put_order(&self, record: Record) -> Result<(), StoreError> {
        if !self.put(ORDERS, &record).await? {
            return Err(Orders::full());
        }
        self.link.lists.orders.put(record, self.link.server_now())
    }

    /// Returns false if the list is full. The orders never expire as a whole, so no eviction by
    /// expiry can take them.
    async fn put(&self, list: &str, record: &Record) -> Result<bool, StoreError> {
        let now = self.link.server_now();
        let member = if record.expires > now { encode(record) } else { Vec::new() };
        let (most, seconds) = match list {
            ORDERS => (MAX_ORDERS, String::new()),
            _ => (DEFAULT_MAX_KEYS, ((record.expires - now).ceil_seconds() + 3600).to_string()),
        };
        let numbers =
            [now.0.to_string(), most.to_string(), (keys::random() >> 16).to_string(), seconds];
        let arguments =
            ["put".into(), record.id.clone(), member].into_iter().chain(numbers.map(Vec::from));
        match &self.call(list, arguments.collect()).await?[..] {
            b"oom" => Err(StoreError::new("Redis is out of memory")),
            answer => Ok(answer.is_empty()),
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
