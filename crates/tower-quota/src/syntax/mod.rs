//! How addresses, paths, patterns and words are written. Files and requests are read by the same rules.

pub(crate) mod address;
pub(crate) mod bytes;
pub(crate) mod guard;
pub(crate) mod index;
pub(crate) mod path;
pub(crate) mod pattern;
pub(crate) mod spelling;
pub(crate) mod wildcard;
pub(crate) mod word;
