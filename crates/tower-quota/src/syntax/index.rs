//! Finding the few policies that a path can concern.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::path::Forms;
use super::pattern::{Patterns, Segment, split_segment};

/// Room for the candidates of one path.
pub(crate) type Found = SmallVec<[usize; 8]>;

/// A tree of path segments that narrows many policies down to those whose patterns may match a path. A pattern's
/// *owner* is the index of its policy.
#[derive(Debug, Default)]
pub(crate) struct Index {
    /// Each key has its leading slash, since an empty one is [slow to compare](super::wildcard::same).
    literals: BTreeMap<String, Index>,
    parameter: Option<Box<Index>>,
    /// The owners of patterns that end here, and of those whose `{*rest}` starts here.
    ends: Vec<usize>,
    rests: Vec<usize>,
    /// At the root, the owners that have no pattern.
    everywhere: Vec<usize>,
    /// At the root, whether any owner has one.
    has_patterns: bool,
}

impl Index {
    pub(crate) fn insert(&mut self, patterns: &Patterns, owner: usize) {
        if patterns.is_empty() {
            self.everywhere.push(owner);
        }
        for pattern in &patterns.0 {
            self.has_patterns = true;
            self.add(&pattern.segments, owner, str::to_owned);
            // Loose forms are looked up in lower case.
            if pattern.text.contains(|c: char| c.is_ascii_uppercase() || c == '%') {
                self.add(&pattern.segments, owner, str::to_ascii_lowercase);
            }
        }
    }

    fn add(&mut self, segments: &[Segment], owner: usize, spell: fn(&str) -> String) {
        let mut node = self;
        for segment in segments {
            node = match segment {
                Segment::Literal(text) => {
                    node.literals.entry(format!("/{}", spell(text))).or_default()
                }
                Segment::Parameter { .. } => node.parameter.get_or_insert_default(),
                Segment::Rest { .. } => return node.rests.push(owner),
            };
        }
        node.ends.push(owner);
    }

    /// In rising order, every owner that covers the path, and perhaps a few more. The path is
    /// asked for only if some owner has a pattern.
    #[inline]
    pub(crate) fn candidates<'a, 'p>(
        &'a self,
        path: impl FnOnce() -> &'p Forms<'p>,
        found: &'a mut Found,
    ) -> &'a [usize] {
        if !self.has_patterns {
            return &self.everywhere;
        }
        self.search(path(), found);
        found
    }

    fn search(&self, path: &Forms<'_>, found: &mut Found) {
        found.extend_from_slice(&self.everywhere);
        for form in path.iter() {
            self.visit(form, found);
        }
        for form in &path.loose {
            self.visit(&form.to_ascii_lowercase(), found);
        }
        found.sort_unstable();
        found.dedup();
    }

    fn visit(&self, path: &str, found: &mut Found) {
        let Some(rest) = path.strip_prefix('/') else { return found.extend_from_slice(&self.ends) };
        found.extend_from_slice(&self.rests);
        let (segment, tail) = split_segment(rest);
        let literal = self.literals.get(&path[..=segment.len()]);
        for child in [literal, self.parameter.as_deref()].into_iter().flatten() {
            child.visit(tail, found);
        }
    }
}
