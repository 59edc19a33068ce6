//! Columns that a `#Fields:` line names.

use super::catalog::Catalog;
use super::names::{Fields, Name};
use super::parts::Parts;

#[derive(Clone, PartialEq)]
pub(super) struct Columns {
    /// The format that the header showed.
    pub(super) format: usize,
    pub(super) offers: Parts,
    names: Vec<Option<Name>>,
}

impl Columns {
    pub(super) fn new(format: usize, header: &str, catalog: &Catalog) -> Self {
        let names: Vec<_> =
            header.split_whitespace().take(1000).map(|name| catalog.names.find(name)).collect();
        Self {
            format,
            offers: catalog.formats[format].offers(names.iter().flatten().copied()),
            names,
        }
    }

    /// Tabs separate the values if there are enough of them, and otherwise any blanks do.
    pub(super) fn read<'a>(&self, line: &'a str) -> Option<Fields<'a>> {
        if !line.contains('\t') {
            return Some(self.split(line, ' ', ' ')?.0);
        }
        // Two tabs have an empty value between them, unless that leaves values with no column or spaces pad them too.
        let is_padded = |rest: &str| {
            line.contains("\t\t")
                && (!rest.is_empty() || line.contains(" \t") || line.contains("  "))
        };
        match self.split(line, '\t', ' ') {
            Some((fields, rest)) if !is_padded(rest) => Some(fields),
            _ => Some(self.split(line, '\t', '\t').or_else(|| self.split(line, ' ', '\t'))?.0),
        }
    }

    /// Also returns what follows the last column. A value may be quoted, and have spaces and `padding` before it.
    fn split<'a>(
        &self,
        line: &'a str,
        separator: char,
        padding: char,
    ) -> Option<(Fields<'a>, &'a str)> {
        let (mut fields, mut rest) = (Fields::new(), line);
        for name in &self.names {
            rest =
                if padding == ' ' { rest.trim_start_matches(' ') } else { rest.trim_ascii_start() };
            if rest.is_empty() {
                return None;
            }
            let quoted = rest.strip_prefix('"').and_then(|rest| rest.split_once('"'));
            let quoted =
                quoted.map(|(value, rest)| (value, rest.strip_prefix(separator).unwrap_or(rest)));
            let bare = || match (separator, padding) {
                (' ', '\t') => rest.split_once([' ', '\t']),
                _ => rest.split_once(separator),
            };
            let (value, after) = quoted.or_else(bare).unwrap_or((rest, ""));
            fields.extend(name.map(|name| (name, value.into())));
            rest = after;
        }
        Some((fields, rest))
    }
}
