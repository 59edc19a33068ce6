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
        let inside = value.strip_prefix(&*self.first).and_then(|rest| rest.strip_suffix(&**last));
        let after =
            |rest: &[u8], piece: &Finder<'_>| piece.find(rest).map(|at| at + piece.needle().len());
        inside.is_some_and(|inside| {
            self.middle
                .iter()
                .try_fold(inside, |rest, piece| Some(&rest[after(rest, piece)?..]))
                .is_some()
        })
    }
}
