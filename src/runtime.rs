// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What `std` would provide. Going without it keeps the library small and dependent on the C library alone.

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::c_int;
use core::panic::PanicInfo;
use core::ptr;

/// What `malloc` guarantees on both architectures. No type here asks for more.
const MALLOC_ALIGNMENT: usize = 16;

struct Malloc;

// SAFETY: the C allocator keeps `GlobalAlloc`'s contract up to `MALLOC_ALIGNMENT`; larger requests fail.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.align() > MALLOC_ALIGNMENT {
            return ptr::null_mut();
        }
        // SAFETY: `malloc` accepts any size.
        unsafe { libc::malloc(layout.size()).cast() }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if layout.align() > MALLOC_ALIGNMENT {
            return ptr::null_mut();
        }
        // SAFETY: `calloc` accepts any size.
        unsafe { libc::calloc(1, layout.size()).cast() }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller got `block` from this allocator.
        unsafe { libc::free(block.cast()) }
    }
}

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

#[panic_handler]
fn panic(panic: &PanicInfo) -> ! {
    crate::os::log::to_stderr(format_args!("internal error: {panic}"));
    abort()
}

extern "C" fn abort() -> ! {
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}

// The compiled code refers to the unwinder, though no panic unwinds. The version script keeps these stand-ins local.

/// Tells the unwinder what to do in one of our frames. A cancelled thread passes through, because it ends only where
/// the frames own nothing (see `os::cancel`). No exception may.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality(_version: c_int, actions: c_int) -> c_int {
    const UA_FORCE_UNWIND: c_int = 8;
    const URC_CONTINUE_UNWIND: c_int = 8;
    if actions & UA_FORCE_UNWIND == 0 {
        abort();
    }
    URC_CONTINUE_UNWIND
}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    abort()
}

// Without `std`, nothing else asks for the C library. Before glibc 2.34 it was several files.
#[link(name = "dl")]
#[link(name = "pthread")]
#[link(name = "c")]
unsafe extern "C" {}
