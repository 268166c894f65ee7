// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The C names of flags, states and errnos, for the log.

use core::ffi::{c_int, c_uint};
use core::fmt;

/// An argument that is a set of flags.
#[derive(Debug, PartialEq, Eq)]
pub struct Flags {
    /// The argument's own name.
    pub argument: &'static str,
    prefix: &'static str,
    /// The rest of each flag's name, from bit 0 on, with spaces between.
    names: &'static str,
}

/// Declares a [`Flags`] from its argument, its prefix and its names.
macro_rules! flags {
    ($($name:ident = $argument:literal, $prefix:literal, $names:literal;)*) => {$(
        #[doc = concat!("The `", $prefix, "*` flags of `", $argument, "`.")]
        pub const $name: &Flags = &Flags { argument: $argument, prefix: $prefix, names: $names };
    )*};
}

flags! {
    ACCESS = "access", "IBV_ACCESS_",
        "LOCAL_WRITE REMOTE_WRITE REMOTE_READ REMOTE_ATOMIC MW_BIND ZERO_BASED ON_DEMAND HUGETLB FLUSH_GLOBAL \
         FLUSH_PERSISTENT";
    PARENT_DOMAIN_MASK = "comp_mask", "IBV_PARENT_DOMAIN_INIT_ATTR_",
        "ALLOCATORS PD_CONTEXT ALLOW_CC_UNPROTECTED_ALLOC";
    CQ_FLAGS = "flags", "IBV_CREATE_CQ_ATTR_", "SINGLE_THREADED IGNORE_OVERRUN";
    WC_FLAGS = "wc_flags", "IBV_WC_EX_WITH_",
        "BYTE_LEN IMM QP_NUM SRC_QP SLID SL DLID_PATH_BITS COMPLETION_TIMESTAMP CVLAN FLOW_TAG TM_INFO \
         COMPLETION_TIMESTAMP_WALLCLOCK";
    EFA_WC_FLAGS = "the EFA wc_flags", "EFADV_WC_EX_WITH_", "SGID IS_UNSOLICITED";
    QP_INIT_MASK = "comp_mask", "IBV_QP_INIT_ATTR_",
        "PD XRCD CREATE_FLAGS MAX_TSO_HEADER IND_TABLE RX_HASH SEND_OPS_FLAGS";
    SEND_OPS = "send_ops_flags", "IBV_QP_EX_WITH_",
        "RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP ATOMIC_FETCH_AND_ADD \
         LOCAL_INV BIND_MW SEND_WITH_INV TSO FLUSH ATOMIC_WRITE";
    EFA_QP_FLAGS = "the EFA flags", "EFADV_QP_FLAGS_", "UNSOLICITED_WRITE_RECV INLINE_WRITE";
    QP_ATTR_MASK = "attr_mask", "IBV_QP_",
        "STATE CUR_STATE EN_SQD_ASYNC_NOTIFY ACCESS_FLAGS PKEY_INDEX PORT QKEY AV PATH_MTU TIMEOUT RETRY_CNT \
         RNR_RETRY RQ_PSN MAX_QP_RD_ATOMIC ALT_PATH MIN_RNR_TIMER SQ_PSN MAX_DEST_RD_ATOMIC PATH_MIG_STATE CAP \
         DEST_QPN SMAC ALT_SMAC VID ALT_VID RATE_LIMIT";
    COUNTED_OPS = "op_mask", "IBV_QP_ATTACH_COMP_CNTR_OP_",
        "SEND RECV RDMA_READ REMOTE_RDMA_READ RDMA_WRITE REMOTE_RDMA_WRITE";
}

/// For an argument whose bits have no names.
pub(super) const UNNAMED: &Flags = &Flags { argument: "", prefix: "", names: "" };

/// Shows some bits of an argument as C would write them, and by number where they have no name.
pub(super) struct Bits(pub &'static Flags, pub u64);

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(flags, bits) = self;
        let mut separator = "";
        for bit in (0..u64::BITS as usize).filter(|bit| bits & (1 << bit) != 0) {
            match flags.names.split_ascii_whitespace().nth(bit) {
                Some(name) => write!(f, "{separator}{}{name}", flags.prefix),
                None => write!(f, "{separator}bit {bit}"),
            }?;
            separator = " | ";
        }
        Ok(())
    }
}

/// Shows an `ibv_qp_state`.
pub struct State(pub c_uint);

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match "RESET INIT RTR RTS SQD SQE ERR".split_ascii_whitespace().nth(self.0 as usize) {
            Some(name) => f.write_str(name),
            None => write!(f, "state {}", self.0),
        }
    }
}

/// Shows a GID as `ibv_devinfo` does.
pub(super) struct Gid(pub [u8; 16]);

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separators = ["", ""].into_iter().chain([":", ""].into_iter().cycle());
        self.0.iter().try_for_each(|byte| write!(f, "{}{byte:02x}", separators.next().unwrap_or_default()))
    }
}

/// Shows an errno in the C library's words. `strerror` itself may lock and allocate, to translate them.
pub struct Errno(pub c_int);

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            libc::EPERM => "Operation not permitted",
            libc::ENOENT => "No such file or directory",
            libc::EIO => "Input/output error",
            libc::EBADF => "Bad file descriptor",
            libc::EAGAIN => "Resource temporarily unavailable",
            libc::ENOMEM => "Cannot allocate memory",
            libc::EACCES => "Permission denied",
            libc::EFAULT => "Bad address",
            libc::EBUSY => "Device or resource busy",
            libc::ENODEV => "No such device",
            libc::EINVAL => "Invalid argument",
            libc::EMFILE => "Too many open files",
            libc::ENOTTY => "Inappropriate ioctl for device",
            libc::ENOSPC => "No space left on device",
            libc::ETIME => "Timer expired",
            libc::EPROTO => "Protocol error",
            libc::EPROTONOSUPPORT => "Protocol not supported",
            libc::EOPNOTSUPP => "Operation not supported",
            other => return write!(f, "errno {other}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errnos_are_in_the_c_librarys_words() {
        for errno in 1..134 {
            let (ours, systems) = (Errno(errno).to_string(), std::io::Error::from_raw_os_error(errno).to_string());
            assert!(ours == format!("errno {errno}") || systems == format!("{ours} (os error {errno})"), "{ours}");
        }
    }
}
