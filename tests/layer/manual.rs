//! The README and the pages under `docs/`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tower_quota::{Policies, Settings};
use tower_quota_tests::COMPILED_PAGES;
use tower_quota_tests::manual::fenced;

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let files = [root.to_owned(), root.join("docs")]
        .into_iter()
        .flat_map(|folder| fs::read_dir(folder).unwrap())
        .map(|file| file.unwrap().path());
    files
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

#[test]
fn every_policy_snippet_loads_and_every_rust_snippet_is_compiled() {
    let (folder, mut loaded) = (tempfile::tempdir().unwrap(), 0);
    for (path, text) in pages() {
        for (language, snippet) in fenced(&text) {
            if ["toml", "json", "yaml"].contains(&language) {
                let file = folder.path().join(format!("snippet.{language}"));
                fs::write(&file, snippet).unwrap();
                Policies::from_file_with_env(file, |_| Some("redis://127.0.0.1".into()))
                    .unwrap_or_else(|error| panic!("{path:?}: {error}"));
                loaded += 1;
            }
            assert!(
                !language.starts_with("rust")
                    || COMPILED_PAGES.iter().any(|page| path.ends_with(page)),
                "{path:?}"
            );
        }
    }
    assert!(loaded >= 8);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for (path, text) in pages() {
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .filter(|link| !link.starts_with("https:"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let headed = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .to_lowercase()
                    .contains(&format!("# {}\n", anchor.replace('-', " ")))
            };
            assert!(target.exists() && (anchor.is_empty() || headed()), "{path:?}: {link}");
        }
    }
}

/// Adds each setting of `table` and of the tables in it, under a dotted name, with its default.
fn add_settings(table: &Value, prefix: &str, all: &mut BTreeMap<String, Value>) {
    for (name, setting) in table["properties"].as_object().into_iter().flatten() {
        all.insert(format!("{prefix}{name}"), setting["default"].clone());
        add_settings(setting, &format!("{prefix}{name}."), all);
    }
}

/// Each name in a first cell of the section's table, with the second cell of its row.
fn rows<'a>(page: &'a str, heading: &str) -> BTreeMap<&'a str, &'a str> {
    let section = page.split("\n## ").find(|section| section.lines().next() == Some(heading));
    let lines = section.unwrap_or_else(|| panic!("no section {heading}")).lines();
    let table = lines.skip_while(|line| !line.starts_with("| Setting | Default |")).skip(2);
    let mut rows = BTreeMap::new();
    for row in table.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').collect();
        for name in cells[1].split('`').skip(1).step_by(2) {
            rows.insert(name.trim_end_matches(".NAME"), cells[2]);
        }
    }
    rows
}

#[test]
fn the_tables_of_settings_have_exactly_the_loaders_settings_and_defaults() {
    let (schema, page) = (Settings::schema(), include_str!("../../docs/policy-file.md"));
    let (top, mut faults) = (&schema["properties"], Vec::new());
    for (heading, table) in [
        ("Top level", &schema),
        ("A policy", &schema["definitions"]["policy"]),
        ("Redis", &top["store"]["properties"]["redis"]),
        ("Tokens", &top["jwt"]),
    ] {
        let (rows, mut settings) = (rows(page, heading), BTreeMap::new());
        add_settings(table, "", &mut settings);
        for name in rows.keys().filter(|name| !settings.contains_key(**name)) {
            faults.push(format!("{heading}: {name} is no setting"));
        }
        for (name, default) in &settings {
            let is_table = settings.keys().any(|inner| inner.starts_with(&format!("{name}.")));
            let has_own_section = name.starts_with("jwt.") || name.starts_with("store.redis.");
            let Some(cell) = rows.get(name.as_str()) else {
                if !is_table && !has_own_section {
                    faults.push(format!("{heading}: {name} has no row"));
                }
                continue;
            };
            let written = default.to_string().replace('"', "");
            let cell = cell.replace(',', "");
            let mut words = cell.split(|c: char| !c.is_alphanumeric() && c != '-');
            if !default.is_null() && !words.any(|word| word == written) {
                faults.push(format!("{heading}: the default of {name} is {written}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
