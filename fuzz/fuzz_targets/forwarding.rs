//! Nothing that a caller writes can change the address that the proxy appends.
#![no_main]

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use tower_quota::Limiter;
use tower_quota::store::KeyPart;

const HEADERS: [(&str, &str); 2] =
    [("x-forwarded-for", ", 203.0.113.7"), ("forwarded", ", for=203.0.113.7;host=\"a,\\\"b\"")];

static LIMITERS: LazyLock<[Limiter; 2]> = LazyLock::new(|| {
    HEADERS.map(|(header, _)| {
        let file = format!("client_ip = {{ trusted_proxies = '10.0.0.0/8', header = '{header}' }}\npolicy = {{ name = 'p', limit = '1/s' }}");
        Limiter::new(file.parse().unwrap())
    })
});

libfuzzer_sys::fuzz_target!(|sent: &[u8]| {
    for ((header, appended), limiter) in HEADERS.iter().zip(&*LIMITERS) {
        let key = |value: &[u8]| {
            let request = http::Request::builder()
                .extension(SocketAddr::from(([10, 0, 0, 1], 1)))
                .header(*header, value)
                .body(());
            Some(limiter.explain(&request.ok()?).remove(0).unwrap().key)
        };
        if key(sent).is_some() {
            assert_eq!(
                key(&[sent, appended.as_bytes()].concat()),
                Some(vec![KeyPart::Address(IpAddr::from([203, 0, 113, 7]))])
            );
        }
    }
});
