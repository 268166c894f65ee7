//! Protection domains, and the memory regions and address handles in them.

use std::net::Ipv6Addr;
use std::rc::Rc;

use super::abi::{CreateAh, EfaNumberReply, RegisterMr, mask};
use super::call::DRIVER_OUT;
use super::commands::{CORE_IN, CORE_OUT};
use super::{Command, Object, require};
use crate::device::{MemoryRegion, Pd, access};
use crate::memory::Window;
use crate::{Errno, Result};

pub fn alloc_pd(command: &mut Command<'_>) -> Result<()> {
    command.refuse_driver_input()?;
    let pd = Pd::new(command.device.pd_numbers.take()?);
    let number = pd.ticket.number() as u16;
    let handle = command.create(Object::Pd(Rc::new(pd)))?;
    command.call.output_padded(CORE_OUT, handle);
    command.call.output(DRIVER_OUT, EfaNumberReply { number, ..EfaNumberReply::default() });
    Ok(())
}

pub fn create_ah(command: &mut Command<'_>) -> Result<()> {
    let request: CreateAh = command.call.input(CORE_IN)?;
    command.note(format_args!("pd={} gid={}", request.pd, Ipv6Addr::from(request.gid)));
    require(request.port == 1, Errno::INVAL)?;
    let pd = command.context.pd(request.pd.into()).map_err(|_| Errno::INVAL)?;
    command.refuse_driver_input()?;
    // The core copies the route only if it is global, and the device refuses an empty address.
    require(request.is_global != 0 && request.source_gid_index == 0 && request.gid != [0; 16], Errno::INVAL)?;
    let ah = command.device.create_ah(pd, request.gid)?;
    let number = ah.route.number();
    command.note(format_args!("ah={number}"));
    let handle = command.create(Object::Ah { _number: ah })?;
    command.call.output_padded(CORE_OUT, handle);
    if command.profile.ah_udata {
        command.call.output(DRIVER_OUT, EfaNumberReply { number, ..EfaNumberReply::default() });
    }
    Ok(())
}

/// Checks a registration as the core and the driver do, and makes it. Returns its handle and key.
fn register_window(
    command: &mut Command<'_>,
    request: &RegisterMr,
    pin: impl FnOnce(&Command<'_>, bool) -> Result<Window>,
) -> Result<(u32, u32)> {
    const REMOTE_ATOMIC: u32 = 1 << 3;
    const KNOWN: u32 = 0x3ff;
    const OPTIONAL: u32 = 0x3ff << 20;
    let RegisterMr { start, length, iova, pd, .. } = *request;
    let (profile, rights) = (command.profile, request.access & !OPTIONAL);
    command.note(format_args!("pd={pd} start={start:#x} length={length} iova={iova:#x} access={rights:#x}"));
    let writable = rights & access::LOCAL_WRITE != 0;
    require((start ^ iova) % command.context.arena.page_size == 0, Errno::INVAL)?;
    require(rights & !KNOWN == 0 && (writable || rights & (access::REMOTE_WRITE | REMOTE_ATOMIC) == 0), Errno::INVAL)?;
    let pd = command.context.pd(pd.into()).map_err(|_| Errno::INVAL)?;
    require(rights & !mask([true, profile.rdma_write, profile.rdma_read]) == 0, Errno::OPNOTSUPP)?;
    let window = pin(command, writable)?;
    require((1..=profile.max_mr_size).contains(&length) && iova.checked_add(length - 1).is_some(), Errno::INVAL)?;
    let mr = command.device.register(pd, MemoryRegion { window, iova, access: rights })?;
    let key = mr.key;
    command.note(format_args!("key={key:#x}"));
    Ok((command.create(Object::Mr { _key: mr })?, key))
}

pub fn register(command: &mut Command<'_>) -> Result<()> {
    let request: RegisterMr = command.call.input(CORE_IN)?;
    command.refuse_driver_input()?;
    let (handle, key) = register_window(command, &request, |command, writable| {
        Window::pin(&command.call.process, request.start, request.length, writable)
    })?;
    command.call.output_padded(CORE_OUT, [handle, key, key]);
    Ok(())
}

pub fn register_dmabuf(command: &mut Command<'_>) -> Result<()> {
    let [new_handle, pd, offset, length, iova, descriptor, access, lkey, rkey] = [0, 1, 2, 3, 4, 5, 6, 7, 8];
    require(command.profile.dmabuf, Errno::OPNOTSUPP)?;
    let call = &command.call;
    let pd = call.object(pd)?;
    command.context.pd(pd)?;
    let request = RegisterMr {
        response: 0,
        start: call.input(offset)?,
        length: call.input(length)?,
        iova: call.input(iova)?,
        pd: pd as u32,
        access: call.input(access)?,
    };
    let descriptor = call.input(descriptor)?;
    let (handle, key) = register_window(command, &request, |command, _| {
        Window::dmabuf(&command.call.process, descriptor, request.start, request.length)
    })?;
    command.call.output(lkey, key);
    command.call.output(rkey, key);
    command.call.output_handle(new_handle, handle)
}

/// The interconnect ids are made up, and differ so that a mix-up shows.
pub fn query_mr(command: &mut Command<'_>) -> Result<()> {
    let [handle, validity, recv, rdma_read, rdma_recv] = [0x1000, 0x1001, 0x1002, 0x1003, 0x1004];
    require(command.context.object(command.call.object(handle)?)?.kind() == "mr", Errno::INVAL)?;
    let profile = command.profile;
    command.call.output(validity, mask([true, profile.rdma_read, profile.rdma_read || profile.rdma_write]) as u16);
    command.call.output(recv, 1_u16);
    command.call.output(rdma_read, 2_u16);
    command.call.output(rdma_recv, 3_u16);
    Ok(())
}
