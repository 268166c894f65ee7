//! One run of one C case: reading its tags, running it, judging the outcome.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::Output;

use anyhow::{Context, Result, bail, ensure};
use testbed::{Provider, Sim, describe};

use crate::Suite;
use crate::shape::Shape;

/// `EXIT_CHECK_FAILED` in `harness.h`.
const CHECK_FAILED: i32 = 3;
/// What `trigger_fault` prints.
const TRIGGER: &str = "triggering the fault";

/// What the C provider does in a case. Ours must pass them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StockOutcome {
    Passes,
    /// Dies of this signal.
    Killed(i32),
    /// Fails a check, unless the memory that it corrupts on the way kills it first.
    Wrong,
    /// Cannot be predicted, so the case is not run.
    Undefined,
}

impl StockOutcome {
    fn parse(tag: &str) -> Result<Self> {
        Ok(match tag {
            "SIGFPE" => Self::Killed(libc::SIGFPE),
            "SIGSEGV" => Self::Killed(libc::SIGSEGV),
            "spins" => Self::Killed(libc::SIGVTALRM),
            "wrong" => Self::Wrong,
            "undefined" => Self::Undefined,
            _ => bail!("unknown outcome {tag}"),
        })
    }

    fn matches(self, output: &Output) -> bool {
        let triggered = String::from_utf8_lossy(&output.stderr).contains(TRIGGER);
        let (code, signal) = (output.status.code(), output.status.signal());
        match self {
            Self::Passes => output.status.success(),
            Self::Killed(expected) => triggered && signal == Some(expected),
            Self::Wrong => {
                let crashed = matches!(signal, Some(libc::SIGSEGV | libc::SIGBUS | libc::SIGABRT));
                triggered && (code == Some(CHECK_FAILED) || crashed)
            }
            Self::Undefined => true,
        }
    }
}

#[derive(Clone)]
pub struct Case {
    name: String,
    /// The settings that tell this run from the case's others.
    choices: Vec<String>,
    shape: Shape,
    passive: bool,
    fault: Option<String>,
    pub on_stock: StockOutcome,
}

impl Case {
    /// Reads a line of `--list`. A tag with several values multiplies the runs.
    pub fn parse(line: &str) -> Result<Vec<Self>> {
        let mut words = line.split_whitespace();
        let mut runs = vec![Self {
            name: words.next().context("no name")?.to_owned(),
            choices: Vec::new(),
            shape: Shape::default(),
            passive: false,
            fault: None,
            on_stock: StockOutcome::Passes,
        }];
        for tag in words {
            let (key, values) = tag.split_once('=').unwrap_or((tag, ""));
            runs = runs
                .iter()
                .flat_map(|run| values.split(',').map(|value| run.with(key, value, values)))
                .collect::<Result<_>>()?;
        }
        Ok(runs)
    }

    fn with(&self, key: &str, value: &str, all_values: &str) -> Result<Self> {
        let mut run = self.clone();
        match key {
            "passive" => run.passive = true,
            "stock" => run.on_stock = StockOutcome::parse(value)?,
            "fault" => run.fault = Some(value.to_owned()),
            "shape" => run.shape.apply(value)?,
            _ => run.shape.set(key, value),
        }
        if value != all_values {
            run.choices.push(if key == "shape" { value.into() } else { format!("{key}={value}") });
        }
        Ok(run)
    }

    pub fn run(&self, suite: &Suite, provider: Provider) -> Result<()> {
        let mut sim = Sim::new(&suite.rdma, provider).profile(self.shape.profile_file()?);
        if let Some(fault) = &self.fault {
            sim = sim.option("--fault").option(fault);
        }
        let mut command = if self.passive { sim.passive() } else { sim }.command(&suite.program)?;
        command
            .arg(&self.name)
            .env("EFA_TEST_passive", self.passive.to_string())
            .envs(self.shape.settings()?.into_iter().map(|(key, value)| (format!("EFA_TEST_{key}"), value)));
        let output = command.output()?;
        let expected = match provider {
            Provider::Stock => self.on_stock,
            Provider::Ours => StockOutcome::Passes,
        };
        ensure!(
            expected.matches(&output),
            "expected: {expected:?}, got: {}{}",
            describe(&output),
            // Long, so only on request.
            match std::env::var_os("EFA_TEST_SHOW_COMMAND") {
                Some(_) => format!("{command:?}"),
                None => String::new(),
            }
        );
        Ok(())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if !self.choices.is_empty() {
            write!(f, "[{}]", self.choices.join(","))?;
        }
        Ok(())
    }
}
