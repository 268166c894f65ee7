// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The library that `efa-sim` loads into every program of a run.
//!
//! It holds no device state. It points the device's paths at the run's folder, and turns the
//! system calls made on an open device into requests to the `efa-sim` process. It also tells the
//! device what the rings cannot: when the program posts, polls, and unmaps registered memory.
//!
//! Every export is a C function, and has the safety contract of the one that it replaces.

#![allow(clippy::missing_safety_doc)]

mod admission;
mod arming;
mod client;
mod descriptor;
mod device;
mod explain;
mod files;
mod in_process;
mod netlink;
mod news;
mod objects;
mod paths;
mod polling;
mod posting;
mod real;
mod sampling;
mod settings;
mod unmapping;
mod verbs;

use std::ffi::c_char;

/// AddressSanitizer refuses to start behind a preloaded library, unless it is told to.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        // The settings are read now, before the program can change its environment.
        settings::settings();
        device::resolve_mmap();
        unmapping::resolve_calls();
        unmapping::resolve_allocator();
    }
    construct
};

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = admission::report_if_unreached;
