// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! RDMA netlink, which is how libibverbs lists devices and learns that `fork` is safe.
//!
//! The program gets a real netlink socket of the protocol that is left to user space. What it sends
//! to the kernel is answered by a message to the socket itself, so receiving needs no help.

use std::ffi::{c_int, c_void};

use efa_sim_kernel::Errno;
use efa_sim_kernel::identity::{CHAR_MAJOR, DRIVER_ABI, DRIVER_ID, DeviceIndex, NODE_TYPE};
use efa_sim_kernel::protocol::Call;
use efa_sim_model::fabric::{Fabric, Host, MAX_DEVICES, NicId};
use libc::{sockaddr, sockaddr_nl, socklen_t};
use zerocopy::{FromBytes, IntoBytes};

use crate::client::{self, ask};
use crate::real::{fail, next};

const NLDEV: u16 = 5 << 10;
const GET_DEVICES: u16 = NLDEV | 1;
const GET_SYSTEM: u16 = NLDEV | 6;
const GET_CHARDEV: u16 = NLDEV | 15;
const HEADER_SIZE: usize = 16;

const INDEX: u16 = 1;
const NAME: u16 = 2;
const PORTS: u16 = 3;
const GUID: u16 = 6;
const TYPE: u16 = 14;
const CHARDEV_TYPE: u16 = 69;
const CHARDEV_NAME: u16 = 70;
const CHARDEV_ABI: u16 = 71;
const CHARDEV: u16 = 72;
const DRIVER: u16 = 73;
const COPY_ON_FORK: u16 = 93;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn socket(family: c_int, kind: c_int, mut protocol: c_int) -> c_int {
    if (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) && client::settings().folder.is_some() {
        if ask(Call::ListDevices, 0, [0; 2]).is_err() {
            return fail(Errno::PROTONOSUPPORT, -1);
        }
        protocol = libc::NETLINK_USERSOCK;
    }
    // SAFETY: the arguments go to the function that the caller meant them for.
    unsafe { next!(socket: fn(c_int, c_int, c_int) -> c_int)(family, kind, protocol) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sendmsg(socket: c_int, message: *const libc::msghdr, flags: c_int) -> isize {
    // SAFETY: the arguments go to the function that the caller meant them for. If that found
    // nobody to deliver to, it has shown the message to be readable.
    unsafe {
        let result = next!(sendmsg: fn(c_int, *const libc::msghdr, c_int) -> isize)(socket, message, flags);
        if was_for_the_kernel(socket, result) && (*message).msg_iovlen == 1 {
            let part = *(*message).msg_iov;
            return answer(socket, std::slice::from_raw_parts(part.iov_base.cast(), part.iov_len));
        }
        result
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sendto(
    socket: c_int,
    bytes: *const c_void,
    length: usize,
    flags: c_int,
    to: *const sockaddr,
    size: socklen_t,
) -> isize {
    // SAFETY: as for `sendmsg`.
    unsafe {
        let real = next!(sendto: fn(c_int, *const c_void, usize, c_int, *const sockaddr, socklen_t) -> isize);
        let result = real(socket, bytes, length, flags, to, size);
        if was_for_the_kernel(socket, result) && length != 0 {
            return answer(socket, std::slice::from_raw_parts(bytes.cast(), length));
        }
        result
    }
}

/// The kernel does not listen on our protocol, so a request to it is refused.
fn was_for_the_kernel(socket: c_int, result: isize) -> bool {
    let option = |name| {
        let (mut value, mut size): (c_int, socklen_t) = (-1, 4);
        // SAFETY: the value has the size given.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut size) };
        value
    };
    result < 0
        && std::io::Error::last_os_error().raw_os_error() == Some(libc::ECONNREFUSED)
        && (option(libc::SO_DOMAIN), option(libc::SO_PROTOCOL)) == (libc::AF_NETLINK, libc::NETLINK_USERSOCK)
}

fn answer(socket: c_int, request: &[u8]) -> isize {
    let Ok(([_, kind_and_flags, sequence, _], attributes)) = <[u32; 4]>::read_from_prefix(request) else {
        return -1;
    };
    let kind = kind_and_flags as u16;
    if kind >> 10 != NLDEV >> 10 {
        return -1;
    }
    // SAFETY: all zeros are a valid address, and the size given is its own.
    let (address, size) = unsafe {
        let (mut address, mut size) = (std::mem::zeroed::<sockaddr_nl>(), size_of::<sockaddr_nl>() as socklen_t);
        libc::getsockname(socket, (&raw mut address).cast(), &mut size);
        (address, size)
    };
    for (kind, flags, payload) in replies(kind, attributes, &request[..HEADER_SIZE]) {
        let header =
            [(HEADER_SIZE + payload.len()) as u32, u32::from(kind) | ((flags as u32) << 16), sequence, address.nl_pid];
        let message = [header.as_bytes(), &payload].concat();
        // SAFETY: the message and the address have the sizes given.
        unsafe { libc::sendto(socket, message.as_ptr().cast(), message.len(), 0, (&raw const address).cast(), size) };
    }
    request.len() as isize
}

/// Each reply's type, flags and payload.
fn replies(kind: u16, attributes: &[u8], header: &[u8]) -> Vec<(u16, c_int, Vec<u8>)> {
    let present = ask(Call::ListDevices, 0, [0; 2]).map_or(0, |answer| answer.outcome.value);
    let mut devices = (0..MAX_DEVICES).filter(|index| present & (1 << index) != 0).map(DeviceIndex);
    let error = |errno: c_int| vec![(libc::NLMSG_ERROR as u16, 0, [(-errno).as_bytes(), header].concat())];
    match kind {
        GET_DEVICES => {
            let done = (libc::NLMSG_DONE as u16, libc::NLM_F_MULTI, vec![0; 4]);
            devices.map(|id| (kind, libc::NLM_F_MULTI, describe_device(id))).chain([done]).collect()
        }
        GET_SYSTEM => vec![(kind, 0, encode(&[(COPY_ON_FORK, &[1])]))],
        GET_CHARDEV if find(attributes, CHARDEV_TYPE) == Some(b"uverbs\0") => {
            match devices.find(|id| find(attributes, INDEX) == Some((id.0 as u32).as_bytes())) {
                Some(id) => vec![(kind, 0, describe_node(id))],
                None => error(libc::EINVAL),
            }
        }
        _ => error(libc::EOPNOTSUPP),
    }
}

fn describe_device(id: DeviceIndex) -> Vec<u8> {
    encode(&[
        (INDEX, (id.0 as u32).as_bytes()),
        (NAME, (id.name() + "\0").as_bytes()),
        (PORTS, 1_u32.as_bytes()),
        (GUID, u64::from_be_bytes(Fabric::new(vec![Host::default()], MAX_DEVICES, 0).guid(NicId(id.0))).as_bytes()),
        (TYPE, &[NODE_TYPE]),
    ])
}

fn describe_node(id: DeviceIndex) -> Vec<u8> {
    encode(&[
        (CHARDEV, u64::from((CHAR_MAJOR << 8) | id.char_minor()).as_bytes()),
        (CHARDEV_ABI, u64::from(DRIVER_ABI).as_bytes()),
        (CHARDEV_NAME, (id.node_name() + "\0").as_bytes()),
        (DRIVER, DRIVER_ID.as_bytes()),
    ])
}

fn encode(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &(kind, value) in attributes {
        bytes.extend_from_slice([4 + value.len() as u16, kind].as_bytes());
        bytes.extend_from_slice(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..length.into())?;
        if kind == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..)?;
    }
}
