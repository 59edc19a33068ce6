use std::path::PathBuf;

use crate::{Error, Output, load};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file: .toml, .json or .yaml
    file: PathBuf,
    /// What to write
    #[arg(long, value_enum, default_value = "markdown", ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A page for people
    Markdown,
    /// OpenAPI 3.1 components for the 429 and the headers, as JSON
    Openapi,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let settings = load::offline(&arguments.file)?;
    Ok(Output::from(match arguments.format {
        Format::Markdown => tower_quota_describe::markdown(&settings),
        Format::Openapi => format!("{:#}\n", tower_quota_describe::openapi(&settings)),
    }))
}
