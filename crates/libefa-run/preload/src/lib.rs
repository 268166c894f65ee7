// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The `libefa.so.1` that `libefa-run` preloads. Each `efadv_*` function jumps to the provider's.
//!
//! Only a preloaded library wins over a `DT_RPATH`, which every program of a conda environment has. The provider itself
//! will not do: it depends on libibverbs, so it would bring the host's copy into every process, ahead of the one that
//! the program would have chosen. This library depends on libc alone, and leaves the provider for libibverbs to load.

#![no_std]

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::{self, MaybeUninit};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::{hint, ptr};

use efa_abi::verbs::ibv_context;

unsafe extern "C" {
    fn asprintf(text: *mut *mut c_char, format: *const c_char, ...) -> c_int;
    fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = take_development_name;

/// Makes `dlopen("libefa.so")` give this library too. Our `DT_RPATH` is the folder of links that we were loaded from,
/// where that name leads to this file, and the dynamic loader remembers each name by which it has found a library.
extern "C" fn take_development_name() {
    // The linker drops what nothing refers to. `efa-doctor` reads this to tell whose library a file is.
    hint::black_box(concat!("@(#)libefa-rs ", env!("CARGO_PKG_VERSION"), "\0"));
    // SAFETY: nothing is loaded. `errno` is this thread's, and a program may rely on its being 0 at the start.
    unsafe {
        let errno = *libc::__errno_location();
        libc::dlopen(c"libefa.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        libc::dlerror();
        *libc::__errno_location() = errno;
    }
}

/// Every `efadv_*` function takes at most four integers or pointers, and returns one. Both calling conventions pass
/// them in registers, so this type can hand on the arguments of any.
type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> usize;

/// What a function's first argument points to.
enum First {
    Context,
    /// A PD, a QP or the like. Each starts with a pointer to its context.
    Object,
}

/// One exported function.
struct Export {
    /// Its name, which ends in a NUL.
    name: &'static str,
    first: First,
    /// The provider's function of that name, or null until the first call of any export.
    target: AtomicPtr<c_void>,
}

macro_rules! forward {
    ($($name:ident($first:ident),)*) => {
        $(mod $name {
            use super::*;

            pub(super) static EXPORT: Export = Export {
                name: concat!(stringify!($name), "\0"),
                first: First::$first,
                target: AtomicPtr::new(ptr::null_mut()),
            };

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize) -> usize {
                // SAFETY: a target takes these arguments, which are the application's.
                unsafe {
                    match mem::transmute::<*mut c_void, Option<Function>>(EXPORT.target.load(Acquire)) {
                        Some(target) => target(a, b, c, d),
                        None => first_call(a, b, c, d, &EXPORT),
                    }
                }
            }
        })*

        static EXPORTS: &[&Export] = &[$(&$name::EXPORT),*];
    };
}

forward! {
    efadv_cq_from_ibv_cq_ex(Object),
    efadv_create_comp_cntr(Context),
    efadv_create_cq(Context),
    efadv_create_driver_qp(Object),
    efadv_create_qp_ex(Context),
    efadv_get_max_rq_depth(Context),
    efadv_get_max_sq_depth(Context),
    efadv_qp_from_ibv_qp_ex(Object),
    efadv_query_ah(Object),
    efadv_query_cq(Object),
    efadv_query_device(Context),
    efadv_query_mr(Object),
    efadv_query_qp_wqs(Object),
}

/// Finds every export's target, so that the data path never waits for the dynamic loader, and calls that of `called`.
/// A failure ends the process, as one of lazy binding does.
///
/// # Safety
/// The arguments are those of a call of `called`.
#[cold]
unsafe extern "C" fn first_call(a: usize, b: usize, c: usize, d: usize, called: &Export) -> usize {
    let mut provider = our_provider();
    // SAFETY: a context holds its device, which libibverbs follows with a pointer into its provider's data. Each handle
    // that is used is open, each name is a C string, and the format matches its argument.
    unsafe {
        // Ours cannot load on a host with no libibverbs. A wheel that bundles both libraries works there, on its own.
        if provider.is_null() && a != 0 {
            let context: *const ibv_context = match called.first {
                First::Context => ptr::with_exposed_provenance(a),
                First::Object => *ptr::with_exposed_provenance(a),
            };
            let path = path_at(*(*context).device.add(1).cast());
            provider = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        }
        for export in EXPORTS.iter().filter(|_| !provider.is_null()) {
            let function = libc::dlsym(provider, export.name.as_ptr().cast());
            if path_at(function) != own_path() {
                export.target.store(function, Release);
            }
        }
        libc::dlerror();
        let Some(target) = mem::transmute::<*mut c_void, Option<Function>>(called.target.load(Acquire)) else {
            dprintf(libc::STDERR_FILENO, c"libefa-run: found no provider that has %s\n".as_ptr(), called.name.as_ptr());
            libc::_exit(127)
        };
        target(a, b, c, d)
    }
}

/// A handle of `provider.so`, a link beside the one that we were loaded by, or null. As a rule libibverbs has loaded
/// that file already, as its plugin.
fn our_provider() -> *mut c_void {
    let (own, mut path) = (own_path(), ptr::null_mut());
    let folder = own.to_bytes().iter().rposition(|&byte| byte == b'/').unwrap_or(0);
    // SAFETY: the format matches its arguments, and `path` is used only once it is set. The library is our provider.
    unsafe {
        if asprintf(&mut path, c"%.*s/provider.so".as_ptr(), folder as c_int, own.as_ptr()) < 0 {
            return ptr::null_mut();
        }
        let provider = libc::dlopen(path, libc::RTLD_NOW);
        libc::free(path.cast());
        provider
    }
}

fn own_path() -> &'static CStr {
    path_at(take_development_name as *const c_void)
}

/// The path of the library in which `address` lies, or an empty one. Providers, like this library, stay loaded.
fn path_at(address: *const c_void) -> &'static CStr {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is only compared. The struct is all pointers, and its path is null or a C string.
    unsafe {
        libc::dladdr(address, found.as_mut_ptr());
        let path = found.assume_init().dli_fname;
        if path.is_null() { c"" } else { CStr::from_ptr(path) }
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
