/// What has a partition of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Split {
    #[default]
    Unknown,
    /// Probably each object.
    Guessed,
    Objects,
    /// Each path, whatever ids it holds.
    Routes,
    /// Each method of each of those.
    Endpoints,
    No,
}

impl Split {
    pub(super) fn key(self, object: u64, pattern: u64, shape: u64) -> u64 {
        match self {
            Self::Unknown | Self::No => 0,
            Self::Guessed | Self::Objects => object,
            Self::Routes => pattern,
            Self::Endpoints => shape,
        }
    }
}
