//! What the test suites share.
#![expect(missing_docs, missing_debug_implementations, reason = "test support")]

pub mod api;
pub mod issuer;
pub mod logs;
pub mod manual;
pub mod model;
pub mod process;
pub mod proxy;
pub mod redis;
pub mod remote;
pub mod scrape;
pub mod server;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, and no files left behind.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Has rustdoc compile the Rust snippets of these pages.
macro_rules! snippets {
    ($($name:ident $page:literal)*) => {
        $(#[cfg(doctest)]
        #[doc = include_str!(concat!("../../", $page))]
        mod $name {})*

        /// The pages whose Rust snippets are compiled.
        pub const COMPILED_PAGES: &[&str] = &[$($page),*];
    };
}

snippets! {
    readme "README.md"
    accounts "docs/accounts.md"
    on_call "docs/on-call.md"
    login "docs/login.md"
    recipes "docs/recipes.md"
    quotas "docs/quotas.md"
    stores "docs/stores.md"
    client "docs/client.md"
    testing "docs/testing.md"
}
