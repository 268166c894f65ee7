// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A kernel inside the program. With `--passive` processes share nothing, so each can answer its
//! own commands: far faster than a round trip, and possible under an emulator.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::rc::Rc;

use efa_sim_kernel::protocol::{PROFILE_FILE, Reply, Request};
use efa_sim_kernel::{Errno, Kernel, Process, Result, maps};
use efa_sim_model::fabric::HostId;
use efa_sim_model::profile::Profile;
use efa_sim_model::{Cluster, Config};

use crate::settings::settings;

struct Shared {
    /// A pthread mutex, which race detectors understand and which refuses re-entry.
    lock: UnsafeCell<libc::pthread_mutex_t>,
    /// The kernel, and this process as the kernel knows it.
    state: UnsafeCell<Option<(Kernel, Rc<Process>)>>,
}

// SAFETY: the state is reached only under the lock, and none of its `Rc`s leaves it.
unsafe impl Sync for Shared {}

static KERNEL: Shared =
    Shared { lock: UnsafeCell::new(libc::PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP), state: UnsafeCell::new(None) };

/// Answers a request, with a kernel that has this many devices. It is kept out of line so that the
/// requests of other runs do not pay for its stack.
#[inline(never)]
pub fn serve(devices: usize, request: Request) -> Result<Reply> {
    // The kernel's own `close` calls come back here, and are turned away.
    // SAFETY: the mutex is initialised and never moves.
    if unsafe { libc::pthread_mutex_lock(KERNEL.lock.get()) } != 0 {
        return Err(Errno::DEADLK);
    }
    // SAFETY: the lock is held.
    let state = unsafe { &mut *KERNEL.state.get() };
    let pid = std::process::id() as i32;
    let this_process = || Process::new(pid, "/proc/self".into());
    if state.is_none() {
        *state = boot(devices).map(|kernel| (kernel, this_process()));
    }
    let reply = state.as_mut().map(|(kernel, process)| {
        // A child of `fork` carries on with a copy of its parent's kernel.
        if process.pid() != pid {
            *process = this_process();
        }
        kernel.serve(HostId(0), process, request, &[])
    });
    unlock();
    reply.ok_or(Errno::IO)
}

fn boot(devices: usize) -> Option<Kernel> {
    let text = maps::read_file([settings().folder?.to_bytes(), b"/", PROFILE_FILE.as_bytes()].concat()).ok()?;
    let profile = Profile::parse(std::str::from_utf8(&text).ok()?).ok()?;
    // SAFETY: the handlers only work the mutex.
    unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(renew_lock)) };
    Some(Kernel::new(Cluster::new(Config { passive: true, ..Config::new(profile, devices) }, None)))
}

extern "C" fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(KERNEL.lock.get()) };
}

extern "C" fn unlock() {
    // SAFETY: as in `lock`; an error-checking mutex refuses a caller that does not hold it.
    unsafe { libc::pthread_mutex_unlock(KERNEL.lock.get()) };
}

/// A child has another thread id, and so could not unlock what its parent locked.
extern "C" fn renew_lock() {
    // SAFETY: the child has only this thread.
    unsafe { *KERNEL.lock.get() = libc::PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP };
}

/// glibc's allocator by its private names, so that a program which counts or fails its own
/// allocations does not see those of its kernel.
struct Unobserved;

#[global_allocator]
static ALLOCATOR: Unobserved = Unobserved;

unsafe extern "C" {
    // Sanitizers replace `__libc_memalign`, but neither of these.
    fn __libc_malloc(size: usize) -> *mut c_void;
    fn __libc_free(pointer: *mut c_void);
}

// SAFETY: glibc's allocator is thread-safe, and a layout that it cannot align is refused.
unsafe impl GlobalAlloc for Unobserved {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.align() > align_of::<libc::max_align_t>() {
            return std::ptr::null_mut();
        }
        // SAFETY: no preconditions.
        unsafe { __libc_malloc(layout.size()).cast() }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, _: Layout) {
        // SAFETY: the pointer came from `alloc`.
        unsafe { __libc_free(pointer.cast()) }
    }
}
