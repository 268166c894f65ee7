// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One run of one C case: reading its tags, and judging the outcome.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::Output;

use anyhow::{Context, Result, bail};
use testbed::{Profile, Provider, shape};

/// Every case starts from a device with no batch limit and no offsets.
const PLAIN: &str =
    "min_sq_wr=0 max_tx_batch=0 llq_offset=0 sq_doorbell_offset=0 rq_doorbell_offset=0 cq_doorbell_offset=0";
/// `EXIT_CHECK_FAILED` in `harness.h`.
const CHECK_FAILED: i32 = 3;
/// The line that `trigger_fault` prints.
const TRIGGER: &str = "triggering the fault";

/// What the C provider does in a case. Ours must pass them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StockOutcome {
    /// Passes every check.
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

    /// Whether a run that ended with `output` had this outcome.
    pub fn matches(self, output: &Output) -> bool {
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

/// One run of a C case, on one device.
#[derive(Clone)]
pub struct Case {
    /// The argument that makes the program run it: `file::case`.
    pub name: String,
    /// The settings that tell this run from the case's others.
    choices: Vec<String>,
    /// The device that it needs.
    pub profile: Profile,
    /// Its `with_` tags, which the device does not see.
    pub settings: Vec<(String, String)>,
    /// Its place among the values of its `shape` tag, and their number.
    shape: (usize, usize),
    /// Whether it plays the NIC itself.
    pub passive: bool,
    /// The argument of `efa-sim run --fault`, if it needs one.
    pub fault: Option<String>,
    on_stock: StockOutcome,
}

impl Case {
    /// Reads a line of `--list`. A tag with several values multiplies the runs.
    pub fn parse(line: &str) -> Result<Vec<Self>> {
        let mut words = line.split_whitespace();
        let mut runs = vec![Self {
            name: words.next().context("no name")?.to_owned(),
            choices: Vec::new(),
            profile: Profile::default().with(PLAIN),
            settings: Vec::new(),
            shape: (0, 1),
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
            "shape" => {
                run.profile = shape::named(value)?.applied_to(run.profile);
                run.shape =
                    (all_values.split(',').take_while(|&other| other != value).count(), all_values.split(',').count());
            }
            _ if key.starts_with("with_") => run.settings.push((key.to_owned(), value.to_owned())),
            _ => run.profile = run.profile.with(&format!("{key}={value}")),
        }
        if value != all_values {
            run.choices.push(if key == "shape" { value.into() } else { format!("{key}={value}") });
        }
        Ok(run)
    }

    /// Chooses one of a case's shapes for each `turn`. Successive turns take them all, and cases differ in their first.
    pub fn has_shape_of_turn(&self, turn: usize) -> bool {
        let (place, shapes) = self.shape;
        (turn + self.name.len()) % shapes == place
    }

    /// How the run must end on `provider`.
    pub fn expected_on(&self, provider: Provider) -> StockOutcome {
        match provider {
            Provider::Stock => self.on_stock,
            Provider::Ours => StockOutcome::Passes,
        }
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
