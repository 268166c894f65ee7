// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Why a call failed: the errno that the caller gets, and the explanation that the log gets.

pub mod names;

use core::ffi::{c_int, c_uint};
use core::fmt;

use libc::{EINVAL, EIO, ENODEV, ENOMEM, EOPNOTSUPP, EPROTO, ETIME};
use log::{Level, log_enabled};

use names::{Bits, Flags, Gid, State};

/// The outcome of anything that can be refused.
pub type Result<T> = core::result::Result<T, Error>;

/// A refusal. It owns nothing, so making one never allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    errno: c_int,
    text: &'static str,
    detail: Detail,
}

/// The values that go with an error's text. `Display` shows how each kind makes a sentence of the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    None,
    Value(i64),
    AboveDeviceLimit { asked: u64, allowed: u64 },
    AboveQpLimit { asked: u64, allowed: u32 },
    UnknownBits(u64),
    NotZero(u64),
    Flags(&'static Flags, u64),
    ShortStruct { given: u32, needed: u32 },
    Full { depth: u32 },
    State(c_uint),
    Transition { from: c_uint, to: c_uint, mask: u32 },
    Range { address: u64, length: u64 },
    Destination([u8; 16]),
    Exhausted { limit: u32 },
    Memlock { limit: u64 },
    Failed,
}

impl Error {
    /// The provider could not allocate memory of its own.
    pub const OUT_OF_MEMORY: Self = Self::new(ENOMEM, "out of memory", Detail::None);

    const fn new(errno: c_int, text: &'static str, detail: Detail) -> Self {
        Self { errno, text, detail }
    }

    /// EINVAL.
    pub const fn invalid(why: &'static str) -> Self {
        Self::new(EINVAL, why, Detail::None)
    }

    /// EOPNOTSUPP.
    pub const fn unsupported(why: &'static str) -> Self {
        Self::new(EOPNOTSUPP, why, Detail::None)
    }

    /// EBUSY.
    pub const fn busy(why: &'static str) -> Self {
        Self::new(libc::EBUSY, why, Detail::None)
    }

    /// The kernel answered with something that no working device would.
    pub const fn bad_reply(what: &'static str, value: i64) -> Self {
        Self::new(EPROTO, what, Detail::Value(value))
    }

    /// A kernel command or a system call failed.
    pub const fn failed(what: &'static str, errno: c_int) -> Self {
        Self::new(errno, what, Detail::Failed)
    }

    /// A work queue has no room for another request.
    pub const fn full(queue: &'static str, depth: u32) -> Self {
        Self::new(ENOMEM, queue, Detail::Full { depth })
    }

    /// A request asks for more than its QP was created with.
    pub const fn above_qp_limit(argument: &'static str, asked: u64, allowed: u32) -> Self {
        Self::new(EINVAL, argument, Detail::AboveQpLimit { asked, allowed })
    }

    /// The caller's struct is smaller than any published version of it.
    pub const fn short_struct(given: u32, needed: u32) -> Self {
        Self::new(EINVAL, "inlen", Detail::ShortStruct { given, needed })
    }

    /// The device has as many objects of a kind as the attribute `limit_name` allows.
    pub const fn exhausted(limit_name: &'static str, limit: u32) -> Self {
        Self::new(ENOMEM, limit_name, Detail::Exhausted { limit })
    }

    /// Pinning more memory would pass `RLIMIT_MEMLOCK`, which is `limit` bytes.
    pub const fn memlock(limit: u64, remark: &'static str) -> Self {
        Self::new(ENOMEM, remark, Detail::Memlock { limit })
    }

    /// Adds the offending value to the explanation.
    pub const fn got(self, value: i64) -> Self {
        Self { detail: Detail::Value(value), ..self }
    }

    /// Makes these bits of an argument the subject of the explanation.
    pub const fn of_flags(self, flags: &'static Flags, bits: u64) -> Self {
        Self { detail: Detail::Flags(flags, bits), ..self }
    }

    /// Makes this range of memory the subject of the explanation.
    pub const fn of_range(self, address: u64, length: u64) -> Self {
        Self { detail: Detail::Range { address, length }, ..self }
    }

    /// Makes this destination GID the subject of the explanation.
    pub const fn of_destination(self, gid: [u8; 16]) -> Self {
        Self { detail: Detail::Destination(gid), ..self }
    }

    /// Makes a change of a QP's state the subject of the explanation, and the bits of `attr_mask` its object.
    pub const fn of_transition(self, from: c_uint, to: c_uint, mask: u32) -> Self {
        Self { detail: Detail::Transition { from, to, mask }, ..self }
    }

    /// Adds the QP's present state to the explanation.
    pub const fn in_state(self, state: c_uint) -> Self {
        Self { detail: Detail::State(state), ..self }
    }

    /// Explains a failed command, of which the kernel gives only an errno. `rules` takes that errno, and returns the
    /// rule that was broken or the likely cause. It runs only if the log will show it, and the errno stays the same.
    pub fn explained(self, rules: impl FnOnce(c_int) -> Result<()>) -> Self {
        if !self.needs_explaining() {
            return self;
        }
        rules(self.errno).map_or_else(|broken| Self { errno: self.errno, ..broken }, |()| self)
    }

    fn needs_explaining(&self) -> bool {
        matches!(self.detail, Detail::Failed) && self.fault_of_device().is_empty() && log_enabled!(Level::Error)
    }

    /// The end of the sentence for an errno that is the device's fault, whatever the arguments were.
    fn fault_of_device(&self) -> &'static str {
        match self.errno {
            EIO => ": the device has been removed or reset",
            ETIME | ENODEV => ": the device's firmware has stopped answering",
            _ => "",
        }
    }

    /// What the caller gets.
    pub const fn errno(&self) -> c_int {
        self.errno
    }

    /// Whether a work queue is full. That is how flow control works, and not a fault.
    pub const fn is_back_pressure(&self) -> bool {
        matches!(self.detail, Detail::Full { .. })
    }
}

/// EINVAL if `argument` is above the device's limit.
pub fn at_most<N: Into<u64>>(argument: &'static str, asked: N, allowed: N) -> Result<()> {
    let (asked, allowed) = (asked.into(), allowed.into());
    if asked > allowed {
        return Err(Error::new(EINVAL, argument, Detail::AboveDeviceLimit { asked, allowed }));
    }
    Ok(())
}

/// EOPNOTSUPP if `argument`, whose other bits have no names, has a bit outside `supported`.
pub fn supported_bits(argument: &'static str, asked: impl Into<u64>, supported: u32) -> Result<()> {
    match asked.into() & !u64::from(supported) {
        0 => Ok(()),
        others => Err(Error::new(EOPNOTSUPP, argument, Detail::UnknownBits(others))),
    }
}

/// EOPNOTSUPP if an argument has one of its `flags` outside `supported`.
pub fn supported_flags(flags: &'static Flags, asked: impl Into<u64>, supported: u32) -> Result<()> {
    match asked.into() & !u64::from(supported) {
        0 => Ok(()),
        others => Err(Error::unsupported("is not supported by this device").of_flags(flags, others)),
    }
}

/// EINVAL unless the reserved `field` is zero.
pub fn reserved(field: &'static str, value: impl Into<u64>) -> Result<()> {
    match value.into() {
        0 => Ok(()),
        value => Err(Error::new(EINVAL, field, Detail::NotZero(value))),
    }
}

impl From<efa_core::Error> for Error {
    fn from(error: efa_core::Error) -> Self {
        match error {
            efa_core::Error::OutOfMemory => Self::OUT_OF_MEMORY,
            // The sizes and offsets of the device's memory all come from the kernel.
            efa_core::Error::BadMemory(why) => Self::new(EPROTO, why, Detail::None),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.text;
        match self.detail {
            Detail::None => f.write_str(text),
            Detail::Value(value) => write!(f, "{text} (got {value})"),
            Detail::AboveDeviceLimit { asked, allowed } => {
                write!(f, "{text}: asked {asked}, the device allows {allowed}")
            }
            Detail::AboveQpLimit { asked, allowed } => write!(f, "{text}: asked {asked}, the QP allows {allowed}"),
            Detail::UnknownBits(bits) => write!(f, "{text}: {} is not supported", Bits(names::UNNAMED, bits)),
            Detail::NotZero(value) => write!(f, "{text} must be 0 (got {value:#x})"),
            Detail::Flags(flags, bits) => write!(f, "{}: {} {text}", flags.argument, Bits(flags, bits)),
            Detail::ShortStruct { given, needed } => write!(f, "{text}: {given} bytes given, at least {needed} needed"),
            Detail::Full { depth } => write!(f, "{text} is full at {depth} requests: poll its CQ"),
            Detail::State(state) => write!(f, "{text}, and the QP is in {}", State(state)),
            Detail::Transition { from, to, mask } => {
                write!(
                    f,
                    "going from {} to {} {text}{}",
                    State(from),
                    State(to),
                    Bits(names::QP_ATTR_MASK, mask.into())
                )
            }
            Detail::Range { address, length } => write!(f, "{length} bytes at {address:#x}: {text}"),
            Detail::Destination(gid) => write!(f, "grh.dgid {}: {text}", Gid(gid)),
            Detail::Exhausted { limit } => {
                write!(f, "the device has probably reached {text}, which is {limit} for all processes together")
            }
            Detail::Memlock { limit } => {
                write!(f, "the process has probably reached RLIMIT_MEMLOCK (ulimit -l), which is {limit} bytes; {text}")
            }
            Detail::Failed => write!(f, "{text} failed{}", self.fault_of_device()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(result: Result<()>) -> (c_int, String) {
        let error = result.unwrap_err();
        (error.errno(), error.to_string())
    }

    #[test]
    fn a_limit_itself_is_allowed() {
        assert_eq!(at_most("max_send_wr", 4096_u32, 4096), Ok(()));
        assert_eq!(
            told(at_most("max_send_wr", 4097_u32, 4096)),
            (EINVAL, "max_send_wr: asked 4097, the device allows 4096".into())
        );
    }

    #[test]
    fn bits_are_checked_over_the_whole_word() {
        assert_eq!(supported_bits("flags", 0b01_u32, 0b11), Ok(()));
        assert_eq!(
            told(supported_bits("flags", 1_u64 << 40, 3)),
            (EOPNOTSUPP, "flags: bit 40 is not supported".into())
        );
        assert_eq!(
            told(supported_flags(names::ACCESS, (1_u64 << 63) + 0b1001, 1)),
            (EOPNOTSUPP, "access: IBV_ACCESS_REMOTE_ATOMIC | bit 63 is not supported by this device".into())
        );
        assert_eq!(reserved("comp_mask", 0_u64), Ok(()));
        assert_eq!(told(reserved("comp_mask", 2_u64)), (EINVAL, "comp_mask must be 0 (got 0x2)".into()));
    }

    #[test]
    fn an_explanation_keeps_the_kernels_errno() {
        crate::test_log::logged();
        let explained = |error: Error| told(Err(error.explained(|_| Err(Error::invalid("why")))));
        let refusal = Error::failed("the command", libc::EPERM);
        assert_eq!(told(Err(refusal.explained(|_| Ok(())))), (libc::EPERM, "the command failed".into()));
        assert_eq!(explained(refusal), (libc::EPERM, "why".into()));
        assert_eq!(explained(Error::OUT_OF_MEMORY).1, "out of memory");
        assert_eq!(explained(Error::failed("it", EIO)).1, "it failed: the device has been removed or reset");
        assert_eq!(explained(Error::failed("it", ETIME)).1, "it failed: the device's firmware has stopped answering");
    }

    #[test]
    fn only_a_full_queue_is_back_pressure() {
        assert!(Error::full("the send queue", 8).is_back_pressure());
        assert!(!Error::OUT_OF_MEMORY.is_back_pressure());
    }
}
