//! Completion queues and event files.

use std::cell::RefCell;
use std::mem::offset_of;
use std::rc::Rc;

use super::abi::{EfaCqReply, EfaCreateCq, mask};
use super::call::{DRIVER_OUT, is_zero};
use super::commands::CORE_OUT;
use super::{Command, Object, require};
use crate::memory::Window;
use crate::nic::{Channel, Cq, CqRing, CqShape};
use crate::{Errno, Result};

const HANDLE: u16 = 0;
const DEPTH: u16 = 1;
const USER_HANDLE: u16 = 2;
const CHANNEL: u16 = 3;
const VECTOR: u16 = 4;
const FLAGS: u16 = 5;
const DEPTH_REPLY: u16 = 6;
const BUFFER_ADDRESS: u16 = 8;
const BUFFER_LENGTH: u16 = 9;
const BUFFER_DESCRIPTOR: u16 = 10;
const BUFFER_OFFSET: u16 = 11;

const WITH_CHANNEL: u8 = 1 << 0;
const WITH_SGID: u8 = 1 << 1;
const WITH_64_BIT_IDS: u8 = 1 << 2;

pub fn alloc_async_event(command: &mut Command<'_>) -> Result<()> {
    let (channel, theirs) = Channel::new()?;
    command.context.async_channels.push(channel);
    command.call.output_descriptor(HANDLE, theirs)
}

pub fn create_channel(command: &mut Command<'_>) -> Result<()> {
    command.context.release_closed_channels();
    let (channel, theirs) = Channel::new()?;
    command.context.completion_channels.push(channel);
    command.call.output_descriptor_in_buffer(CORE_OUT, theirs)
}

fn channel(command: &Command<'_>) -> Result<Option<Rc<Channel>>> {
    let Ok(descriptor) = command.call.object(CHANNEL) else {
        return Ok(None);
    };
    let path = command.call.process.descriptor_path(descriptor as i32);
    let inode = rustix::fs::stat(path).map_err(|_| Errno::BADF)?.st_ino;
    let channel = command.context.completion_channels.iter().find(|channel| channel.inode == inode);
    channel.cloned().map(Some).ok_or(Errno::BADF)
}

fn external_memory(command: &Command<'_>) -> Result<Option<Window>> {
    let call = &command.call;
    let given = [BUFFER_ADDRESS, BUFFER_DESCRIPTOR, BUFFER_OFFSET, BUFFER_LENGTH].map(|id| call.has(id));
    if given == [false; 4] {
        return Ok(None);
    }
    require(command.profile.cq_external_memory, Errno::OPNOTSUPP)?;
    let length = call.input(BUFFER_LENGTH)?;
    match given {
        [true, false, false, true] => Window::pin(&call.process, call.input(BUFFER_ADDRESS)?, length, true).map(Some),
        [false, true, true, true] => {
            Window::dmabuf(&call.process, call.object(BUFFER_DESCRIPTOR)? as i32, call.input(BUFFER_OFFSET)?, length)
                .map(Some)
        }
        _ => Err(Errno::INVAL),
    }
}

fn shape(command: &Command<'_>, request: &EfaCreateCq, depth: u32) -> Result<CqShape> {
    let profile = command.profile;
    let (with_sgid, wide_ids) = (request.flags & WITH_SGID != 0, request.flags & WITH_64_BIT_IDS != 0);
    let valid = depth.is_power_of_two()
        && depth <= profile.max_cq_depth
        && request.comp_mask == 0
        && is_zero(&request.reserved)
        && (request.entry_size == 32 || (request.entry_size == 16 && !with_sgid))
        && request.sub_cqs == profile.sub_cqs
        && (profile.cq_sgid || !with_sgid)
        && (profile.request_id_64 || !wide_ids);
    require(valid, Errno::INVAL)?;
    Ok(CqShape { depth, entry_size: request.entry_size, sub_cqs: request.sub_cqs, with_sgid, wide_ids })
}

pub fn create(command: &mut Command<'_>) -> Result<()> {
    let (profile, arena) = (command.profile, Rc::clone(&command.context.arena));
    let (depth, user_handle): (u32, u64) = (command.call.input(DEPTH)?, command.call.input(USER_HANDLE)?);
    command.note(format_args!("depth={depth}"));
    let channel = channel(command)?;
    require(command.call.input::<u32>(VECTOR)? < profile.comp_vectors, Errno::INVAL)?;
    let external = external_memory(command)?;
    require(command.call.input::<u64>(FLAGS)? == 0, Errno::OPNOTSUPP)?;
    let request: EfaCreateCq = command.call.driver_input(offset_of!(EfaCreateCq, flags))?;
    command.note(format_args!("entry_size={} flags={:#x}", request.entry_size, request.flags));
    let shape = shape(command, &request, depth)?;
    let interrupts = request.flags & WITH_CHANNEL != 0;
    require(profile.cq_notifications || !interrupts, Errno::OPNOTSUPP)?;

    let ring_size = shape.ring_bytes().next_multiple_of(arena.page_size);
    let ticket = command.device.cq_numbers.take()?;
    let mut reply = EfaCqReply { number: ticket.number() as u16, ..EfaCqReply::default() };
    let (ring, doorbell) = match external {
        Some(window) => {
            require(window.length() >= ring_size, Errno::INVAL)?;
            (CqRing::External(window), None)
        }
        None => {
            let ring = arena.allocate(0, ring_size)?;
            let doorbell = (profile.cq_doorbell || interrupts)
                .then(|| arena.allocate(profile.cq_doorbell_offset, 4))
                .transpose()?;
            (reply.ring_key, reply.ring_size, reply.comp_mask) = (ring.key, ring.length, mask([doorbell.is_some()]));
            (reply.doorbell_key, reply.doorbell_offset) =
                doorbell.as_ref().map_or((0, 0), |page| (page.key, page.offset));
            (CqRing::Mapped(ring), doorbell)
        }
    };
    command.note(format_args!("cq={}", reply.number));
    let channel = channel.filter(|_| interrupts && !command.config.passive);
    let notifies = channel.is_some();
    let cq = Cq::new(ticket, command.call.process.pid, shape, ring, doorbell, channel, user_handle);
    let cq = Rc::new(RefCell::new(cq));
    if notifies {
        command.device.cqs_with_channels.push(Rc::downgrade(&cq));
        command.call.reply.outcome.value = verbs_context_of(command, user_handle).unwrap_or(0);
    }
    let handle = command.create(Object::Cq(cq))?;
    command.call.output(DEPTH_REPLY, depth);
    command.call.output(DRIVER_OUT, reply);
    command.call.output_handle(HANDLE, handle)
}

/// The `ibv_context` of the `ibv_cq` at `user_handle`, if that is what the handle is.
fn verbs_context_of(command: &Command<'_>, user_handle: u64) -> Option<u64> {
    const CMD_FD_OFFSET: u64 = 264;
    let process = &command.call.process;
    let context: u64 = process.read_value(user_handle).ok()?;
    let descriptor: i32 = process.read_value(context.checked_add(CMD_FD_OFFSET)?).ok()?;
    (descriptor == command.call.descriptor).then_some(context)
}

pub fn destroy(command: &mut Command<'_>) -> Result<()> {
    const EVENT_COUNTS: u16 = 1;
    command.destroy("cq")?;
    let events = command.context.cq(command.call.object(HANDLE)?)?.borrow_mut().withdraw_unread_events();
    command.call.output(EVENT_COUNTS, [events, 0]);
    Ok(())
}
