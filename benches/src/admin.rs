//! What the admin costs a request, and what it keeps and finds in a flood.

use std::net::Ipv4Addr;

use axum::Router;
use axum::body::Body;
use http::Request;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::runtime::Runtime;
use tower::ServiceExt;
use tower_quota::RateLimitLayer;
use tower_quota_admin::Admin;

use crate::contenders::{Feature, Setup, hello, respond};
use crate::layer::{Load, USUAL, timed};
use crate::report::{Report, median};
use crate::{Error, allocator};

const TOKEN: &str = "0123456789abcdef0123456789abcdef";
const TOLERANCE: f64 = 1.1;
const FLOOD: u32 = 10_000_000;

fn router(setup: Setup, layer: &RateLimitLayer) -> Result<Router, Error> {
    let mut router = hello().layer(layer.clone());
    if setup.feature == Feature::Service {
        router = router.layer(layer.only(["policy-0"])?);
    }
    Ok(router.with_state(()))
}

/// The same router without the admin and with it.
fn pair(setup: Setup) -> Result<([Router; 2], Admin), Error> {
    let layer = || setup.policy_file().parse().map(RateLimitLayer::new);
    let observed = layer()?;
    let admin = Admin::builder(&observed.limiter()).token(TOKEN).show(["tenant"]).build()?;
    Ok(([router(setup, &layer()?)?, router(setup, &observed)?], admin))
}

pub(crate) fn cost(report: &mut Report) -> Result<(), Error> {
    let (mut rows, mut dearer) = (Vec::new(), Vec::new());
    for (label, setup, load) in [
        ("1 policy", Setup::ADMITTING, USUAL),
        ("3 policies", Setup::THREE, USUAL),
        ("A service behind a proxy", Setup::SERVICE, USUAL),
        ("1 policy, 2 threads", Setup::ADMITTING, Load { threads: 2, ..USUAL }),
        ("A refusal", Setup::REFUSING, USUAL),
    ] {
        let ([without, with], _admin) = pair(setup)?;
        let rounds = timed(&[without, with], &|key| setup.request(key), load);
        let [(without, _), (with, _)] = &rounds[..] else { unreachable!("there are two routers") };
        let ratio =
            median(with.iter().zip(without).map(|(with, without)| with / without).collect());
        let [without, with] = [without, with].map(|times| median(times.clone()));
        rows.push(format!("{label} | {without:.0} | {with:.0} | {ratio:.2}"));
        if ratio > TOLERANCE {
            dearer.push(label);
        }
    }
    report.table(
        "ns for a whole request | without the admin | with it | median ratio of a round",
        &rows,
    )?;
    if !dearer.is_empty() {
        return Err(format!("the admin adds over a tenth to: {}", dearer.join("; ")).into());
    }
    Ok(())
}

/// Each request has a new address, but for one in a hundred, which is from the same caller.
pub(crate) fn flood(report: &mut Report) -> Result<(), Error> {
    let (runtime, setup) = (Runtime::new()?, Setup::ADMITTING);
    // A small store is full from the start, so what grows afterwards is the admin's.
    let file = format!("store.max_keys = 10000\n{}", setup.policy_file());
    let layer = RateLimitLayer::new(file.replace("1000/day", "1000000/day").parse()?);
    let admin = Admin::builder(&layer.limiter()).token(TOKEN).build()?;
    let (mut router, before, mut heaps) = (router(setup, &layer)?, allocator::bytes(), Vec::new());
    let mut random = fastrand::Rng::with_seed(1);
    for key in 1..=FLOOD {
        let key_sent = if random.u32(..100) == 0 { 0 } else { key };
        respond(&mut router, setup.request(key_sent));
        if key % (FLOOD / 100) == 0 {
            heaps.push((allocator::bytes() - before) as f64 / 1e3);
        }
    }
    let request = Request::get("http://localhost/api/callers")
        .header("authorization", format!("Bearer {TOKEN}"));
    let response = runtime.block_on(admin.oneshot(request.body(Body::empty())?))?;
    let callers: Value =
        serde_json::from_slice(&runtime.block_on(response.into_body().collect())?.to_bytes())?;
    let listed = callers["policies"][0]["spending"].as_array().ok_or("there is no list")?;
    let heavy = Ipv4Addr::new(198, 18, 0, 0).to_string();
    let place = listed
        .iter()
        .position(|row| row["caller"]["ip"] == *heavy)
        .ok_or("the caller with 1% is not listed")?;
    let (first, peak) = (heaps[0], heaps.iter().copied().fold(0.0, f64::max));
    report.table(
        "10M addresses, with the admin and `max_keys = 10000` | Result",
        &[
            format!("Heap after 100,000 keys, at its peak, and after 10M | {first:.0} KB, {peak:.0} KB, {:.0} KB", heaps[99]),
            format!("The place of a caller with 1% of the requests | {} of {}", place + 1, listed.len()),
            format!("Its estimated share | {:.2}%", 100.0 * listed[place]["share"].as_f64().unwrap_or(0.0)),
        ],
    )?;
    if peak > 1.5 * first {
        return Err("the heap has grown with the keys".into());
    }
    Ok(())
}
