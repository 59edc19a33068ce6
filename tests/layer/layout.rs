//! The layout that `docs/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// The top-level modules that a file's code names. Comments and unit tests are left out.
fn modules_named(file: &Path) -> BTreeSet<String> {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
    let code = lines.filter(|line| !line.trim_start().starts_with("//"));
    let name = |rest: &str| rest.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    code.flat_map(|line| line.split("crate::").skip(1).map(name)).collect()
}

fn source_of(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates").join(name).join("src")
}

#[test]
fn no_import_cycle_crosses_modules() {
    for name in ["tower-quota", "tower-quota-core"] {
        let mut uses = BTreeMap::new();
        for entry in fs::read_dir(source_of(name)).unwrap() {
            let path = entry.unwrap().path();
            let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
            let mut named: BTreeSet<_> =
                sources(&path).iter().flat_map(|file| modules_named(file)).collect();
            named.remove(&module);
            uses.insert(module, named);
        }
        assert!(uses.len() > 10);
        while let Some(leaf) =
            uses.iter().find(|(_, named)| !named.iter().any(|other| uses.contains_key(other)))
        {
            uses.remove(&leaf.0.clone());
        }
        assert!(uses.is_empty(), "a cycle in {name}, among {uses:#?}");
    }
}

#[test]
fn a_request_meets_the_optional_parts_only_at_the_seams() {
    let root = source_of("tower-quota");
    let path =
        ["matching", "limiter", "response", "middleware"].map(|folder| sources(&root.join(folder)));
    // The last two put the parts together.
    let is_allowed = |file: &Path| {
        ["seams.rs", "compiled.rs", "limiter/mod.rs"].iter().any(|end| file.ends_with(end))
    };
    for file in path.concat().iter().filter(|file| !is_allowed(file)) {
        let (named, text) = (modules_named(file), fs::read_to_string(file).unwrap());
        for (module, field) in [
            ("orders", "orders"),
            ("usage", "books"),
            ("events", "events"),
            ("shedding", "shedding"),
        ] {
            assert!(
                !named.contains(module) && !text.contains(&format!("compiled.{field}")),
                "{file:?} uses {module}"
            );
        }
    }
}
