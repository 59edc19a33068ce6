//! The code in the manual, for the tests that run it.

use std::fs;
use std::path::Path;

/// The language and the text of each fenced block of `page`.
pub fn fenced(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

/// The blocks in `language` of the page `docs/NAME.md`, of which there have to be `N`.
pub fn blocks<const N: usize>(name: &str, language: &str) -> [String; N] {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../docs/{name}.md"));
    let page = fs::read_to_string(path).unwrap();
    let found = fenced(&page).filter(|block| block.0 == language).map(|block| block.1.to_owned());
    Vec::from_iter(found).try_into().unwrap()
}
