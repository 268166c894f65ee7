// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Explains the kernel's refusals, of which it gives only an errno.
//!
//! Each function takes the error of one command. It names the rule of the kernel's that the arguments break or,
//! failing that, the likely cause. None changes the errno, and none does anything unless the log is on.

use core::ffi::c_int;

use efa_core::wire::wqe::WQE64_INLINE_BYTES;
use libc::{EBADF, EBUSY, EFAULT, EINVAL, ENOMEM, EOPNOTSUPP, EPERM, EPROTONOSUPPORT};

use super::context::Context;
use super::limits::Limits;
use crate::error::{Error, Result, at_most, names, supported_flags};
use crate::ibverbs::{CounterPlace, Dmabuf, Object, QpStruct, Uverbs};
use crate::os::memlock;
use crate::sys::attr::{IBV_QPS_INIT, ibv_comp_cntr_caps};
use crate::sys::efadv::QpFlags::EFADV_QP_FLAGS_INLINE_WRITE;
use crate::sys::efadv::efadv_qp_init_attr;
use crate::sys::kernel::*;
use crate::sys::verbs::*;

/// An explanation in words alone. Its errno is not used.
const fn because(why: &'static str) -> Error {
    Error::invalid(why)
}

/// Gives `explanation` if it `applies`.
fn blame_if(applies: bool, explanation: Error) -> Result<()> {
    if applies { Err(explanation) } else { Ok(()) }
}

/// The device answers ENOMEM when it has no more objects of a kind.
fn within_quota(errno: c_int, limit_name: &'static str, limit: c_int) -> Result<()> {
    blame_if(errno == ENOMEM, Error::exhausted(limit_name, limit as u32))
}

/// The kernel answers ENOMEM to a process that has locked all the memory that it may, and EPERM if that is none.
fn within_memlock(errno: c_int, otherwise: &'static str) -> Result<()> {
    match (errno, memlock::limit()) {
        (ENOMEM, Some(limit)) => Err(Error::memlock(limit, otherwise)),
        (EPERM, Some(0)) => Err(because("RLIMIT_MEMLOCK (ulimit -l) is 0")),
        _ => Ok(()),
    }
}

fn known_to_kernel(errno: c_int) -> Result<()> {
    blame_if(matches!(errno, EOPNOTSUPP | EPROTONOSUPPORT), because("the kernel or its EFA driver is too old for this"))
}

fn open_dmabuf(errno: c_int, fd: c_int) -> Result<()> {
    blame_if(errno == EBADF, because("the dmabuf's fd is not an open descriptor").got(fd.into()))
}

/// EFA has one port.
pub(super) fn first_port(port: u32) -> Result<()> {
    blame_if(port != 1, because("port_num must be 1").got(port.into()))
}

/// Explains a refusal to open the device.
pub fn open_device(error: Error) -> Error {
    error.explained(|errno| {
        blame_if(
            errno == ENOMEM,
            because("the device probably has too many contexts open, in all processes together"),
        )?;
        blame_if(errno == EOPNOTSUPP, because("the device needs a feature that this provider does not know"))
    })
}

/// Explains a refusal of `ibv_query_device_ex`.
pub fn query_device(error: Error) -> Error {
    error.explained(|errno| blame_if(errno == EINVAL, because("input->comp_mask must be 0, and attr must be whole")))
}

/// Explains a refusal of `ibv_query_port` or `ibv_query_port_speed`.
pub fn query_port(error: Error, port: u32) -> Error {
    error.explained(|errno| known_to_kernel(errno).and(first_port(port)))
}

/// Explains a refusal of `efadv_query_mr`.
pub fn query_mr(error: Error) -> Error {
    error.explained(known_to_kernel)
}

/// Explains a refusal of `ibv_alloc_pd`.
pub fn alloc_pd(error: Error, context: &Context) -> Error {
    error.explained(|errno| within_quota(errno, "max_pd", context.attr.max_pd))
}

/// Explains a refusal to destroy an object. `users` says what could still be using it.
pub fn destroy(error: Error, users: Option<&'static str>) -> Error {
    error.explained(|errno| match errno {
        EBUSY => Err(because(users.unwrap_or("another thread has a command in progress on the object"))),
        EINVAL | libc::ENOENT => {
            Err(because("the kernel does not know the handle: was it destroyed, perhaps across a fork?"))
        }
        _ => Ok(()),
    })
}

/// What the application has asked to register.
#[derive(Clone, Copy)]
pub struct Region {
    /// The address, or the offset in the dmabuf.
    pub start: u64,
    /// The size in bytes.
    pub length: u64,
    /// The address by which the device is to know the start.
    pub iova: u64,
    /// The `IBV_ACCESS_*` flags.
    pub access: u32,
}

impl Region {
    fn rules(self, limits: &Limits, max_mr_size: u64) -> Result<()> {
        /// No system has smaller pages.
        const PAGE: u64 = 4096;
        let rights = IBV_ACCESS_LOCAL_WRITE
            + limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_READ, IBV_ACCESS_REMOTE_READ)
            + limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE);
        let writes = self.access & (IBV_ACCESS_REMOTE_WRITE + IBV_ACCESS_LOCAL_WRITE);
        blame_if(
            writes == IBV_ACCESS_REMOTE_WRITE,
            because("access: IBV_ACCESS_REMOTE_WRITE needs IBV_ACCESS_LOCAL_WRITE"),
        )?;
        supported_flags(names::ACCESS, self.access & !IBV_ACCESS_OPTIONAL_RANGE, rights)?;
        blame_if(self.length == 0, because("length must not be 0"))?;
        blame_if(self.start % PAGE != self.iova % PAGE, because("iova must have the memory's offset within a page"))?;
        at_most("length", self.length, max_mr_size)
    }

    fn explanation(self, why: &'static str) -> Error {
        because(why).of_range(self.start, self.length)
    }
}

const PAGE_BUDGET: &str = "the device has probably used up its budget of registered pages, or reached max_mr; \
    huge pages take less of the budget";

/// Explains a refusal of `ibv_reg_mr`.
pub fn register_memory(error: Error, context: &Context, region: Region) -> Error {
    error.explained(|errno| {
        region.rules(&context.limits, context.attr.max_mr_size)?;
        match errno {
            EFAULT if region.access & IBV_ACCESS_LOCAL_WRITE != 0 => {
                Err(region.explanation("not all of it is mapped, writable and able to be pinned"))
            }
            EFAULT => Err(region.explanation("not all of it is mapped and able to be pinned")),
            _ => {
                within_memlock(errno, "if not, the device has used up its budget of registered pages")?;
                blame_if(errno == ENOMEM, region.explanation(PAGE_BUDGET))
            }
        }
    })
}

/// Explains a refusal of `ibv_reg_dmabuf_mr`. A dmabuf does not count as locked memory.
pub fn register_dmabuf(error: Error, context: &Context, region: Region, fd: c_int) -> Error {
    error.explained(|errno| {
        open_dmabuf(errno, fd)?;
        region.rules(&context.limits, context.attr.max_mr_size)?;
        known_to_kernel(errno)?;
        blame_if(errno == EINVAL, region.explanation("fd is not a dmabuf, or the range is not within it"))?;
        blame_if(errno == ENOMEM, region.explanation(PAGE_BUDGET))
    })
}

/// The members of an `ibv_ah_attr` that matter to EFA.
#[derive(Clone, Copy)]
pub struct Destination {
    /// The peer's GID, if `is_global` is set.
    pub gid: Option<[u8; 16]>,
    /// Which of the port's own GIDs to send from.
    pub sgid_index: u8,
    /// The local port.
    pub port: u8,
}

/// Explains a refusal of `ibv_create_ah`.
pub fn create_ah(error: Error, context: &Context, to: Destination) -> Error {
    const UNKNOWN: &str = "the device cannot reach it: it is not an EFA address, or is in another Availability Zone";
    error.explained(|errno| {
        within_quota(errno, "max_ah", context.attr.max_ah)?;
        first_port(to.port.into())?;
        let gid = to.gid.ok_or(because("is_global must be 1, because EFA addresses a peer by its GID"))?;
        blame_if(to.sgid_index != 0, because("grh.sgid_index must be 0").got(to.sgid_index.into()))?;
        blame_if(errno == EINVAL, because(UNKNOWN).of_destination(gid))
    })
}

/// Explains a refusal to create a CQ of `depth` entries, whose ring may be so many bytes of a `dmabuf`.
pub fn create_cq(error: Error, context: &Context, depth: u32, vector: u32, dmabuf: Option<(Dmabuf, u64)>) -> Error {
    error.explained(|errno| {
        at_most("cqe", depth, context.attr.max_cqe as u32)?;
        at_most("comp_vector", vector, context.kernel().completion_vectors().saturating_sub(1))?;
        within_quota(errno, "max_cq", context.attr.max_cq)?;
        let Some((at, length)) = dmabuf else { return Ok(()) };
        open_dmabuf(errno, at.fd)?;
        let possible = context.limits.has(EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM);
        blame_if(!possible, because("the device cannot keep a CQ in a dmabuf"))?;
        let why = "ext_mem_dmabuf must be contiguous, within a dmabuf, and as large as the ring in whole pages";
        blame_if(errno == EINVAL, because(why).of_range(at.offset, length))
    })
}

/// Explains a refusal to create a QP. The provider has already checked its capacities and flags.
pub fn create_qp(error: Error, context: &Context, same_context: bool, efa: &efadv_qp_init_attr) -> Error {
    error.explained(|errno| {
        within_quota(errno, "max_qp", context.attr.max_qp)?;
        blame_if(!same_context, because("the PD and both CQs must belong to the QP's context"))?;
        // No capability bit says whether the device takes 128-byte WQEs. One that does has room for more inline data.
        let has_wqe128 = context.limits.max_inline_bytes > WQE64_INLINE_BYTES;
        blame_if(
            efa.flags & EFADV_QP_FLAGS_INLINE_WRITE as u16 != 0 && !has_wqe128,
            because("EFADV_QP_FLAGS_INLINE_WRITE needs 128-byte WQEs, which this device probably lacks"),
        )?;
        blame_if(efa.sl != 0, because("sl: the device probably lacks this service level").got(efa.sl.into()))
    })
}

/// Explains a refusal to create a counter with its values in `places`.
pub fn create_counter(error: Error, context: &Context, places: [CounterPlace; 2]) -> Error {
    error.explained(|errno| {
        blame_if(
            !context.limits.has(EFA_QUERY_DEVICE_CAPS_COMP_CNTR),
            because("the device has no completion counters"),
        )?;
        places.into_iter().try_for_each(|place| counter_place(errno, place))?;
        let pins_memory = places.iter().any(|place| !matches!(place, CounterPlace::Dmabuf(..)));
        if pins_memory {
            within_memlock(errno, "each counter locks two pages; if not, the device has reached max_counters")?;
        }
        within_quota(errno, "max_counters", counter_caps(context.kernel()).map_or(0, |caps| caps.max_counters as c_int))
    })
}

fn counter_place(errno: c_int, place: CounterPlace) -> Result<()> {
    let word = |why, start| because(why).of_range(start, 8);
    match place {
        CounterPlace::Provider => Ok(()),
        CounterPlace::Address(address) => {
            blame_if(!address.is_aligned(), word("ptr must be 8-byte aligned", address.addr() as u64))?;
            blame_if(errno == EFAULT, because("an external value's ptr is not mapped and writable"))
        }
        CounterPlace::Dmabuf(at, _) => {
            open_dmabuf(errno, at.fd)?;
            blame_if(at.offset % 8 != 0, word("dmabuf.offset must be 8-byte aligned", at.offset))?;
            blame_if(errno == EINVAL, because("an external value's fd is not a dmabuf, or its offset is not within it"))
        }
    }
}

fn counter_caps(kernel: &Uverbs) -> Option<ibv_comp_cntr_caps> {
    kernel.query_counter_caps().ok()
}

/// Explains a refusal to set a counter's value to `count`, or to add that to it.
pub fn modify_counter(error: Error, kernel: &Uverbs, count: u64) -> Error {
    error.explained(|errno| {
        blame_if(errno == EBUSY, because("another thread has a command in progress on the counter"))?;
        counter_caps(kernel).map_or(Ok(()), |caps| at_most("value", count, caps.max_value))
    })
}

/// Explains a refusal to attach a counter to `qp`, for the operations in `op_mask`.
pub fn attach_counter<T>(error: Error, qp: &Object<QpStruct, T>, op_mask: u32, same_context: bool) -> Error {
    error.explained(|errno| {
        let counted = op_mask & qp.counted_ops();
        let overlap = because("already has a counter on this QP").of_flags(names::COUNTED_OPS, counted.into());
        blame_if(errno == EBUSY && counted != 0, overlap)?;
        blame_if(!same_context, because("the counter and the QP belong to different contexts"))?;
        blame_if(op_mask == 0, because("op_mask must name at least one operation"))?;
        let too_late = because("a counter can be attached only in RESET or INIT").in_state(qp.state());
        blame_if(qp.state() > IBV_QPS_INIT, too_late)?;
        counter_caps(qp.uverbs())
            .map_or(Ok(()), |caps| supported_flags(names::COUNTED_OPS, op_mask, caps.supported_qp_attach_ops))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_region_is_put_down_to_the_rule_that_it_broke() {
        let rules = |limits: &Limits, length, access| Region { start: 0, length, iova: 0, access }.rules(limits, 100);
        let limits = Limits { caps: EFA_QUERY_DEVICE_CAPS_RDMA_READ, ..Limits::example() };
        let why = |length, access| rules(&limits, length, access).map_err(|error| error.to_string());
        assert_eq!(why(100, 0b101 | (1 << 20)), Ok(()));
        assert_eq!(why(100, 0b011), Err("access: IBV_ACCESS_REMOTE_WRITE is not supported by this device".into()));
        assert!(why(100, 0b010).unwrap_err().contains("needs IBV_ACCESS_LOCAL_WRITE"));
        assert_eq!(why(0, 0), Err("length must not be 0".into()));
        assert_eq!(why(101, 0), Err("length: asked 101, the device allows 100".into()));
        assert_eq!(rules(&Limits::example(), 1, 0b111), Ok(()));
    }
}
