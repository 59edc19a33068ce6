//! Results on the terminal and, on request, in the manual.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;

const PAGE: &str = "performance.md";

pub(crate) struct Report {
    section: &'static str,
    write: bool,
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn docs(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(name)
}

/// The line that stands before and after a section's table.
fn mark(section: &str) -> String {
    format!("<!-- {section} -->\n")
}

pub(crate) fn is_in_manual(section: &str) -> bool {
    fs::read_to_string(docs(PAGE)).is_ok_and(|page| page.contains(&mark(section)))
}

fn markdown<'a>(head: &str, rows: impl Iterator<Item = &'a String>) -> String {
    let rule = "--:|".repeat(head.matches(" | ").count());
    rows.fold(format!("| {head} |\n|---|{rule}\n"), |table, row| table + "| " + row + " |\n")
}

impl Report {
    pub(crate) fn new(section: &'static str, write: bool) -> Self {
        Self { section, write }
    }

    pub(crate) fn writes(&self) -> bool {
        self.write
    }

    /// Prints a Markdown table, whose cells are separated by ` | `.
    pub(crate) fn table(&self, head: &str, rows: &[String]) -> Result<(), Error> {
        self.table_with_excerpt(head, rows, |_| true)
    }

    /// The same. If `performance.md` has this section, it gets only the rows that are `shown`.
    pub(crate) fn table_with_excerpt(
        &self,
        head: &str,
        rows: &[String],
        shown: impl Fn(&str) -> bool,
    ) -> Result<(), Error> {
        print!("{}", markdown(head, rows.iter()));
        if self.write && is_in_manual(self.section) {
            let (page, mark) = (fs::read_to_string(docs(PAGE))?, mark(self.section));
            let [before, _, after] = page.split(&mark).collect::<Vec<_>>()[..] else {
                return Err(format!("{PAGE} needs two lines of {mark}").into());
            };
            let table = markdown(head, rows.iter().filter(|row| shown(row)));
            fs::write(docs(PAGE), [before, &mark, &table, &mark, after].concat())?;
        }
        Ok(())
    }

    /// Draws groups of labelled bars into `performance.svg`.
    pub(crate) fn chart(
        &self,
        title: &str,
        groups: &[(&str, Vec<(&str, f64)>)],
    ) -> Result<(), Error> {
        let longest = groups.iter().flat_map(|(_, bars)| bars).map(|bar| bar.1).fold(1.0, f64::max);
        let (mut body, mut y) = (String::new(), 40);
        for (label, bars) in groups {
            y += 20;
            writeln!(body, r#"<text x="16" y="{y}" font-weight="bold">{label}</text>"#)?;
            for (name, value) in bars {
                y += 24;
                let (width, colour) = (
                    value / longest * 440.0,
                    if *name == "tower-quota" { "#1f6feb" } else { "#9aa4af" },
                );
                writeln!(body, r#"<text x="132" y="{y}" text-anchor="end">{name}</text>"#)?;
                writeln!(
                    body,
                    r#"<rect x="140" y="{}" width="{width:.0}" height="18" fill="{colour}"/>"#,
                    y - 14
                )?;
                writeln!(body, r#"<text x="{:.0}" y="{y}">{value:.0}</text>"#, 146.0 + width)?;
            }
            y += 12;
        }
        self.picture("performance.svg", title, &body, y + 8)
    }

    pub(crate) fn picture(
        &self,
        file: &str,
        title: &str,
        body: &str,
        height: usize,
    ) -> Result<(), Error> {
        let svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 640 {height}\" width=\"640\" font-family=\"sans-serif\" font-size=\"13\">\n\
             <rect width=\"640\" height=\"{height}\" fill=\"#fff\"/>\n<text x=\"16\" y=\"28\" font-size=\"14\">{title}</text>\n{body}</svg>\n"
        );
        if self.write {
            fs::write(docs(file), svg)?;
        }
        Ok(())
    }
}
