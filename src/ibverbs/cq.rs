// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The commands for completion queues.

use core::ffi::{c_int, c_void};
use core::marker::PhantomData;
use core::mem::transmute;
use core::ops::Deref;
use core::sync::atomic::Ordering::Relaxed;

use efa_abi::records;
use efa_abi::registry::next_serial;

use super::{CStruct, CqStruct, Created, Dmabuf, Kept, Object, Pending, Uverbs, buffer, checked, command};
use crate::error::{Error, Result};
use crate::loader::imports::Any;
use crate::os::cancel;
use crate::sys::driver::{CREATE_CQ_CMD_FLAGS_WITH_MEM_DMABUF, verbs_create_cq_prov_attr};
use crate::sys::kernel::{efa_create_cq, efa_create_cq_resp};
use crate::sys::verbs::{ibv_context, ibv_cq_init_attr_ex};

/// The application's attributes for a new CQ. Safe code can read them, but cannot change a pointer in them.
///
/// # Invariants
/// The pointers in `attr` are null or live during `'a`, and the device may write `ring` while the CQ exists.
pub struct CqAttr<'a> {
    attr: ibv_cq_init_attr_ex,
    ring: Option<(Dmabuf, u64)>,
    call: PhantomData<&'a ()>,
}

impl CqAttr<'_> {
    /// `ring` is the place and the length of the ring, if that is to be in a dmabuf.
    ///
    /// # Safety
    /// The caller keeps the type's invariants. Members of `attr` whose mask bit is clear are zero.
    pub unsafe fn new(attr: ibv_cq_init_attr_ex, ring: Option<(Dmabuf, u64)>) -> Self {
        Self { attr, ring, call: PhantomData }
    }

    /// The place and the length of the ring, if that is to be in a dmabuf.
    pub fn ring(&self) -> Option<(Dmabuf, u64)> {
        self.ring
    }
}

impl Deref for CqAttr<'_> {
    type Target = ibv_cq_init_attr_ex;

    fn deref(&self) -> &Self::Target {
        &self.attr
    }
}

/// The handle of a CQ whose thread was cancelled after the kernel had destroyed it. The kernel's own are below 2^31.
const GONE_FROM_KERNEL: u32 = u32::MAX;

// SAFETY: the struct is integers and pointers, where null is `None`, and starts with its context.
unsafe impl CStruct for CqStruct {
    /// After the command, libibverbs waits until each event that the kernel has counted is acknowledged, and a thread
    /// must be able to end there. Destroying the CQ again then finishes the work.
    unsafe fn destroy(this: *mut Self, uverbs: &Uverbs) -> Result<()> {
        /// The wait is the only place where the thread holds the CQ's mutex.
        unsafe extern "C" fn cancelled(cq: *mut c_void) {
            let cq = cq.cast::<CqStruct>();
            // SAFETY: the CQ is the one being destroyed, which no other thread destroys.
            unsafe {
                if cancel::unlock_if_held(&raw mut (*cq).cq.cq.mutex) {
                    (*cq).cq.cq.handle = GONE_FROM_KERNEL;
                }
            }
        }
        // SAFETY: the caller says that the CQ is live, and `ibv_destroy_cq` owns nothing meanwhile. Undoing a creation
        // holds cancellation off.
        unsafe {
            if (*this).cq.cq.handle != GONE_FROM_KERNEL {
                let destroy = || (uverbs.library().commands.ibv_cmd_destroy_cq)(this.cast());
                checked("the destroy-CQ command", cancel::with_clean_up(cancelled, this.cast(), destroy))?;
            }
        }
        // SAFETY: the record is on no list but its context's.
        unsafe { uverbs.registry().remove(&uverbs.registry().record.cqs, &(*this).record.link) };
        Ok(())
    }
}

impl Uverbs {
    /// Creates a CQ of `depth` entries. Also returns the driver's reply, and the depth of each sub-CQ.
    pub fn create_cq<T>(
        &self,
        CqAttr { mut attr, ring, .. }: CqAttr,
        depth: u32,
        mut driver: efa_create_cq,
    ) -> Result<(Pending<'_, CqStruct, T>, efa_create_cq_resp, u32)> {
        type Old = unsafe extern "C" fn(*mut ibv_context, Any, *mut CqStruct, Any, usize, Any, usize, u32) -> c_int;
        type New =
            unsafe extern "C" fn(*mut ibv_context, Any, Any, *mut CqStruct, Any, usize, Any, usize, u32) -> c_int;

        let takes_memory = self.library().has_dmabuf_cqs();
        let (mut memory, flags) = match ring {
            Some(_) if !takes_memory => {
                return Err(Error::unsupported("a CQ in a dmabuf needs libibverbs 59 or later"));
            }
            Some((Dmabuf { fd, offset }, length)) => {
                (verbs_create_cq_prov_attr { length, offset, fd }, CREATE_CQ_CMD_FLAGS_WITH_MEM_DMABUF)
            }
            None => (verbs_create_cq_prov_attr { length: 0, offset: 0, fd: 0 }, 0),
        };
        let mut created = efa_create_cq_resp::default();
        let ((driver, size), (reply, reply_size)) = (buffer(&mut driver), buffer(&mut created));
        attr.cqe = depth;
        let (attr, memory) = ((&raw mut attr).cast(), (&raw mut memory).cast());
        let function = self.library().commands.ibv_cmd_create_cq_ex;
        let cq = Pending::create(self, |cq| {
            // SAFETY: the release says which signature it has, the C struct is new, the buffers are locals,
            // and `CqAttr` vouches for the channel and the dmabuf.
            command("the create-CQ command", || unsafe {
                if takes_memory {
                    let create = transmute::<unsafe extern "C" fn(), New>(function);
                    create(self.raw(), attr, memory, cq, driver, size, reply, reply_size, flags)
                } else {
                    let create = transmute::<unsafe extern "C" fn(), Old>(function);
                    create(self.raw(), attr, cq, driver, size, reply, reply_size, flags)
                }
            })
        })?;
        // SAFETY: the command has set the depth.
        let depth = unsafe { (*cq.c_struct()).cq.cq.cqe };
        Ok((cq, created, depth as u32))
    }
}

impl<T> Created<'_, Object<CqStruct, T>> {
    /// Shows the CQ to `efa-doctor inspect`. `record` describes its rings, and this adds what libibverbs knows.
    pub fn publish(&mut self, record: records::Cq) {
        let (this, registry) = (self.c_struct(), self.uverbs().registry());
        // SAFETY: nothing else refers to a `Created` object, and the record is off the list while it is written. The
        // CQ is freed only after the destroy command, which removes the record.
        unsafe {
            registry.remove(&registry.record.cqs, &(*this).record.link);
            (*this).record = records::Cq { serial: next_serial(), handle: self.handle(), ..record };
            registry.insert(&registry.record.cqs, &(*this).record.link);
        }
    }
}

impl<T> Kept<Object<CqStruct, T>> {
    /// The kernel's handle, which no other CQ of the context has.
    pub fn handle(&self) -> u32 {
        self.0.handle()
    }
}

impl<T> Object<CqStruct, T> {
    fn handle(&self) -> u32 {
        // SAFETY: the create command set the handle, which never changes.
        unsafe { (*self.c_struct()).cq.cq.handle }
    }

    /// The number of entries in each sub-CQ.
    pub fn depth(&self) -> u32 {
        // SAFETY: C does not know of the member, which does not change once the application has the CQ.
        unsafe { (*self.c_struct()).record.depth }
    }

    /// Tells `efa-doctor inspect` that the application may poll the ring by itself.
    pub fn note_handed_out(&self) {
        // SAFETY: C does not know of the member, which is atomic.
        unsafe { &(*self.c_struct()).record.handed_out }.store(1, Relaxed);
    }

    /// Does what libibverbs does for a new CQ that has passed through it: stores the channel and the application's
    /// pointer, and counts the channel's user.
    ///
    /// # Safety
    /// The application does not have the CQ yet, and `channel` is null or the live channel that it was created with.
    pub unsafe fn initialise(&self, channel: *mut c_void, cq_context: *mut c_void) {
        let uverbs = self.uverbs();
        // SAFETY: the caller says that nothing else uses the C struct, and vouches for the channel.
        unsafe { (uverbs.library().commands.verbs_init_cq)(self.c_struct().cast(), uverbs.raw(), channel, cq_context) }
    }
}
