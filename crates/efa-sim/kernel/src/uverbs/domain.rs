// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Protection domains, and the memory regions and address handles in them.

use std::net::Ipv6Addr;
use std::ops::Range;

use efa_sim_model::admin::{RegMr, access};
use efa_sim_model::memory::Window;

use super::abi::{CreateAh, EfaNumberReply, RegisterMr, mask};
use super::call::{CORE_OUT, DRIVER_OUT, require};
use super::command::Command;
use crate::context::Object;
use crate::{Errno, Result, maps};

const REMOTE_ATOMIC: u32 = 1 << 3;
const RELAXED_ORDERING: u32 = 1 << 20;

/// The command behind `ibv_alloc_pd`.
pub fn alloc_pd(command: &mut Command<'_>) -> Result<()> {
    let _response: u64 = command.call.request()?;
    command.refuse_driver_input()?;
    let number = command.admin(|admin| admin.alloc_pd())?;
    let handle = command.create(Object::Pd(number))?;
    command.call.output_padded(CORE_OUT, handle);
    command.call.output(DRIVER_OUT, EfaNumberReply { number, ..EfaNumberReply::default() });
    Ok(())
}

/// The command behind `ibv_create_ah`.
pub fn create_ah(command: &mut Command<'_>) -> Result<()> {
    let request: CreateAh = command.call.request()?;
    command.note(format_args!("pd={} gid={}", request.pd, Ipv6Addr::from(request.gid)));
    require(request.port == 1, Errno::INVAL)?;
    let pd = command.context.pd(request.pd.into())?;
    command.refuse_driver_input()?;
    // The core passes the route on only if it is global. Otherwise the device gets an empty address.
    let is_global = request.is_global != 0;
    require(!is_global || request.source_gid_index == 0, Errno::INVAL)?;
    let number = command.admin(|admin| admin.create_ah(pd, if is_global { request.gid } else { [0; 16] }))?;
    command.note(format_args!("ah={number}"));
    let handle = command.create(Object::Ah { number, pd })?;
    command.call.output_padded(CORE_OUT, handle);
    if command.profile().ah_udata {
        command.call.output(DRIVER_OUT, EfaNumberReply { number, ..EfaNumberReply::default() });
    }
    Ok(())
}

/// Checks a registration as the core and the driver do, and makes it. Returns its handle and key.
/// `pin` gives the memory, and the size of its pages.
fn register_window(
    command: &mut Command<'_>,
    request: &RegisterMr,
    pin: impl FnOnce(&mut Command<'_>, bool) -> Result<(Window, u64)>,
) -> Result<(u32, u32)> {
    const KNOWN: u32 = 0x3ff;
    const OPTIONAL: u32 = 0x3ff << 20;
    let RegisterMr { start, length, iova, pd, .. } = *request;
    let (page_size, rights) = (command.context.arena.page_size, request.access & !OPTIONAL);
    command.note(format_args!("pd={pd} start={start:#x} length={length} iova={iova:#x} access={rights:#x}"));
    let writable = rights & access::LOCAL_WRITE != 0;
    require((start ^ iova) % page_size == 0, Errno::INVAL)?;
    require(rights & !KNOWN == 0 && (writable || rights & (access::REMOTE_WRITE | REMOTE_ATOMIC) == 0), Errno::INVAL)?;
    let pd = command.context.pd(pd.into())?;
    let profile = command.profile();
    require(rights & !mask([true, profile.rdma_write, profile.rdma_read]) == 0, Errno::OPNOTSUPP)?;
    let (window, page_size) = pin(command, writable)?;
    let pages = (start % page_size + window.length()).div_ceil(page_size);
    let key = command.admin(|admin| admin.reg_mr(RegMr { pd, window, iova, access: rights, pages }))?;
    command.note(format_args!("key={key:#x}"));
    Ok((command.create(Object::Mr { key, pd, length })?, key))
}

/// The size of the pages by which a range counts against the device's budget. Finding huge ones is
/// slow, so it is left undone for a range that takes under a thousandth of the budget anyway.
fn page_size_of(command: &Command<'_>, addresses: Range<u64>) -> u64 {
    let (small, budget) = (command.context.arena.page_size, command.profile().page_budget);
    let matters = budget != 0 && (addresses.end - addresses.start) / small > budget / 1000;
    let smaps = matters.then(|| maps::read_file(command.call.process.proc_path("smaps")).ok()).flatten();
    smaps.and_then(|smaps| maps::huge_page_size(&smaps, &addresses)).unwrap_or(small)
}

/// The command behind `ibv_reg_mr`.
pub fn register(command: &mut Command<'_>) -> Result<()> {
    let request: RegisterMr = command.call.request()?;
    command.refuse_driver_input()?;
    let RegisterMr { start, length, .. } = request;
    let (handle, key) = register_window(command, &request, |command, writable| {
        Ok((command.pin(start, length, writable)?, page_size_of(command, start..start + length)))
    })?;
    command.call.output_padded(CORE_OUT, [handle, key, key]);
    Ok(())
}

/// The command behind `ibv_reg_dmabuf_mr`.
pub fn register_dmabuf(command: &mut Command<'_>) -> Result<()> {
    let [new_handle, pd, offset, length, iova, descriptor, rights, lkey, rkey] = [0, 1, 2, 3, 4, 5, 6, 7, 8];
    require(command.profile().dmabuf, Errno::OPNOTSUPP)?;
    let call = &command.call;
    let pd = call.object(pd)?;
    command.context.pd(pd)?;
    let known = access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ | REMOTE_ATOMIC | RELAXED_ORDERING;
    let request = RegisterMr {
        response: 0,
        start: call.input(offset)?,
        length: call.input(length)?,
        iova: call.input(iova)?,
        pd: pd as u32,
        access: call.flags(rights, known)?,
    };
    let descriptor = call.input(descriptor)?;
    let (handle, key) = register_window(command, &request, |command, _| {
        Ok((command.call.process.dmabuf(descriptor, request.start, request.length)?, command.context.arena.page_size))
    })?;
    command.call.output(lkey, key);
    command.call.output(rkey, key);
    command.call.output_handle(new_handle, handle)
}

/// The command behind `efadv_query_mr`.
pub fn query_mr(command: &mut Command<'_>) -> Result<()> {
    let [handle, validity, recv, rdma_read, rdma_recv] = [0x1000, 0x1001, 0x1002, 0x1003, 0x1004];
    let Object::Mr { key, .. } = *command.context.object(command.call.object(handle)?)? else {
        return Err(Errno::INVAL);
    };
    // The real driver keeps these from the registration, so this is no admin command.
    let ids = command.cluster.admin(command.context.nic).query_mr(key).map_err(|_| Errno::IO)?;
    let ids = [(recv, ids.recv), (rdma_read, ids.rdma_read), (rdma_recv, ids.rdma_recv)];
    command.call.output(validity, mask(ids.map(|(_, id)| id.is_some())) as u16);
    // An id that is not valid is not zero either, so that a provider which uses it shows.
    ids.into_iter().for_each(|(attribute, id)| command.call.output(attribute, id.unwrap_or(attribute - validity)));
    Ok(())
}
