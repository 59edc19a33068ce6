use std::fmt;

use http::{HeaderName, header};

use crate::names::{
    DRAFT_6, RATELIMIT, RATELIMIT_POLICY, RATELIMIT_WAIT, RETRY_AFTER_MS, X_RATELIMIT,
};

/// One way to write the headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// `RateLimit: "name";r=5;t=30`, as in IETF drafts 8 to 11.
    Draft11,
    /// `RateLimit: "name";a=5;w=30`.
    Draft12,
    /// `RateLimit-Limit`, `-Remaining` and `-Reset` in seconds from now.
    Draft6,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset` in Unix seconds.
    XRateLimit,
}

impl Dialect {
    /// Every dialect.
    pub const ALL: [Self; 4] = [Self::Draft11, Self::Draft12, Self::Draft6, Self::XRateLimit];

    /// Its keyword in a policy file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Draft11 => "draft-11",
            Self::Draft12 => "draft-12",
            Self::Draft6 => "draft-6",
            Self::XRateLimit => "x-ratelimit",
        }
    }

    /// The headers that it writes.
    pub fn fields(self) -> Vec<HeaderName> {
        match self {
            Self::Draft11 | Self::Draft12 => vec![RATELIMIT, RATELIMIT_POLICY],
            Self::Draft6 => DRAFT_6.into_iter().chain([RATELIMIT_POLICY]).collect(),
            Self::XRateLimit => X_RATELIMIT.to_vec(),
        }
    }
}

/// Dialects that can be written side by side. The default is draft 11 alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialects {
    pub(crate) draft: Option<Dialect>,
    pub(crate) x_ratelimit: bool,
}

/// Two dialects would write `RateLimit-Policy`, each in its own syntax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DialectConflict(Dialect, Dialect);

impl Dialects {
    /// These dialects, if no two of them claim the same header.
    pub fn new(dialects: impl IntoIterator<Item = Dialect>) -> Result<Self, DialectConflict> {
        let mut chosen = Self { draft: None, x_ratelimit: false };
        for dialect in dialects {
            match (dialect, chosen.draft) {
                (Dialect::XRateLimit, _) => chosen.x_ratelimit = true,
                (_, Some(other)) if other != dialect => {
                    return Err(DialectConflict(other, dialect));
                }
                _ => chosen.draft = Some(dialect),
            }
        }
        Ok(chosen)
    }

    /// The dialects chosen.
    pub fn iter(self) -> impl Iterator<Item = Dialect> {
        self.draft.into_iter().chain(self.x_ratelimit.then_some(Dialect::XRateLimit))
    }

    /// The headers that a script in a browser needs `Access-Control-Expose-Headers` to list.
    pub fn exposed_fields(self) -> Vec<HeaderName> {
        // An absolute reset means something only beside the server's own time.
        let date = self.x_ratelimit.then_some(header::DATE);
        let refusals = [header::RETRY_AFTER, RETRY_AFTER_MS, crate::names::SHOULD_RETRY]
            .into_iter()
            .chain(crate::grpc::HEADERS);
        let exact = self.iter().next().map(|_| RATELIMIT_WAIT);
        self.iter().flat_map(Dialect::fields).chain(exact).chain(refusals).chain(date).collect()
    }
}

impl Default for Dialects {
    fn default() -> Self {
        Self { draft: Some(Dialect::Draft11), x_ratelimit: false }
    }
}

impl fmt::Display for DialectConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (one, other) = (self.0.name(), self.1.name());
        write!(f, "\"{one}\" and \"{other}\" both write RateLimit-Policy; keep one of them")
    }
}

impl std::error::Error for DialectConflict {}
