//! The `tower-quota` command: what a policy file will do, before it ships.
#![forbid(unsafe_code)]

mod backup;
mod caller;
mod check;
mod diff;
mod docs;
mod explain;
mod export;
mod help;
mod import;
mod live;
mod load;
mod log;
mod remote;
mod replay;
mod sentences;
mod serve;
mod sorter;
mod support;
mod switches;
mod text;
mod top;
mod why;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// A message for the user.
type Error = Box<dyn std::error::Error>;

/// What to print, and whether to exit with 0.
struct Output {
    text: String,
    passed: bool,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, passed: true }
    }
}

/// Shows what a tower-quota policy file will do before it ships, and looks after its callers.
#[derive(Parser)]
#[command(name = "tower-quota", version, after_long_help = help::COMMAND)]
enum Command {
    /// Validate a policy file, describe each policy, and warn of likely mistakes
    #[command(after_long_help = help::CHECK)]
    Check(check::Arguments),
    /// Show which policies apply to a request, and what its caller would see
    Explain(explain::Arguments),
    /// Run access logs through the policies, on the logs' own time
    #[command(after_long_help = help::replay())]
    Replay(replay::Arguments),
    /// Write the page that tells clients about the limits
    Docs(docs::Arguments),
    /// Show what changes for clients between two files; exit 1 if any could break
    #[command(after_long_help = help::DIFF)]
    Diff(diff::Arguments),
    /// Print the JSON Schema of the policy file, for editors
    Schema,
    /// Decide requests over HTTP, for apps in any language and for proxies
    #[command(after_long_help = help::SERVE)]
    Serve(serve::Arguments),
    /// Show where one caller stands under every policy, the refusing ones first
    #[command(after_long_help = help::WHY)]
    Why(why::Arguments),
    /// Show what one caller has used and has left
    #[command(after_long_help = help::STATUS)]
    Status(caller::Arguments),
    /// Forget one caller's spending and lift its block; its usage in the ledger stays
    #[command(after_long_help = help::CALLER)]
    Reset(caller::Arguments),
    /// Lift one caller's block, and keep its spending
    #[command(after_long_help = help::UNBLOCK)]
    Unblock(caller::Arguments),
    /// Give one caller extra units, for this period only
    #[command(after_long_help = help::CALLER)]
    Grant(support::Grant),
    /// Give one caller a limit that beats every other
    #[command(after_long_help = help::CALLER)]
    Override(support::Override),
    /// Refuse one caller with 403, under one policy or everywhere
    #[command(after_long_help = help::CALLER)]
    Ban(support::Ban),
    /// End one caller's ban
    #[command(after_long_help = help::CALLER)]
    Unban(support::Unban),
    /// Switch a policy off, to shadow or to enforce, on every server
    Mode(switches::Arguments),
    /// List the grants, overrides, bans and switches in force
    List(support::List),
    /// Show who spends most and who is refused most
    #[command(after_long_help = help::TOP)]
    Top(top::Arguments),
    /// Write every caller's usage as CSV or JSON, for this period or between two dates
    #[command(after_long_help = help::EXPORT)]
    Export(export::Arguments),
    /// Copy the store file while its server runs
    Backup(backup::Arguments),
    /// Add to the ledger what release 0.2 has served during a deploy or a rollback
    #[command(after_long_help = help::IMPORT)]
    Import(import::Arguments),
}

/// A reader that has seen enough, such as `head`, is no failure.
fn is_closed_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

fn run(command: Command) -> Result<Output, Error> {
    match command {
        Command::Check(arguments) => check::run(&arguments),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Docs(arguments) => docs::run(&arguments),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::Schema => Ok(format!("{:#}\n", tower_quota::Settings::schema()).into()),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Why(arguments) => why::run(&arguments),
        Command::Unblock(arguments) => support::unblock(&arguments),
        Command::Mode(arguments) => switches::mode(&arguments),
        Command::Status(arguments) => support::status(&arguments),
        Command::Reset(arguments) => support::reset(&arguments),
        Command::Grant(arguments) => support::grant(&arguments),
        Command::Override(arguments) => support::set_override(&arguments),
        Command::Ban(arguments) => support::ban(&arguments),
        Command::Unban(arguments) => support::unban(&arguments),
        Command::List(arguments) => support::list(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Backup(arguments) => backup::run(&arguments),
        Command::Import(arguments) => import::run(&arguments),
    }
}

fn main() -> ExitCode {
    let result = match remote::parse() {
        (command, Some(url)) => remote::run(&command, &url),
        (command, None) => run(command),
    };
    let printed = result.and_then(|output| match io::stdout().write_all(output.text.as_bytes()) {
        Err(error) if !is_closed_pipe(&error) => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(output.passed),
    });
    match printed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            let lines: Vec<_> = error.to_string().lines().map(text::printable).collect();
            let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
            ExitCode::FAILURE
        }
    }
}
