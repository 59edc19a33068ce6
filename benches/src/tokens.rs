//! What verifying a token costs, at its first request and from the cache.

use std::net::SocketAddr;
use std::time::Instant;

use futures_util::FutureExt;
use http::Request;
use tower_quota::{Jwt, Limit, Limiter, Policies, Policy, Source};

use crate::Error;
use crate::issuer::{Issuer, SECRET, claims, key_set};
use crate::report::{Report, median};

const USERS: usize = 2_000;
const ROUNDS: usize = 15;

pub(crate) fn cost(report: &mut Report) -> Result<(), Error> {
    let (file, mut rows) = (tempfile::NamedTempFile::new()?, Vec::new());
    for algorithm in ["HS256", "RS256", "ES256", "EdDSA"] {
        let (issuer, jwt) = match algorithm {
            "HS256" => (Issuer::with_secret(SECRET.as_bytes()), Jwt::default().secret(SECRET)),
            _ => (Issuer::new(algorithm, "key"), Jwt::default().jwks_file(file.path())),
        };
        std::fs::write(&file, key_set(&[&issuer]))?;
        let request = |user: usize| {
            let line = format!("Bearer {}", issuer.token(&claims(&user.to_string())));
            Request::get("/")
                .header("authorization", line)
                .extension(SocketAddr::from(([192, 0, 2, 1], 1)))
                .body(())
        };
        let requests: Vec<_> = (0..USERS).map(request).collect::<Result<_, _>>()?;

        // With `reject`, a token that fails is no admission.
        let policy = Policy::new("p", Limit::per_hour(1000)?)
            .key(["user"])
            .missing(tower_quota::Missing::Reject);
        let settings = Policies::builder().policy(policy);
        let unverified = settings.clone().identity("user", Source::Bearer);
        let verified = settings
            .jwt(jwt.issuer("us").audience("api"))
            .identity("user", Source::Jwt("sub".into()));
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let (plain, ours) = (
                Limiter::new(unverified.clone().build()?),
                Limiter::new(verified.clone().build()?),
            );
            time(&plain, &requests)?;
            let first = time(&ours, &requests)?;
            rounds.push([time(&plain, &requests)?, time(&ours, &requests)?, first]);
        }
        let cell = |index: usize| {
            format!("{:.2} µs", median(rounds.iter().map(|times| times[index]).collect()))
        };
        rows.push(format!("{algorithm} | {}", [0, 1, 2].map(cell).join(" | ")));
    }
    report.table("Algorithm | Unverified, by `bearer` | Cached | Not cached", &rows)
}

/// Microseconds for each request.
fn time(limiter: &Limiter, requests: &[Request<()>]) -> Result<f64, Error> {
    let start = Instant::now();
    for request in requests {
        limiter.admit(request).into_future().now_or_never().ok_or("the decision waits")??;
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / requests.len() as f64)
}
