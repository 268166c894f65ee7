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
