//! An open device: its life cycle, and the commands that concern no other object.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::{self, ManuallyDrop, transmute};
use core::ptr;

use super::commands::{any, checked};
use super::library::{Library, library};
use super::log::Line;
use super::release::{MAX_SLOTS, Op};
use super::{Object, Opaque};
use crate::error::{Error, Result};
use crate::hw::DeviceFile;
use crate::mem::OneThread;
use crate::sys::kernel::*;
use crate::sys::verbs::{ibv_context, ibv_device, ibv_device_attr, ibv_device_attr_ex};

/// A context as libibverbs sees it: the way to the kernel.
#[repr(transparent)]
pub struct Uverbs(Opaque<ibv_context>);

impl Uverbs {
    /// # Safety
    /// The context is live.
    #[inline(always)]
    pub unsafe fn from_c<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: as required of the caller.
        unsafe { &*context.cast() }
    }

    pub(super) fn raw(&self) -> *mut ibv_context {
        self.0.get()
    }

    #[inline(always)]
    pub fn name_ptr(&self) -> *const c_char {
        // SAFETY: a context holds its device.
        unsafe { (&raw const (*(*self.raw()).device).name).cast() }
    }

    pub fn name(&self) -> &str {
        // SAFETY: the name is a C string that never changes.
        unsafe { CStr::from_ptr(self.name_ptr()) }.to_str().unwrap_or("efa")
    }

    pub fn file(&self) -> DeviceFile {
        // SAFETY: libibverbs sets this to the uverbs file when it makes the context, and closes it with the context.
        unsafe { DeviceFile::new((*self.raw()).cmd_fd) }
    }

    pub fn completion_vectors(&self) -> u32 {
        // SAFETY: set when the context was made.
        unsafe { (*self.raw()).num_comp_vectors as u32 }
    }

    /// For an object that the application has put in a thread domain, or called single-threaded.
    pub fn one_thread(&self) -> OneThread {
        // SAFETY: the verbs API makes that the application's duty.
        unsafe { OneThread::promised() }
    }

    /// `ibv_query_device_ex`, with the driver's part of the reply if the kernel has one.
    ///
    /// # Safety
    /// `input` is null or valid, and `attr` writable for `size` bytes.
    pub unsafe fn query_device_into(
        &self,
        with_driver_part: bool,
        input: *mut c_void,
        attr: *mut ibv_device_attr,
        size: usize,
    ) -> Result<efa_query_device_resp> {
        let mut reply = efa_query_device_resp::default();
        let mut reply_size = if with_driver_part { size_of_val(&reply) } else { size_of_val(&reply.core) };
        let query = library()?.commands.ibv_cmd_query_device_any;
        // SAFETY: the reply is ours, and the rest as required of the caller.
        checked("the query-device command", unsafe {
            query(self.raw(), input, attr.cast(), size, any(&mut reply), &mut reply_size)
        })?;
        Ok(reply)
    }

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

    pub fn firmware_version(reply: &efa_query_device_resp) -> Line {
        let [major, minor, patch, build, ..] = reply.core.fw_ver;
        Line::of(format_args!("{major}.{minor}.{patch}.{build}"))
    }
}

/// A context that C does not have yet, or has given back.
///
/// libibverbs allocates it. Its `verbs_context` grows at the front and ends with the `ibv_context`, which is the
/// object's C struct, so the body is at the same distance from C's pointer in every release.
pub struct ContextBox<T> {
    object: *mut Object<ibv_context, T>,
    library: &'static Library,
}

impl<T> ContextBox<T> {
    /// Takes over `fd`, and closes it on failure.
    ///
    /// # Safety
    /// The arguments are those of libibverbs' call to `alloc_context`.
    pub unsafe fn new(device: *mut ibv_device, fd: c_int) -> Result<Self> {
        const { assert!(align_of::<Object<ibv_context, T>>() == align_of::<ibv_context>()) };
        let library = library()?;
        let front = library.release.context_front;
        let size = front + size_of::<Object<ibv_context, T>>();
        // SAFETY: the `verbs_context` is at the start of the allocation.
        let start = unsafe { (library.contexts._verbs_init_and_alloc_context)(device, fd, size, 0, RDMA_DRIVER_EFA) };
        if start.is_null() {
            return Err(Error::OUT_OF_MEMORY);
        }
        Ok(Self { object: start.wrapping_byte_add(front).cast(), library })
    }

    pub fn uverbs(&self) -> &Uverbs {
        // SAFETY: libibverbs has initialised that part.
        unsafe { Uverbs::from_c(self.object.cast()) }
    }

    fn verbs_context(&self) -> *mut c_void {
        self.object.wrapping_byte_sub(self.library.release.context_front).cast()
    }

    /// The first command on a new descriptor.
    pub fn greet_kernel(&self) -> Result<efa_alloc_ucontext_resp> {
        type Any = *mut c_void;
        type Old = unsafe extern "C" fn(Any, Any, usize, Any, usize) -> c_int;
        type New = unsafe extern "C" fn(Any, Any, usize, Any, Any, usize) -> c_int;

        let supported_caps = EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH | EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR;
        let mut command = efa_alloc_ucontext { supported_caps, ..Default::default() };
        let mut reply = efa_alloc_ucontext_resp::default();
        let (command_size, reply_size) = (size_of_val(&command), size_of_val(&reply));
        let (function, context) = (self.library.commands.ibv_cmd_get_context, self.verbs_context());
        // SAFETY: the release says which signature it has, and the buffers are ours.
        checked("the get-context command", unsafe {
            if self.library.release.context_takes_fds() {
                let get = transmute::<unsafe extern "C" fn(), New>(function);
                get(context, any(&mut command), command_size, ptr::null_mut(), any(&mut reply), reply_size)
            } else {
                let get = transmute::<unsafe extern "C" fn(), Old>(function);
                get(context, any(&mut command), command_size, any(&mut reply), reply_size)
            }
        })?;
        Ok(reply)
    }

    /// Gives the context to C, as a `verbs_context`. Operations that this release lacks are left out.
    ///
    /// # Safety
    /// Each function has the signature of its operation.
    pub unsafe fn into_c(self, body: T, ops: &[(Op, *const ())]) -> *mut c_void {
        let this = ManuallyDrop::new(self);
        let mut table = [ptr::null(); MAX_SLOTS];
        for &(op, function) in ops {
            if let Some(slot) = this.library.release.slot(op).and_then(|slot| table.get_mut(slot)) {
                *slot = function;
            }
        }
        // SAFETY: the allocation has room for the body, and the table is laid out for this release.
        unsafe {
            Object::body_of(this.object).write(body);
            (this.library.contexts.verbs_set_ops)(this.verbs_context(), table.as_ptr().cast());
        }
        this.verbs_context()
    }

    /// # Safety
    /// `context` went through [`Self::into_c`], and is not used again.
    pub unsafe fn close(context: *mut ibv_context) {
        let object = context.cast::<Object<ibv_context, T>>();
        // SAFETY: as required of the caller.
        unsafe { Object::body_of(object).drop_in_place() };
        drop(library().map(|library| Self { object, library }));
    }
}

impl<T> Drop for ContextBox<T> {
    fn drop(&mut self) {
        // SAFETY: this undoes `new`. There is no body, or no longer.
        unsafe {
            (self.library.contexts.verbs_uninit_context)(self.verbs_context());
            libc::free(self.verbs_context());
        }
    }
}

impl<T> Object<ibv_context, T> {
    #[inline(always)]
    pub fn kernel(&self) -> &Uverbs {
        // SAFETY: the C struct is the context.
        unsafe { Uverbs::from_c(self.c_struct()) }
    }
}
