//! Measures tower-quota beside its peers, interleaved in one run.
//!
//!     cargo run --release -p benches -- [--write] [SECTION]...
//!
//! With no section, it runs them all. `--write` puts the results into `docs/`.

mod admin;
mod algorithms;
mod allocator;
mod client;
mod command;
mod conditions;
mod contenders;
mod file;
mod instructions;
#[path = "../../tests/src/issuer.rs"]
#[expect(unreachable_pub, reason = "the tests share it")]
mod issuer;
mod layer;
mod leases;
mod ledger;
mod limits;
mod load;
mod memory;
mod overload;
mod plain;
mod redis;
mod release;
mod replay;
mod report;
mod serve;
mod server;
mod tokens;
mod traffic;
mod wrk;

use std::process::ExitCode;

use report::Report;

type Section = fn(&mut Report) -> Result<(), Error>;
type Error = Box<dyn std::error::Error>;

const SECTIONS: &[(&str, Section)] = &[
    ("layer", layer::headline),
    ("setups", layer::setups),
    ("refusals", layer::refusals),
    ("instructions", instructions::by_stage),
    ("extras", layer::extras),
    ("limits", limits::each_form),
    ("conditions", conditions::each_form),
    ("traffic", traffic::each_form),
    ("release", release::beside_last),
    ("matrix", layer::matrix),
    ("policies", layer::many_policies),
    ("allocations", layer::allocations),
    ("wrk", wrk::throughput),
    ("heap", memory::heap),
    ("flood", memory::flood),
    ("admin", admin::cost),
    ("admin-flood", admin::flood),
    ("file", file::beside_memory),
    ("ledger", ledger::many_callers),
    ("redis", redis::decisions),
    ("leases", leases::beside_exact),
    ("overload", overload::surge),
    ("cold", overload::cold_start),
    ("surge", overload::plot),
    ("serve", serve::beside_throttlecrab),
    ("nginx", serve::behind_nginx),
    ("jwt", tokens::cost),
    ("client", client::beside_retry),
    ("quota", client::whole_quota),
    ("replay", replay::speed_and_memory),
    ("algorithms", algorithms::chart),
];

fn main() -> ExitCode {
    if let Ok(case) = std::env::var(instructions::CASE) {
        return instructions::run_case(&case);
    }
    let (flags, chosen): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument == "--write");
    let names: Vec<_> = SECTIONS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no section {unknown:?}; use any of: {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    for (name, section) in SECTIONS
        .iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|one| one == name))
    {
        println!("\n## {name}\n");
        if let Err(error) = section(&mut Report::new(name, !flags.is_empty())) {
            eprintln!("{name}: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
