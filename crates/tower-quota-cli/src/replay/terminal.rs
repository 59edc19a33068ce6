use std::fmt::{self, Write};

use super::report::Report;
use crate::text::{counted, number, percent, printable, table};

pub(super) const LOWEST_LIMITS: &str = "The last two columns are the lowest limits that would have left that share of callers untouched, each policy on its own and with no `burst`.";

pub(super) fn summary(report: &Report) -> String {
    let span = report
        .from
        .as_ref()
        .zip(report.to.as_ref())
        .map(|(from, to)| format!(" from {from} to {to}"))
        .unwrap_or_default();
    format!(
        "{}{span}. {} would be refused ({}).",
        counted(report.requests, "request"),
        number(report.refused),
        percent(report.refused, report.requests)
    )
}

/// A row of headings, and one for each policy that was simulated.
pub(super) fn rows(report: &Report) -> Vec<Vec<String>> {
    let headings = [
        "policy",
        "limit",
        "matched",
        "refused",
        "share",
        "callers",
        "affected",
        "for 99%",
        "for 99.9%",
    ];
    let rows = report.policies.iter().filter_map(|one| {
        let figures = one.figures.as_ref()?;
        Some(vec![
            format!("{}{}", one.policy.name, if one.shadow { " (shadow)" } else { "" }),
            one.policy.limit.to_string(),
            number(figures.matched),
            number(figures.refused),
            percent(figures.refused, figures.matched),
            number(figures.callers),
            number(figures.callers_affected),
            one.with_count(figures.limit_for_99),
            one.with_count(figures.limit_for_99_9),
        ])
    });
    [headings.map(str::to_owned).to_vec()].into_iter().chain(rows).collect()
}

/// What the figures leave out or do not show.
pub(super) fn remarks(report: &Report) -> Vec<String> {
    let left_out = report.policies.iter().filter_map(|one| {
        Some(format!(
            "Not simulated: {}, because {}.",
            one.policy.name,
            one.not_simulated.as_ref()?
        ))
    });
    let faults = report.reasons.iter().filter(|(reason, _)| reason.starts_with("identity-"));
    let faults = faults.map(|(reason, &count)| {
        format!("Among those refused: {} with 400 {reason}.", number(count))
    });
    let skipped = (report.skipped_lines > 0)
        .then(|| format!("Skipped {}:", counted(report.skipped_lines, "line")));
    left_out
        .chain(faults)
        .chain(skipped)
        .chain(report.first_skipped.iter().map(|line| format!("  {line}")))
        .collect()
}

pub(super) fn text(report: &Report) -> Result<String, fmt::Error> {
    let (mut text, rows) = (summary(report) + "\n", rows(report));
    if rows.len() > 1 {
        write!(text, "\n{}\n{LOWEST_LIMITS}\n", table(&rows))?;
    }
    for (one, figures) in report
        .policies
        .iter()
        .filter_map(|one| Some((one, one.figures.as_ref().filter(|figures| figures.refused > 0)?)))
    {
        let row = |hit: &super::report::Hit| {
            vec![
                format!("  {}", printable(&hit.caller)),
                number(hit.refused),
                "refused of".to_owned(),
                number(hit.requests),
            ]
        };
        write!(
            text,
            "\nHit hardest by {}:\n{}",
            one.policy.name,
            table(&figures.hardest_hit.iter().map(row).collect::<Vec<_>>())
        )?;
    }
    for (index, remark) in remarks(report).iter().enumerate() {
        writeln!(text, "{}{}", if index == 0 { "\n" } else { "" }, printable(remark))?;
    }
    Ok(text)
}
