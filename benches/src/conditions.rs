//! The time that each form of condition adds to a request, with short values and with long ones.

use axum::body::Body;
use http::Request;
use tower_quota::{Format, RateLimitLayer, Settings};

use crate::Error;
use crate::contenders::{Contender, Setup, hello};
use crate::layer::{Load, USUAL, added};
use crate::report::Report;

/// What follows a policy that admits everything. Each value is a run of `a`, and then `Bot`.
const FORMS: [&str; 12] = [
    "",
    "when.agent = true",
    "when.agent = '*Bot'",
    "when.agent = '*Bot*'",
    "when.agent = '*aaaaaaab*'",
    "when.agent = ['*Spider*', '*Crawler*', '*Fetcher*', '*Scraper*', '*Bot*']",
    "when.agent = { not = 'ours' }",
    "when = [{ page = true }, { agent = true }]",
    "[[exempt]]; when.agent = { secret_env = 'SECRET' }",
    "[[exempt]]; paths = '/{*rest}.css'",
    "[[exempt]]; paths = '/{*rest}.js'",
    "[[policy]]; name = 'b'; limit = 'blocked'; when.agent = '*Bot*'",
];

pub(crate) fn each_form(report: &mut Report) -> Result<(), Error> {
    let mut rows = Vec::new();
    for form in FORMS {
        let mut row = if form.is_empty() {
            "none".to_owned()
        } else {
            format!("`{}`", form.replace(';', ","))
        };
        for (bytes, rounds) in [(16, USUAL.rounds), (8000, 5)] {
            let identities = "identity = { agent = 'header:user-agent', page = 'query:page' }";
            let file = format!(
                "{identities}; [[policy]]; name = 'p'; key = 'global'; limit = '1B/s'; {form}"
            );
            let settings = Settings::check_text(&file.replace("; ", "\n"), Format::Toml, |_| {
                Some("s".repeat(bytes))
            })?;
            let value = "a".repeat(bytes - 3) + "Bot";
            let path =
                if form.contains("paths") { format!("/{value}.css") } else { "/".to_owned() };
            let request = |_| {
                Request::get(&path)
                    .header("user-agent", &value)
                    .body(Body::empty())
                    .expect("a valid request")
            };
            let layered = hello().layer(RateLimitLayer::new(settings.build()?)).with_state(());
            let routers = [Contender::Bare.router(Setup::ADMITTING), layered];
            row += &format!(" | {:.0}", added(&routers, &request, Load { rounds, ..USUAL })[1].0);
        }
        rows.push(row);
    }
    report.table("ns added | value of 16 bytes | value of 8 kB", &rows)
}
