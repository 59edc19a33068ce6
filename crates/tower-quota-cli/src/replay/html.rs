//! One page with everything in it, and no script.

use std::fmt::{self, Write};

use tower_quota::store::Micros;
use tower_quota_describe::{short_limit, words};

use super::report::{Figures, PolicyReport, Report, date};
use super::terminal::{LOWEST_LIMITS, formats, remarks, rows, summary};
use crate::text::{counted, escape_html, number, span};

const LEFT: f64 = 64.0;
const WIDTH: f64 = 880.0;
const TOP: f64 = 22.0;
const HEIGHT: f64 = 150.0;

pub(super) fn page(report: &Report) -> Result<String, fmt::Error> {
    let warning = |text: &String| format!("<p><strong>Warning:</strong> {}</p>\n", prose(text));
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>Rate-limit replay</title>\n<style>\n{}</style>\n<h1>Rate-limit replay</h1>\n{}<p>{}</p>\n{}<p class=\"note\">{}</p>\n",
        include_str!("page.css"),
        report.warnings.iter().map(warning).collect::<String>(),
        escape_html(&summary(report)),
        table(&rows(report)),
        prose(LOWEST_LIMITS),
    );
    for remark in [formats(report), remarks(report)].concat() {
        writeln!(page, "<p class=\"note\">{}</p>", prose(&remark))?;
    }
    if report.requests > 0 {
        let each = span(std::time::Duration::from_secs(report.timeline.width));
        write!(
            page,
            "<h2>Traffic</h2>\n<p class=\"note\">Requests in each {each}, with the refused ones in red.</p>\n{}",
            traffic(report)?
        )?;
    }
    for (one, figures) in report.simulated().filter(|(_, figures)| figures.callers > 0) {
        let policy = &one.policy;
        let terms = format!(
            "{} for {}",
            words::amount(policy, &policy.effective_limit()),
            words::sharers(policy)
        );
        writeln!(
            page,
            "<h2>{}</h2>\n<p class=\"note\">{}. Callers by their peak rate, on logarithmic scales; those above the limit are red.</p>",
            escape_html(&policy.name),
            escape_html(&terms)
        )?;
        page += &peaks(one, figures)?;
        let hits = figures
            .hardest_hit
            .iter()
            .map(|hit| vec![hit.caller.clone(), number(hit.requests), number(hit.refused)]);
        if figures.refused > 0 {
            page += &table(
                &[["hit hardest", "requests", "refused"].map(str::to_owned).to_vec()]
                    .into_iter()
                    .chain(hits)
                    .collect::<Vec<_>>(),
            );
        }
    }
    Ok(page + "</html>\n")
}

/// A sentence of the terminal's, without its backticks.
fn prose(text: &str) -> String {
    escape_html(&text.replace('`', ""))
}

fn table(rows: &[Vec<String>]) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>\n",
            cells
                .iter()
                .map(|cell| format!("<{tag}>{}</{tag}>", escape_html(cell)))
                .collect::<String>()
        )
    };
    format!(
        "<div class=\"wide\"><table>\n{}</table></div>\n",
        rows.iter().enumerate().map(row).collect::<String>()
    )
}

/// A chart whose coordinates run from 0 to 1, rightwards and upwards.
struct Chart(String);

impl Chart {
    fn new(label: &str) -> Self {
        Self(format!("<svg viewBox=\"0 0 960 200\" role=\"img\" aria-label=\"{label}\">\n"))
    }

    fn level(&mut self, y: f64, value: u64) -> fmt::Result {
        let (y, value) = (TOP + HEIGHT * (1.0 - y), number(value));
        writeln!(
            self.0,
            r#"<line x1="{LEFT}" x2="{}" y1="{y:.1}" y2="{y:.1}"/><text x="{}" y="{:.1}" text-anchor="end">{value}</text>"#,
            LEFT + WIDTH,
            LEFT - 6.0,
            y + 4.0
        )
    }

    fn bar(
        &mut self,
        class: &str,
        (from, to): (f64, f64),
        height: f64,
        title: &str,
    ) -> fmt::Result {
        let (x, width, height) =
            (LEFT + WIDTH * from, (WIDTH * (to - from) - 1.0).max(1.0), (HEIGHT * height).max(1.5));
        writeln!(
            self.0,
            r#"<rect class="{class}" x="{x:.1}" y="{:.1}" width="{width:.1}" height="{height:.1}"><title>{title}</title></rect>"#,
            TOP + HEIGHT - height
        )
    }

    fn label(&mut self, x: f64, y: f64, text: &str) -> fmt::Result {
        let anchor = if x < 0.01 {
            "start"
        } else if x > 0.99 {
            "end"
        } else {
            "middle"
        };
        writeln!(
            self.0,
            r#"<text x="{:.1}" y="{y}" text-anchor="{anchor}">{text}</text>"#,
            LEFT + WIDTH * x
        )
    }
}

const BELOW: f64 = TOP + HEIGHT + 18.0;

fn traffic(report: &Report) -> Result<String, fmt::Error> {
    let (timeline, mut chart) = (&report.timeline, Chart::new("Requests and refusals over time"));
    let (bins, most) = (
        timeline.bins.len(),
        timeline.bins.iter().map(|bin| bin.0).max().unwrap_or(1).next_multiple_of(2),
    );
    let time =
        |bin: usize| date(Micros::from_seconds(timeline.start + timeline.width * bin as u64));
    for level in [0, most / 2, most] {
        chart.level(level as f64 / most as f64, level)?;
    }
    for (index, &(requests, refused)) in timeline.bins.iter().enumerate() {
        let (across, title) = (
            (index as f64 / bins as f64, (index + 1) as f64 / bins as f64),
            format!(
                "{}: {}, {} refused",
                time(index),
                counted(requests, "request"),
                number(refused)
            ),
        );
        for (class, count) in
            [("fine", requests), ("refused", refused)].into_iter().filter(|(_, count)| *count > 0)
        {
            chart.bar(class, across, count as f64 / most as f64, &title)?;
        }
    }
    for bin in std::collections::BTreeSet::from([0, bins / 3, 2 * bins / 3, bins]) {
        chart.label(bin as f64 / bins as f64, BELOW, &time(bin))?;
    }
    Ok(chart.0 + "</svg>\n")
}

fn peaks(one: &PolicyReport, figures: &Figures) -> Result<String, fmt::Error> {
    let (limit, peaks) = (one.policy.limit.count(), &figures.peaks);
    let highest = peaks.keys().last().map_or(limit, |&peak| peak.max(limit));
    // A bin holds the peaks above one edge and up to the next. The limit is always an edge.
    let steps = (0..).map(|step| 10f64.powf(f64::from(step) / 12.0).round() as u64);
    let mut edges: Vec<_> = steps
        .take_while(|&edge| edge <= highest.saturating_mul(2).min(1 << 62))
        .chain([0, limit, highest])
        .collect();
    edges.sort_unstable();
    edges.dedup();
    let x = |peak: u64| {
        (2.0 * peak as f64 + 1.0).ln() / (2.0 * edges[edges.len() - 1] as f64 + 1.0).ln()
    };
    let up_to = |edge: u64| peaks.range(..=edge).map(|(_, callers)| callers).sum::<u64>();
    let most = edges.windows(2).map(|bin| up_to(bin[1]) - up_to(bin[0])).max().unwrap_or(1).max(10);
    let y = |callers: u64| (callers as f64 * 2.0).ln() / (most as f64 * 2.0).ln();

    let mut chart = Chart::new("Callers by their peak rate");
    let powers = || std::iter::successors(Some(1u64), |power| power.checked_mul(10));
    for level in powers().take_while(|&level| level <= most) {
        chart.level(y(level), level)?;
    }
    for (from, to, callers) in edges
        .windows(2)
        .map(|bin| (bin[0], bin[1], up_to(bin[1]) - up_to(bin[0])))
        .filter(|bin| bin.2 > 0)
    {
        let title = format!(
            "{}: {} to {}",
            counted(callers, "caller"),
            number(from + 1),
            one.with_count(Some(to))
        );
        chart.bar(
            if to > limit { "refused" } else { "fine" },
            (x(from), x(to)),
            y(callers),
            &title,
        )?;
    }
    for tick in powers().take_while(|&tick| tick <= highest) {
        chart.label((x(tick - 1) + x(tick)) / 2.0, BELOW, &one.with_count(Some(tick)))?;
    }
    writeln!(
        chart.0,
        r#"<line class="limit" x1="{0:.1}" x2="{0:.1}" y1="{TOP}" y2="{1}"/>"#,
        LEFT + WIDTH * x(limit),
        TOP + HEIGHT
    )?;
    chart.label(
        x(limit),
        TOP - 6.0,
        &format!("limit {}", short_limit(&one.policy, one.policy.limit)),
    )?;
    Ok(chart.0 + "</svg>\n")
}
