//! The decision service, with its logs, metrics, reloads and admin.

use std::env::{self, VarError};
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;
use tokio::runtime;
use tower_quota::Limiter;
use tower_quota_admin::Admin;
use tower_quota_core::parse_duration;
use tower_quota_serve::{BuildError, Server};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::remote::TOKEN_VARIABLE as ADMIN_TOKEN;
use crate::{Error, Output, load};

const TOKEN: &str = "TOWER_QUOTA_TOKEN";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file: .toml, .json or .yaml. It is loaded again whenever it changes
    file: PathBuf,
    /// Any address but loopback needs a token in TOWER_QUOTA_TOKEN
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8429")]
    listen: SocketAddr,
    /// Serve the admin page here, with its token in TOWER_QUOTA_ADMIN_TOKEN
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,
    /// Answer a proxy's questions at /auth
    #[arg(long)]
    forward_auth: bool,
    /// The only policies that /auth applies
    #[arg(long, value_name = "POLICY,...", value_delimiter = ',', requires = "forward_auth")]
    only: Vec<String>,
    /// How long a permit stays open unless it is settled or renewed, from 2s to 1day
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    permit_timeout: Duration,
    /// RUST_LOG sets the level; `warn` leaves out each refusal's line
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    start_logging(arguments.log_format)?;
    // With one core, handing tasks between threads is only a cost.
    let mut runtime = match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    runtime.enable_all().build()?.block_on(serve(arguments))?;
    Ok(String::new().into())
}

async fn serve(arguments: &Arguments) -> Result<(), Error> {
    let (stop, metrics) = (stop_signal()?, start_metrics()?);
    let limiter = Limiter::new(load::for_serving(&arguments.file)?);
    if let Some(address) = arguments.admin {
        start_admin(&limiter, address).await?;
    }
    let server = bind(arguments, &limiter, metrics).await?;
    let _watch = limiter.watch(&arguments.file)?;

    let client_ip = limiter.policies().settings().client_ip.clone();
    if arguments.forward_auth && !client_ip.has_proxy() {
        tracing::warn!(
            target: "tower_quota::serve",
            "the file names no proxy, so /auth cannot know a client's address; set `client_ip.trusted_proxies`"
        );
    }
    tracing::info!(target: "tower_quota::serve", "listening on http://{}", server.address());
    let stop = async {
        stop.await;
        tracing::info!(target: "tower_quota::serve", "stopping");
    };
    Ok(server.run(stop).await.map_err(|error| format!("the last spending may be lost: {error}"))?)
}

async fn bind(
    arguments: &Arguments,
    limiter: &Limiter,
    metrics: PrometheusHandle,
) -> Result<Server, Error> {
    let mut builder = Server::builder(limiter)
        .permit_timeout(arguments.permit_timeout)
        .metrics(move || metrics.render());
    if let Some(token) = variable(TOKEN)? {
        builder = builder.token(token);
    }
    if arguments.forward_auth {
        builder = builder.forward_auth(&arguments.only);
    }
    builder.bind(arguments.listen).await.map_err(|error| match error {
        BuildError::Unguarded(_) => format!("{error}; set {TOKEN}").into(),
        BuildError::WeakToken => format!("{TOKEN}: {error}").into(),
        _ => error.into(),
    })
}

async fn start_admin(limiter: &Limiter, address: SocketAddr) -> Result<(), Error> {
    let token =
        variable(ADMIN_TOKEN)?.ok_or_else(|| format!("--admin needs a token in {ADMIN_TOKEN}"))?;
    let admin = Admin::builder(limiter)
        .token(token)
        .build()
        .map_err(|error| format!("{ADMIN_TOKEN}: {error}"))?;
    let listener =
        TcpListener::bind(address).await.map_err(|error| BuildError::Listen(address, error))?;
    tracing::info!(target: "tower_quota::serve", "the admin page is at http://{}/", listener.local_addr()?);
    tokio::spawn(admin.serve(listener));
    Ok(())
}

/// Its value, less the line end that a secret's file often has.
fn variable(name: &str) -> Result<Option<String>, Error> {
    match env::var(name) {
        Ok(value) => Ok(Some(value.trim_end().to_owned())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(format!("{name} is not UTF-8").into()),
    }
}

fn start_logging(format: LogFormat) -> Result<(), Error> {
    let levels = variable("RUST_LOG")?.filter(|levels| !levels.is_empty());
    let levels: Targets = levels
        .as_deref()
        .unwrap_or("info")
        .parse()
        .map_err(|error| format!("RUST_LOG: {error}"))?;
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    Ok(tracing_subscriber::registry().with(lines).with(levels).try_init()?)
}

fn start_metrics() -> Result<PrometheusHandle, Error> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let unscraped = metrics.clone();
    // A histogram's samples pile up until this is called, or somebody scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            unscraped.run_upkeep();
        }
    });
    Ok(metrics)
}

/// The signals are caught from this call on, so an early one still ends in a flush.
#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
