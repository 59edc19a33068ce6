//! `--help`, which is the reference for what the commands read and print.

use serde_json::Value;
use tower_quota_tests::api::one;

use crate::running::Server;
use crate::{Folder, Line};

fn assert_explains(help: &str, object: &Value) {
    let words: Vec<_> = help.split([' ', '\n', ',', '.']).collect();
    for field in object.as_object().unwrap().keys() {
        assert!(words.contains(&field.as_str()), "{field}");
    }
}

#[test]
fn the_long_help_fits_a_terminal_and_the_short_one_stays_short() {
    let folder = Folder::new("");
    for command in "check replay diff serve why status unblock grant list top export".split(' ') {
        let [short, long] =
            ["-h", "--help"].map(|flag| folder.run(&format!("{command} {flag}")).out);
        assert!(short.lines().count() < 25, "{short}");
        let (_, text) = long.split_once("Print help (see a summary with '-h')").unwrap();
        assert!(text.lines().count() > 3 && text.lines().all(|line| line.len() <= 80), "{text}");
        assert_eq!(text.contains("#token="), short.contains("--url"), "{command}");
    }
}

#[test]
fn replay_names_every_format_and_every_field_of_its_json() {
    let folder = Folder::new(&one("limit = '1/min'"));
    let help = folder.run("replay --help").out;
    let error = folder.run("replay p.toml --format unknown").err;
    let (_, formats) = error.split_once(';').unwrap().0.split_once("one of ").unwrap();
    for format in formats.split(", ") {
        assert!(help.contains(&format!("\n  {format} ")), "{format}");
    }
    assert!(help.contains("%a %h %{c}a") && help.contains("http.request.method"), "{help}");
    let report = folder.replay("-", Line::at(0, 1).combined());
    assert_explains(&help, &report);
    assert_explains(&help, &report["policies"]["p"]);
}

#[tokio::test]
async fn status_and_export_name_every_field_of_a_standing() {
    let server = Server::start("store.file = 'quota.db'", "limit = '1/min'").await;
    let standing = server.json("status p.toml p 192.0.2.1 --json").await;
    for command in ["status --help", "export --help"] {
        assert_explains(&server.run(command).await, &standing);
    }
}
