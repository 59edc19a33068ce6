//! Lines of an access log, read as any format or by a `log_format` or `LogFormat` that comes first.
#![no_main]
// The command is no library, so its parsers are compiled in, of which only a part is used here.
#![allow(dead_code, unused_imports)]

#[path = "../../crates/tower-quota-cli/src/log/line/mod.rs"]
mod line;

use line::{Extra, Options, Parser};

libfuzzer_sys::fuzz_target!(|log: &[u8]| {
    let mut lines = log.split(|&byte| byte == b'\n').peekable();
    let format = lines.next_if(|first| first.contains(&b'$') || first.starts_with(b"%"));
    let mut options = Options {
        format: format.map(|format| String::from_utf8_lossy(format).into_owned()),
        extras: vec![
            Extra::Field("user".to_owned()),
            Extra::Host,
            Extra::Header("user-agent".to_owned()),
        ],
        ..Options::default()
    };
    options.client_ip.hops = Some(1);
    let Ok(mut parser) = Parser::new(&options) else { return };
    for line in lines {
        let _ = parser.parse(line, &mut |request| {
            assert!(request.entry.extras.len() == 3 && request.start.0 < 1 << 60);
            let line::Entry { target, method, .. } = &request.entry;
            assert!(target.as_deref().is_none_or(|target| http::Uri::try_from(target).is_ok()));
            assert!(method.as_deref().is_none_or(|method| method.parse::<http::Method>().is_ok()));
        });
    }
});
