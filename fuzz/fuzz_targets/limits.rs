//! A limit that parses is written back as itself.
#![no_main]

use tower_quota::Limit;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(limit) = text.parse::<Limit>() {
        assert_eq!(limit.to_string().parse(), Ok(limit));
    }
});
