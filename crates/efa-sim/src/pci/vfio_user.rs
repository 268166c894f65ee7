// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The server's side of the vfio-user protocol, as QEMU's `docs/interop/vfio-user.rst` specifies it.
//!
//! The `vfio_user` crate's server blocks a thread for as long as its client stays. Here one thread
//! serves every socket and the model's timers, one message at a time.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use efa_sim_model::Cluster;
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::commands::packed;
use super::function::Function;
use super::mapping::Mapping;

const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const GET_DEVICE_INFO: u16 = 4;
const GET_REGION_INFO: u16 = 5;
const GET_IRQ_INFO: u16 = 7;
const SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const RESET: u16 = 13;

const IS_REPLY: u32 = 1;
const WANTS_NO_REPLY: u32 = 1 << 4;
const IS_ERROR: u32 = 1 << 5;

/// A PCI device in VFIO has six BARs, a ROM, its configuration space and a VGA region.
const REGIONS: u32 = 9;
/// It has five kinds of interrupt, of which this one has only MSI-X.
const INTERRUPT_KINDS: u32 = 5;
const MSIX: u32 = 2;

const MAX_FILES: usize = 16;
/// The protocol's default for the data of one message.
const MAX_DATA: usize = 1 << 20;

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    id: u16,
    command: u16,
    /// Of the whole message.
    size: u32,
    flags: u32,
    errno: u32,
}

/// What follows a reply's header, and a file to send with it.
type Reply<'a> = (Vec<u8>, Option<BorrowedFd<'a>>);

/// Answers one message. Returns `false` once the client has hung up.
pub fn serve_one(stream: &UnixStream, function: &mut Function, cluster: &mut Cluster) -> io::Result<bool> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    // A client that is killed may leave a reply unread.
    exchange(stream, function, cluster)
        .or_else(|error| if matches!(error.kind(), BrokenPipe | ConnectionReset) { Ok(false) } else { Err(error) })
}

fn exchange(mut stream: &UnixStream, function: &mut Function, cluster: &mut Cluster) -> io::Result<bool> {
    let mut header = Header::new_zeroed();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(header.as_mut_bytes())];
    let received = retry_on_intr(|| net::recvmsg(stream, parts, &mut control, RecvFlags::CMSG_CLOEXEC))?.bytes;
    if received == 0 {
        return Ok(false);
    }
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    stream.read_exact(&mut header.as_mut_bytes()[received..])?;
    let length = (header.size as usize).checked_sub(size_of::<Header>()).filter(|&length| length <= 2 * MAX_DATA);
    let mut body = vec![0; length.ok_or_else(|| io::Error::other("the client does not speak vfio-user"))?];
    stream.read_exact(&mut body)?;

    let reply = answer(function, cluster, header.command, &body, files);
    if header.flags & WANTS_NO_REPLY == 0 {
        send(stream, header, reply)?;
    }
    Ok(true)
}

fn send(mut stream: &UnixStream, request: Header, reply: Result<Reply<'_>>) -> io::Result<()> {
    let (flags, errno) = reply.as_ref().map_or_else(|errno| (IS_ERROR, errno.raw_os_error() as u32), |_| (0, 0));
    let (body, file) = reply.unwrap_or_default();
    let header = Header { size: (size_of::<Header>() + body.len()) as u32, flags: IS_REPLY | flags, errno, ..request };
    let bytes = [header.as_bytes(), &body].concat();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let sent = retry_on_intr(|| net::sendmsg(stream, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))?;
    stream.write_all(&bytes[sent..])
}

/// Takes a field off the front of a message's body.
fn take<T: FromBytes>(body: &mut &[u8]) -> Result<T> {
    let (value, rest) = T::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
    *body = rest;
    Ok(value)
}

fn answer<'a>(
    function: &'a mut Function,
    cluster: &mut Cluster,
    command: u16,
    whole_body: &[u8],
    mut files: Vec<OwnedFd>,
) -> Result<Reply<'a>> {
    let body = &mut &*whole_body;
    let reply = match command {
        VERSION => {
            let [major, _minor]: [u16; 2] = take(body)?;
            if major != 0 {
                return Err(Errno::NOTSUP);
            }
            let capabilities = format!("{{\"capabilities\":{{\"max_msg_fds\":{MAX_FILES}}}}}\0");
            [&[0; 4], capabilities.as_bytes()].concat()
        }
        DMA_MAP => {
            const WRITABLE: u32 = 1 << 1;
            let ([_size, flags], [offset, address, length]): ([u32; 2], [u64; 3]) = (take(body)?, take(body)?);
            let mapping = files.pop().map(|file| Mapping::new(file, offset, length, flags & WRITABLE != 0));
            function.memory().map(address, length, mapping.transpose()?)?;
            Vec::new()
        }
        DMA_UNMAP => {
            const ALL: u32 = 1 << 1;
            let ([_size, flags], [address, length]): ([u32; 2], [u64; 2]) = (take(body)?, take(body)?);
            function.memory().unmap(address, if flags & ALL != 0 { u64::MAX } else { length });
            whole_body.to_vec()
        }
        GET_DEVICE_INFO => {
            const RESETTABLE_AND_PCI: u32 = 0b11;
            packed![16_u32, RESETTABLE_AND_PCI, REGIONS, INTERRUPT_KINDS]
        }
        GET_REGION_INFO => {
            let [_size, _flags, region]: [u32; 3] = take(body)?;
            return region_info(function, region);
        }
        GET_IRQ_INFO => {
            const USES_EVENT_FILES: u32 = 1;
            let [_size, _flags, kind]: [u32; 3] = take(body)?;
            let count = if kind == MSIX { function.interrupts.0.len() as u32 } else { 0 };
            packed![16_u32, USES_EVENT_FILES, kind, count]
        }
        SET_IRQS => set_interrupts(function, take(body)?, files).map(|()| Vec::new())?,
        REGION_READ | REGION_WRITE => {
            let (offset, [region, count]): (u64, [u32; 2]) = (take(body)?, take(body)?);
            let mut reply = packed![offset, region, count];
            let (start, count) = (reply.len(), count as usize);
            if command == REGION_WRITE {
                function.write(cluster, region, offset, body.get(..count).ok_or(Errno::INVAL)?)?;
            } else if count <= MAX_DATA {
                reply.resize(start + count, 0);
                function.read(region, offset, &mut reply[start..])?;
            } else {
                return Err(Errno::INVAL);
            }
            reply
        }
        RESET => {
            function.reset(cluster);
            Vec::new()
        }
        _ => return Err(Errno::NOTSUP),
    };
    Ok((reply, None))
}

fn region_info(function: &Function, region: u32) -> Result<Reply<'_>> {
    const READ_AND_WRITE: u32 = 0b11;
    const MAPPABLE: u32 = 1 << 2;
    if region >= REGIONS {
        return Err(Errno::INVAL);
    }
    let (size, file) = (function.region_size(region), function.region_file(region));
    let flags = (u32::from(size != 0) * READ_AND_WRITE) | (u32::from(file.is_some()) * MAPPABLE);
    let (capabilities_offset, file_offset) = (0_u32, 0_u64);
    Ok((packed![32_u32, flags, region, capabilities_offset, size, file_offset], file))
}

/// Gives vectors their event files. With no files it takes them away, and with no count it takes all away.
fn set_interrupts(function: &mut Function, request: [u32; 5], files: Vec<OwnedFd>) -> Result<()> {
    const NO_DATA: u32 = 1 << 0;
    const EVENT_FILES: u32 = 1 << 2;
    const TRIGGER: u32 = 1 << 5;
    let [_size, flags, kind, start, count] = request.map(|field| field as usize);
    let vectors = if kind as u32 == MSIX { &mut function.interrupts.0[..] } else { &mut [] };
    let chosen = match flags as u32 ^ TRIGGER {
        NO_DATA if count == 0 => vectors,
        EVENT_FILES => vectors.get_mut(start..start + count).ok_or(Errno::INVAL)?,
        _ => return Err(Errno::INVAL),
    };
    let mut files = files.into_iter();
    chosen.fill_with(|| files.next());
    Ok(())
}
