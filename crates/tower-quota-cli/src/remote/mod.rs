//! The support commands through a running server's admin API, which also reaches a memory store.

mod client;
mod verbs;

use std::ffi::OsString;

use clap::{Arg, CommandFactory, FromArgMatches};

use self::client::Client;
pub(crate) use self::client::TOKEN_VARIABLE;
use crate::{Command, Error, Output};

const VERBS: [&str; 11] = [
    "why", "status", "reset", "unblock", "grant", "override", "ban", "unban", "mode", "list", "top",
];

/// The command on this process's command line, and its `--url`.
pub(crate) fn parse() -> (Command, Option<String>) {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let help = format!(
        "In place of FILE, the URL of a running server's admin page. The token is read from {TOKEN_VARIABLE}, or \
         from the link's #token="
    );
    let url = Arg::new("url").long("url").value_name("URL").help(help);
    let add_url =
        |command: clap::Command, verb| command.mut_subcommand(verb, |verb| verb.arg(url.clone()));
    let command = VERBS.into_iter().fold(Command::command(), add_url);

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
