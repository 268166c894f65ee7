// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! An open device, and the commands that concern no other object.

use core::ffi::{CStr, c_char, c_void};
use core::{mem, ptr};

use efa_abi::registry::Registry;

use super::opaque::Opaque;
use super::{Driver, Library, buffer, command};
use crate::error::Result;
use crate::os::DeviceFile;
use crate::sys::kernel::*;
use crate::sys::verbs::{ibv_context, ibv_device_attr, ibv_device_attr_ex};

/// The C struct of a context.
#[repr(C)]
pub struct ContextStruct {
    context: ibv_context,
    pub(super) registry: Registry,
}

/// A context as libibverbs sees it, through which commands reach the kernel.
///
/// # Invariants
/// It is an open context of this provider, which `ContextBox` made.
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

    pub(super) fn registry(&self) -> &Registry {
        // SAFETY: C does not know of the registry, and after `ContextBox::new` only its atomics and its lock change.
        unsafe { &(*self.0.get()).registry }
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
