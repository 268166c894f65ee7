// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Every function that C calls. Each decodes its arguments, makes one call, and encodes the result.
//!
//! Only this layer may rely on what the verbs API makes the application promise:
//!
//! - An object that it passes is live, and stays so until the call returns. libibverbs calls our operations only for
//!   our own objects; an `efadv_*` function may be given any provider's.
//! - Any other pointer is to a struct of the declared type, of which the members that its mask names are set.
//! - Memory that it gives to the device stays valid until the object that uses it is destroyed.
//! - The calls of a session come between its start and its end, and calls in a thread domain do not overlap.

mod context;
mod counter;
mod cq;
mod device;
mod domain;
mod poll;
mod post;
mod qp;
mod versioned;

use core::arch::asm;
use core::ffi::{CStr, c_int};
use core::ptr;

use crate::error::{Error, Result};
use crate::ibverbs::{Created, Driver};
use crate::os::set_errno;
use crate::sys::verbs::{ibv_context, ibv_device};
use crate::verbs::context::Context;
use crate::verbs::diagnostics;

/// Makes the enclosing function start a cache line. Otherwise the speed of a short one moves by a tenth with the length
/// of whatever the linker has put before it.
#[inline(always)]
fn starts_a_cache_line() {
    // SAFETY: the directive aligns the function's section. It emits at most one byte, which does nothing.
    unsafe { asm!(".p2align 6, , 1", options(nomem, nostack, preserves_flags)) }
}

/// A call in progress: where its failure is logged, and the three ways in which C reports one.
///
/// # Invariants
/// `context` is a live context of some provider.
#[derive(Clone, Copy)]
struct Call {
    context: *mut ibv_context,
    verb: &'static str,
}

impl Call {
    /// # Safety
    /// The caller keeps the type's invariants.
    unsafe fn new(context: *mut ibv_context, verb: &'static str) -> Self {
        Self { context, verb }
    }

    /// # Safety
    /// `object` is a live verbs object, and the caller keeps the type's invariants.
    unsafe fn on<C>(object: *mut C, verb: &'static str) -> Self {
        // SAFETY: every verbs object starts with its context.
        unsafe { Self::new(*object.cast(), verb) }
    }

    /// The call's context, unless it is another provider's.
    fn ours(&self) -> Result<&Context> {
        // SAFETY: the context is live and holds its device. That of a device that we drive is ours.
        unsafe { Driver::owns((*self.context).device).then(|| Context::from_c(self.context)) }
            .ok_or(Error::unsupported("not an EFA device, or its provider is too old to have this function"))
    }

    /// Logs the refusal, and gives its errno.
    #[cold]
    #[inline(never)]
    fn refuse(self, error: &Error) -> c_int {
        // SAFETY: the context is live, and holds its device.
        unsafe { log_refusal((*self.context).device, self.verb, error) };
        error.errno()
    }

    /// Gives 0 or an errno.
    #[inline(always)]
    fn status(self, body: impl FnOnce() -> Result<()>) -> c_int {
        match body() {
            Ok(()) => 0,
            Err(error) => self.refuse(&error),
        }
    }

    /// Gives a count, or a negated errno.
    #[inline(always)]
    fn count(self, body: impl FnOnce() -> Result<u32>) -> c_int {
        match body() {
            Ok(count) => count as c_int,
            Err(error) => -self.refuse(&error),
        }
    }

    /// Gives C its reference to a new object of type `O`, or NULL with errno set.
    #[inline(always)]
    fn object<'a, O, P>(self, body: impl FnOnce() -> Result<Created<'a, O>>) -> *mut P {
        match body() {
            Ok(object) => object.into_c().cast(),
            Err(error) => {
                // This comes last, so that neither clean-up nor logging can change errno.
                set_errno(self.refuse(&error));
                ptr::null_mut()
            }
        }
    }
}

/// # Safety
/// `device` is a live device of some provider.
unsafe fn log_refusal(device: *mut ibv_device, verb: &str, error: &Error) {
    // SAFETY: the public ABI fixes the place of the name, which is a C string.
    let name = unsafe { CStr::from_ptr((&raw const (*device).name).cast()) };
    diagnostics::refused(name.to_str().unwrap_or("efa"), verb, error);
}

/// Starts an `efadv_*` function, given its context and its own arguments. If another EFA provider drives the device,
/// this returns what that provider's function does. Otherwise it gives the [`Call`].
macro_rules! efadv_call {
    ($context:expr, $name:ident($($argument:ident),*)) => {{
        static EXPORT: $crate::loader::forward::Export =
            $crate::loader::forward::Export::new(concat!(stringify!($name), "\0"));
        let call = $crate::entry::Call::new($context, stringify!($name));
        if let Some(theirs) = call.ours().err().and_then(|_| EXPORT.in_provider_of(call.context)) {
            // Their function has the signature of ours.
            let mut function = $name as unsafe extern "C" fn($($crate::entry::efadv_call!(@infer $argument)),*) -> _;
            (&raw mut function).cast::<core::ptr::NonNull<core::ffi::c_void>>().write(theirs);
            return function($($argument),*);
        }
        call
    }};
    (@infer $argument:ident) => { _ };
}
use efadv_call;

/// The body of the two functions that lead from a `$c_struct` to its `efadv` member. In C they are pointer arithmetic
/// and take any pointer, so the object is looked at only if it could be another provider's. libfabric calls them for
/// each message.
macro_rules! efadv_member {
    ($name:ident($object:ident: $argument:ty) -> $member:ty, $c_struct:ty) => {{
        const OFFSET: usize = core::mem::offset_of!($c_struct, efadv);

        #[cold]
        #[inline(never)]
        unsafe extern "C" fn of_any_provider($object: $argument) -> $member {
            if !$object.is_null() {
                // SAFETY: the object is live, and starts with its context.
                let call = unsafe { $crate::entry::efadv_call!(*$object.cast(), $name($object)) };
                if let Err(error) = call.ours() {
                    $crate::os::set_errno(call.refuse(&error));
                    return core::ptr::null_mut();
                }
            }
            $object.wrapping_byte_add(OFFSET).cast()
        }

        match $crate::loader::forward::all_objects_are_ours() {
            true => $object.wrapping_byte_add(OFFSET).cast(),
            false => of_any_provider($object),
        }
    }};
}
use efadv_member;
