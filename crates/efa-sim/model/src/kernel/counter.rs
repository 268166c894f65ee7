//! Completion counters.

use std::cell::RefCell;
use std::rc::Rc;

use super::abi::BufferDescriptor;
use super::{Command, Object, require};
use crate::memory::Window;
use crate::nic::{Change, Counter, Entry, State};
use crate::{Errno, Result};

const HANDLE: u16 = 0;

pub fn query_caps(command: &mut Command<'_>) -> Result<()> {
    let [max_counters, max_value, operations] = [0, 1, 2];
    command.call.output(max_counters, command.profile.max_counters);
    command.call.output(max_value, command.profile.max_counter_value);
    command.call.output(operations, command.profile.counter_ops);
    Ok(())
}

fn pin_word(command: &Command<'_>, id: u16) -> Result<Window> {
    const DMABUF: u32 = 0;
    const ADDRESS: u32 = 1;
    let buffer: BufferDescriptor = command.call.input(id)?;
    require(buffer.flags == 0, Errno::INVAL)?;
    let window = match buffer.kind {
        DMABUF => Window::dmabuf(&command.call.process, buffer.descriptor, buffer.address, buffer.length)?,
        ADDRESS => Window::pin(&command.call.process, buffer.address, buffer.length, true)?,
        _ => return Err(Errno::INVAL),
    };
    window.part(0, 8).filter(|_| buffer.address % 8 == 0).ok_or(Errno::INVAL)
}

pub fn create(command: &mut Command<'_>) -> Result<()> {
    let [completions, errors] = [0x1000, 0x1001];
    let words = [pin_word(command, completions)?, pin_word(command, errors)?];
    let counter = Counter::new(command.device.counter_numbers.take()?, words, command.profile.max_counter_value)?;
    let handle = command.create(Object::Counter(Rc::new(RefCell::new(counter))))?;
    command.call.output_handle(HANDLE, handle)
}

pub fn modify(command: &mut Command<'_>) -> Result<()> {
    let [entry, operation, value] = [1, 2, 3];
    let handle = command.call.object(HANDLE)?;
    let counter = command.context.counter(handle)?;
    let entry = match command.call.input::<u64>(entry)? {
        0 => Entry::Completions,
        1 => Entry::Errors,
        _ => return Err(Errno::INVAL),
    };
    let change = match (command.call.input::<u64>(operation)?, command.call.input(value)?) {
        (0, value) if value <= command.profile.max_counter_value => Change::Set(value),
        (1, amount) => Change::Add(amount),
        _ => return Err(Errno::INVAL),
    };
    command.note(format_args!("handle={handle} entry={entry:?} change={change:?}"));
    command.nic.counters.change(&counter, entry, change);
    Ok(())
}

/// EFA's counters are read from memory.
pub fn read(command: &mut Command<'_>) -> Result<()> {
    command.context.counter(command.call.object(HANDLE)?)?;
    Err(Errno::OPNOTSUPP)
}

pub fn attach(command: &mut Command<'_>) -> Result<()> {
    let [counter, operations] = [1, 2];
    let qp = command.context.qp(command.call.object(HANDLE)?)?;
    let counter = command.context.counter(command.call.object(counter)?)?;
    let operations: u64 = command.call.input(operations)?;
    let mut qp = qp.borrow_mut();
    command.note(format_args!("qp={} operations={operations:#x}", qp.number));
    let chosen = || (0..6_usize).filter(|bit| operations & (1 << bit) != 0);
    require((1..1 << 6).contains(&operations), Errno::INVAL)?;
    require(chosen().all(|bit| qp.counters[bit].is_none()), Errno::BUSY)?;
    require(operations & !u64::from(command.profile.counter_ops) == 0, Errno::OPNOTSUPP)?;
    require(matches!(qp.state, State::Reset | State::Init), Errno::INVAL)?;
    chosen().for_each(|bit| qp.counters[bit] = Some(Rc::clone(&counter)));
    Ok(())
}
