//! The manual's Rust code is code that runs.

use std::fs;
use std::path::Path;

use tower_quota_tests::COMPILED_PAGES;
use tower_quota_tests::manual::fenced;

#[test]
fn every_rust_snippet_is_a_program_or_a_copy_of_code_that_a_test_runs() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let tests: String = ["crates/tower-quota-cli/tests/guides", "tests/client", "tests/layer"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(root.join(folder)).unwrap())
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
        .collect();
    for path in COMPILED_PAGES {
        let page = fs::read_to_string(root.join(path)).unwrap();
        for (language, code) in fenced(&page) {
            let is_run = match language {
                // Rustdoc runs a snippet that has a `main`.
                "rust" => code.contains("fn main()") || tests.contains(code),
                // The README's program, which `scripts/try-package` runs, and the one line of it.
                "rust,no_run" => *path == "README.md",
                "rs" => page.matches(code).count() == 2,
                _ => continue,
            };
            assert!(is_run, "{path}: {code}");
        }
    }
}
