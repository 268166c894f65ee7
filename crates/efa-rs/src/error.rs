// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What can go wrong, and why.

use std::ffi::c_int;
use std::time::Duration;
use std::{fmt, io};

use efa_abi::status;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Its `Debug` form is its message too, so that `unwrap` and `main` say why.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs did not load, for the reason that the dynamic linker gave.
    Libibverbs(String),
    /// libefa did not load, or lacks a function.
    Libefa(String),
    /// There is no EFA device, or none with this name.
    NoDevice(Option<String>),
    /// A verb or a system call failed.
    Call {
        /// Its name.
        verb: &'static str,
        /// Its error.
        errno: i32,
    },
    /// A number is too large.
    AboveLimit {
        /// What it measures.
        what: &'static str,
        /// The number.
        value: u64,
        /// The most that is allowed.
        limit: u64,
    },
    /// The device, a library or the endpoint's options do not allow this.
    Unsupported(&'static str),
    /// An argument is wrong.
    Invalid(&'static str),
    /// The queue has its depth of requests in flight. Poll, and try again.
    Full,
    /// A request completed with an error.
    Failed(Status),
    /// A counter has counted this many more failed requests.
    CountedFailures(u64),
    /// The device or the provider reported a completion with this id, which is not in flight. It has been dropped.
    UnknownCompletion(u64),
    /// Nothing came in this time.
    TimedOut(Duration),
}

/// The device's reason for a failed request, which the verbs call `vendor_err`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    /// The peer's region does not allow the access.
    pub const BAD_REMOTE_ADDRESS: Self = Self(7);
    /// The peer's endpoint no longer exists.
    pub const BAD_DESTINATION: Self = Self(9);
    /// The peer's receive was shorter than the message.
    pub const RECEIVE_TOO_SHORT: Self = Self(11);
    /// The peer has stopped answering.
    pub const UNRESPONSIVE: Self = Self(13);
    /// The target of RDMA has made no [`Peer`](crate::Peer) for this device.
    pub const UNKNOWN_PEER: Self = Self(14);
    /// The peer has never answered.
    pub const UNREACHABLE: Self = Self(15);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {}", self.0)?;
        status::describe(self.0).map_or(Ok(()), |(name, cause)| write!(f, " ({name}): {cause}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Libibverbs(why) => write!(f, "libibverbs.so.1 does not load: {why}"),
            Self::Libefa(why) => write!(f, "libefa.so.1 is unusable: {why}"),
            Self::NoDevice(None) => f.write_str("libibverbs finds no EFA device: efa-doctor can say why"),
            Self::NoDevice(Some(name)) => write!(f, "libibverbs finds no device named {name:?}"),
            Self::Call { verb, errno } => {
                write!(f, "{verb} failed: {}", io::Error::from_raw_os_error(*errno))?;
                usual_cause(verb, *errno).map_or(Ok(()), |cause| write!(f, ": {cause}"))
            }
            Self::AboveLimit { what, value, limit } => write!(f, "{what} is {value}, above the limit of {limit}"),
            Self::Unsupported(why) | Self::Invalid(why) => f.write_str(why),
            Self::Full => f.write_str("the queue is full: poll the endpoint first"),
            Self::Failed(status) => write!(f, "a request failed with {status}"),
            Self::CountedFailures(count) => write!(f, "{count} counted requests failed: their completions say why"),
            Self::UnknownCompletion(id) => write!(f, "a completion has the id {id:#x}, which is not in flight"),
            Self::TimedOut(waited) => write!(f, "nothing came within {waited:?}"),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<efa_core::Error> for Error {
    fn from(error: efa_core::Error) -> Self {
        match error {
            efa_core::Error::OutOfMemory => Self::Call { verb: "malloc", errno: libc::ENOMEM },
            efa_core::Error::BadMemory(why) => Self::Unsupported(why),
        }
    }
}

fn usual_cause(verb: &str, errno: i32) -> Option<&'static str> {
    Some(match (verb, errno) {
        ("mmap" | "madvise" | "malloc" | "poll", _) => return None,
        ("ibv_get_device_list", _) => "the kernel has no RDMA devices; efa-doctor can say why",
        ("ibv_reg_mr", libc::ENOMEM) => "the limit on locked memory (ulimit -l), or the device's own, has been reached",
        ("ibv_create_ah", libc::EINVAL) => "the address is unknown, or is in another Availability Zone",
        ("ibv_open_device", libc::ENOENT | libc::EACCES | libc::EPERM) => "its node in /dev/infiniband does not open",
        (_, libc::ENOMEM) => "the device has no room for another such object, or memory has run out",
        (_, libc::EOPNOTSUPP) => "the device, its driver or this release of rdma-core lacks it",
        (_, libc::ETIME | libc::ENODEV | libc::EIO) => "the device has stopped answering, or was removed",
        _ => return None,
    })
}

/// Describes the failure of a call that has set errno.
pub(crate) fn from_errno(verb: &'static str) -> Error {
    Error::Call { verb, errno: io::Error::last_os_error().raw_os_error().unwrap_or_default() }
}

/// Checks the result of a verb that returns 0, an errno, or -1 with errno set.
pub(crate) fn check(verb: &'static str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(Error::Call { verb, errno: code }),
        _ => Err(from_errno(verb)),
    }
}

/// Checks that this libibverbs or provider has an optional function.
pub(crate) fn offered<F>(verb: &'static str, function: Option<F>) -> Result<F> {
    function.ok_or(Error::Call { verb, errno: libc::EOPNOTSUPP })
}

pub(crate) fn at_most(what: &'static str, value: u64, limit: impl Into<u64>) -> Result<()> {
    let limit = limit.into();
    if value <= limit { Ok(()) } else { Err(Error::AboveLimit { what, value, limit }) }
}
