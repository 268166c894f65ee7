// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! An open device: its life cycle, and the commands that concern no other object.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::{self, ManuallyDrop, transmute};
use core::ptr;

use efa_abi::records;

use super::{Driver, Library, Object, Opaque, buffer, command, registry};
use crate::error::{Error, Result};
use crate::hw::DeviceFile;
use crate::loader::PRIVATE_PART;
use crate::loader::imports::Any;
use crate::loader::release::Op;
use crate::os::cancel;
use crate::sys::kernel::*;
use crate::sys::verbs::{ibv_context, ibv_device, ibv_device_attr, ibv_device_attr_ex};

/// The C struct of a context.
#[repr(C)]
pub struct ContextStruct {
    context: ibv_context,
    record: records::Context,
}

/// A context as libibverbs sees it, through which commands reach the kernel.
///
/// # Invariants
/// It is an open context of this provider, which [`ContextBox`] made.
#[repr(transparent)]
pub struct Uverbs(Opaque<ContextStruct>);

impl Uverbs {
    /// The context that C's pointer leads to.
    ///
    /// # Safety
    /// `context` is this provider's, and is open during `'a`.
    #[inline(always)]
    pub unsafe fn from_c<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: each of our contexts is at the start of a `ContextStruct`.
        unsafe { &*context.cast() }
    }

    pub(super) fn raw(&self) -> *mut ibv_context {
        self.0.get().cast()
    }

    pub(super) fn record(&self) -> &records::Context {
        // SAFETY: C does not know of the record, and after `ContextBox::new` only its atomics change.
        unsafe { &(*self.0.get()).record }
    }

    /// The libibverbs that opened the context.
    pub fn library(&self) -> &'static Library {
        // SAFETY: a context holds its device, which we drive.
        unsafe { Driver::library_of((*self.raw()).device) }
    }

    /// The device's name, as a C string that lasts as long as the context.
    #[inline(always)]
    pub fn name_ptr(&self) -> *const c_char {
        // SAFETY: a context holds its device.
        unsafe { (&raw const (*(*self.raw()).device).name).cast() }
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        // SAFETY: the name is a C string that never changes.
        unsafe { CStr::from_ptr(self.name_ptr()) }.to_str().unwrap_or("efa")
    }

    /// The device's descriptor, from which rings and doorbells are mapped.
    pub fn file(&self) -> DeviceFile<'_> {
        // SAFETY: libibverbs sets this to the uverbs file when it makes the context, and closes it with the context.
        unsafe { DeviceFile::new((*self.raw()).cmd_fd) }
    }

    /// How many interrupt vectors CQs may choose from.
    pub fn completion_vectors(&self) -> u32 {
        // SAFETY: libibverbs set the number when it made the context.
        unsafe { (*self.raw()).num_comp_vectors as u32 }
    }

    /// Whether commands go by `write`, which is a cancellation point, because the kernel predates the ioctl.
    pub fn commands_are_writes(&self) -> bool {
        self.library().ioctl_flag_offset.is_some_and(|offset| {
            // SAFETY: the probe found the flag at this place. libibverbs sets it once, when it makes the context.
            unsafe { self.raw().cast::<*const u8>().offset(PRIVATE_PART).read().add(offset).read() == 0 }
        })
    }

    /// `ibv_query_device_ex`. It also returns the reply, with the driver's part if that is asked for.
    ///
    /// # Safety
    /// `input` is null or an `ibv_query_device_ex_input`, and `attr` is writable for `size` bytes.
    pub unsafe fn query_device_into(
        &self,
        with_driver_part: bool,
        input: *mut c_void,
        attr: *mut ibv_device_attr,
        size: usize,
    ) -> Result<efa_query_device_resp> {
        let mut reply = efa_query_device_resp::default();
        let mut reply_size = if with_driver_part { size_of_val(&reply) } else { size_of_val(&reply.core) };
        let query = self.library().commands.ibv_cmd_query_device_any;
        // SAFETY: the reply is a local of at least that size, and the caller vouches for the rest.
        command("the query-device command", || unsafe {
            query(self.raw(), input, attr.cast(), size, (&raw mut reply).cast(), &mut reply_size)
        })?;
        Ok(reply)
    }

    /// The device's attributes, and the reply that they came in.
    pub fn query_device(&self, with_driver_part: bool) -> Result<(ibv_device_attr, efa_query_device_resp)> {
        // The size chooses between the extended command and the old one.
        let size = if with_driver_part { size_of::<ibv_device_attr_ex>() } else { size_of::<ibv_device_attr>() };
        // SAFETY: the struct is all integers, and at least that size.
        unsafe {
            let mut attr = mem::zeroed::<ibv_device_attr_ex>();
            let reply = self.query_device_into(with_driver_part, ptr::null_mut(), (&raw mut attr).cast(), size)?;
            Ok((attr.orig_attr, reply))
        }
    }

    /// `ibv_query_port`.
    ///
    /// # Safety
    /// `attr` is a writable `ibv_port_attr`, of this libibverbs' size.
    pub unsafe fn query_port(&self, port: u8, attr: *mut c_void) -> Result<()> {
        let mut request = ibv_query_port::default();
        let ((request, size), query) = (buffer(&mut request), self.library().commands.ibv_cmd_query_port);
        // SAFETY: the request is a local, and the caller vouches for `attr`.
        command("the query-port command", || unsafe { query(self.raw(), port, attr, request, size) })
    }

    /// `ibv_query_port_speed`.
    ///
    /// # Safety
    /// The kernel may write `speed`.
    pub unsafe fn query_port_speed(&self, port: u32, speed: *mut u64) -> Result<()> {
        let query = self.library().port_speed()?.ibv_cmd_query_port_speed;
        // SAFETY: the caller vouches for `speed`.
        command("the query-port-speed command", || unsafe { query(self.raw(), port, speed) })
    }
}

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
        registry::prepare_for_forks();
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
        unsafe { (*this.object.cast::<ContextStruct>()).record.device_name = name };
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
        // SAFETY: the allocation has room for the body, the table is laid out for this release, and `close` removes
        // the record.
        unsafe {
            Object::body_of(this.object).write(body);
            (library.contexts.verbs_set_ops)(this.verbs_context(), table.as_ptr().cast());
            registry::insert(&registry::ROOT.contexts, &this.uverbs().record().link);
        }
        this.verbs_context()
    }

    /// Takes a context back from C, and closes it.
    ///
    /// # Safety
    /// `context` went through [`Self::into_c`], and neither it nor any of its objects is used again.
    pub unsafe fn close(context: *mut ibv_context) {
        let this = Self { object: context.cast() };
        // SAFETY: `into_c` listed the record and wrote the body.
        unsafe {
            registry::remove(&registry::ROOT.contexts, &this.uverbs().record().link);
            Object::body_of(this.object).drop_in_place();
        }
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

impl<T> Object<ContextStruct, T> {
    /// The way to the kernel.
    #[inline(always)]
    pub fn kernel(&self) -> &Uverbs {
        // SAFETY: the C struct is the context, which is open while the object lives.
        unsafe { Uverbs::from_c(self.c_struct().cast()) }
    }
}
