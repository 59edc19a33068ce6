//! Leases beside the memory store, a plain script call, our exact mode and `trypema`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Request;
use tokio::task::{JoinSet, yield_now};
use tower_quota::Limiter;
use trypema::hybrid::HybridRateLimiterProvider;
use trypema::redis::RedisKey;
use trypema::{RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize};

use crate::Error;
use crate::redis::PlainScript;
use crate::report::{Report, median};
use crate::server::Server;

const TASKS: usize = 64;
/// One decision in this many is timed.
const SAMPLE: usize = 8;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(1);
/// The limits of a day: one that is never reached, and one to overshoot.
const AMPLE: u64 = 10_000_000_000;
const TIGHT: u64 = 30_000;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Memory,
    Plain,
    Exact,
    Leased,
    Trypema,
}

const KINDS: [(Kind, &str); 5] = [
    (Kind::Memory, "memory store"),
    (Kind::Plain, "plain script"),
    (Kind::Exact, "exact"),
    (Kind::Leased, "**lease**"),
    (Kind::Trypema, "trypema, hybrid"),
];

/// One instance of a fleet, with a connection of its own.
#[derive(Clone)]
enum Instance {
    Ours(Limiter),
    Plain(PlainScript, u64),
    Trypema(Arc<HybridRateLimiterProvider>, RateLimit),
}

impl Instance {
    /// Instances with the same `name` share their quota.
    async fn start(kind: Kind, url: &str, name: &str, a_day: u64) -> Result<Self, Error> {
        let ours = |store: &str, more: &str| -> Result<Self, Error> {
            let policy =
                format!("name = '{name}'\nlimit = '{a_day}/day'\nalgorithm = 'fixed-window'");
            Ok(Self::Ours(Limiter::new(format!("{store}\n[[policy]]\n{policy}\n{more}").parse()?)))
        };
        let store =
            format!("store.redis = {{ url = '{url}', timeout = '5s', on_failure = 'closed' }}");
        match kind {
            Kind::Memory => ours("", ""),
            Kind::Exact => ours(&store, ""),
            Kind::Leased => ours(&store, "lease = true"),
            Kind::Plain => {
                Ok(Self::Plain(PlainScript::connect(url, [name.to_owned()].into()).await?, a_day))
            }
            Kind::Trypema => {
                let connection = redis::Client::open(url)?.get_connection_manager().await?;
                let provider = HybridRateLimiterProvider::builder(connection)
                    .prefix(RedisKey::try_from(name)?)
                    .window_size(WindowSize::days(1)?)
                    .build()?;
                Ok(Self::Trypema(provider, RateLimit::per_day(a_day as f64)?))
            }
        }
    }

    async fn admits(&mut self, key: u32, request: &mut Request<()>) -> Result<bool, String> {
        Ok(match self {
            Self::Ours(limiter) => {
                let address = request
                    .extensions_mut()
                    .get_or_insert_with(|| SocketAddr::from(([0; 4], 4000)));
                address.set_ip((0xc612_0000 + key).to_be_bytes().into());
                match limiter.admit(request).await {
                    Ok(_) => true,
                    Err(refusal) if refusal.status() == 429 => false,
                    Err(refusal) => return Err(refusal.to_string()),
                }
            }
            Self::Plain(script, a_day) => script.admits(&key.to_string(), *a_day).await,
            Self::Trypema(provider, rate) => {
                let key = RedisKey::try_from(key.to_string()).map_err(|error| error.to_string())?;
                let decision = provider.absolute().inc(&key, rate, 1).await;
                let decision =
                    decision.map_err(|error| format!("trypema, which needs Redis 7.2: {error}"))?;
                matches!(decision, RateLimitDecision::Allowed)
            }
        })
    }
}

#[derive(Default)]
struct Round {
    requests: usize,
    first_key_admitted: u64,
    /// The microseconds that a sample of the decisions took.
    times: Vec<f64>,
}

/// Sends requests for a round, from tasks that are spread over the fleet. Key `n` is asked for about
/// `1/n` as often as the first.
async fn load(fleet: &[Instance], keys: u32) -> Result<Round, Error> {
    let (end, mut tasks, mut all) = (Instant::now() + ROUND, JoinSet::new(), Round::default());
    for (seed, mut instance) in (0..TASKS as u64).zip(fleet.iter().cycle().cloned()) {
        tasks.spawn(async move {
            let (mut random, mut request, mut round) =
                (fastrand::Rng::with_seed(seed), Request::new(()), Round::default());
            while Instant::now() < end {
                for n in 0..SAMPLE {
                    let key = f64::from(keys + 1).powf(random.f64()) as u32;
                    let start = (n == SAMPLE - 1).then(Instant::now);
                    let is_admitted = instance.admits(key, &mut request).await?;
                    round.times.extend(start.map(|start| start.elapsed().as_secs_f64() * 1e6));
                    round.first_key_admitted += u64::from(is_admitted && key == 1);
                }
                round.requests += SAMPLE;
                // A server's tasks give way to each other, and so to the one that talks to Redis.
                yield_now().await;
            }
            Ok::<_, String>(round)
        });
    }
    for round in tasks.join_all().await {
        let round = round?;
        all.requests += round.requests;
        all.first_key_admitted += round.first_key_admitted;
        all.times.extend(round.times);
    }
    Ok(all)
}

/// What three instances admit of their busiest key, as a share of its limit.
async fn share_admitted(kind: Kind, url: &str, name: &str, keys: u32) -> Result<f64, Error> {
    let (mut fleet, mut admitted) = (Vec::new(), 0);
    for _ in 0..3 {
        fleet.push(Instance::start(kind, url, name, TIGHT).await?);
    }
    for _ in 0..30 {
        match load(&fleet, keys).await?.first_key_admitted {
            0 => return Ok(admitted as f64 / TIGHT as f64),
            more => admitted += more,
        }
    }
    Err("the limit was never reached".into())
}

pub(crate) fn beside_exact(report: &mut Report) -> Result<(), Error> {
    let (server, mut rows) = (Server::start()?, Vec::new());
    let far = server.url_with_delay(Duration::from_millis(1))?;
    for (label, url, keys) in [
        ("One busy key", &server.url, 1),
        ("10,000 skewed keys", &server.url, 10_000),
        ("One busy key, 1 ms away", &far, 1),
    ] {
        // For each kind and round: the rate, the median time and the calls for 100 requests.
        let mut rounds = KINDS.map(|_| Vec::new());
        for round in 0..ROUNDS {
            for (index, (kind, _)) in KINDS.into_iter().enumerate() {
                let name = format!("p-{}-{round}-{index}", rows.len());
                // A runtime of its own, so that no contender's background work runs in another's turn.
                rounds[index].push(one_thread()?.block_on(async {
                    let instance = [Instance::start(kind, url, &name, AMPLE).await?];
                    load(&instance, keys).await?;
                    let (before, start) = (server.script_calls()?, Instant::now());
                    let Round { requests, times, .. } = load(&instance, keys).await?;
                    let (count, seconds) = (requests as f64, start.elapsed().as_secs_f64());
                    let calls = (server.script_calls()? - before) as f64;
                    Ok::<_, Error>([count / seconds, median(times), 100.0 * calls / count])
                })?);
            }
        }
        for ((kind, name), rounds) in KINDS.into_iter().zip(rounds) {
            let [rate, time, calls] =
                [0, 1, 2].map(|figure| median(rounds.iter().map(|round| round[figure]).collect()));
            let share = one_thread()?.block_on(share_admitted(
                kind,
                url,
                &format!("tight-{}", rows.len()),
                keys,
            ))?;
            rows.push(format!(
                "{label}, {name} | {rate:.0} | {time:.2} | {calls:.3} | {:.1}%",
                100.0 * share
            ));
        }
    }
    let head = "Load, limiter | decisions a second | median µs | Redis calls in 100 requests | of the limit admitted";
    report.table_with_excerpt(head, &rows, |row| row.contains("1 ms away"))
}

fn one_thread() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
