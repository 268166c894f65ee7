//! `efa-sim`: runs a command as if the host had an Elastic Fabric Adapter.

mod child;
mod folder;
mod provider;
mod run;
mod server;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::{Parser, Subcommand};
use efa_sim_model::profile::{BUILT_IN, Profile};

/// Like `env` and `timeout`, we keep the statuses that commands seldom use for our own.
const OWN_FAILURE: u8 = 125;

/// A software Elastic Fabric Adapter, underneath the real libibverbs.
#[derive(Parser)]
#[command(name = "efa-sim", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command as if the host had an EFA device
    Run(Box<run::Options>),
    /// List the built-in profiles, or print one profile in full
    Profiles {
        #[arg(value_name = "NAME|FILE")]
        profile: Option<PathBuf>,
    },
}

fn load_profile(source: &Path) -> Result<Profile> {
    if let Some(profile) = source.to_str().and_then(Profile::built_in) {
        return Ok(profile);
    }
    let shown = source.display();
    if !source.exists() {
        bail!("the profile {shown} is neither a file nor one of {}", BUILT_IN.map(|(name, _)| name).join(", "));
    }
    let text = std::fs::read_to_string(source).with_context(|| format!("cannot read {shown}"))?;
    Profile::parse(&text).with_context(|| shown.to_string())
}

fn print_profiles(source: Option<&Path>) -> Result<ExitCode> {
    let mut text = String::new();
    match source {
        Some(source) => text = load_profile(source)?.to_string(),
        None => {
            for (name, _) in BUILT_IN {
                text += &format!("{name}  {}\n", load_profile(name.as_ref())?.description);
            }
        }
    }
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn main() -> ExitCode {
    let result = match Arguments::try_parse() {
        Ok(Arguments { action: Action::Run(options) }) => run::run(*options),
        Ok(Arguments { action: Action::Profiles { profile } }) => print_profiles(profile.as_deref()),
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { OWN_FAILURE } else { 0 });
        }
    };
    result.unwrap_or_else(|error| {
        eprintln!("efa-sim: {error:#}");
        ExitCode::from(OWN_FAILURE)
    })
}
