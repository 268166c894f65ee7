// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `libefa-run --require`: ends a process in which another provider opens an EFA.
//!
//! Every C provider starts a context by calling libibverbs' `_verbs_init_and_alloc_context`. This library is preloaded,
//! and defines that function without a version, so it gets the call whatever the provider's file or ABI is called. Our
//! provider looks the function up in libibverbs itself, and never comes here.
//!
//! A provider that is linked statically calls its own copy of that function, and is caught at its first `ioctl`.

#![no_std]

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use core::mem::{self, MaybeUninit};
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr};

use efa_abi::verbs::ibv_device;

const RDMA_DRIVER_EFA: u32 = 17;
const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
/// The place of `driver_id` in that request's header, in 32-bit words.
const DRIVER_ID: usize = 4;

type Init = unsafe extern "C" fn(*mut ibv_device, c_int, usize, usize, u32) -> *mut c_void;
type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;

unsafe extern "C" {
    fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _verbs_init_and_alloc_context(
    device: *mut ibv_device,
    fd: c_int,
    size: usize,
    offset: usize,
    driver_id: u32,
) -> *mut c_void {
    let mut provider = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: libibverbs follows each device with a pointer to its provider's operations, which are static data of that
    // provider. It is loaded, and depends on the libibverbs whose function has the signature of this one.
    unsafe {
        libc::dladdr(device.add(1).cast::<*const c_void>().read(), provider.as_mut_ptr());
        let provider = provider.assume_init().dli_fname;
        if driver_id == RDMA_DRIVER_EFA {
            refuse(if provider.is_null() { c"an unknown file" } else { CStr::from_ptr(provider) }, why_not_ours());
        }
        // The provider's libibverbs need not be in the global scope, unless the provider is part of the program.
        let handle = libc::dlopen(provider, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let scope = if handle.is_null() { libc::RTLD_NEXT } else { handle };
        let function = libc::dlsym(scope, c"_verbs_init_and_alloc_context".as_ptr());
        mem::transmute::<*mut c_void, Init>(function)(device, fd, size, offset, driver_id)
    }
}

fn why_not_ours() -> &'static CStr {
    // SAFETY: a variable's value is a C string.
    unsafe {
        let disable = libc::getenv(c"LIBEFA_DISABLE".as_ptr());
        match disable.is_null() || matches!(CStr::from_ptr(disable).to_bytes(), b"" | b"0") {
            true => c"libefa-rs has stood aside, or that provider was loaded first",
            false => c"LIBEFA_DISABLE is set",
        }
    }
}

/// The `ioctl` that ours hides. It is found at the start, because a signal handler or a child of `fork` may call first.
static NEXT_IOCTL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = find_next_ioctl;

extern "C" fn find_next_ioctl() {
    // SAFETY: the name is a C string.
    NEXT_IOCTL.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"ioctl".as_ptr()) }, Relaxed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    static HAS_LIBIBVERBS: AtomicBool = AtomicBool::new(false);
    // SAFETY: the argument of that request is its header, and nothing is loaded. The arguments then go to the function
    // that the caller meant them for.
    unsafe {
        if request as u32 == RDMA_VERBS_IOCTL
            && !HAS_LIBIBVERBS.load(Relaxed)
            && !argument.is_null()
            && argument.cast::<u32>().add(DRIVER_ID).read_unaligned() == RDMA_DRIVER_EFA
        {
            // Our provider depends on this library, so a command in a process without it is another provider's.
            if libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null() {
                refuse(c"a provider of its own", c"it is linked statically with rdma-core");
            }
            HAS_LIBIBVERBS.store(true, Relaxed);
        }
        // Another library's constructor may call before ours has run.
        if NEXT_IOCTL.load(Relaxed).is_null() {
            find_next_ioctl();
        }
        mem::transmute::<*mut c_void, Ioctl>(NEXT_IOCTL.load(Relaxed))(fd, request, argument)
    }
}

/// Failing the call would not do: libfabric and UCX would go on over TCP.
fn refuse(provider: &CStr, why: &CStr) -> ! {
    let mut printable = [0u8; 512];
    for (place, &byte) in printable.iter_mut().take(511).zip(provider.to_bytes()) {
        *place = if byte.is_ascii_control() { b'?' } else { byte };
    }
    // SAFETY: `printable` is a C string, and the format matches its arguments.
    unsafe {
        let format = c"libefa-run: --require ends this process, which would get an EFA from %s: %s\n";
        dprintf(libc::STDERR_FILENO, format.as_ptr(), printable.as_ptr(), why.as_ptr());
        libc::_exit(125)
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}

// Without `std`, nothing else asks for the C library. Before glibc 2.34 it was several files.
#[link(name = "dl")]
#[link(name = "c")]
unsafe extern "C" {}
