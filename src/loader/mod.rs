// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Decides, when the library is loaded, which copies of libibverbs it serves, and stands aside where it cannot.

pub mod forward;
mod stock;

use core::ffi::CStr;
use core::fmt;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use efa_abi::private_abi::PrivateAbi;

use crate::ibverbs::{Driver, Library, Unsupported};
use crate::os::dynamic::{self, SharedObject};
use crate::os::{Lossy, log, with_variable};
use crate::sys::driver::verbs_device_ops;

/// Registers `ops` with each libibverbs in the process that the provider can serve. A copy that never lists the
/// devices never calls us, and nothing short of that call tells which copy the program will use.
///
/// # Safety
/// Only the library's constructor calls this, and `ops` is as [`Driver::register`] requires.
pub unsafe fn attach(ops: verbs_device_ops) {
    let installed = SharedObject::loaded(c"libibverbs.so.1");
    for libibverbs in SharedObject::all_defining(c"IBVERBS_1.1") {
        let abi = Library::abi_of(&libibverbs);
        // SAFETY: this is a constructor.
        if abi.is_some_and(|abi| unsafe { is_shadowed(&libibverbs, abi) }) {
            continue;
        }
        // The stock provider is built for the installed libibverbs, and cannot serve a bundled one of another ABI.
        let installed = installed.as_ref().filter(|installed| Library::abi_of(installed) == abi);
        // SAFETY: this is a constructor, the caller vouches for `ops`, and the library is not shadowed.
        match (unsafe { serve(&libibverbs, ops) }, installed) {
            (Ok(()), Some(installed)) => note_earlier_provider(installed),
            (Err(why), Some(installed)) => stand_aside(installed, &why),
            (_, None) => {}
        }
    }
    dynamic::forget_error();
}

/// Why the provider leaves the devices to the stock one.
enum Reason<'a> {
    Asked,
    Unsupported(Unsupported<'a>),
    CameFirst,
}

impl fmt::Display for Reason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Asked => f.write_str("LIBEFA_DISABLE is set"),
            Self::Unsupported(why) => why.fmt(f),
            Self::CameFirst => f.write_str("it was loaded first"),
        }
    }
}

/// # Safety
/// As for [`attach`], and `libibverbs` is not shadowed.
unsafe fn serve(libibverbs: &SharedObject, ops: verbs_device_ops) -> Result<(), Reason<'_>> {
    if is_disabled() {
        return Err(Reason::Asked);
    }
    // SAFETY: a libibverbs that is not shadowed calls its own functions. The loader runs one constructor at a time.
    unsafe {
        let library = Library::identify(libibverbs).map_err(Reason::Unsupported)?;
        Driver::register(ops, library).map(drop).map_err(|_| Reason::Unsupported(Unsupported::OutOfMemory))
    }
}

#[inline(never)]
fn is_disabled() -> bool {
    with_variable(c"LIBEFA_DISABLE", |value| !value.is_empty() && value != c"0").unwrap_or(false)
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

/// libibverbs gives a device to the first provider that has registered, so one that is already loaded wins.
fn note_earlier_provider(libibverbs: &SharedObject) {
    if let Some(provider) = stock::loaded_for(libibverbs) {
        announce(&provider, &Reason::CameFirst);
    }
}

/// Loads the stock provider, because libibverbs may have loaded us in its place and then looks no further.
fn stand_aside(libibverbs: &SharedObject, why: &Reason) {
    match stock::loaded_for(libibverbs).or_else(|| stock::load_for(libibverbs)) {
        Some(provider) => announce(&provider, why),
        None => log::to_stderr(format_args!("EFA devices are disabled: {why}; found no stock provider")),
    }
}

/// Says once that `provider` has the devices, unless the user asked for that.
#[inline(never)]
fn announce(provider: &SharedObject, why: &Reason) {
    static ANNOUNCED: AtomicBool = AtomicBool::new(false);
    if !is_disabled() && !ANNOUNCED.swap(true, Relaxed) {
        log::to_stderr(format_args!("standing aside for the stock provider {}: {why}", Lossy(provider.path())));
    }
}
