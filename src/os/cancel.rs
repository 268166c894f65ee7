// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Thread cancellation.
//!
//! A cancelled thread leaves its stack frames without running any Rust destructor. So the provider holds
//! cancellation off around each call that could act on it, and lets a thread end only in the wait of
//! `ibv_destroy_cq`, where it holds no lock of ours and owns nothing.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

/// A function that runs when a thread is cancelled.
pub type CleanUp = unsafe extern "C" fn(*mut c_void);

/// Room for `struct _pthread_cleanup_buffer`.
type CleanUpBuffer = [usize; 4];

unsafe extern "C" {
    // `pthread_cleanup_push` is a macro around `setjmp`, which Rust cannot call. These are its function forms.
    fn _pthread_cleanup_push(buffer: *mut CleanUpBuffer, clean_up: CleanUp, argument: *mut c_void);
    fn _pthread_cleanup_pop(buffer: *mut CleanUpBuffer, run: c_int);
    fn pthread_setcancelstate(state: c_int, old_state: *mut c_int) -> c_int;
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
fn swap_state(mut state: c_int) -> c_int {
    // SAFETY: the old state goes to a local variable.
    unsafe { pthread_setcancelstate(state, &mut state) };
    state
}

/// Runs `body`, in which the thread may end. If it does, `clean_up` is called with `argument` on the way out.
///
/// # Safety
/// No Rust frame on the stack, `body`'s included, holds a lock or a value that needs to be dropped. `clean_up` is safe
/// to call at each cancellation point in `body`.
#[inline(always)]
pub unsafe fn with_clean_up<R>(clean_up: CleanUp, argument: *mut c_void, body: impl FnOnce() -> R) -> R {
    let mut buffer = MaybeUninit::uninit();
    // SAFETY: the buffer stays in place until it is popped, or until the C library has used it to end the thread.
    unsafe {
        _pthread_cleanup_push(buffer.as_mut_ptr(), clean_up, argument);
        let result = body();
        _pthread_cleanup_pop(buffer.as_mut_ptr(), 0);
        result
    }
}

/// Unlocks `mutex` if this thread holds it, as it does when it has been cancelled in `pthread_cond_wait`. Returns
/// whether it did.
///
/// # Safety
/// `mutex` is an initialised mutex of the default kind.
pub unsafe fn unlock_if_held(mutex: *mut libc::pthread_mutex_t) -> bool {
    /// The place of `__owner`, which follows `__lock` and `__count` in glibc's public definition.
    const OWNER: usize = 2;
    // SAFETY: the owner is an aligned integer, which has this thread's id only if this thread stored it.
    unsafe {
        let owner = AtomicI32::from_ptr(mutex.cast::<i32>().add(OWNER)).load(Relaxed);
        i64::from(owner) == libc::syscall(libc::SYS_gettid) && libc::pthread_mutex_unlock(mutex) == 0
    }
}
