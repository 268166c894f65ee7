// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Decides which copies of libibverbs the provider serves.

use core::ffi::CStr;

use efa_abi::private_abi::PrivateAbi;

use super::aside::{Reason, announce, is_disabled, stand_aside};
use super::driver::Driver;
use super::dynamic::{self, SharedObject};
use super::library::{Library, Unsupported};
use super::stock;
use crate::sys::driver::verbs_device_ops;

/// Registers `ops` with each libibverbs in the process that the provider can serve. A copy that never lists the
/// devices never calls us, and nothing short of that call tells which copy the program will use.
///
/// # Safety
/// Only the library's constructor calls this, and `ops` is as [`Driver::register`] requires.
pub unsafe fn attach(ops: verbs_device_ops) {
    // It is our own dependency, so it is loaded.
    let Some(installed) = SharedObject::loaded(c"libibverbs.so.1") else { return };
    if is_disabled() {
        stand_aside(&installed, &Reason::Asked);
    } else {
        // A wheel's copy is called `libibverbs-HASH.so.1`.
        let is_libibverbs = |name: &[u8]| name.windows(10).any(|part| part == b"libibverbs");
        // SAFETY: the caller's promises are passed on.
        let attach_to = |libibverbs: &SharedObject| unsafe { attach_to(libibverbs, &installed, ops) };
        SharedObject::all_named(is_libibverbs).filter(|copy| *copy != installed).for_each(|copy| attach_to(&copy));
        attach_to(&installed);
    }
    dynamic::forget_error();
}

/// # Safety
/// As for [`attach`].
unsafe fn attach_to(libibverbs: &SharedObject, installed: &SharedObject, ops: verbs_device_ops) {
    let abi = Library::abi_of(libibverbs);
    // SAFETY: this is a constructor.
    if abi.is_some_and(|abi| unsafe { is_shadowed(libibverbs, abi) }) {
        return;
    }
    // SAFETY: a libibverbs that is not shadowed calls its own functions. The loader runs one constructor at a time.
    let served = unsafe {
        Library::identify(libibverbs)
            .and_then(|library| Driver::register(ops, library).map_err(|_| Unsupported::OutOfMemory))
    };
    // The stock provider is built for the installed libibverbs, and cannot serve a bundled one of another ABI.
    if Library::abi_of(installed) != abi {
        return;
    }
    match served {
        // libibverbs gives a device to the first provider that has registered, so one that is already loaded wins.
        Ok(_) => stock::loaded_for(installed).iter().for_each(|provider| announce(provider, &Reason::CameFirst)),
        Err(why) => stand_aside(installed, &Reason::Unsupported(why)),
    }
}

/// Whether the loader sends this library's calls of its own private functions to another copy with the same ABI.
/// The two may differ in layout, so it is not even safe to measure. No C provider registers with it either.
///
/// # Safety
/// Only a constructor calls this.
unsafe fn is_shadowed(libibverbs: &SharedObject, abi: PrivateAbi) -> bool {
    const FUNCTION: &CStr = c"verbs_set_ops";
    let function_of = |library: &SharedObject| library.symbol(FUNCTION, Some(abi.version()));
    // SAFETY: this is a constructor.
    let loaded_earlier = SharedObject::own().is_some_and(|own| unsafe { libibverbs.precedes(&own) });
    // The loader searches the global scope, and then the libraries that were loaded together with the caller.
    let bound_to = match loaded_earlier {
        true => SharedObject::program().as_ref().and_then(function_of),
        false => dynamic::symbol_in_own_scope(FUNCTION, abi.version()),
    };
    bound_to.is_some() && bound_to != function_of(libibverbs)
}
