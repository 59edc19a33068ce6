//! The scripts, and the commands that run them.
//!
//! The main script repeats the memory store's algorithms in Lua's doubles, kept exact by long multiplication.
//! A seeded differential test and the conformance suite hold the two stores together.

use std::sync::LazyLock;

use redis::{Arg, Cmd, cmd};

use crate::job::Job;
use crate::link::Link;
use crate::packing::Call;
use crate::protocol::{Argv, with_numbers};

pub(crate) struct Script {
    source: String,
    digest: String,
}

impl Script {
    fn new(source: &str) -> Self {
        Self { source: source.to_owned(), digest: redis::Script::new(source).get_hash().to_owned() }
    }

    /// The command that runs it on `keys`, to which the arguments have yet to be added.
    pub(crate) fn call(&self, keys: &[impl redis::ToRedisArgs]) -> Cmd {
        cmd("EVALSHA").arg((&self.digest, keys.len(), keys)).take()
    }
}

pub(crate) const BATCH_SOURCE: &str = concat!(
    include_str!("lua/prelude.lua"),
    "local function general()\n",
    include_str!("lua/numbers.lua"),
    include_str!("lua/algorithms.lua"),
    include_str!("lua/log.lua"),
    include_str!("lua/notes.lua"),
    include_str!("lua/slots.lua"),
    include_str!("lua/state.lua"),
    include_str!("lua/restore.lua"),
    include_str!("lua/operations.lua"),
    "end\n",
    include_str!("lua/batch.lua"),
);
static BATCH: LazyLock<Script> = LazyLock::new(|| Script::new(&with_numbers(BATCH_SOURCE)));
static RECALL: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/recall.lua")));
pub(crate) static LEDGER: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/ledger.lua")));
pub(crate) static RECORDS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/records.lua")));
pub(crate) static NEWS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/news.lua")));
pub(crate) static RESETS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/resets.lua")));

pub(crate) struct Invocation {
    /// The script that `command` calls, if it calls one.
    pub(crate) script: Option<&'static Script>,
    pub(crate) command: Cmd,
}

impl Invocation {
    /// The call that runs `jobs`, and leaves its answers in `journal` under `number`.
    pub(crate) fn of(link: &Link, jobs: &mut [Job], journal: &str, number: u64) -> Self {
        let (call, runs) = Call::of(link, jobs);
        let values = call.values.iter().map(|name| &name[..]).chain([journal.as_bytes()]);
        let keys: Vec<_> = values.chain(call.sets.iter().map(|name| &name[..])).collect();
        let now = link.simulated.as_ref().map_or(0, |clock| clock.now().utc.0);
        let mut command = BATCH.call(&keys);
        for argument in Argv::ALL {
            match argument {
                Argv::Operations => command.arg(call.operations.packed()),
                Argv::Terms => command.arg(call.terms.packed()),
                Argv::Values => command.arg(call.values.len() + 1),
                Argv::Now => command.arg(now),
                Argv::Number => command.arg(&number.to_be_bytes()),
                Argv::Process => command.arg(link.name),
            };
        }
        jobs.iter_mut().zip(runs).for_each(|(job, starts_run)| job.starts_run = starts_run);
        Self { script: Some(&BATCH), command }
    }

    /// Asks what became of the call with this `number`. With none, it deletes the journal.
    pub(crate) fn recall(journal: &str, number: Option<u64>) -> Self {
        let number = number.map(|number| number.to_be_bytes().to_vec()).unwrap_or_default();
        Self { script: Some(&RECALL), command: RECALL.call(&[journal]).arg(number).take() }
    }

    /// The command for a server that may not have the script.
    pub(crate) fn with_source(&self) -> Cmd {
        let Some(script) = self.script else { return self.command.clone() };
        let mut command = cmd("EVAL").arg(&script.source).take();
        for argument in self.command.args_iter().skip(2) {
            if let Arg::Simple(bytes) = argument {
                command.arg(bytes);
            }
        }
        command
    }
}
