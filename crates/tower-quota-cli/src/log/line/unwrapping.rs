//! Taking a collector's wrapper off a line.

use std::borrow::Cow;

use super::LONGEST_LINE;
use super::attempt::Attempt;
use super::catalog::Unwrap;
use super::names::Fields;
use super::wrappers::WRAPPERS;

impl Attempt<'_> {
    /// The name of the wrapper that came off last.
    pub(super) fn innermost_wrapper(&self) -> Option<&'static str> {
        self.wrappers.iter().flatten().last().map(|&wrapper| WRAPPERS[usize::from(wrapper)].name)
    }

    /// `object` has the line's fields if it is JSON.
    pub(super) fn unwrap(&mut self, line: &str, object: &Fields<'_>, depth: usize) -> bool {
        if depth == self.wrappers.len() {
            return false;
        }
        for (index, wrapper) in (0..).zip(&self.catalog.wrappers) {
            let is_taken = |taken: &Option<u8>| {
                taken.is_some_and(|taken| {
                    WRAPPERS[usize::from(taken)].name == WRAPPERS[usize::from(index)].name
                })
            };
            let inside = match wrapper {
                Unwrap::Field { name, piece_length } => {
                    object.iter().find(|(known, _)| known == name).map(|(_, text)| {
                        (&**text, text.len() == *piece_length && !text.ends_with('\n'))
                    })
                }
                Unwrap::After { .. }
                    if line.starts_with('{') || self.wrappers.iter().any(is_taken) =>
                {
                    None
                }
                Unwrap::After { prefix, is_piece } => {
                    prefix.read(line, &mut Fields::new()).map(|rest| (rest, *is_piece))
                }
            };
            let Some((inside, is_piece)) = inside else { continue };
            let stream = || {
                (
                    WRAPPERS[usize::from(index)].name,
                    line.get(..60).unwrap_or(line).contains(" stderr "),
                )
            };
            if is_piece {
                let pieces = self.context.pieces.entry(stream()).or_default();
                if pieces.len() < LONGEST_LINE {
                    pieces.push_str(inside);
                }
                return true;
            }
            let pieces = if self.context.pieces.is_empty() {
                None
            } else {
                self.context.pieces.remove(&stream())
            };
            let whole = pieces.map_or(Cow::from(inside), |pieces| Cow::from(pieces + inside));
            self.wrappers[depth] = Some(index);
            if self.read(whole.trim_end_matches(['\r', '\n']), depth + 1) {
                return true;
            }
            self.wrappers[depth] = None;
        }
        false
    }
}
