// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Completion queues and event files.

use std::mem::offset_of;
use std::rc::Rc;

use efa_sim_model::admin::{CqShape, CreateCq, DoorbellSource};
use efa_sim_model::memory::Window;

use super::abi::{EfaCqReply, EfaCreateCq, mask};
use super::call::{CORE_OUT, DRIVER_IN, DRIVER_OUT, is_zero, require};
use super::command::Command;
use crate::channel::Channel;
use crate::context::Object;
use crate::driver::Subscriber;
use crate::protocol::news;
use crate::{Errno, Result};

const HANDLE: u16 = 0;
const DEPTH: u16 = 1;
const USER_HANDLE: u16 = 2;
const CHANNEL: u16 = 3;
const VECTOR: u16 = 4;
const FLAGS: u16 = 5;
const DEPTH_REPLY: u16 = 6;
const EVENT_FILE: u16 = 7;
const BUFFER_ADDRESS: u16 = 8;
const BUFFER_LENGTH: u16 = 9;
const BUFFER_DESCRIPTOR: u16 = 10;
const BUFFER_OFFSET: u16 = 11;

const WITH_CHANNEL: u8 = 1 << 0;
const WITH_SGID: u8 = 1 << 1;
const WITH_64_BIT_IDS: u8 = 1 << 2;

/// The command that makes a context's file of asynchronous events.
pub fn alloc_async_event(command: &mut Command<'_>) -> Result<()> {
    let (channel, theirs) = Channel::new()?;
    command.context.async_channels.push(channel);
    command.call.output_descriptor(HANDLE, theirs)
}

/// The command behind `ibv_create_comp_channel`.
pub fn create_channel(command: &mut Command<'_>) -> Result<()> {
    let _response: u64 = command.call.request()?;
    // Looking only as their number doubles keeps the cost of a new channel flat.
    if command.context.completion_channels.len().is_power_of_two() {
        command.context.release_closed_channels();
    }
    let (channel, theirs) = Channel::new()?;
    command.context.completion_channels.insert(channel.inode, channel);
    command.call.output_descriptor_in_buffer(CORE_OUT, theirs)
}

/// The inode number of the file whose descriptor is in an attribute, if that is present.
fn inode_of(command: &Command<'_>, id: u16) -> Result<Option<u64>> {
    let status = |descriptor| rustix::fs::stat(command.call.process.descriptor_path(descriptor));
    command.call.file(id)?.map(|descriptor| Ok(status(descriptor).map_err(|_| Errno::BADF)?.st_ino)).transpose()
}

fn channel(command: &Command<'_>) -> Result<Option<Rc<Channel>>> {
    let channels = &command.context.completion_channels;
    inode_of(command, CHANNEL)?.map(|inode| channels.get(&inode).cloned().ok_or(Errno::BADF)).transpose()
}

/// Fails if the attribute names anything but one of the context's files for asynchronous events.
pub fn check_event_file(command: &Command<'_>, id: u16) -> Result<()> {
    let is_ours = |inode| command.context.async_channels.iter().any(|channel| channel.inode == inode);
    require(inode_of(command, id)?.is_none_or(is_ours), Errno::BADF)
}

fn external_memory(command: &mut Command<'_>) -> Result<Option<Window>> {
    let call = &command.call;
    let given = [BUFFER_ADDRESS, BUFFER_DESCRIPTOR, BUFFER_OFFSET, BUFFER_LENGTH].map(|id| call.has(id));
    require(given == [false; 4] || command.profile().cq_external_memory, Errno::OPNOTSUPP)?;
    let (offset, length) = (call.input(BUFFER_OFFSET)?, call.input(BUFFER_LENGTH)?);
    match (given, call.file(BUFFER_DESCRIPTOR)?) {
        ([true, false, false, true], _) => command.pin(command.call.input(BUFFER_ADDRESS)?, length, true).map(Some),
        ([false, true, true, true], Some(descriptor)) => call.process.dmabuf(descriptor, offset, length).map(Some),
        // Linux takes a buffer that lacks its length or its offset for no buffer.
        ([false, false, false, false] | [true, _, _, false] | [false, true, ..], _) => Ok(None),
        _ => Err(Errno::INVAL),
    }
}

fn shape(command: &Command<'_>, request: &EfaCreateCq, depth: u32) -> Result<CqShape> {
    let (with_sgid, id64) = (request.flags & WITH_SGID != 0, request.flags & WITH_64_BIT_IDS != 0);
    let shape = CqShape { depth, entry_size: request.entry_size, sub_cqs: request.sub_cqs, with_sgid, id64 };
    require(request.comp_mask == 0, Errno::OPNOTSUPP)?;
    require(is_zero(&request.reserved) && shape.is_valid(command.profile()), Errno::INVAL)?;
    Ok(shape)
}

/// Makes the ring and the doorbell that the program will map, and describes them in `reply`.
fn allocate(
    command: &Command<'_>,
    ring_size: u64,
    interrupts: bool,
    reply: &mut EfaCqReply,
) -> Result<(Window, Option<DoorbellSource>)> {
    let (profile, arena, process) = (command.profile(), &command.context.arena, &command.call.process);
    let ring = arena.allocate(0, ring_size, process)?;
    let wants_doorbell = profile.cq_doorbell || interrupts;
    let doorbell =
        wants_doorbell.then(|| arena.allocate_on_device(profile.cq_doorbell_offset, 4, process)).transpose()?;
    (reply.ring_key, reply.ring_size, reply.comp_mask) = (ring.key, ring.length, mask([wants_doorbell]));
    (reply.doorbell_key, reply.doorbell_offset) = doorbell.as_ref().map_or((0, 0), |page| (page.key, page.offset));
    Ok((ring.into_window(), doorbell.map(|page| DoorbellSource::Polled(page.into_window()))))
}

/// The command behind `ibv_create_cq`.
pub fn create(command: &mut Command<'_>) -> Result<()> {
    let (depth, user_handle): (u32, u64) = (command.call.input(DEPTH)?, command.call.input(USER_HANDLE)?);
    command.note(format_args!("depth={depth}"));
    let channel = channel(command)?;
    check_event_file(command, EVENT_FILE)?;
    require(command.call.input::<u32>(VECTOR)? < command.profile().comp_vectors, Errno::INVAL)?;
    let external = external_memory(command)?;
    require(command.call.input::<u64>(FLAGS)? == 0, Errno::OPNOTSUPP)?;
    let request: EfaCreateCq = command.call.growing_input(DRIVER_IN, offset_of!(EfaCreateCq, flags))?;
    command.note(format_args!("entry_size={} flags={:#x}", request.entry_size, request.flags));
    let shape = shape(command, &request, depth)?;
    let interrupts = request.flags & WITH_CHANNEL != 0;

    let ring_size = shape.ring_bytes().next_multiple_of(command.context.arena.page_size);
    let mut reply = EfaCqReply::default();
    let (ring, doorbell) = match external {
        Some(window) => (window.part(0, ring_size).ok_or(Errno::INVAL)?, None),
        None => allocate(command, ring_size, interrupts, &mut reply)?,
    };
    let owner = command.call.process.owner();
    let number = command.admin(|admin| admin.create_cq(CreateCq { owner, shape, ring, doorbell, interrupts }))?;
    reply.number = number;
    command.note(format_args!("cq={number}"));
    if let Some(channel) = channel.filter(|_| interrupts && !command.cluster.config().passive) {
        command.driver.subscribers.insert(number, Subscriber { channel, user_handle, events: 0 });
    }
    command.context.cq_numbers.insert(user_handle, number);
    if command.is_verbs_object(user_handle) {
        let is_first = !std::mem::replace(&mut command.context.has_announced_cq, true);
        command.announce(news::CQ_CREATED, [user_handle, is_first.into(), interrupts.into()]);
    }
    let handle = command.create(Object::Cq { number, depth, user_handle })?;
    command.call.output(DEPTH_REPLY, depth);
    command.call.output(DRIVER_OUT, reply);
    command.call.output_handle(HANDLE, handle)
}

/// The command behind `ibv_destroy_cq`.
pub fn destroy(command: &mut Command<'_>) -> Result<()> {
    const EVENT_COUNTS: u16 = 1;
    let events = command.destroy("cq")?;
    command.call.output(EVENT_COUNTS, [events, 0]);
    Ok(())
}
