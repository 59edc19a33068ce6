//! A permit whose response has begun, and whose cost still grows.
//!
//! The cost goes through the layer's own response body, around a body that never ends. So it is paid by
//! the same rules as under a layer.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tokio::task::JoinHandle;
use tower_quota::{Cost, Permit, RunningCost};

use crate::failure::Failure;

pub(crate) struct Stream {
    running: RunningCost,
    /// Each unit with its total so far.
    totals: Vec<(String, u64)>,
    /// It holds the permit, and pays what the cost has grown by.
    task: JoinHandle<()>,
}

/// Stands for the body that the app is sending.
struct Endless;

impl Body for Endless {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Pending
    }
}

impl Stream {
    pub(crate) fn begin(permit: Permit, status: StatusCode, so_far: &Cost) -> Self {
        let (running, mut response) = (RunningCost::new(so_far.clone()), Response::new(Endless));
        *response.status_mut() = status;
        response.extensions_mut().insert(running.clone());
        let mut paying = Box::pin(async move {
            permit.finish(response).await.into_body().frame().await;
        });
        // The first poll gives the permit its running cost, so that it can be ended at any time from here on.
        let task = match paying.as_mut().now_or_never() {
            Some(()) => tokio::spawn(async {}),
            None => tokio::spawn(paying),
        };
        let totals = so_far.iter().map(|(unit, total)| (unit.to_owned(), total)).collect();
        Self { running, totals, task }
    }

    /// A total never falls, so a call that is repeated or comes late changes nothing. A unit that is new is an
    /// error, but the others still count.
    pub(crate) fn raise_to(&mut self, cost: &Cost) -> Result<(), Failure> {
        for (unit, total) in &mut self.totals {
            let growth = cost.get(unit).unwrap_or(0).saturating_sub(*total);
            self.running.add(unit, growth);
            *total += growth;
        }
        let is_new =
            |unit: &str| !self.totals.iter().any(|(known, _)| known.eq_ignore_ascii_case(unit));
        let fix =
            "the first running cost has settled this unit; name every unit in it, if only with 0";
        cost.iter()
            .find(|(unit, _)| is_new(unit))
            .map_or(Ok(()), |(unit, _)| Err(Failure::field(format_args!("cost.{unit}"), fix)))
    }

    /// What the caller may still spend, in each unit that has a limit.
    pub(crate) fn remaining(&self) -> impl Iterator<Item = (&str, u64)> {
        self.totals.iter().filter_map(|(unit, _)| Some((&**unit, self.running.remaining(unit)?)))
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.running.is_spent()
    }

    /// Completes once the total is settled and the slots are free.
    pub(crate) async fn end(mut self) {
        self.task.abort();
        let _ = (&mut self.task).await;
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.task.abort();
    }
}
