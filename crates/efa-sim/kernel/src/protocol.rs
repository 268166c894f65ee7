// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the preloaded library and `efa-sim` say to each other: one request and one reply on each
//! connection to the socket of the program's host.

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, OFlags};
use rustix::net::SocketAddrUnix;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::{Errno, Result, maps};

/// Names the folder of the program's host, which holds the socket and the stand-ins for `/sys` and `/dev`.
pub const FOLDER_VARIABLE: &str = "EFA_SIM_FOLDER";
/// Holds the number of the job, which is the `efa-sim run` that started the program.
pub const JOB_VARIABLE: &str = "EFA_SIM_JOB";
/// Names the provider that `--provider` forces.
pub const PROVIDER_VARIABLE: &str = "EFA_SIM_PROVIDER";
/// Holds the number of devices when each process is to run a kernel of its own.
pub const IN_PROCESS_VARIABLE: &str = "EFA_SIM_IN_PROCESS";
/// The socket's name in a host's folder.
pub const SOCKET_FILE: &str = "socket";
/// The name of the devices' profile in a host's folder.
pub const PROFILE_FILE: &str = "profile.toml";
/// The name, in a host's folder, of the stand-in for a cgroup's list of NUMA nodes. It exists if the nodes are made up.
pub const ALLOWED_NODES_FILE: &str = "cpuset.mems";
/// The longest path of a host's folder to which the library can still add a path in `/sys`.
pub const LONGEST_FOLDER: usize = 768;
/// The largest request, in bytes.
pub const LARGEST_REQUEST: usize = 4096;
/// The largest reply, in bytes. The library receives it on the program's stack, which may be small.
pub const LARGEST_REPLY: usize = 1024;

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u64)]
pub enum Call {
    /// The process is about to open a device, and is new or has loaded libraries since it last did.
    /// The argument is the address of a word that holds its own address. EACCES means that the
    /// word could not be read.
    Introduce,
    /// Opens a device. The arguments are its index and the page size.
    Open,
    /// Runs a command. The arguments are the header's address and the descriptor's number.
    Ioctl,
    /// Says what code has just set up a context. The payload is the return addresses on the stack.
    Callers,
    /// Checks an `mmap`. The arguments are the offset and the length.
    Mmap,
    /// The process has closed a descriptor of the device.
    Closed,
    /// `ibv_req_notify_cq` has just succeeded. The argument is the CQ's user handle.
    Armed,
    /// A post has just succeeded. The arguments are the QP's number, and the address of a word that
    /// changes once the caller has its reply.
    Posted,
    /// A poll is about to return completions that it has yet to count. The argument is the CQ's user handle.
    Polled,
    /// The arguments are a CQ's user handle, and the address of its tally or 0 if it no longer has one.
    Tally,
    /// The pages between the two arguments have been unmapped. `context` is the latest serial number
    /// from [`news::REGISTERED`] before that.
    Unmapped,
    /// As `Unmapped`, but the mapping stays, and only private pages are lost.
    Discarded,
    /// `efadv_query_cq` has just succeeded. The argument is the CQ's user handle.
    DoorbellHandedOut,
    /// The payload is an RDMA netlink request, and the argument its socket's port. The replies come
    /// as a file. With no payload, this only asks whether there is RDMA netlink.
    Netlink,
    /// The process is about to read `hw_counters`.
    ReadCounters,
    /// The process is ending with a libibverbs loaded, and has made no other request.
    Unreached,
}

/// The fixed start of a request. Its payload follows it.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    /// What is asked for.
    pub call: Call,
    /// The number from [`JOB_VARIABLE`].
    pub job: u64,
    /// The inode number of the open device, where the call has one.
    pub context: u64,
    /// As the call describes them.
    pub arguments: [u64; 2],
}

/// The values of [`Outcome::news`]. There is none with `--passive`.
pub mod news {
    /// An `ibv_cq` is being made. The details are its address, whether it is its context's first, and
    /// whether it has a channel.
    pub const CQ_CREATED: u64 = 1;
    /// The `ibv_qp` at the first detail has left RESET, so its provider has finished making it and its CQs.
    pub const QP_STARTED: u64 = 2;
    /// The CQ or QP that was at the first detail is no more.
    pub const OBJECT_GONE: u64 = 3;
    /// Memory has been pinned. The details are its start, its end, and a serial number from 1.
    pub const REGISTERED: u64 = 4;
}

/// The fixed start of a reply. Echo records follow it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Outcome {
    /// Zero, or why the call failed.
    pub errno: i32,
    /// The size of the integer at `descriptor_address`.
    pub descriptor_width: u32,
    /// Where the program expects the number of the descriptor that comes with the reply.
    pub descriptor_address: u64,
    /// What an ioctl has done that the library must follow, from [`news`], or 0.
    pub news: u64,
    /// As the news describes them.
    pub details: [u64; 3],
    /// 1 after the ioctl that set the context up.
    pub set_up: u64,
}

/// The whole answer to a request.
#[derive(Debug, Default)]
pub struct Reply {
    /// Its fixed part.
    pub outcome: Outcome,
    /// What the kernel wrote into the program. The library writes it again, for valgrind to see.
    pub echoes: Vec<u8>,
    /// A file for the program.
    pub descriptor: Option<OwnedFd>,
}

impl Reply {
    /// A reply that carries these bytes as a file.
    pub(crate) fn with_file(bytes: &[u8]) -> Result<Self> {
        let mut file = std::fs::File::from(rustix::fs::memfd_create("efa-sim-reply", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes).map_err(|_| Errno::NOBUFS)?;
        Ok(Self { descriptor: Some(file.into()), ..Self::default() })
    }

    /// Gives the preloaded library one piece of [`news`].
    pub(crate) fn announce(&mut self, news: u64, details: [u64; 3]) {
        (self.outcome.news, self.outcome.details) = (news, details);
    }

    /// Has the preloaded library repeat a write to the program's memory, if the reply has room for it.
    pub(crate) fn echo(&mut self, address: u64, bytes: &[u8]) {
        let record = [address, bytes.len() as u64];
        if size_of::<Outcome>() + self.echoes.len() + size_of_val(&record) + bytes.len() <= LARGEST_REPLY {
            self.echoes.extend_from_slice(record.as_bytes());
            self.echoes.extend_from_slice(bytes);
        }
    }
}

impl From<Errno> for Reply {
    fn from(errno: Errno) -> Self {
        Self { outcome: Outcome { errno: errno.raw_os_error(), ..Outcome::default() }, ..Self::default() }
    }
}

/// Decodes echo records into addresses and bytes.
pub fn echoes(mut records: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let ([address, length], rest) = <[u64; 2]>::read_from_prefix(records).ok()?;
        let (bytes, rest) = rest.split_at_checked(length as usize)?;
        records = rest;
        Some((address, bytes))
    })
}

/// The address of the socket `name` in a folder, made without allocating. An address holds only 107
/// bytes, so a longer path goes through a descriptor of the folder, which must stay open meanwhile.
pub fn socket_address(folder: &CStr, name: &str) -> Result<(SocketAddrUnix, Option<OwnedFd>)> {
    const ROOM: usize = 107;
    let mut path = [0; ROOM];
    let mut rest = &mut path[..];
    let too_long = folder.count_bytes() + 1 + name.len() > ROOM;
    let opened = too_long.then(|| maps::open(folder, OFlags::PATH)).transpose()?;
    let start = match &opened {
        Some(folder) => write!(rest, "/proc/thread-self/fd/{}", folder.as_raw_fd()),
        None => rest.write_all(folder.to_bytes()),
    };
    start.and_then(|()| write!(rest, "/{name}")).map_err(|_| Errno::NAMETOOLONG)?;
    let length = ROOM - rest.len();
    Ok((SocketAddrUnix::new(&path[..length])?, opened))
}
