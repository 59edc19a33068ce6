//! The names of the fields that are of any use, so that a line's other fields are never built.

use std::borrow::Cow;

use smallvec::SmallVec;

pub(super) type Name = usize;

/// Those of a line's fields that have a [`Name`].
pub(super) type Fields<'a> = SmallVec<[(Name, Cow<'a, str>); 12]>;

/// Letter case makes no difference, as in headers, and nginx writes their `-` as `_`.
pub(super) fn same(one: &str, other: &str) -> bool {
    let fold = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    let (one, other) = (one.as_bytes(), other.as_bytes());
    if one.len() != other.len() {
        return false;
    }
    let mut index = 0;
    while index < one.len()
        && (one[index] == other[index] || fold(one[index]) == fold(other[index]))
    {
        index += 1;
    }
    index == one.len()
}

#[derive(Default)]
pub(super) struct Names {
    pub(super) all: Vec<String>,
    by_length: Vec<Vec<Name>>,
}

impl Names {
    pub(super) fn add(&mut self, name: &str) -> Name {
        self.find(name).unwrap_or_else(|| {
            self.by_length.resize_with(self.by_length.len().max(name.len() + 1), Vec::new);
            self.by_length[name.len()].push(self.all.len());
            self.all.push(name.to_owned());
            self.all.len() - 1
        })
    }

    pub(super) fn find(&self, name: &str) -> Option<Name> {
        self.by_length.get(name.len())?.iter().copied().find(|&known| same(&self.all[known], name))
    }
}
