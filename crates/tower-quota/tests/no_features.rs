//! What has to hold with every feature off.

use std::convert::Infallible;
use std::net::SocketAddr;

use http::{Request, Response};
use tower::{ServiceBuilder, ServiceExt};
use tower_quota::{Format, Policies, RateLimitLayer, Settings};

const JSON: &str = r#"{"policy": [{"name": "per-ip", "limit": "1/day"}]}"#;

#[tokio::test]
async fn a_plain_service_is_limited_by_the_address_in_its_extensions() {
    let service = ServiceBuilder::new()
        .layer(RateLimitLayer::new(Policies::from_text(JSON, Format::Json).unwrap()))
        .service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    for (peer, status) in [(1, 200), (1, 429), (2, 200)] {
        let request = Request::builder()
            .extension(SocketAddr::from(([192, 0, 2, peer], 1)))
            .body(String::new());
        assert_eq!(service.clone().oneshot(request.unwrap()).await.unwrap().status(), status);
    }
}

#[test]
fn a_file_that_needs_a_feature_loads_or_names_it() {
    for (text, format, feature, on) in [
        (
            "policy = { name = 'a', limit = '1/s' }",
            Format::Toml,
            "`toml` feature",
            cfg!(feature = "toml"),
        ),
        (
            r#"{"store": {"redis": {"url": "redis://127.0.0.1:1"}}, "policy": {"name": "a", "limit": "1/s"}}"#,
            Format::Json,
            "`redis` feature",
            cfg!(feature = "redis"),
        ),
        (JSON, Format::Yaml, "`yaml` feature", cfg!(feature = "yaml")),
    ] {
        match Policies::from_text(text, format) {
            Ok(_) => assert!(on),
            Err(error) => assert!(!on && error.to_string().contains(feature), "{error}"),
        }
    }
}

#[test]
fn a_check_accepts_a_store_file_only_if_this_build_can_open_one() {
    let text = r#"{"store": {"file": "quota.db"}, "policy": {"name": "a", "limit": "1/s"}}"#;
    let error = Settings::check_text(text, Format::Json, |_| None).err();
    let names_feature = error.map(|error| error.to_string().contains("`file` feature"));
    assert_eq!(names_feature, if cfg!(feature = "file") { None } else { Some(true) });
}
