// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor compare-agent`: starts one end's workers, and passes orders and answers on. It uses no device.

use std::env;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::protocol::{Errand, WORKER};
use super::trouble::{self, Kind, Trouble};
use crate::gather::child;
use crate::gather::library_file::Implementation;
use crate::gather::peer::agent::{FIRST_TIME_LIMIT, Requests, greet, reply};
use crate::gather::peer::connection::{Connection, NoReply};

/// Runs errands until standard input ends.
pub fn serve() -> Result<()> {
    // SAFETY: there is no other thread yet. The variable is meant for jobs, and would keep libefa-rs from its turn.
    unsafe { env::remove_var("LIBEFA_DISABLE") };
    greet()?;
    let (requests, mut worker, mut patience) = (Requests::listen(), None, FIRST_TIME_LIMIT);
    loop {
        // A connection can break without ending the input, and the agent must not stay behind.
        let errand: Errand = requests.next_within(patience)?;
        patience = 2 * errand.limit + FIRST_TIME_LIMIT;
        reply(run(&mut worker, &errand))?;
    }
}

fn run(worker: &mut Option<Connection>, errand: &Errand) -> trouble::Result<Value> {
    if let Some(provider) = errand.start {
        *worker = None;
        *worker = Some(start(provider, errand.limit)?);
    }
    let worker = worker.as_mut().ok_or(Trouble::new(Kind::Halt, "an order came before any worker"))?;
    worker.send(&errand.order);
    worker.receive(errand.limit).unwrap_or_else(|reason: NoReply| {
        Err(Trouble::new(Kind::Death, format!("the process {reason}")).with_log(worker.explain(&reason)))
    })
}

/// Every package has `libefa-run` beside this program, and that knows where its provider is.
fn start(provider: Implementation, limit: Duration) -> trouble::Result<Connection> {
    let failed = |kind, summary, error: anyhow::Error| Trouble::new(kind, summary).with_log(format!("{error:#}"));
    let program = child::own_program().map_err(|error| failed(Kind::Halt, "efa-doctor cannot find itself", error))?;
    let launcher = program.with_file_name("libefa-run");
    if !launcher.is_file() {
        let trouble = Trouble::new(Kind::Halt, "libefa-run, which chooses the provider, is not beside efa-doctor");
        return Err(trouble.with_log(format!("there is no {}", launcher.display())));
    }
    let choice = if provider == Implementation::LibefaRs { "--require" } else { "--stock" };
    let words: [OsString; 3] = [launcher.into(), choice.into(), program.into()];
    Connection::local_as(&words, WORKER, limit).map_err(|error| failed(Kind::Death, "the process did not start", error))
}
