//! Access logs, read into one stream of requests in order of time.

mod common;
mod entry;
mod json;
mod merge;
mod reader;

pub(crate) use entry::{Entry, Mapping};
pub(crate) use merge::{Logs, Skipped};
