// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The commands for domains, and for the memory regions and address handles in them.

use core::ffi::{c_int, c_void};
use core::ptr;

use super::ioctl::{self, Attribute};
use super::{CStruct, Object, Pending, Uverbs, buffer, command};
use crate::error::Result;
use crate::sys::attr::ibv_ah_attr;
use crate::sys::driver::verbs_mr;
use crate::sys::kernel::*;
use crate::sys::verbs::{ibv_ah, ibv_pd, ibv_td};

/// The C struct of a protection domain or a parent domain.
#[repr(C)]
pub struct PdStruct {
    pd: ibv_pd,
    /// Whether the kernel's handle is borrowed from another PD, as a parent domain's is.
    is_alias: bool,
}

/// The C struct of an address handle.
#[repr(C)]
pub struct AhStruct {
    ah: ibv_ah,
    pub(super) number: u16,
}

/// A place in a dmabuf.
#[derive(Clone, Copy)]
pub struct Dmabuf {
    /// The dmabuf's descriptor.
    pub fd: c_int,
    /// The bytes before the place.
    pub offset: u64,
}

// SAFETY: the struct is integers, a flag and pointers, and starts with its context.
unsafe impl CStruct for PdStruct {
    unsafe fn destroy(this: *mut Self, uverbs: &Uverbs) -> Result<()> {
        let dealloc = uverbs.library().commands.ibv_cmd_dealloc_pd;
        // SAFETY: the caller says that the PD is live.
        command("the dealloc-PD command", || unsafe { if (*this).is_alias { 0 } else { dealloc(this.cast()) } })
    }
}

// SAFETY: the struct is only its context.
unsafe impl CStruct for ibv_td {
    /// The kernel knows nothing of thread domains.
    unsafe fn destroy(_: *mut Self, _: &Uverbs) -> Result<()> {
        Ok(())
    }
}

// SAFETY: the struct is integers and pointers, and starts with its context.
unsafe impl CStruct for verbs_mr {
    unsafe fn destroy(this: *mut Self, uverbs: &Uverbs) -> Result<()> {
        // SAFETY: the caller says that the MR is live.
        command("the deregister-MR command", || unsafe { (uverbs.library().commands.ibv_cmd_dereg_mr)(this) })
    }
}

// SAFETY: the struct is integers and pointers, and starts with its context.
unsafe impl CStruct for AhStruct {
    unsafe fn destroy(this: *mut Self, uverbs: &Uverbs) -> Result<()> {
        // SAFETY: the caller says that the AH is live.
        command("the destroy-AH command", || unsafe { (uverbs.library().commands.ibv_cmd_destroy_ah)(this.cast()) })
    }
}

impl Uverbs {
    /// Creates a protection domain.
    pub fn alloc_pd<T>(&self) -> Result<Pending<'_, PdStruct, T>> {
        let (mut request, mut reply) = (ibv_alloc_pd::default(), efa_alloc_pd_resp::default());
        let ((request, size), (reply, reply_size)) = (buffer(&mut request), buffer(&mut reply));
        let alloc = self.library().commands.ibv_cmd_alloc_pd;
        Pending::create(self, |pd: *mut PdStruct| {
            // SAFETY: the C struct is new, and the buffers are locals.
            command("the alloc-PD command", || unsafe {
                alloc(self.raw(), pd.cast(), request, size, reply, reply_size)
            })
        })
    }

    /// Creates a thread domain.
    pub fn alloc_td<T>(&self) -> Result<Pending<'_, ibv_td, T>> {
        Pending::create(self, |td: *mut ibv_td| {
            // SAFETY: the C struct is new.
            unsafe { (*td).context = self.raw() };
            Ok(())
        })
    }
}

impl<P> Object<PdStruct, P> {
    fn raw(&self) -> *mut ibv_pd {
        self.c_struct().cast()
    }

    /// Creates a second C struct for the same kernel object. Destroying it leaves the kernel alone.
    pub fn alias<T>(&self) -> Result<Pending<'_, PdStruct, T>> {
        Pending::create(self.uverbs(), |alias: *mut PdStruct| {
            // SAFETY: our C struct does not change after creation, and the other is new.
            unsafe { alias.write(PdStruct { pd: self.raw().read(), is_alias: true }) };
            Ok(())
        })
    }

    /// Registers `length` bytes at `address`, which the device is to know as `iova`.
    ///
    /// # Safety
    /// The memory's owner lets the device use it as `access` says, until the region is destroyed.
    pub unsafe fn register_memory<T>(
        &self,
        address: *mut c_void,
        length: usize,
        iova: u64,
        access: c_int,
    ) -> Result<Pending<'_, verbs_mr, T>> {
        let (mut request, mut reply) = (ibv_reg_mr::default(), ib_uverbs_reg_mr_resp::default());
        let ((request, size), (reply, reply_size)) = (buffer(&mut request), buffer(&mut reply));
        let register = self.uverbs().library().commands.ibv_cmd_reg_mr;
        Pending::create(self.uverbs(), |mr| {
            // SAFETY: the C struct is new, the buffers are locals, and the caller vouches for the memory.
            command("the register-MR command", || unsafe {
                register(self.raw(), address, length, iova, access, mr, request, size, reply, reply_size)
            })
        })
    }

    /// Registers `length` bytes of a dmabuf, which the device is to know as `iova`.
    ///
    /// # Safety
    /// The dmabuf's owner lets the device use it as `access` says, until the region is destroyed.
    pub unsafe fn register_dmabuf<T>(
        &self,
        at: Dmabuf,
        length: usize,
        iova: u64,
        access: c_int,
    ) -> Result<Pending<'_, verbs_mr, T>> {
        let register = self.uverbs().library().commands.ibv_cmd_reg_dmabuf_mr;
        Pending::create(self.uverbs(), |mr| {
            // SAFETY: the C struct is new, and the caller vouches for the memory.
            command("the register-dmabuf command", || unsafe {
                register(self.raw(), at.offset, length, iova, at.fd, access, mr, ptr::null_mut())
            })
        })
    }

    /// Creates an address handle.
    ///
    /// # Safety
    /// `attr` is readable. Callers leave parts of it uninitialised.
    pub unsafe fn create_ah<T>(&self, attr: *mut ibv_ah_attr) -> Result<Pending<'_, AhStruct, T>> {
        let create = self.uverbs().library().commands.ibv_cmd_create_ah;
        Pending::create(self.uverbs(), |ah: *mut AhStruct| {
            let mut created = efa_create_ah_resp::default();
            let (reply, size) = buffer(&mut created);
            // SAFETY: the C struct is new, the reply is a local, and the caller vouches for `attr`.
            unsafe {
                command("the create-AH command", || create(self.raw(), ah.cast(), attr.cast(), reply, size))?;
                (*ah).number = created.efa_address_handle;
            }
            Ok(())
        })
    }
}

impl<T> Object<verbs_mr, T> {
    /// The validity bits, then the interconnect ids for receives, RDMA reads and incoming RDMA writes.
    pub fn query_interconnects(&self) -> Result<[u16; 4]> {
        let execute = self.uverbs().library().commands.execute_ioctl;
        let mut reply = [0_u16; 4];
        let [a, b, c, d] = reply.each_mut().map(|output| Attribute::pointer(output));
        // SAFETY: the handle was set at creation, and the outputs are in a local.
        command("the query-MR command", || unsafe {
            let handle = Attribute::handle((*self.c_struct()).ibv_mr.handle);
            ioctl::with_buffer((UVERBS_OBJECT_MR, EFA_IB_METHOD_MR_QUERY), [handle, a, b, c, d], |request| {
                execute(self.uverbs().raw(), request)
            })
        })?;
        Ok(reply)
    }
}

impl<T> Object<AhStruct, T> {
    /// The number by which WQEs name the address handle.
    pub fn number(&self) -> u16 {
        // SAFETY: C does not know of the number, which was set at creation.
        unsafe { (*self.c_struct()).number }
    }
}
