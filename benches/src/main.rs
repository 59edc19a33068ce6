//! Measures tower-quota beside its peers, interleaved in one run.
//!
//!     cargo run --release -p benches -- [--write] [SECTION]...
//!
//! With no section, it runs them all, and with `manual` those that `docs/performance.md` shows. `--write` puts the
//! results of those into that page, draws the charts, and records the counts of instructions.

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
mod sections;
mod serve;
mod server;
mod tokens;
mod traffic;
mod wrk;

use std::process::ExitCode;

use report::{Report, is_in_manual};
use sections::SECTIONS;

type Error = Box<dyn std::error::Error>;

fn main() -> ExitCode {
    if let Ok(case) = std::env::var(instructions::CASE) {
        return instructions::run_case(&case);
    }
    let (flags, chosen): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument == "--write");
    let names: Vec<_> = SECTIONS.iter().map(|(name, ..)| *name).chain(["manual"]).collect();
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no section {unknown:?}; use any of: {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let is_chosen = |name: &str| {
        chosen.is_empty()
            || chosen.iter().any(|one| one == name || (one == "manual" && is_in_manual(name)))
    };
    for (name, section, method) in SECTIONS.iter().filter(|(name, ..)| is_chosen(name)) {
        println!("\n## {name}\n\n{method}\n");
        if let Err(error) = section(&mut Report::new(name, !flags.is_empty())) {
            eprintln!("{name}: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
