//! The least that a layer can do and still limit, reload and tell inner layers of a request: no eviction,
//! matching, trust or refunds. It shows how much of our time any such limiter would need.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use arc_swap::ArcSwap;
use axum::body::Body;
use axum::extract::ConnectInfo;
use dashmap::DashMap;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::Limited;
use nohash_hasher::BuildNoHashHasher;
use smallvec::SmallVec;
use tower::Service;

use crate::contenders::{API_KEY, By, Setup, tenant_and_route};

const DAY: u64 = 86_400_000_000;

type FullAt = DashMap<u64, u64, BuildNoHashHasher<u64>>;

pub(crate) struct Policies {
    /// Each policy's name, and for each key the time at which its bucket is full again.
    buckets: Vec<(String, FullAt)>,
    count: u64,
    keys: Vec<By>,
    policy_header: HeaderValue,
    hasher: std::hash::RandomState,
    start: Instant,
}

#[derive(Clone)]
pub(crate) struct Plain<S>(pub(crate) S, pub(crate) Arc<ArcSwap<Policies>>);

pub(crate) fn policies(setup: Setup) -> Arc<ArcSwap<Policies>> {
    let buckets =
        (0..setup.policies).map(|n| (format!("policy-{n}"), DashMap::default())).collect();
    let terms: Vec<_> =
        (0..setup.policies).map(|n| format!("\"policy-{n}\";q={};w=86400", setup.burst)).collect();
    let (count, start) = (setup.burst.into(), Instant::now());
    Arc::new(ArcSwap::from_pointee(Policies {
        buckets,
        count,
        keys: setup.keys(),
        policy_header: HeaderValue::from_static(terms.join(", ").leak()),
        hasher: <_>::default(),
        start,
    }))
}

impl<S: Service<Request<Body>, Response = Response<Body>, Future: Unpin>> Service<Request<Body>>
    for Plain<S>
{
    type Response = Response<Limited<Body>>;
    type Error = S::Error;
    type Future = Answer<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let policies = self.1.load_full();
        let (admitted, left) = policies.store(&policies.select(&request));
        let record = Arc::new(Record { left, policies });
        if !admitted {
            return Answer { inner: None, record };
        }
        request.extensions_mut().insert(Arc::clone(&record));
        Answer { inner: Some(self.0.call(request)), record }
    }
}

type Numbers = SmallVec<[u64; 4]>;

/// The stages are functions of their own, so that their instructions can be counted.
impl Policies {
    /// The hash of each policy's key.
    #[inline(never)]
    fn select(&self, request: &Request<Body>) -> Numbers {
        let (headers, extensions) = (request.headers(), request.extensions());
        let mut hashes = Numbers::new();
        for (index, by) in self.keys.iter().enumerate() {
            hashes.push(match by {
                _ if index > 0 && *by == self.keys[0] => hashes[0],
                By::Address => {
                    let peer = extensions.get::<ConnectInfo<SocketAddr>>();
                    self.hasher.hash_one(peer.map(|peer| peer.ip()))
                }
                By::ForwardedAddress => {
                    let name = const { HeaderName::from_static("x-forwarded-for") };
                    self.hasher.hash_one(headers.get(name))
                }
                By::ApiKey => self.hasher.hash_one(headers.get(&API_KEY)),
                By::TenantAndRoute => self.hasher.hash_one(tenant_and_route(extensions)),
            });
        }
        hashes
    }

    /// Whether the request is admitted, and what is left under each policy.
    #[inline(never)]
    fn store(&self, keys: &[u64]) -> (bool, Numbers) {
        let (now, step) = (self.start.elapsed().as_micros() as u64, DAY / self.count);
        let buckets = self.buckets.iter().zip(keys);
        let mut full: SmallVec<[_; 4]> =
            buckets.map(|((_, map), &key)| map.entry(key).or_insert(0)).collect();
        let admitted = full.iter().all(|full| full.max(now) + step <= now + DAY);
        let left = full.drain(..).map(|mut full| {
            *full = full.max(now) + if admitted { step } else { 0 };
            (now + DAY - *full) / step
        });
        (admitted, left.collect())
    }

    #[inline(never)]
    fn headers(&self, headers: &mut HeaderMap, left: &[u64]) {
        let mut text = SmallVec::<[u8; 256]>::new();
        for ((policy, _), &left) in self.buckets.iter().zip(left) {
            text.extend_from_slice(b", \"");
            text.extend_from_slice(policy.as_bytes());
            for (name, value) in [("\";r=", left), (";t=", left * 86_400 / self.count)] {
                text.extend_from_slice(name.as_bytes());
                text.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
            }
        }
        let standings = HeaderValue::from_bytes(&text[2..]).expect("ASCII");
        headers.append(const { HeaderName::from_static("ratelimit") }, standings);
        headers.append(
            const { HeaderName::from_static("ratelimit-policy") },
            self.policy_header.clone(),
        );
    }
}

struct Record {
    left: Numbers,
    policies: Arc<Policies>,
}

pub(crate) struct Answer<F> {
    inner: Option<F>,
    record: Arc<Record>,
}

impl<F: Future<Output = Result<Response<Body>, E>> + Unpin, E> Future for Answer<F> {
    type Output = Result<Response<Limited<Body>>, E>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut response = match &mut self.inner {
            Some(inner) => std::task::ready!(Pin::new(inner).poll(cx))?,
            None => axum::response::IntoResponse::into_response(StatusCode::TOO_MANY_REQUESTS),
        };
        self.record.policies.headers(response.headers_mut(), &self.record.left);
        Poll::Ready(Ok(response.map(|body| Limited::new(body, usize::MAX))))
    }
}
