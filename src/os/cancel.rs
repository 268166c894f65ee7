// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Thread cancellation.
//!
//! A cancelled thread leaves its stack frames without running any Rust destructor. So the provider holds
//! cancellation off around each call that could act on it, and lets a thread end only at chosen points, where it
//! holds no lock and owns nothing.

use core::ffi::c_int;
use core::ptr;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old_state: *mut c_int) -> c_int;
}

// These two unwind the stack when they end the thread.
unsafe extern "C-unwind" {
    fn pthread_testcancel();
    fn nanosleep(time: *const libc::timespec, left: *mut libc::timespec) -> c_int;
}

/// Runs `body` with cancellation disabled. A request stays pending until the thread's next cancellation point.
#[inline]
pub fn held_off<R>(body: impl FnOnce() -> R) -> R {
    let state = swap_state(PTHREAD_CANCEL_DISABLE);
    let result = body();
    swap_state(state);
    result
}

/// With deferred cancellation, enabling it is not itself a cancellation point.
#[inline(never)]
fn swap_state(mut state: c_int) -> c_int {
    // SAFETY: the old state goes to a local variable.
    unsafe { pthread_setcancelstate(state, &mut state) };
    state
}

/// Ends the thread if it has been cancelled.
///
/// # Safety
/// No Rust frame on the stack holds a lock or a value that needs to be dropped.
#[inline(always)]
pub unsafe fn point() {
    // SAFETY: the caller says that the frames may be abandoned.
    unsafe { pthread_testcancel() }
}

/// Sleeps for a moment, and ends the thread if it is cancelled meanwhile.
///
/// # Safety
/// No Rust frame on the stack holds a lock or a value that needs to be dropped.
#[inline(always)]
pub unsafe fn pause() {
    // SAFETY: the caller says that the frames may be abandoned, and the time left is not asked for.
    unsafe { nanosleep(&libc::timespec { tv_sec: 0, tv_nsec: 500_000 }, ptr::null_mut()) };
}
