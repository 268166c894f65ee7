// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the preloaded library and the machine say to each other: one request and one reply per
//! connection.

use std::os::fd::OwnedFd;

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::Errno;

/// Names the run's private folder, which holds the socket and the stand-ins for `/sys` and `/dev`.
pub const FOLDER_VARIABLE: &str = "EFA_SIM_FOLDER";
/// Names the provider that `--provider` forces.
pub const PROVIDER_VARIABLE: &str = "EFA_SIM_PROVIDER";
/// Holds the number of devices when each process is to run a kernel of its own.
pub const IN_PROCESS_VARIABLE: &str = "EFA_SIM_IN_PROCESS";
pub const SOCKET_FILE: &str = "socket";
pub const PROFILE_FILE: &str = "profile.toml";
pub const MAX_REPLY: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u64)]
pub enum Call {
    /// Sent before each open. Arguments: the address of a word that holds its own address.
    Introduce,
    /// Arguments: the device's index, the page size.
    Open,
    /// Arguments: the header's address, the descriptor's number.
    Ioctl,
    /// Arguments: the offset, the length.
    Mmap,
    /// The process closed a descriptor of the device.
    Closed,
    /// `ibv_req_notify_cq` has just succeeded. Arguments: the CQ's user handle.
    Armed,
    /// Asks what RDMA netlink would list. The value is a mask of devices.
    ListDevices,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    pub call: Call,
    /// The inode number of the open device, where the call has one.
    pub context: u64,
    pub arguments: [u64; 2],
}

/// The fixed start of a reply. Echo records follow it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Outcome {
    pub errno: i32,
    /// The size of the integer at `descriptor_address`.
    pub descriptor_width: u32,
    /// Where the program expects the number of the descriptor that comes with the reply.
    pub descriptor_address: u64,
    /// After an ioctl that made a CQ with a channel, the address of its `ibv_context`.
    pub value: u64,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub outcome: Outcome,
    /// What the kernel wrote into the program. The library writes it again, for valgrind to see.
    pub echoes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

impl Reply {
    pub fn with_value(value: u64) -> Self {
        Self { outcome: Outcome { value, ..Outcome::default() }, ..Self::default() }
    }

    pub(crate) fn echo(&mut self, address: u64, bytes: &[u8]) {
        let record = [address, bytes.len() as u64];
        if size_of::<Outcome>() + self.echoes.len() + size_of_val(&record) + bytes.len() <= MAX_REPLY {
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
