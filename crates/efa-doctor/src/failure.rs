// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The ways in which work on a device fails. A failure says what happened; `judge` adds the cause and the fix.

use std::time::Duration;
use std::{fmt, io};

use efa_abi::status;
use serde::{Deserialize, Serialize};

/// The result of work on a device.
pub type Result<T> = std::result::Result<T, Failure>;

/// What went wrong. It is serialised to pass it from the process that met it to the one that reports it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Failure {
    /// libibverbs did not load, for the reason that the dynamic linker gave.
    Libibverbs(String),
    /// libefa did not load, or lacks a function.
    Libefa(String),
    /// A verb returned an error.
    Call { verb: String, errno: i32 },
    /// A request completed with one of the device's error statuses.
    Status { what: String, status: u32 },
    /// A request did not complete in time.
    NoCompletion { what: String, waited: Duration },
    /// A completion had a wrong field, which the text describes.
    WrongCompletion(String),
    /// A transfer succeeded, but left a wrong byte at `offset`.
    Data { length: usize, offset: usize },
    /// An armed CQ raised no event in time.
    NoEvent { waited: Duration },
    /// A completion counter did not reach the right value in time.
    Counter { what: String, value: u64, expected: u64 },
    /// The process that did the work died, in the way that `ending` describes.
    Crash { activity: String, ending: String },
    /// The process that did the work had to be killed.
    Hang { activity: String, waited: Duration },
}

impl Failure {
    /// The failure of a verb.
    pub fn call(verb: &str, errno: i32) -> Self {
        Self::Call { verb: verb.to_owned(), errno }
    }

    /// Whether the device was removed or reset, or its firmware has stopped, which first shows as ETIME.
    pub fn is_device_gone(&self) -> bool {
        matches!(self, Self::Call { errno: libc::EIO | libc::ENODEV | libc::ENXIO | libc::ETIME, .. })
    }
}

impl From<efa_rs::Error> for Failure {
    fn from(error: efa_rs::Error) -> Self {
        use efa_rs::Error::*;
        match error {
            Libibverbs(why) => Self::Libibverbs(why),
            Libefa(why) => Self::Libefa(why),
            NoDevice(_) => Self::call("ibv_open_device", libc::ENODEV),
            Call { verb, errno } => Self::call(verb, errno),
            UnknownCompletion(_) => Self::WrongCompletion(error.to_string()),
            Unsupported(why) => Self::call(&format!("a step that was refused ({why})"), libc::EOPNOTSUPP),
            other => Self::call(&format!("a step that was refused ({other})"), libc::EINVAL),
        }
    }
}

impl From<efa_rs::Refused> for Failure {
    fn from(refused: efa_rs::Refused) -> Self {
        refused.error.into()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Libibverbs(error) => write!(f, "libibverbs.so.1 does not load: {error}"),
            Self::Libefa(error) => write!(f, "libefa.so.1 is unusable: {error}"),
            Self::Call { verb, errno } => write!(f, "{verb} failed: {}", io::Error::from_raw_os_error(*errno)),
            Self::Status { what, status } => {
                write!(f, "{what} failed with status {status}")?;
                let known = u8::try_from(*status).ok().and_then(status::describe);
                known.map_or(Ok(()), |(name, cause)| write!(f, " ({name}): {cause}"))
            }
            Self::NoCompletion { what, waited } => write!(f, "{what} did not complete within {waited:?}"),
            Self::WrongCompletion(text) => f.write_str(text),
            Self::Data { length, offset } => {
                write!(f, "a transfer of {length} bytes succeeded, but byte {offset} is wrong")
            }
            Self::NoEvent { waited } => {
                write!(f, "an armed CQ got a completion, but raised no event within {waited:?}")
            }
            Self::Counter { what, value, expected } => write!(f, "{what} is {value}, not {expected}"),
            Self::Crash { activity, ending } => write!(f, "{activity} {ending}"),
            Self::Hang { activity, waited } => write!(f, "{activity} hung, and was ended after {waited:?}"),
        }
    }
}

/// A failure, with what libibverbs and the provider printed or logged meanwhile.
#[derive(Clone)]
pub struct Incident {
    pub failure: Failure,
    pub log: Vec<String>,
}
