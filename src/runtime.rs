//! What `std` would provide. Going without it keeps the library small and dependent on the C library alone.

use core::alloc::{GlobalAlloc, Layout};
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
    crate::ibverbs::log::to_stderr(format_args!("internal error: {panic}"));
    abort()
}

extern "C" fn abort() -> ! {
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}

// The precompiled `core` and `alloc` refer to the unwinder, though nothing here unwinds. The version script keeps
// these stand-ins local.

#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() -> ! {
    abort()
}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    abort()
}

// Without `std`, nothing else asks for the C library.
#[link(name = "c")]
unsafe extern "C" {}
