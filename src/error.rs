//! Why a call failed: the errno that the caller gets, and the explanation that the log gets.

use core::ffi::c_int;
use core::fmt;

use libc::{EINVAL, ENOMEM, EOPNOTSUPP, EPROTO};

pub type Result<T> = core::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    errno: c_int,
    subject: &'static str,
    detail: Detail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    None,
    Value(i64),
    AboveDeviceLimit { asked: u64, allowed: u64 },
    AboveQpLimit { asked: u64, allowed: u32 },
    UnknownBits { asked: u64, supported: u32 },
    ShortStruct { given: u32, needed: u32 },
    Full { depth: u32 },
    Transition { from: u32, to: u32, mask: u32 },
    Failed,
}

impl Error {
    pub const OUT_OF_MEMORY: Self = Self::new(ENOMEM, "out of memory", Detail::None);

    const fn new(errno: c_int, subject: &'static str, detail: Detail) -> Self {
        Self { errno, subject, detail }
    }

    pub const fn invalid(why: &'static str) -> Self {
        Self::new(EINVAL, why, Detail::None)
    }

    pub const fn unsupported(why: &'static str) -> Self {
        Self::new(EOPNOTSUPP, why, Detail::None)
    }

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

    pub const fn full(queue: &'static str, depth: u32) -> Self {
        Self::new(ENOMEM, queue, Detail::Full { depth })
    }

    pub const fn above_qp_limit(argument: &'static str, asked: u64, allowed: u32) -> Self {
        Self::new(EINVAL, argument, Detail::AboveQpLimit { asked, allowed })
    }

    pub const fn short_struct(given: u32, needed: u32) -> Self {
        Self::new(EINVAL, "inlen", Detail::ShortStruct { given, needed })
    }

    /// Adds the offending value to the explanation.
    pub const fn got(self, value: i64) -> Self {
        Self { detail: Detail::Value(value), ..self }
    }

    /// Adds what `ibv_modify_qp` was asked to the explanation.
    pub const fn in_transition(self, from: u32, to: u32, mask: u32) -> Self {
        Self { detail: Detail::Transition { from, to, mask }, ..self }
    }

    /// The kernel says only that it refused. If one of its rules is seen to be broken, that is the explanation; the
    /// errno stays the kernel's.
    pub fn explained_by(self, kernels_rules: Result<()>) -> Self {
        kernels_rules.map_or_else(|broken| Self { errno: self.errno, ..broken }, |()| self)
    }

    pub const fn errno(&self) -> c_int {
        self.errno
    }

    /// A full queue is how flow control works, not a fault.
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

/// EOPNOTSUPP if `argument` has a bit outside `supported`.
pub fn supported_bits(argument: &'static str, asked: impl Into<u64>, supported: u32) -> Result<()> {
    let asked = asked.into();
    if asked & !u64::from(supported) != 0 {
        return Err(Error::new(EOPNOTSUPP, argument, Detail::UnknownBits { asked, supported }));
    }
    Ok(())
}

/// EINVAL unless the reserved `field` is zero.
pub fn reserved(field: &'static str, value: impl Into<u64>) -> Result<()> {
    match value.into() {
        0 => Ok(()),
        asked => Err(Error::new(EINVAL, field, Detail::UnknownBits { asked, supported: 0 })),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.subject)?;
        match self.detail {
            Detail::None => Ok(()),
            Detail::Value(value) => write!(f, " (got {value})"),
            Detail::AboveDeviceLimit { asked, allowed } => write!(f, ": asked {asked}, the device allows {allowed}"),
            Detail::AboveQpLimit { asked, allowed } => write!(f, ": asked {asked}, the QP allows {allowed}"),
            Detail::UnknownBits { asked, supported } => write!(f, ": asked {asked:#x}, supported {supported:#x}"),
            Detail::ShortStruct { given, needed } => write!(f, ": {given} bytes given, at least {needed} needed"),
            Detail::Full { depth } => write!(f, " is full at {depth} requests: poll its CQ"),
            Detail::Transition { from, to, mask } => {
                write!(f, " failed, going from state {from} to {to} with attr_mask {mask:#x}")
            }
            Detail::Failed => f.write_str(" failed"),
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
            (EOPNOTSUPP, "flags: asked 0x10000000000, supported 0x3".into())
        );
        assert_eq!(reserved("comp_mask", 0_u64), Ok(()));
        assert_eq!(told(reserved("comp_mask", 2_u64)), (EINVAL, "comp_mask: asked 0x2, supported 0x0".into()));
    }

    #[test]
    fn an_explanation_keeps_the_kernels_errno() {
        let refusal = Error::failed("the command", libc::EIO);
        assert_eq!(told(Err(refusal.explained_by(Ok(())))), (libc::EIO, "the command failed".into()));
        assert_eq!(told(Err(refusal.explained_by(Err(Error::invalid("why"))))), (libc::EIO, "why".into()));
    }

    #[test]
    fn only_a_full_queue_is_back_pressure() {
        assert!(Error::full("the send queue", 8).is_back_pressure());
        assert!(!Error::OUT_OF_MEMORY.is_back_pressure());
    }
}
