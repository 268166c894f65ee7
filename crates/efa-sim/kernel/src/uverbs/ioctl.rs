// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The course of one ioctl: decoding, faults, the handler, and the trace.

use std::rc::Rc;

use efa_sim_model::Cluster;

use super::call::{Call, require};
use super::command::Command;
use super::commands;
use crate::context::Context;
use crate::driver::Driver;
use crate::identity::DRIVER_ID;
use crate::process::Process;
use crate::protocol::Reply;
use crate::{Errno, Result};

/// One ioctl of a program. After a failure it may be run again.
pub struct Ioctl<'a> {
    process: &'a Rc<Process>,
    /// The address of its header.
    address: u64,
    descriptor: i32,
    /// The command's name, once it has been decoded and the faults have counted it.
    name: Option<&'static str>,
    injected: Option<Errno>,
    notes: Option<String>,
}

impl<'a> Ioctl<'a> {
    /// The ioctl on `descriptor` whose header is at `address` in the process.
    pub fn new(process: &'a Rc<Process>, address: u64, descriptor: i32) -> Self {
        Self { process, address, descriptor, name: None, injected: None, notes: None }
    }

    /// Whether a fault made it fail.
    pub fn was_injected(&self) -> bool {
        self.injected.is_some()
    }

    /// Decodes the command, and carries it out unless a fault hits it.
    pub fn run(&mut self, context: &mut Context, driver: &mut Driver, cluster: &mut Cluster) -> Result<Reply> {
        let Self { process, address, descriptor, .. } = *self;
        let header = Call::read_header(process, address, context.arena.page_size)?;
        require(header.driver == DRIVER_ID, Errno::INVAL)?;
        let read = |specs: &_| Call::read(process, descriptor, address, &header, specs);
        let (entry, call) = commands::decode(cluster.profile(), &header, read)?;
        if self.name.replace(entry.name).is_none() {
            self.injected = cluster.command_fault(context.nic, entry.name);
        }
        self.injected.map_or(Ok(()), Err)?;
        require(context.uar.is_none() == (entry.name == "get-context"), Errno::INVAL)?;

        self.notes = cluster.is_tracing().then(String::new);
        let mut command =
            Command { call, context, driver, cluster, created: None, pinned: Vec::new(), notes: &mut self.notes };
        let result = (entry.handler)(&mut command).and_then(|()| command.call.commit());
        if let Some(handle) = command.created.filter(|_| result.is_err()) {
            let _ = context.destroy(handle, driver, cluster);
        }
        result
    }

    /// Enters the outcome in the driver's counters and in the trace.
    pub fn record(self, result: &Result<Reply>, driver: &mut Driver, cluster: &mut Cluster) {
        let name = self.name.unwrap_or("ioctl");
        if result.is_err() {
            driver.count_failure(name);
        }
        if cluster.is_tracing() {
            let outcome = result.as_ref().map_or_else(Errno::to_string, |_| "ok".to_owned());
            let (owner, nic) = (self.process.owner(), cluster.fabric().full_name(driver.nic));
            cluster.trace(format_args!("{owner} {nic} command {name}{}: {outcome}", self.notes.unwrap_or_default()));
        }
    }
}
