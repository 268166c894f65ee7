// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run --provider`, through the dynamic linker's auditing interface. A search path would
//! lose to a `DT_RPATH`, and preloading the provider would break every program that has no
//! libibverbs.
//!
//! An auditor gets its own copy of each library that it needs, and a second libc blinds valgrind.
//! So this one needs none. Its reads are volatile lest the compiler turn a loop into `strlen`.

#![no_std]

use core::ffi::{c_int, c_uint};
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

static PROVIDER: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());

/// What follows `prefix` in `text`, if `text` starts with it.
///
/// # Safety
/// `text` must be a C string, and `prefix` may have a zero byte only at its end.
unsafe fn after(mut text: *const u8, prefix: &[u8]) -> Option<*const u8> {
    for &expected in prefix {
        // SAFETY: a mismatch stops the loop at the terminator at the latest.
        if unsafe { text.read_volatile() } != expected {
            return None;
        }
        text = text.wrapping_add(1);
    }
    Some(text)
}

/// # Safety
/// `path` must be a C string.
unsafe fn file_name(mut path: *const u8) -> *const u8 {
    let mut name = path;
    loop {
        // SAFETY: the loop stops at the terminator.
        match unsafe { path.read_volatile() } {
            0 => return name,
            b'/' => name = path.wrapping_add(1),
            _ => {}
        }
        path = path.wrapping_add(1);
    }
}

type Strings = *const *const u8;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, Strings, Strings) = find_provider;

unsafe extern "C" fn find_provider(_count: c_int, _arguments: Strings, mut environment: Strings) {
    // SAFETY: glibc passes the environment, a list of C strings that ends in a null pointer.
    unsafe {
        while !environment.read().is_null() {
            if let Some(path) = after(environment.read(), b"EFA_SIM_PROVIDER=") {
                PROVIDER.store(path.cast_mut(), Relaxed);
            }
            environment = environment.add(1);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn la_version(version: c_uint) -> c_uint {
    // The one hook used here is the same in both versions so far.
    version.min(2)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn la_objsearch(path: *const u8, _cookie: *mut usize, stage: c_uint) -> *const u8 {
    const AS_REQUESTED: c_uint = 1;
    let provider = PROVIDER.load(Relaxed);
    // SAFETY: the dynamic linker passes a C string.
    let is_provider = unsafe {
        let name = file_name(path);
        after(name, b"libefa.so.1\0").is_some()
            || after(name, b"libefa.so\0").is_some()
            || after(name, b"libefa-rdmav").is_some()
    };
    if stage == AS_REQUESTED && is_provider && !provider.is_null() { provider } else { path }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // Nothing above can panic, and there is no libc to abort with.
    loop {
        core::hint::spin_loop();
    }
}
