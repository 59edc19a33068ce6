//! The report as text. The page takes its sentences and its table from here.

use std::fmt::{self, Write};

use tower_quota::{Algorithm, Mode};
use tower_quota_describe::short_limit;

use super::report::{Hit, PolicyReport, Report};
use crate::log::Found;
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

/// A sentence for each of the commonest ways in which lines were read.
pub(super) fn formats(report: &Report) -> Vec<String> {
    let sentence = |found: &Found| {
        let wrappers: String =
            found.wrappers.iter().map(|wrapper| format!(" in {wrapper}")).collect();
        let by = found
            .client_header
            .as_ref()
            .map(|header| format!(" as {header}, by [client_ip]"))
            .unwrap_or_default();
        let duration = found.duration_field.as_ref().zip(found.duration_unit);
        let duration = duration
            .map(|(field, unit)| format!(" The duration is `{field}`, in {unit}."))
            .unwrap_or_default();
        let zone = if found.time_has_no_zone {
            " The times have no zone, and are taken for UTC."
        } else {
            ""
        };
        let client = match &found.client_field {
            Some(field) => format!("The client comes from `{field}`{by}."),
            None => "They have no address.".to_owned(),
        };
        let others = found.other_events.filter(|&count| count > 0);
        let others = others
            .map(|count| format!(" Passed over {}.", counted(count, "other event")))
            .unwrap_or_default();
        format!(
            "Read {} as {}{wrappers}. {client}{duration}{zone}{others}",
            counted(found.lines, "line"),
            found.format,
        )
    };
    report.formats.iter().take(5).map(sentence).collect()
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
    let rows = report.simulated().map(|(one, figures)| {
        vec![
            format!("{}{}", one.policy.name, mode_note(one.policy.mode)),
            short_limit(&one.policy, one.policy.limit),
            number(figures.matched),
            number(figures.refused),
            percent(figures.refused, figures.matched),
            number(figures.callers),
            number(figures.callers_affected),
            one.with_count(figures.limit_for_99),
            one.with_count(figures.limit_for_99_9),
        ]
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
    let faults = report.reasons.iter().filter_map(|(reason, &count)| {
        let status = match reason.as_str() {
            "blocked" => 403,
            reason if reason.starts_with("identity-") => 400,
            _ => return None,
        };
        Some(format!("Among those refused: {} with {status} {reason}.", number(count)))
    });
    let has_slots = |one: &PolicyReport| {
        one.figures.is_some() && one.policy.effective_algorithm() == Algorithm::Concurrency
    };
    let coarse = (!report.has_fractions && report.policies.iter().any(has_slots))
        .then(|| "The times are whole seconds, so requests within one second count as in flight together.".to_owned());
    let skipped = (report.skipped_lines > 0)
        .then(|| format!("Skipped {}:", counted(report.skipped_lines, "line")));
    left_out
        .chain(faults)
        .chain(coarse)
        .chain(skipped)
        .chain(report.first_skipped.iter().map(|line| format!("  {line}")))
        .collect()
}

pub(super) fn text(report: &Report) -> Result<String, fmt::Error> {
    let warnings = report.warnings.iter().map(|warning| format!("Warning: {warning}\n\n"));
    let lines =
        [summary(report)].into_iter().chain(formats(report)).map(|line| printable(&line) + "\n");
    let (mut text, rows) = (warnings.chain(lines).collect::<String>(), rows(report));
    if rows.len() > 1 {
        write!(text, "\n{}\n{LOWEST_LIMITS}\n", table(&rows))?;
    }
    for (one, figures) in report.simulated().filter(|(_, figures)| figures.refused > 0) {
        let row = |hit: &Hit| {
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

fn mode_note(mode: Mode) -> String {
    if mode == Mode::Enforce { String::new() } else { format!(" ({})", mode.name()) }
}
