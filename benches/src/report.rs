//! Results on the terminal and, on request, in the manual.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;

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

impl Report {
    pub(crate) fn new(section: &'static str, write: bool) -> Self {
        Self { section, write }
    }

    pub(crate) fn writes(&self) -> bool {
        self.write
    }

    /// Prints a Markdown table, whose cells are separated by ` | `, and puts it between this
    /// section's two marks in `performance.md`.
    pub(crate) fn table(&self, head: &str, rows: &[String]) -> Result<(), Error> {
        let mut table =
            format!("| {head} |\n|---|{}\n", "--:|".repeat(head.matches(" | ").count()));
        rows.iter().try_for_each(|row| writeln!(table, "| {row} |"))?;
        print!("{table}");
        if self.write {
            let (page, mark) = (
                fs::read_to_string(docs("performance.md"))?,
                format!("<!-- {} -->\n", self.section),
            );
            let [before, _, after] = page.split(&mark).collect::<Vec<_>>()[..] else {
                return Err(format!("performance.md needs two lines of {mark}").into());
            };
            fs::write(docs("performance.md"), [before, &mark, &table, &mark, after].concat())?;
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
