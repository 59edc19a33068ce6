//! The promises under quarters, years, lifetimes and growing blocks, which the naive model does not know.

use proptest::prelude::*;
use tower_quota::{Day, Identity};
use tower_quota_tests::api::{Api, Call, get, one};
use tower_quota_tests::seeded;

const HOUR: f64 = 3600.0;

fn customer(settings: &str, start: u32) -> (Api, Call) {
    let file =
        format!("identity.tenant = 'extension'\n{}", one(&format!("key = 'tenant'; {settings}")));
    let identity = Identity::new().with("tenant", "acme").with_start_date(Day(start));
    (Api::new(&file), get("/").with(identity))
}

fn limits() -> impl Strategy<Value = String> {
    let rest = prop::sample::select(
        &[
            "quarter'",
            "year'",
            "quarter'; timezone = 'America/Santiago'",
            "year'; timezone = 'Pacific/Kiritimati'; meter = true",
            "hour'; block_for = ['2h', '1day', '30d']; forget_after = '100d'",
            "quarter'; block_for = ['1h', '100d']",
        ][..],
    );
    (1..9, rest).prop_map(|(count, rest)| format!("limit = '{count}/{rest}"))
}

fn hours() -> impl Strategy<Value = Vec<u32>> {
    prop::collection::vec(prop_oneof![Just(0), 0..48u32, 0..9000u32], 1..20)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn r_can_be_spent_and_retry_after_is_exact(limit in limits(), start in 0..30_000u32, hours in hours()) {
        let (api, call) = customer(&limit, start);
        for gap in hours {
            api.advance(f64::from(gap) * HOUR);
            let (_, r, _) = api.send(&call).items("ratelimit", ["r", "t"]).remove(0);
            prop_assert_eq!(api.admitted(&call, r as usize), r as usize);
            let wait = api.send(&call).retry_after();
            api.advance(wait as f64 - 1.0);
            prop_assert_eq!(api.send(&call).retry_after(), 1);
            api.advance(1.0);
        }
        prop_assert_eq!(api.status(&call), 200);
    }

    #[test]
    fn a_client_that_follows_the_fields_is_never_refused(limit in limits(), start in 0..30_000u32, hours in hours()) {
        let (api, call) = customer(&limit, start);
        for gap in hours {
            let reply = api.send(&call);
            prop_assert_eq!(reply.status, 200);
            let (_, r, t) = reply.items("ratelimit", ["r", "t"]).remove(0);
            api.advance(if r == 0 { t as f64 } else { f64::from(gap) * HOUR });
        }
    }

    #[test]
    fn a_lifetimes_r_is_exact_and_its_refusals_cost_nothing(count in 1..9usize, hours in hours()) {
        let (api, call) = customer(&format!("limit = '{count}/lifetime'"), 0);
        for (sent, gap) in hours.into_iter().enumerate() {
            api.advance(f64::from(gap) * HOUR);
            let reply = api.send(&call);
            prop_assert_eq!(reply.status, if sent < count { 200 } else { 429 });
            prop_assert_eq!(reply.field("ratelimit"), format!("\"p\";r={}", count.saturating_sub(sent + 1)));
        }
        api.admitted(&call, count + 5);
        tower_quota_tests::api::now(api.layer.limiter().grant("p", "acme", 2)).unwrap();
        prop_assert_eq!(api.admitted(&call, 5), 2);
    }
}
