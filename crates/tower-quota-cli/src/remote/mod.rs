//! The support commands through a running server's admin API, which also reaches a memory store.

mod client;
mod verbs;

use std::ffi::OsString;

use clap::{Arg, CommandFactory, FromArgMatches};

use self::client::Client;
pub(crate) use self::client::TOKEN_VARIABLE;
use crate::{Command, Error, Output, help};

const VERBS: [&str; 11] = [
    "why", "status", "reset", "unblock", "grant", "override", "ban", "unban", "mode", "list", "top",
];

/// The command on this process's command line, and its `--url`.
pub(crate) fn parse() -> (Command, Option<String>) {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let about =
        format!("In place of FILE, a server's admin page, with its token in {TOKEN_VARIABLE}");
    let url = Arg::new("url").long("url").value_name("URL").help(about);
    let add_url = |verb: clap::Command| {
        let own = verb.get_after_long_help().map(|own| format!("{own}\n")).unwrap_or_default();
        verb.arg(url.clone()).after_long_help(own + help::URL)
    };
    let mut command = Command::command();
    for verb in VERBS {
        command = command.mut_subcommand(verb, add_url);
    }

    // clap cannot leave out the first of several positional arguments, so something has to stand for the file.
    let is_remote = arguments.get(1).is_some_and(|verb| VERBS.iter().any(|known| verb == known))
        && arguments.iter().take_while(|argument| *argument != "--").any(|argument| {
            argument == "--url" || argument.as_encoded_bytes().starts_with(b"--url=")
        });
    if is_remote {
        arguments.insert(2, "-".into());
    }
    let matches = command.get_matches_from(arguments);
    let url = matches
        .subcommand()
        .filter(|_| is_remote)
        .and_then(|(_, verb)| verb.get_one("url").cloned());
    (Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), url)
}

pub(crate) fn run(command: &Command, url: &str) -> Result<Output, Error> {
    let text = verbs::run(command, &Client::new(url)?)?;
    // What a server sends may hold a terminal's escapes.
    Ok(text.lines().map(|line| crate::text::printable(line) + "\n").collect::<String>().into())
}
