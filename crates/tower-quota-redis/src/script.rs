//! The scripts, and the commands that run them.

use std::sync::LazyLock;

use redis::Cmd;

use crate::job::Job;
use crate::link::Link;
use crate::packing::{Call, Names, Sent};

pub(crate) struct Script {
    source: &'static str,
    digest: String,
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, digest: redis::Script::new(source).get_hash().to_owned() }
    }
}

static BATCH: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("lua/prelude.lua"),
        "local function general()\n",
        include_str!("lua/numbers.lua"),
        include_str!("lua/algorithms.lua"),
        include_str!("lua/log.lua"),
        include_str!("lua/notes.lua"),
        include_str!("lua/slots.lua"),
        include_str!("lua/state.lua"),
        include_str!("lua/operations.lua"),
        "end\n",
        include_str!("lua/batch.lua"),
    ))
});
static RECALL: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/recall.lua")));
pub(crate) static LEDGER: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/ledger.lua")));
pub(crate) static RECORDS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/records.lua")));

pub(crate) struct Invocation {
    script: &'static Script,
    keys: [Names; 2],
    arguments: Vec<Vec<u8>>,
}

impl Invocation {
    /// The call that runs `jobs`, and leaves its answers in `journal` under `number`.
    pub(crate) fn of(link: &Link, jobs: Vec<Job>, journal: &str, number: u64) -> (Vec<Sent>, Self) {
        let (mut call, runs) = Call::of(link, &jobs);
        call.values.add_name(journal.as_bytes());
        let arguments = vec![
            call.operations.packed(),
            call.terms.packed(),
            call.values.ends.len().to_string().into(),
            link.simulated
                .as_ref()
                .map(|clock| clock.now().utc.0.to_string())
                .unwrap_or_default()
                .into(),
            number.to_be_bytes().into(),
            link.name.to_string().into(),
        ];
        let invocation = Self { script: &BATCH, keys: [call.values, call.sets], arguments };
        (
            jobs.into_iter().zip(runs).map(|(job, starts_run)| Sent { job, starts_run }).collect(),
            invocation,
        )
    }

    /// Asks what became of the call with this `number`. With none, it deletes the journal.
    pub(crate) fn recall(journal: &str, number: Option<u64>) -> Self {
        let number = number.map(|number| number.to_be_bytes().into()).unwrap_or_default();
        Self::of_keys(&RECALL, &[journal], vec![number])
    }

    pub(crate) fn of_keys(
        script: &'static Script,
        keys: &[impl AsRef<[u8]>],
        arguments: Vec<Vec<u8>>,
    ) -> Self {
        let mut names = Names::default();
        keys.iter().for_each(|key| names.add_name(key.as_ref()));
        Self { script, keys: [names, Names::default()], arguments }
    }

    /// By digest, or with the source for a server that has lost it.
    pub(crate) fn command(&self, with_source: bool) -> Cmd {
        let (name, script) = if with_source {
            ("EVAL", self.script.source)
        } else {
            ("EVALSHA", &*self.script.digest)
        };
        let keys: usize = self.keys.iter().map(|names| names.ends.len()).sum();
        let pieces = self.keys.iter().map(|names| &names.text).chain(&self.arguments);
        let mut command =
            Cmd::with_capacity(keys + 9, pieces.map(Vec::len).sum::<usize>() + script.len() + 16);
        command.arg(name).arg(script).arg(keys);
        self.keys
            .iter()
            .flat_map(Names::iter)
            .chain(self.arguments.iter().map(|argument| &argument[..]))
            .for_each(|bytes| _ = command.arg(bytes));
        command
    }
}
