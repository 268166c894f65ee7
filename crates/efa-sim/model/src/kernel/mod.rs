//! The uverbs core and the EFA driver: everything that a program reaches by ioctl.

mod abi;
mod call;
mod commands;
mod context;
mod counter;
mod cq;
mod domain;
mod qp;
mod query;

use std::fmt::{self, Write};
use std::rc::Rc;

pub use commands::names as command_names;
pub use context::{Context, Object};

use self::call::{Call, DRIVER_IN};
use self::commands::Entry;
use crate::device::Device;
use crate::identity::DRIVER_ID;
use crate::machine::{Config, Machine};
use crate::memory::Process;
use crate::nic::Nic;
use crate::profile::Profile;
use crate::protocol::Reply;
use crate::{Errno, Result};

/// What a command's handler works on.
struct Command<'a> {
    call: Call,
    config: &'a Config,
    profile: &'a Profile,
    context: &'a mut Context,
    device: &'a mut Device,
    nic: &'a mut Nic,
    /// The handle that the command made, to undo if the reply cannot be written.
    created: Option<u64>,
    /// The handle that goes once the reply is written.
    destroyed: Option<u64>,
    /// The decoded arguments and results, when tracing.
    notes: Option<String>,
}

impl Command<'_> {
    fn note(&mut self, note: fmt::Arguments<'_>) {
        if let Some(notes) = &mut self.notes {
            let _ = write!(notes, " {note}");
        }
    }

    fn create(&mut self, object: Object) -> Result<u32> {
        let handle = self.context.insert(object)?;
        self.created = Some(handle.into());
        self.note(format_args!("handle={handle}"));
        Ok(handle)
    }

    /// Destroys the object that attribute 0 names.
    fn destroy(&mut self, kind: &str) -> Result<()> {
        let handle = self.call.object(0)?;
        self.note(format_args!("handle={handle}"));
        self.context.check_removable(handle, kind)?;
        self.destroyed = Some(handle);
        Ok(())
    }

    fn refuse_driver_input(&self) -> Result<()> {
        require(call::is_zero(&self.call.bytes(DRIVER_IN)?), Errno::INVAL)
    }
}

fn require(condition: bool, otherwise: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub fn ioctl(machine: &mut Machine, process: &Rc<Process>, inode: u64, address: u64, descriptor: i32) -> Result<Reply> {
    let context = machine.contexts.get(&inode).ok_or(Errno::IO)?;
    let device = context.device;
    let (mut name, mut notes) = ("ioctl", None);
    let result = decode(machine, context, process, address, descriptor).and_then(|(entry, call)| {
        name = entry.name;
        let injected = machine.injector.on_command(name);
        machine.remove_vanishing();
        require(!machine.devices[device.0].vanished, Errno::IO)?;
        injected.map_or(Ok(()), Err)?;
        execute(machine, inode, entry, call, &mut notes)
    });
    if machine.log.is_tracing() {
        let outcome = result.as_ref().map_or_else(Errno::to_string, |_| "ok".to_owned());
        let (pid, device, notes) = (process.pid, device.name(), notes.unwrap_or_default());
        machine.log.trace(format_args!("pid {pid} {device} command {name}{notes}: {outcome}"));
    }
    result
}

fn decode(
    machine: &Machine,
    context: &Context,
    process: &Rc<Process>,
    address: u64,
    descriptor: i32,
) -> Result<(&'static Entry, Call)> {
    let header = Call::read_header(process, address, context.arena.page_size)?;
    require(!machine.devices[context.device.0].vanished, Errno::IO)?;
    require(header.driver == DRIVER_ID, Errno::INVAL)?;
    commands::decode(&machine.config.profile, &header, |specs| Call::read(process, descriptor, address, &header, specs))
}

fn execute(machine: &mut Machine, inode: u64, entry: &Entry, call: Call, notes: &mut Option<String>) -> Result<Reply> {
    let context = machine.contexts.get_mut(&inode).ok_or(Errno::IO)?;
    let device = context.device;
    require(context.initialised != (entry.name == "get-context"), Errno::INVAL)?;
    let mut command = Command {
        call,
        config: &machine.config,
        profile: &machine.config.profile,
        context,
        device: &mut machine.devices[device.0],
        nic: &mut machine.nic,
        created: None,
        destroyed: None,
        notes: machine.log.is_tracing().then(String::new),
    };
    let result = (entry.handler)(&mut command).and_then(|()| command.call.commit());
    *notes = command.notes;
    let gone = if result.is_ok() { command.destroyed } else { command.created };
    if let Some(object) = gone.and_then(|handle| command.context.remove(handle)) {
        machine.retire(device, object);
    }
    result
}
