//! The time that each form of limit adds to a request, with short keys and with long ones.

use axum::body::Body;
use http::Request;
use tower_quota::{Format, Identity, RateLimitLayer, Settings};

use crate::Error;
use crate::contenders::{Contender, Setup, hello};
use crate::layer::{Load, USUAL, added};
use crate::report::Report;

/// A policy's settings, and whether it refuses every request but a key's first.
const FORMS: [(&str, bool); 10] = [
    ("limit = '1M/day'", false),
    ("limit = '1M/day'; block_for = '1h'", false),
    ("limit = '1M/day'; block_for = ['1min', '10min', '1day']", false),
    ("limit = '1/day'; block_for = ['1min', '10min', '1day']", true),
    ("limit = '1M/month'", false),
    ("limit = '1M/quarter'", false),
    ("limit = '1M/year'; timezone = 'Europe/Berlin'", false),
    ("limit = '1M/lifetime'", false),
    ("limit = '1/lifetime'", true),
    ("limit = '1M/day'; algorithm = 'leaky-bucket'; burst = 1000000", false),
];

pub(crate) fn each_form(report: &mut Report) -> Result<(), Error> {
    let (mut rows, start) = (Vec::new(), "2025-05-10".parse()?);
    for (form, refuses) in FORMS {
        let mut row = format!("`{}`", form.replace(';', ","));
        for (bytes, rounds) in [(8, USUAL.rounds), (8000, 5)] {
            let policy = format!("[[policy]]; name = 'p'; key = 'tenant'; {form}");
            let file = format!("store.file = 'unused'; identity.tenant = 'extension'; {policy}");
            // The memory store stands in for the file, which decides in it.
            let settings = Settings::check_text(&file.replace("; ", "\n"), Format::Toml, |_| None)?;
            let layer = RateLimitLayer::new(settings.store_in_code().build()?);
            let request = |key: u32| {
                let identity = Identity::new().with("tenant", format_args!("{key:0bytes$}"));
                let request = Request::get("/").extension(identity.with_start_date(start));
                request.body(Body::empty()).expect("a valid request")
            };
            let routers =
                [Contender::Bare.router(Setup::ADMITTING), hello().layer(layer).with_state(())];
            let (time, refused) = added(&routers, &request, Load { rounds, ..USUAL })[1];
            if (refused > 0) != refuses {
                return Err(format!("{form} refused {refused} requests").into());
            }
            row += &format!(" | {time:.0}");
        }
        rows.push(row);
    }
    report.table("ns added | key of 8 bytes | key of 8 kB", &rows)
}
