// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Completion counters. Each is two counters of the device: one for completions, one for errors.

use efa_sim_model::admin::{Change, CounterEvents};
use efa_sim_model::memory::Window;

use super::abi::BufferDescriptor;
use super::call::require;
use super::command::Command;
use crate::context::Object;
use crate::{Errno, Result};

const HANDLE: u16 = 0;

/// The command behind `ibv_query_comp_cntr_caps`.
pub fn query_caps(command: &mut Command<'_>) -> Result<()> {
    let [max_counters, max_value, operations] = [0, 1, 2];
    let profile = command.cluster.profile();
    let limits = profile.counters.then_some((profile.max_counters, profile.max_counter_value, profile.counter_ops));
    let limits = limits.unwrap_or_default();
    command.call.output(max_counters, limits.0);
    command.call.output(max_value, limits.1);
    command.call.output(operations, limits.2);
    Ok(())
}

fn pin_word(command: &mut Command<'_>, id: u16) -> Result<Window> {
    const DMABUF: u32 = 0;
    const ADDRESS: u32 = 1;
    let buffer: BufferDescriptor = command.call.input(id)?;
    require(command.call.length(id) == size_of_val(&buffer) && buffer.flags == 0, Errno::INVAL)?;
    let window = match buffer.kind {
        DMABUF => command.call.process.dmabuf(buffer.descriptor, buffer.address, buffer.length)?,
        ADDRESS => command.pin(buffer.address, buffer.length, true)?,
        _ => return Err(Errno::INVAL),
    };
    window.part(0, 8).filter(|_| buffer.address % 8 == 0).ok_or(Errno::INVAL)
}

/// The command behind `ibv_create_comp_cntr`.
pub fn create(command: &mut Command<'_>) -> Result<()> {
    let (completions, errors) = (pin_word(command, 0x1000)?, pin_word(command, 0x1001)?);
    let completions = command.admin(|admin| admin.create_counter(completions))?;
    let errors = command.admin(|admin| admin.create_counter(errors)).inspect_err(|_| {
        let _ = command.admin(|admin| admin.destroy_counter(completions));
    })?;
    let handle = command.create(Object::Counter([completions, errors]))?;
    command.call.output_handle(HANDLE, handle)
}

/// The command that sets or adds to one of a counter's two values.
pub fn modify(command: &mut Command<'_>) -> Result<()> {
    let [entry, operation, value] = [1, 2, 3];
    let handle = command.call.object(HANDLE)?;
    let [completions, errors] = command.context.counter(handle)?;
    // The driver takes any other entry for the completions, and any other operation for an addition.
    let (entry, counter) =
        if command.call.constant(entry)? == 1 { ("Errors", errors) } else { ("Completions", completions) };
    let value = command.call.input(value)?;
    let change = if command.call.constant(operation)? == 0 { Change::Set(value) } else { Change::Add(value) };
    command.note(format_args!("handle={handle} entry={entry} change={change:?}"));
    command.admin(|admin| admin.modify_counter(counter, change))
}

/// The driver has no such command, since EFA's counters are read from memory.
pub fn read(command: &mut Command<'_>) -> Result<()> {
    command.context.counter(command.call.object(HANDLE)?)?;
    Err(Errno::OPNOTSUPP)
}

/// The command behind `ibv_qp_attach_comp_cntr`.
pub fn attach(command: &mut Command<'_>) -> Result<()> {
    let [counter, operations] = [1, 2];
    let qp = command.context.qp(command.call.object(HANDLE)?)?.number;
    let [completions, errors] = command.context.counter(command.call.object(counter)?)?;
    let mask = command.call.flags(operations, 0x3f)?;
    command.note(format_args!("qp={qp} operations={mask:#x}"));
    require(mask != 0, Errno::INVAL)?;
    command.admin(|admin| admin.attach_counter(qp, completions, CounterEvents { completions: mask, errors: 0 }))?;
    command.admin(|admin| admin.attach_counter(qp, errors, CounterEvents { completions: 0, errors: mask }))?;
    let counters = &mut command.context.qp(command.call.object(HANDLE)?)?.counters;
    (0..counters.len()).filter(|bit| mask & (1 << bit) != 0).for_each(|bit| counters[bit] = Some(completions));
    Ok(())
}
