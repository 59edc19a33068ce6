//! What `--help` adds to `-h`. The texts are kept to 80 columns, since clap does not wrap them.

use crate::log::help as rows;

pub(crate) const COMMAND: &str = include_str!("command.txt");
pub(crate) const CHECK: &str = include_str!("check.txt");
pub(crate) const DIFF: &str = include_str!("diff.txt");
pub(crate) const SERVE: &str = include_str!("serve.txt");
pub(crate) const CALLER: &str = include_str!("caller.txt");
pub(crate) const URL: &str = include_str!("url.txt");
pub(crate) const WHY: &str = include_str!("why.txt");
pub(crate) const TOP: &str = include_str!("top.txt");
pub(crate) const IMPORT: &str = include_str!("import.txt");
pub(crate) const UNBLOCK: &str =
    concat!(include_str!("unblock.txt"), "\n", include_str!("caller.txt"));
pub(crate) const STATUS: &str =
    concat!(include_str!("standing.txt"), "\n", include_str!("caller.txt"));
pub(crate) const EXPORT: &str =
    concat!(include_str!("export.txt"), "\n", include_str!("standing.txt"));

const WIDTH: usize = 80;
/// Where the text of a table's row begins.
const INDENT: usize = 20;

pub(crate) fn replay() -> String {
    format!(
        include_str!("replay.txt"),
        formats = table(rows::formats()),
        wrappers = table(rows::wrappers()),
        tracing = table(rows::tracing()),
        directives = table(rows::directives()),
        fields = table(rows::fields()),
    )
}

/// Each name, with its text wrapped beside it.
fn table(entries: Vec<(String, String)>) -> String {
    let mut table = String::new();
    for (name, text) in entries {
        let mut line = format!("  {name:0$}", INDENT - 3);
        for word in text.split(' ') {
            if line.len() + 1 + word.len() > WIDTH {
                table += &format!("{line}\n");
                line = " ".repeat(INDENT - 1);
            }
            line += &format!(" {word}");
        }
        table += &format!("{line}\n");
    }
    table
}
