//! Every function that C calls. Each decodes its arguments, makes one call, and encodes the result.
//!
//! They share one safety contract, that of the verbs API: a pointer is to a live object that this provider made,
//! or to a struct of the declared type; and the calls of a session come between its start and its end. The `SAFETY`
//! comments call it "the contract".

mod context;
mod counter;
mod cq;
mod domain;
mod poll;
mod post;
mod qp;
mod sized;
#[cfg(test)]
pub mod tests;

use core::ffi::c_int;
use core::mem::ManuallyDrop;
use core::ptr;

use crate::error::{Error, Result};
use crate::ibverbs::{CStruct, Handle, Object, Uverbs, library::library, set_errno};
use crate::mem::Shared;
use crate::sys::verbs::ibv_context;
use crate::verbs::diagnostics;

/// A call in progress: where its failure is logged, and the three ways in which C reports one.
#[derive(Clone, Copy)]
struct Call {
    /// Null if there is no device to name.
    context: *mut ibv_context,
    verb: &'static str,
}

impl Call {
    /// # Safety
    /// The context is live until the call returns.
    unsafe fn new(context: *mut ibv_context, verb: &'static str) -> Self {
        Self { context, verb }
    }

    /// # Safety
    /// `object` is a live verbs object, which starts with its context.
    unsafe fn on<C>(object: *mut C, verb: &'static str) -> Self {
        // SAFETY: as required of the caller.
        unsafe { Self::new(*object.cast(), verb) }
    }

    #[cold]
    fn refuse(self, error: &Error) -> c_int {
        // In an unknown libibverbs, not even the device's name is known to be where it was.
        if library().is_ok() {
            // SAFETY: promised in `new`.
            diagnostics::refused(unsafe { Uverbs::from_c(self.context) }.name(), self.verb, error);
        }
        error.errno()
    }

    /// 0 or an errno.
    fn status(self, body: impl FnOnce() -> Result<()>) -> c_int {
        body().map_or_else(|error| self.refuse(&error), |()| 0)
    }

    /// A count, or a negated errno.
    fn count(self, body: impl FnOnce() -> Result<u32>) -> c_int {
        body().map_or_else(|error| -self.refuse(&error), |count| count as c_int)
    }

    /// A pointer, or NULL with errno set.
    fn pointer<P>(self, body: impl FnOnce() -> Result<*mut P>) -> *mut P {
        body().unwrap_or_else(|error| {
            // Last, so that neither clean-up nor logging can change it.
            set_errno(self.refuse(&error));
            ptr::null_mut()
        })
    }

    /// As [`Self::pointer`], giving C its reference to a new object.
    fn object<T, P>(self, body: impl FnOnce() -> Result<Shared<T>>) -> *mut P {
        self.pointer(|| Ok(Shared::into_raw(body()?).cast()))
    }
}

/// C's reference to an object, on loan, unless the pointer is null.
///
/// # Safety
/// The contract.
unsafe fn optional<C, T, P>(c_struct: *mut P) -> Option<ManuallyDrop<Handle<C, T>>> {
    // SAFETY: the contract.
    (!c_struct.is_null()).then(|| unsafe { Object::handle_from_c(c_struct) })
}

/// Drops C's reference to an object, if `consent` agrees.
///
/// # Safety
/// The contract.
unsafe fn destroy_if<C: CStruct, T, P>(
    c_struct: *mut P,
    verb: &'static str,
    consent: impl FnOnce(&Handle<C, T>) -> Result<()>,
) -> c_int {
    // SAFETY: the contract.
    let (call, object) = unsafe { (Call::on(c_struct, verb), Object::<C, T>::handle_from_c(c_struct)) };
    call.status(|| consent(&object).map(|()| drop(ManuallyDrop::into_inner(object))))
}

/// Drops C's reference to an object, if the kernel destroys its side.
///
/// # Safety
/// The contract.
unsafe fn destroy<C: CStruct, T, P>(c_struct: *mut P, verb: &'static str) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy_if::<C, T, P>(c_struct, verb, |object| object.destroy_in_kernel()) }
}
