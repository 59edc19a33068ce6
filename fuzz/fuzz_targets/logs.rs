//! One line of an access log.
#![no_main]
// The command is no library, so its parsers are compiled in, of which only a part is used here.
#![allow(dead_code)]

#[path = "../../crates/tower-quota-cli/src/log/common.rs"]
mod common;
#[path = "../../crates/tower-quota-cli/src/log/entry.rs"]
mod entry;
#[path = "../../crates/tower-quota-cli/src/log/json.rs"]
mod json;

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let mut mapping = entry::Mapping::caddy();
    mapping.from_start = true;
    mapping.extras =
        ["user", "request.host", "request.headers.user-agent"].map(str::to_owned).to_vec();
    for read in [
        common::Parser::default().parse(line, &mapping),
        json::Parser::new(&mapping).parse(line, &mapping),
    ] {
        assert!(
            read.is_err()
                || read.is_ok_and(|entry| entry.extras.len() == 3 && entry.time.0 < 1 << 60)
        );
    }
});
