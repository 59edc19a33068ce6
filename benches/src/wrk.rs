//! Throughput over loopback: a server on one thread, and `wrk` on another.

use std::net::SocketAddr;
use std::process::Command;

use tokio::net::TcpListener;

use crate::Error;
use crate::contenders::{Contender, Setup};
use crate::report::{Report, median};

const ROUNDS: usize = 31;

pub(crate) fn throughput(report: &mut Report) -> Result<(), Error> {
    let mut rows = Vec::new();
    for policies in [1, 3] {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        // wrk is one caller, whose every request has to be admitted.
        let setup = Setup { policies, burst: 4_000_000, ..Setup::ADMITTING };
        let mut shares = vec![Vec::new(); Contender::ALL.len()];
        let mut bare = Vec::new();
        for _ in 0..ROUNDS {
            let mut rates = Vec::new();
            for contender in Contender::ALL {
                let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
                let (address, _inside) = (listener.local_addr()?, runtime.enter());
                let service =
                    contender.router(setup).into_make_service_with_connect_info::<SocketAddr>();
                let server = runtime.spawn(axum::serve(listener, service).into_future());
                rates.push(requests_a_second(
                    Command::new("wrk").args(["-c64", &format!("http://{address}/")]),
                )?);
                server.abort();
            }
            rates.iter().zip(&mut shares).for_each(|(rate, shares)| shares.push(rate / rates[0]));
            bare.push(rates[0]);
        }
        let shares: Vec<_> =
            shares.into_iter().skip(1).map(|shares| format!("{:.2}", median(shares))).collect();
        rows.push(format!("{policies} | {:.0}/s | {}", median(bare), shares.join(" | ")));
    }
    report.table(
        "Policies | bare axum | empty layer | plain layer | tower-quota | tower_governor | axum-governor",
        &rows,
    )
}

/// Runs `wrk` on one thread for a second.
pub(crate) fn requests_a_second(wrk: &mut Command) -> Result<f64, Error> {
    let run = wrk.args(["-t1", "-d1s"]).output();
    let output = String::from_utf8(
        run.map_err(|error| format!("cannot run wrk; is it installed? {error}"))?.stdout,
    )?;
    let rate = output
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:"))
        .filter(|_| !output.contains("Non-2xx"));
    Ok(rate
        .ok_or_else(|| format!("wrk did not measure admitted requests:\n{output}"))?
        .trim()
        .parse()?)
}
