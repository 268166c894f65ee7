// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Safe interfaces to the parts of the C library that the control path needs.

pub mod cancel;
pub mod log;
mod mapping;
pub mod memlock;
mod text;
pub mod tracepoint;

use core::ffi::{CStr, c_char, c_int};

pub use mapping::DeviceFile;
pub use text::{Line, Lossy, joined};

/// This thread's `errno`.
pub fn errno() -> c_int {
    // SAFETY: the C library gives each thread a location of its own, which lasts as long as the thread.
    unsafe { *libc::__errno_location() }
}

/// Sets this thread's `errno`.
pub fn set_errno(errno: c_int) {
    // SAFETY: the C library gives each thread a location of its own, which lasts as long as the thread.
    unsafe { *libc::__errno_location() = errno }
}

/// Runs `body`, and then puts `errno` back as it was.
pub fn keeping_errno<R>(body: impl FnOnce() -> R) -> R {
    let saved = errno();
    let result = body();
    set_errno(saved);
    result
}

/// Gives `read` the value of an environment variable, if it is set. A set-user-ID program is shown none.
pub fn with_variable<R>(name: &CStr, read: impl FnOnce(&CStr) -> R) -> Option<R> {
    unsafe extern "C" {
        fn secure_getenv(name: *const c_char) -> *const c_char;
    }
    // SAFETY: the name is a C string, and so is a result that is not null. It lasts until the program changes the
    // environment, which POSIX forbids while another thread reads it.
    unsafe {
        let value = secure_getenv(name.as_ptr());
        (!value.is_null()).then(|| read(CStr::from_ptr(value)))
    }
}
