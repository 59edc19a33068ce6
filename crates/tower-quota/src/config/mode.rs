//! The setting `mode`.

/// Whether a policy refuses, only reports, or is off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// It refuses.
    #[default]
    Enforce,
    /// It counts and reports as if enforcing, but never refuses, delays or shows in a response. Under concurrency
    /// it reports a refusal as soon as all slots are taken, even with `max_wait`.
    Shadow,
    /// It limits nobody and reports nothing. Its bans, its blocked plans and its `meter` go on. But a policy whose
    /// own limit is `blocked` blocks only under [`Enforce`](Self::Enforce).
    Off,
}

impl Mode {
    /// Every mode.
    pub const ALL: [Self; 3] = [Self::Enforce, Self::Shadow, Self::Off];

    /// As a policy file has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Shadow => "shadow",
            Self::Off => "off",
        }
    }

    /// The mode with this [`name`](Self::name), in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(name))
    }
}
