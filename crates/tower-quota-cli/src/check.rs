use std::fmt::Write;
use std::path::PathBuf;

use tower_quota_describe as describe;

use crate::text::{counted, printable};
use crate::{Error, Output, load};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file: .toml, .json or .yaml
    file: PathBuf,
    /// Exit with 1 on a warning too
    #[arg(long)]
    strict: bool,
    /// Hold it to the further rules of `serve`
    #[arg(long)]
    serve: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let settings = load::for_check(&arguments.file)?;
    if arguments.serve {
        tower_quota_serve::check_settings(&settings)?;
    }
    let mut text = String::new();
    for policy in &settings.policies {
        match policy.only_blocks() {
            true => writeln!(text, "{} (blocked)", policy.name)?,
            false => writeln!(text, "{} ({})", policy.name, policy.effective_algorithm())?,
        }
        for sentence in describe::policy(policy, &settings) {
            writeln!(text, "  {sentence}")?;
        }
        text.push('\n');
    }
    for exemption in &settings.exemptions {
        writeln!(text, "{}\n", describe::exemption(exemption))?;
    }
    if let Some(jwt) = &settings.jwt {
        let needs = printable(&describe::words::tokens(jwt));
        writeln!(text, "A token's claims count until it expires, if it has {needs}.\n")?;
    }
    if let Some(path) = settings.file.path() {
        let what =
            if settings.redis.is_some() { "The spending of `local` policies" } else { "Spending" };
        writeln!(text, "{what} is saved in {}.\n", printable(&path.to_string_lossy()))?;
    }
    let warnings = describe::warnings(&settings);
    for warning in &warnings {
        writeln!(text, "warning: {}", printable(warning))?;
    }
    let policies = if settings.policies.len() == 1 {
        "1 policy".to_owned()
    } else {
        format!("{} policies", settings.policies.len())
    };
    writeln!(
        text,
        "The file is valid: {policies}, {}.",
        counted(warnings.len() as u64, "warning")
    )?;
    Ok(Output { text, passed: warnings.is_empty() || !arguments.strict })
}
