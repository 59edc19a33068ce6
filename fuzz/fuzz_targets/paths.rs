//! A pattern and a path, one to a line: the index of patterns finds all that matching does.
#![no_main]

use tower_quota::{Exemption, Limit, Limiter, Policies, Policy, Source};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some((pattern, path)) = text.split_once('\n') else { return };
    let Ok(request) = http::Request::get(path).body(()) else { return };
    let key = if pattern.contains("id}") { "id" } else { "route" };
    let policy = Policy::new("p", Limit::per_second(1).unwrap())
        .key([key])
        .paths([pattern])
        .when("q", tower_quota::Condition::Absent);
    let settings = Policies::builder()
        .identity("id", Source::Path("id".into()))
        .identity("q", Source::Query("q".into()));
    let exempt = Exemption { paths: vec!["/a/{*rest}".into()], ..Exemption::default() };
    let Ok(policies) = settings.exempt(exempt).policy(policy).build() else { return };

    let limiter = Limiter::new(policies);
    let applies = limiter.explain(&request)[0].is_ok();
    let charged =
        limiter.admit(&request).ready().unwrap().is_ok_and(|permit| permit.standing().is_some());
    assert_eq!(charged, applies);
});
