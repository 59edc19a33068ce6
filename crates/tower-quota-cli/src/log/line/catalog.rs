//! The table, prepared for one run.

use memchr::memmem::Finder;

use super::clock::Clock;
use super::events::Signs;
use super::format::{Format, Layout};
use super::json::Tree;
use super::kind::Kind;
use super::mapping::{Mapping, Options};
use super::names::{Name, Names};
use super::parts::Parts;
use super::picked::Slot;
use super::table::FORMATS;
use super::template::{Outline, Template};
use super::wrappers::{Shape, WRAPPERS};
use super::{apache, nginx};

pub(super) struct Catalog {
    pub(super) names: Names,
    pub(super) tree: Tree,
    pub(super) formats: Vec<Mapping>,
    pub(super) texts: Vec<Text>,
    /// The formats that can be JSON.
    pub(super) objects: Vec<usize>,
    /// For each name, the place in `objects` of the only format that knows it.
    pub(super) owners: Vec<Option<usize>>,
    /// How to tell the format that has events.
    pub(super) events: Option<Signs>,
    /// One for each of `WRAPPERS`.
    pub(super) wrappers: Vec<Unwrap>,
    pub(super) pairs: Name,
    pub(super) json: Name,
    pub(super) two_spaces: Finder<'static>,
    /// What the user should know about the format that they gave.
    pub(super) warnings: Vec<String>,
}

pub(super) struct Text {
    pub(super) format: usize,
    pub(super) mark: Finder<'static>,
    pub(super) template: Template,
    pub(super) optional: Vec<Template>,
    /// It reads a line as it is, and not with each run of spaces and tabs made one space.
    pub(super) is_exact: bool,
    pub(super) offers: Parts,
    pub(super) clocks: Vec<Clock>,
}

pub(super) enum Unwrap {
    After { prefix: Template, is_piece: bool },
    Field { name: Name, piece_length: usize },
}

impl Catalog {
    pub(super) fn new(options: &Options) -> Result<Self, String> {
        let given = options.format.as_deref();
        let rows = match given {
            Some(given) if apache::is_format(given) => vec![&apache::LOG_FORMAT],
            Some(given) if given.contains('$') => vec![&nginx::LOG_FORMAT],
            name => rows(name)?,
        };
        let mut names = Names::default();
        let formats: Vec<_> =
            rows.into_iter().map(|row| Mapping::new(row, options, &mut names)).collect();
        let wrappers = WRAPPERS
            .iter()
            .map(|wrapper| unwrap(&wrapper.shape, &mut names))
            .collect::<Result<Vec<_>, _>>()?;
        let wrapping: Vec<_> = wrappers
            .iter()
            .filter_map(
                |wrapper| if let Unwrap::Field { name, .. } = wrapper { Some(*name) } else { None },
            )
            .collect();
        if formats.iter().any(|mapping| matches!(mapping.format.layouts, [Layout::Events(_)])) {
            names.add(Signs::LEVEL);
        }
        let tree = Tree::new(&names, &wrapping);
        let (pairs, json) = (names.add("$pairs"), names.add("$json"));
        let mut catalog = Self {
            names,
            tree,
            formats,
            texts: Vec::new(),
            objects: Vec::new(),
            owners: Vec::new(),
            events: None,
            wrappers,
            pairs,
            json,
            two_spaces: Finder::new("  "),
            warnings: Vec::new(),
        };

        for format in 0..catalog.formats.len() {
            for layout in catalog.formats[format].format.layouts {
                match layout {
                    Layout::Text { mark, template, optional } => {
                        let text = catalog.text(format, &Outline::new(template), optional)?;
                        catalog.texts.push(Text { mark: Finder::new(mark), ..text });
                    }
                    Layout::Json => catalog.objects.push(format),
                    Layout::W3c(_) => {}
                    Layout::Events(_) => {
                        catalog.events =
                            Some(Signs::new(format, &catalog.formats[format], &catalog.names))
                    }
                }
            }
        }
        // A line with tabs between its fields is then read before anything is done to its blanks.
        catalog.texts.sort_by_key(|text| !text.is_exact);
        if let Some(given) = given.filter(|_| catalog.formats[0].format.layouts.is_empty()) {
            catalog.add_given(given).map_err(|cause| format!("--format: {cause}"))?;
        }
        let owner = |name| {
            let mut knowing = (0..catalog.objects.len())
                .filter(|&place| catalog.formats[catalog.objects[place]].knows(name));
            knowing.next().filter(|_| knowing.next().is_none())
        };
        catalog.owners = (0..catalog.names.all.len()).map(owner).collect();
        Ok(catalog)
    }

    fn text(&self, format: usize, outline: &Outline, optional: &[&str]) -> Result<Text, String> {
        let mapping = &self.formats[format];
        let describe = |variable: &str| match mapping.format.kind(variable) {
            Kind::Rest => (self.names.find(&format!("${variable}")), Kind::Rest),
            // Such a name is for the reader's own use.
            kind if variable.starts_with('$') => (self.names.find(variable), kind),
            kind => (
                self.names.find(variable).filter(|&name| mapping.uses_of(name).next().is_some()),
                kind,
            ),
        };
        let compile =
            |outline: &Outline| Template::new(outline, describe).map_err(with_nothing_between);
        let template = compile(outline)?;
        let optional: Vec<_> =
            optional.iter().map(|text| compile(&Outline::new(text))).collect::<Result<_, _>>()?;
        let offers = if template.names().any(|name| name == self.json) {
            Parts::ALL
        } else {
            mapping.offers(optional.iter().chain([&template]).flat_map(Template::names))
        };
        Ok(Text {
            format,
            mark: Finder::new(""),
            is_exact: outline.has_tabs(),
            offers,
            clocks: Vec::new(),
            template,
            optional,
        })
    }

    /// Adds the user's own template twice: for lines as they are, and for those with single spaces.
    fn add_given(&mut self, given: &str) -> Result<(), String> {
        let (outline, clocks, times) = if apache::is_format(given) {
            let format = apache::read(given, &mut self.names)?;
            for (directive, variable) in format.conditional {
                let name = self.names.find(&variable);
                if name.is_some_and(|name| self.formats[0].uses_of(name).next().is_some()) {
                    self.warnings.push(format!("{directive} is logged only for some statuses, so the other requests count as if they lacked it."));
                }
            }
            (format.outline, format.clocks, "%t")
        } else {
            let outline = Outline::new(nginx::template(given)?.trim());
            (outline, Vec::new(), "$time_local, $time_iso8601 or $msec")
        };
        let mut exact =
            Text { is_exact: true, clocks: clocks.clone(), ..self.text(0, &outline, &[])? };
        let names: Vec<_> = exact.template.names().collect();
        if clocks.is_empty() && !self.formats[0].fills(&names, &[Slot::Start, Slot::End]) {
            return Err(format!("it has no {times}; name another variable with --field time=NAME"));
        }
        let has_tabs = outline.has_tabs();
        let mut even = Text { clocks, ..self.text(0, &outline.with_single_spaces(), &[])? };
        even.template.end_with_the_line();
        // Two blanks may have an empty value between them. With single spaces such a line is a value short and
        // fails, unless values that hold spaces make up for it.
        let may_hide_a_gap = exact.template.end_with_the_line() || has_tabs;
        self.texts = if may_hide_a_gap { vec![exact, even] } else { vec![even, exact] };
        Ok(())
    }

    /// Whether a field of this name may hold a wrapped line.
    pub(super) fn wraps(&self, field: Name) -> bool {
        self.wrappers
            .iter()
            .any(|wrapper| matches!(wrapper, Unwrap::Field { name, .. } if *name == field))
    }

    /// The format of the columns that a W3C header names. `software` is what wrote it, if it says so.
    pub(super) fn format_of_columns(&self, header: &str, software: &str) -> Option<usize> {
        let is_marked = |mark: &&str| {
            (if software.is_empty() { header } else { software }).contains(mark)
                || self.formats.len() == 1
        };
        self.formats.iter().position(|mapping| {
            mapping
                .format
                .layouts
                .iter()
                .any(|layout| matches!(layout, Layout::W3c(marks) if marks.iter().any(is_marked)))
        })
    }
}

fn rows(chosen: Option<&str>) -> Result<Vec<&'static Format>, String> {
    let rows: Vec<_> = FORMATS
        .iter()
        .filter(|row| chosen.is_none_or(|name| name.trim().eq_ignore_ascii_case(row.name)))
        .collect();
    if rows.is_empty() {
        let names: Vec<_> = FORMATS.iter().map(|row| row.name).collect();
        return Err(format!(
            "--format: use one of {}; or nginx's log_format or Apache's LogFormat, in single quotes so that the shell keeps it as it is",
            names.join(", ")
        ));
    }
    Ok(rows)
}

fn unwrap(shape: &Shape, names: &mut Names) -> Result<Unwrap, String> {
    let describe = |variable: &str| match variable {
        "time" => (None, Kind::Stamp),
        "word" => (None, Kind::Word),
        "words" => (None, Kind::Words),
        _ => (None, Kind::Any),
    };
    let prefix = |text| Template::new(&Outline::new(text), describe).map_err(with_nothing_between);
    Ok(match *shape {
        Shape::Prefix(text) => Unwrap::After { prefix: prefix(text)?, is_piece: false },
        Shape::PrefixOfPiece(text) => Unwrap::After { prefix: prefix(text)?, is_piece: true },
        Shape::Field(field) => Unwrap::Field { name: names.add(field), piece_length: usize::MAX },
        Shape::FieldInPiecesOf(field, piece_length) => {
            Unwrap::Field { name: names.add(field), piece_length }
        }
    })
}

fn with_nothing_between([one, other]: [String; 2]) -> String {
    format!(
        "nothing stands between ${one} and ${other}, so a line does not show where the first ends"
    )
}
