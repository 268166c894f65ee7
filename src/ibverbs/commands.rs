//! The kernel commands that create and destroy objects, and the C structs that they fill.

use core::ffi::{c_int, c_uint, c_void};
use core::mem::transmute;
use core::ptr;

use super::ioctl::{self, Attribute};
use super::library::library;
use super::{CStruct, Object, Pending, Uverbs};
use crate::error::{Error, Result};
use crate::hw::CounterWord;
use crate::sys::driver::{CREATE_CQ_CMD_FLAGS_WITH_MEM_DMABUF, VERBS_QP_EX, verbs_create_cq_prov_attr, verbs_mr};
use crate::sys::efadv::{efadv_cq, efadv_qp};
use crate::sys::kernel::*;
use crate::sys::verbs::*;
use crate::wire::cqe::Cqe;

type Any = *mut c_void;

pub fn any<T>(value: &mut T) -> Any {
    ptr::from_mut(value).cast()
}

/// libibverbs returns 0 or an errno.
pub fn checked(command: &'static str, errno: c_int) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(Error::failed(command, errno)) }
}

/// As [`checked`], for a command that an older kernel does not know.
pub fn checked_if_known(command: &'static str, errno: c_int) -> Result<()> {
    match errno {
        libc::EPROTONOSUPPORT => Err(Error::unsupported("this kernel has no completion counters")),
        _ => checked(command, errno),
    }
}

macro_rules! c_struct {
    ($c_struct:ty, $command:literal, |$library:ident| $destroy:expr) => {
        // SAFETY: the struct is C's, all integers and pointers, and starts with its context.
        unsafe impl CStruct for $c_struct {
            unsafe fn destroy(this: *mut Self) -> Result<()> {
                let $library = library()?;
                let destroy = $destroy;
                // SAFETY: the caller says that it was created.
                checked($command, unsafe { destroy(this.cast()) })
            }
        }
    };
}

c_struct!(ibv_pd, "the dealloc-PD command", |library| library.commands.ibv_cmd_dealloc_pd);
c_struct!(verbs_mr, "the deregister-MR command", |library| library.commands.ibv_cmd_dereg_mr);
c_struct!(AhStruct, "the destroy-AH command", |library| library.commands.ibv_cmd_destroy_ah);
c_struct!(CqStruct, "the destroy-CQ command", |library| library.commands.ibv_cmd_destroy_cq);
c_struct!(QpStruct, "the destroy-QP command", |library| library.commands.ibv_cmd_destroy_qp);
c_struct!(CounterStruct, "the destroy-counter command", |library| library.counters()?.ibv_cmd_destroy_comp_cntr);

// SAFETY: the struct is its context.
unsafe impl CStruct for ibv_td {
    /// The kernel knows nothing of thread domains.
    unsafe fn destroy(_: *mut Self) -> Result<()> {
        Ok(())
    }
}

#[repr(C)]
pub struct AhStruct {
    ah: ibv_ah,
    pub(super) number: u16,
}

#[repr(C)]
pub struct CqStruct {
    pub cq: ibv_cq_ex,
    pub efadv: efadv_cq,
    /// A copy of a poll session's entry, for the readers. Applications also call them after the session.
    pub current: Cqe,
}

#[repr(C)]
pub struct QpStruct {
    pub qp: ibv_qp_ex,
    /// The rest of `ibv_qp_ex` and of `verbs_qp`, whose layout depends on the release.
    rest: [u64; 4],
    pub efadv: efadv_qp,
}

#[repr(C)]
pub struct CounterStruct {
    counter: ibv_comp_cntr,
    /// Where the device counts completions and errors, unless the application says where.
    own_words: [u64; 2],
}

#[derive(Clone, Copy)]
pub struct Dmabuf {
    pub fd: c_int,
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub enum CounterPlace {
    Provider,
    Address(u64),
    Dmabuf(Dmabuf),
}

pub struct CqCommand<'a> {
    pub attr: &'a ibv_cq_init_attr_ex,
    pub driver: efa_create_cq,
    /// With its length.
    pub memory: Option<(Dmabuf, u64)>,
}

pub struct QpCommand {
    pub attr: ibv_qp_init_attr_ex,
    pub driver: efa_create_qp,
}

impl Uverbs {
    pub fn alloc_pd<T>(&self) -> Result<Pending<ibv_pd, T>> {
        let (mut command, mut reply) = (ibv_alloc_pd::default(), efa_alloc_pd_resp::default());
        let (command_size, reply_size) = (size_of_val(&command), size_of_val(&reply));
        let alloc = library()?.commands.ibv_cmd_alloc_pd;
        Pending::create(|pd| {
            // SAFETY: the buffers are ours.
            checked("the alloc-PD command", unsafe {
                alloc(self.raw(), pd, any(&mut command), command_size, any(&mut reply), reply_size)
            })
        })
    }

    pub fn alloc_td<T>(&self) -> Result<Pending<ibv_td, T>> {
        Pending::create(|td: *mut ibv_td| {
            // SAFETY: the C struct is ours.
            unsafe { (*td).context = self.raw() };
            Ok(())
        })
    }

    /// Also returns the depth of each sub-CQ.
    ///
    /// `command.attr.channel` is null or live, as the entry point's caller promised.
    pub fn create_cq<T>(&self, mut command: CqCommand) -> Result<(Pending<CqStruct, T>, efa_create_cq_resp, u32)> {
        type Old = unsafe extern "C" fn(*mut ibv_context, Any, *mut CqStruct, Any, usize, Any, usize, u32) -> c_int;
        type New =
            unsafe extern "C" fn(*mut ibv_context, Any, Any, *mut CqStruct, Any, usize, Any, usize, u32) -> c_int;

        let library = library()?;
        let takes_memory = library.release.cq_takes_memory();
        let (mut memory, flags) = match command.memory {
            Some(_) if !takes_memory => {
                return Err(Error::unsupported("a CQ in a dmabuf needs libibverbs 59 or later"));
            }
            Some((Dmabuf { fd, offset }, length)) => {
                (verbs_create_cq_prov_attr { length, offset, fd }, CREATE_CQ_CMD_FLAGS_WITH_MEM_DMABUF)
            }
            None => (verbs_create_cq_prov_attr { length: 0, offset: 0, fd: 0 }, 0),
        };
        let mut reply = efa_create_cq_resp::default();
        let (size, reply_size) = (size_of_val(&command.driver), size_of_val(&reply));
        let (attr, driver) = (ptr::from_ref(command.attr).cast_mut().cast(), any(&mut command.driver));
        let function = library.commands.ibv_cmd_create_cq_ex;
        let cq = Pending::create(|cq| {
            // SAFETY: the release says which signature it has, and the buffers are ours.
            checked("the create-CQ command", unsafe {
                if takes_memory {
                    let create = transmute::<unsafe extern "C" fn(), New>(function);
                    create(self.raw(), attr, any(&mut memory), cq, driver, size, any(&mut reply), reply_size, flags)
                } else {
                    let create = transmute::<unsafe extern "C" fn(), Old>(function);
                    create(self.raw(), attr, cq, driver, size, any(&mut reply), reply_size, flags)
                }
            })
        })?;
        // SAFETY: the command has set it.
        let depth = unsafe { (*cq.c_struct()).cq.cq.cqe };
        Ok((cq, reply, depth as u32))
    }

    /// Also returns the QP's number. The PD and the CQs in `command.attr` are live objects.
    pub fn create_qp<T>(&self, mut command: QpCommand) -> Result<(Pending<QpStruct, T>, efa_create_qp_resp, u32)> {
        let library = library()?;
        let mut reply = efa_create_qp_resp::default();
        let (size, reply_size) = (size_of_val(&command.driver), size_of_val(&reply));
        let qp = Pending::create(|qp: *mut QpStruct| {
            let (create, attr) = (library.commands.ibv_cmd_create_qp_ex, any(&mut command.attr));
            // SAFETY: the buffers are ours.
            checked("the create-QP command", unsafe {
                create(self.raw(), qp.cast(), attr, any(&mut command.driver), size, any(&mut reply), reply_size)
            })
        })?;
        let c_struct = qp.c_struct();
        // SAFETY: the C struct is still ours alone.
        let (rest, number) = unsafe { (&mut (*c_struct).rest, (*c_struct).qp.qp_base.qp_num) };
        if command.attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            if let Some(comp_mask) = rest.get_mut(library.release.later_qp_ops) {
                *comp_mask |= u64::from(VERBS_QP_EX);
            }
        }
        Ok((qp, reply, number))
    }

    /// `places` are those of the completion count and the error count.
    pub fn create_counter<T>(&self, places: [CounterPlace; 2]) -> Result<Pending<CounterStruct, T>> {
        let create = library()?.counters()?.ibv_cmd_create_comp_cntr;
        Pending::create(|counter: *mut CounterStruct| {
            let mut own = own_words(counter).into_iter();
            let [mut completions, mut errors] = places.map(|place| {
                let own = own.next().map_or(0, |word| word.expose_provenance() as u64);
                let (type_, fd, addr) = match place {
                    CounterPlace::Provider => (IB_UVERBS_BUFFER_TYPE_VA, 0, own),
                    CounterPlace::Address(address) => (IB_UVERBS_BUFFER_TYPE_VA, 0, address),
                    CounterPlace::Dmabuf(Dmabuf { fd, offset }) => (IB_UVERBS_BUFFER_TYPE_DMABUF, fd, offset),
                };
                ib_uverbs_buffer_desc { type_, fd, addr, length: size_of::<u64>() as u64, flags: [0; 2] }
            });
            let errno = ioctl::with_buffer(
                (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_CREATE),
                [Attribute::pointer(&raw mut completions), Attribute::pointer(&raw mut errors)],
                // SAFETY: the buffers are ours.
                |attributes| unsafe { create(self.raw(), counter.cast(), attributes) },
            );
            checked_if_known("the create-counter command", errno)
        })
    }
}

fn own_words(counter: *mut CounterStruct) -> [*mut u64; 2] {
    let first = counter.wrapping_byte_add(memoffset::offset_of!(CounterStruct, own_words)).cast::<u64>();
    [first, first.wrapping_add(1)]
}

impl<T> Pending<CounterStruct, T> {
    /// For the body of this object, which they must not outlive.
    pub fn own_words(&self) -> [Option<CounterWord>; 2] {
        // SAFETY: they are part of the object.
        own_words(self.c_struct()).map(|word| unsafe { CounterWord::at(word) })
    }
}

impl<P> Object<ibv_pd, P> {
    /// A second C struct for the same kernel object, as a parent domain has. It must not be destroyed in the kernel.
    pub fn alias<T>(&self, body: T) -> Result<super::Handle<ibv_pd, T>> {
        let alias = Pending::create(|alias: *mut ibv_pd| {
            // SAFETY: one C struct is live, and the other ours.
            unsafe { ((*alias).context, (*alias).handle) = ((*self.c_struct()).context, (*self.c_struct()).handle) };
            Ok(())
        })?;
        Ok(alias.finish(body))
    }

    /// The kernel checks the range; nothing here touches it.
    pub fn register_memory<T>(
        &self,
        address: Any,
        length: usize,
        iova: u64,
        access: c_int,
    ) -> Result<Pending<verbs_mr, T>> {
        let (mut command, mut reply) = (ibv_reg_mr::default(), ib_uverbs_reg_mr_resp::default());
        let (size, reply_size) = (size_of_val(&command), size_of_val(&reply));
        let register = library()?.commands.ibv_cmd_reg_mr;
        Pending::create(|mr| {
            // SAFETY: the buffers are ours.
            checked("the register-MR command", unsafe {
                register(
                    self.c_struct(),
                    address,
                    length,
                    iova,
                    access,
                    mr,
                    any(&mut command),
                    size,
                    any(&mut reply),
                    reply_size,
                )
            })
        })
    }

    pub fn register_dmabuf<T>(
        &self,
        at: Dmabuf,
        length: usize,
        iova: u64,
        access: c_int,
    ) -> Result<Pending<verbs_mr, T>> {
        let register = library()?.commands.ibv_cmd_reg_dmabuf_mr;
        Pending::create(|mr| {
            // SAFETY: the C struct is ours.
            checked("the register-dmabuf command", unsafe {
                register(self.c_struct(), at.offset, length, iova, at.fd, access, mr, ptr::null_mut())
            })
        })
    }

    /// # Safety
    /// `attr` is an `ibv_ah_attr`.
    pub unsafe fn create_ah<T>(&self, attr: Any) -> Result<Pending<AhStruct, T>> {
        let mut reply = efa_create_ah_resp::default();
        let reply_size = size_of_val(&reply);
        let create = library()?.commands.ibv_cmd_create_ah;
        // SAFETY: the C struct and the reply are ours.
        Pending::create(|ah: *mut AhStruct| unsafe {
            checked("the create-AH command", create(self.c_struct(), ah.cast(), attr, any(&mut reply), reply_size))?;
            (*ah).number = reply.efa_address_handle;
            Ok(())
        })
    }
}

impl<T> Object<verbs_mr, T> {
    /// The validity bits, then the interconnect ids for receives, RDMA reads and incoming RDMA writes.
    pub fn query_interconnects(&self) -> Result<[u16; 4]> {
        let execute = library()?.commands.execute_ioctl;
        let mut reply = [0_u16; 4];
        let [a, b, c, d] = reply.each_mut().map(|output| Attribute::pointer(output));
        // SAFETY: the MR is live, and the outputs ours.
        let errno = unsafe {
            let handle = Attribute::handle((*self.c_struct()).ibv_mr.handle);
            ioctl::with_buffer((UVERBS_OBJECT_MR, EFA_IB_METHOD_MR_QUERY), [handle, a, b, c, d], |command| {
                execute(self.uverbs().raw(), command)
            })
        };
        checked("the query-MR command", errno).map(|()| reply)
    }
}

impl<T> Object<QpStruct, T> {
    /// Never cache it: `ibv_modify_qp` and `ibv_query_qp` both write it.
    #[inline(always)]
    pub fn state(&self) -> c_uint {
        // SAFETY: set at creation.
        unsafe { (&raw const (*self.c_struct()).qp.qp_base.state).read_volatile() }
    }

    #[inline(always)]
    pub fn number(&self) -> u32 {
        // SAFETY: set at creation.
        unsafe { (*self.c_struct()).qp.qp_base.qp_num }
    }

    /// What the application has stored for the next `ibv_wr_*` builder.
    #[inline(always)]
    pub fn next_wr_id(&self) -> u64 {
        // SAFETY: zeroed at creation, and written only by the session's holder.
        unsafe { (*self.c_struct()).qp.wr_id }
    }

    #[inline(always)]
    pub fn next_wr_flags(&self) -> c_uint {
        // SAFETY: as for `next_wr_id`.
        unsafe { (*self.c_struct()).qp.wr_flags }
    }
}
