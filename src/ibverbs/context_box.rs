// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Opening and closing a device.

use core::ffi::{c_int, c_void};
use core::mem::{ManuallyDrop, transmute};
use core::ptr;

use efa_abi::records::Root;

use super::{ContextStruct, Driver, Object, Op, Uverbs, buffer, command};
use crate::error::{Error, Result};
use crate::loader::imports::Any;
use crate::os::cancel;
use crate::sys::kernel::*;
use crate::sys::verbs::{ibv_context, ibv_device};

/// `efa-doctor inspect` finds this in the library's data by its first bytes, so it needs no symbol.
#[used]
static ROOT: Root = Root::new(env!("CARGO_PKG_VERSION"));

/// A context that C does not have yet, or has given back. Dropping it closes the device.
///
/// libibverbs allocates it. Its `verbs_context` grows at the front and ends with the `ibv_context`, so the provider's
/// part is at the same distance from C's pointer in every release.
///
/// # Invariants
/// `object` lies `context_front` bytes into an allocation that its library has initialised, and has no body.
pub struct ContextBox<T: Send + Sync + 'static> {
    object: *mut Object<ContextStruct, T>,
}

impl<T: Send + Sync + 'static> ContextBox<T> {
    /// Takes over `fd`, and closes it on failure.
    ///
    /// # Safety
    /// The arguments are those of libibverbs' call to `alloc_context`.
    pub unsafe fn new(device: *mut ibv_device, fd: c_int) -> Result<Self> {
        const { assert!(align_of::<Object<ContextStruct, T>>() == align_of::<ibv_context>()) };
        // SAFETY: libibverbs calls us only for a device that we drive.
        let library = unsafe { Driver::library_of(device) };
        let (init, front) = (library.contexts._verbs_init_and_alloc_context, library.release.context_front);
        let size = front + size_of::<Object<ContextStruct, T>>();
        // SAFETY: the size covers the `verbs_context`, which is at the start of the allocation.
        let start = cancel::held_off(|| unsafe { init(device, fd, size, 0, RDMA_DRIVER_EFA) });
        if start.is_null() {
            return Err(Error::OUT_OF_MEMORY);
        }
        let this = Self { object: start.wrapping_byte_add(front).cast() };
        let name = this.uverbs().name_ptr().addr() as u64;
        // SAFETY: the record is zeroed, and nothing refers to it yet.
        unsafe { (*this.object.cast::<ContextStruct>()).registry.record.device_name = name };
        Ok(this)
    }

    /// The context, for the commands that opening needs.
    pub fn uverbs(&self) -> &Uverbs {
        // SAFETY: libibverbs has initialised that part, and it is open until `self` is dropped.
        unsafe { Uverbs::from_c(self.object.cast()) }
    }

    fn verbs_context(&self) -> *mut c_void {
        self.object.wrapping_byte_sub(self.uverbs().library().release.context_front).cast()
    }

    /// Sends the get-context command, which must be the first on a new descriptor.
    pub fn greet_kernel(&self) -> Result<efa_alloc_ucontext_resp> {
        type Old = unsafe extern "C" fn(Any, Any, usize, Any, usize) -> c_int;
        type New = unsafe extern "C" fn(Any, Any, usize, Any, Any, usize) -> c_int;

        let supported_caps = EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH | EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR;
        let mut request = efa_alloc_ucontext { supported_caps, ..Default::default() };
        let mut greeting = efa_alloc_ucontext_resp::default();
        let ((request, size), (reply, reply_size)) = (buffer(&mut request), buffer(&mut greeting));
        let (library, context) = (self.uverbs().library(), self.verbs_context());
        let get = library.commands.ibv_cmd_get_context;
        // SAFETY: the release says which signature it has, and the buffers are locals.
        command("the get-context command", || unsafe {
            if library.release.context_takes_fds() {
                transmute::<unsafe extern "C" fn(), New>(get)(
                    context,
                    request,
                    size,
                    ptr::null_mut(),
                    reply,
                    reply_size,
                )
            } else {
                transmute::<unsafe extern "C" fn(), Old>(get)(context, request, size, reply, reply_size)
            }
        })?;
        Ok(greeting)
    }

    /// Gives the context to C, as a `verbs_context`. Operations that this release lacks are left out.
    ///
    /// # Safety
    /// Each function has the signature of its operation.
    pub unsafe fn into_c(self, body: T, ops: &[(Op, *const ())]) -> *mut c_void {
        let this = ManuallyDrop::new(self);
        let library = this.uverbs().library();
        let table = library.release.table_of(ops);
        // SAFETY: the allocation has room for the body, and the table is laid out for this release.
        unsafe {
            Object::body_of(this.object).write(body);
            (library.contexts.verbs_set_ops)(this.verbs_context(), table.as_ptr().cast());
        }
        this.uverbs().registry().show(&ROOT);
        this.verbs_context()
    }

    /// Takes a context back from C, and closes it.
    ///
    /// # Safety
    /// `context` went through [`Self::into_c`], and neither it nor any of its objects is used again.
    pub unsafe fn close(context: *mut ibv_context) {
        let this = Self { object: context.cast() };
        this.uverbs().registry().hide(&ROOT);
        // SAFETY: `into_c` wrote the body.
        unsafe { Object::body_of(this.object).drop_in_place() }
    }
}

impl<T: Send + Sync + 'static> Drop for ContextBox<T> {
    fn drop(&mut self) {
        let (uninit, context) = (self.uverbs().library().contexts.verbs_uninit_context, self.verbs_context());
        // SAFETY: this undoes `new`, whose allocation came from `calloc`.
        cancel::held_off(|| unsafe {
            uninit(context);
            libc::free(context);
        });
    }
}
