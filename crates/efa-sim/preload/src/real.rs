// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Reaching the functions that this library replaces.

use efa_sim_kernel::Errno;

/// The next definition of a C function, as a pointer of the given type.
macro_rules! next {
    ($name:ident: fn($($argument:ty),*) -> $result:ty) => {
        $crate::real::next!($name: as unsafe extern "C" fn($($argument),*) -> $result)
    };
    ($name:ident: as $type:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static ADDRESS: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
        let mut address = ADDRESS.load(Relaxed);
        if address.is_null() {
            address = $crate::real::find(concat!(stringify!($name), "\0"));
            ADDRESS.store(address, Relaxed);
        }
        std::mem::transmute::<*mut libc::c_void, $type>(address)
    }};
}
pub(crate) use next;

/// Defines functions that pass a call on to its next definition, for calls that an allocator may make
/// at a time when `dlsym` cannot run. Until the constructor has called `$resolve`, each makes the system call.
macro_rules! early {
    (pub fn $resolve:ident {
        $($real:ident = $name:ident or $number:ident($($argument:ident: $type:ty),*) -> $result:ty;)*
    }) => {
        $(mod $real {
            pub static NEXT: std::sync::atomic::AtomicPtr<libc::c_void> =
                std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        }

        unsafe fn $real($($argument: $type),*) -> $result {
            let next = $real::NEXT.load(std::sync::atomic::Ordering::Relaxed);
            // SAFETY: the caller keeps the function's contract, and the pointer is null or that function.
            unsafe {
                match std::mem::transmute::<*mut libc::c_void, Option<unsafe extern "C" fn($($type),*) -> $result>>(next) {
                    Some(next) => next($($argument),*),
                    None => libc::syscall(libc::$number, $($argument as libc::c_long),*) as $result,
                }
            }
        })*

        /// Finds the functions that this module's own pass their calls on to.
        pub fn $resolve() {
            $($real::NEXT.store($crate::real::find(concat!(stringify!($name), "\0")), std::sync::atomic::Ordering::Relaxed);)*
        }
    };
}
pub(crate) use early;

/// Looks up a name that ends in a zero byte. A program that calls a function has a libc with it.
pub fn find(name: &str) -> *mut libc::c_void {
    // SAFETY: the names and versions are terminated.
    unsafe {
        let mut address = libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast());
        // Functions kept only for old binaries have no default version.
        for version in [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"] {
            if address.is_null() {
                address = libc::dlvsym(libc::RTLD_NEXT, name.as_ptr().cast(), version.as_ptr());
            }
        }
        if address.is_null() {
            libc::abort();
        }
        address
    }
}

/// Sets `errno`, and returns the value with which the caller reports failure.
pub fn fail<T>(errno: Errno, value: T) -> T {
    // SAFETY: libc gives every thread a valid errno.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    value
}

/// The size of a page.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
