//! How `diff` judges a setting. Several settings make up one aspect, which is reported in one sentence.

use super::definition::Policy;
use super::redis::{Redis, Sentinel, Tls};
use super::requests::Exemption;
use super::settings::Settings;
use super::table::Section;

/// When a change to a setting can break a client.
pub(crate) enum Breaks<T> {
    Never,
    Always,
    /// If the aspect as a whole limits somebody more, which takes a comparison of patterns or of rates.
    IfTighter,
    /// Given the old settings and the new.
    When(fn(&T, &T) -> bool),
}

macro_rules! aspects {
    ($($(#[$about:meta])* $group:ident { $($name:ident,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $group { $(#[doc = stringify!($name)] $name,)* }

        impl $group {
            /// In the order in which changes are reported.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    )*};
}

aspects! {
    /// What can change about one policy.
    PolicyAspect {
        Mode, Name, Reason, Sharers, Requests, Unit, Algorithm, Title, Detail, Visibility, Missing, Terms,
        Bookkeeping, Limits, Overrides, Place, Outage,
    }

    /// What can change about the rest of a file.
    FileAspect { Policies, Exemptions, Identities, Tokens, Proxies, Ipv6Prefix, Dialects, ProblemType, MaxKeys, Store, }
}

impl PolicyAspect {
    /// Whether a change under this aspect can break a client, given whether it `is_tighter`.
    pub fn breaks(self, old: &Policy, new: &Policy, is_tighter: bool) -> bool {
        breaks(self, Some((old, new)), is_tighter)
    }
}

impl FileAspect {
    /// Whether a change under this aspect can break a client, given whether it `is_tighter`.
    pub fn breaks(self, old: &Settings, new: &Settings, is_tighter: bool) -> bool {
        breaks(self, Some((old, new)), is_tighter)
            || breaks(self, Some((&old.client_ip, &new.client_ip)), is_tighter)
            || breaks(self, old.jwt.as_ref().zip(new.jwt.as_ref()), is_tighter)
            || breaks::<Exemption>(self, None, is_tighter)
            || breaks::<Redis>(self, None, is_tighter)
            || breaks::<Sentinel>(self, None, is_tighter)
            || breaks::<Tls>(self, None, is_tighter)
    }
}

/// Tables that cannot be paired up have no old and new `versions`, and are taken at their worst.
fn breaks<T: Section>(aspect: T::Aspect, versions: Option<(&T, &T)>, is_tighter: bool) -> bool {
    T::ROWS.iter().filter(|row| row.aspect == aspect).any(|row| match row.breaks {
        Breaks::Never => false,
        Breaks::Always => true,
        Breaks::IfTighter => is_tighter,
        Breaks::When(breaks) => versions.is_none_or(|(old, new)| breaks(old, new)),
    })
}
