// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The library that `efa-sim` loads into every program of a run.
//!
//! It holds no device state. It points the device's paths at the run's folder, and turns the
//! system calls made on an open device into requests to the `efa-sim` process.
//!
//! Every export is a C function, and has the safety contract of the one that it replaces.

#![allow(clippy::missing_safety_doc)]

mod arming;
mod client;
mod device;
mod files;
mod in_process;
mod netlink;
mod paths;
mod real;

use std::ffi::{CStr, c_char};

/// AddressSanitizer refuses to start behind a preloaded library, unless it is told to.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        // Now, before the program can change its environment.
        client::settings();
        device::resolve_mmap();
    }
    construct
};

/// Looks a variable up without allocating.
fn variable(name: &str) -> Option<&'static CStr> {
    let mut terminated = [0_u8; 32];
    terminated.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
    // SAFETY: the name is terminated, and glibc never frees the strings of the environment.
    unsafe { libc::getenv(terminated.as_ptr().cast()).as_ref().map(|value| CStr::from_ptr(value)) }
}
