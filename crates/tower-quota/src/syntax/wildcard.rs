//! Matching text in which `*` stands for any run of bytes.

use memchr::memmem::Finder;

/// The text between the stars.
pub(crate) struct Pieces {
    first: Vec<u8>,
    middle: Vec<Finder<'static>>,
    /// `None` if there is no star.
    last: Option<Vec<u8>>,
}

impl Pieces {
    pub(crate) fn new<T: AsRef<[u8]>>(mut pieces: impl DoubleEndedIterator<Item = T>) -> Self {
        let owned = |piece: T| piece.as_ref().to_vec();
        Self {
            first: pieces.next().map(owned).unwrap_or_default(),
            last: pieces.next_back().map(owned),
            middle: pieces.map(|piece| Finder::new(&piece).into_owned()).collect(),
        }
    }

    /// The earliest place for each piece leaves the most room for the rest, so nothing is tried twice, and the
    /// time is linear in `value`.
    pub(crate) fn matches(&self, value: &[u8]) -> bool {
        let Some(last) = &self.last else { return value == self.first };
        let Some((start, rest)) = value.split_at_checked(self.first.len()) else { return false };
        let (inside, end) = rest.split_at(rest.len().saturating_sub(last.len()));
        let after =
            |rest: &[u8], piece: &Finder<'_>| piece.find(rest).map(|at| at + piece.needle().len());
        same(start, &self.first)
            && same(end, last)
            && self
                .middle
                .iter()
                .try_fold(inside, |rest, piece| Some(&rest[after(rest, piece)?..]))
                .is_some()
    }
}

/// `a == b`, for texts that are often empty. An empty text points at no memory, and on some processors `memcmp`
/// then takes as long as a third of a request.
#[inline(always)]
pub(super) fn same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && (a.is_empty() || a == b)
}
