// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Telling the kernel when registered pages are unmapped or replaced.
//!
//! glibc's `free` and `realloc` unmap without calling `munmap`, so they are watched too. A process that
//! has registered nothing only has its calls passed on.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use efa_sim_kernel::Errno;
use efa_sim_kernel::protocol::Call;
use rustix::mm::MsyncFlags;

use crate::client::ask;
use crate::real::{self, early, next};

/// A bit for each 64 KiB of addresses, modulo 4 GiB, in which something was ever registered.
static REGISTERED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
/// The serial number of the latest registration, or 0.
static SERIAL: AtomicU64 = AtomicU64::new(0);
static NEXT_FREE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static NEXT_REALLOC: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// The allocator's `malloc_usable_size`, if it is glibc's. Others unmap through the functions here.
static USABLE_SIZE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

unsafe extern "C" {
    /// The end of the heap. `sbrk(0)` will not do: UCX replaces it with one that also sets the end,
    /// and so can undo another thread's `malloc`.
    safe static __curbrk: AtomicUsize;
}

fn bits(addresses: &Range<usize>) -> impl Iterator<Item = (&'static AtomicU64, u64)> {
    let granules = (addresses.start >> 16..addresses.end.div_ceil(1 << 16)).take(64 * REGISTERED.len());
    granules.map(|granule| (&REGISTERED[granule / 64 % REGISTERED.len()], 1 << (granule % 64)))
}

/// Starts watching a range that the kernel has pinned.
pub fn registered(addresses: Range<usize>, serial: u64) {
    bits(&addresses).for_each(|(word, bit)| _ = word.fetch_or(bit, Relaxed));
    SERIAL.fetch_max(serial, Release);
}

/// To be called in the child of a `fork`, whose pages are not those that were registered.
pub fn forked() {
    SERIAL.store(0, Relaxed);
}

/// The registrations that exist before a call. Another thread may reuse the addresses as soon as it returns.
#[derive(Clone, Copy)]
pub struct Before(u64);

impl Before {
    /// Those that exist now.
    pub fn now() -> Self {
        Self(SERIAL.load(Acquire))
    }

    fn may_overlap(self, addresses: &Range<usize>) -> bool {
        self.0 != 0 && !addresses.is_empty() && bits(addresses).any(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    /// Reports that the pages of these bytes have gone.
    pub fn unmapped(self, start: *mut c_void, length: usize) {
        self.report(Call::Unmapped, start.addr()..start.addr().saturating_add(length));
    }

    fn report(self, call: Call, addresses: Range<usize>) {
        if self.may_overlap(&addresses) {
            let page = real::page_size() as u64;
            let pages =
                [addresses.start as u64 / page * page, (addresses.end as u64).div_ceil(page).saturating_mul(page)];
            let _ = ask(call, self.0, pages);
        }
    }
}

early! {
    pub fn resolve_calls {
        real_munmap = munmap or SYS_munmap(address: *mut c_void, length: usize) -> c_int;
        real_madvise = madvise or SYS_madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int;
        real_mremap = mremap or SYS_mremap(
            address: *mut c_void, length: usize, new_length: usize, flags: c_int, target: *mut c_void
        ) -> *mut c_void;
    }
}

/// Finds the allocator's functions while `dlsym` cannot disturb the program's `dlerror`.
pub fn resolve_allocator() {
    NEXT_FREE.store(real::find("free\0"), Relaxed);
    NEXT_REALLOC.store(real::find("realloc\0"), Relaxed);
    if NEXT_FREE.load(Relaxed) == real::find("__libc_free\0") {
        USABLE_SIZE.store(real::find("malloc_usable_size\0"), Relaxed);
    }
}

/// libc's `munmap`, which also tells the kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn munmap(address: *mut c_void, length: usize) -> c_int {
    // SAFETY: the arguments go to the function that the caller meant them for.
    let (before, result) = (Before::now(), unsafe { real_munmap(address, length) });
    if result == 0 {
        before.unmapped(address, length);
    }
    result
}

/// libc's `madvise`, which also tells the kernel of discarded pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int {
    // SAFETY: as for `munmap`.
    let (before, result) = (Before::now(), unsafe { real_madvise(address, length, advice) });
    if result == 0 && advice == libc::MADV_DONTNEED {
        before.report(Call::Discarded, address.addr()..address.addr() + length);
    }
    result
}

/// libc's `mremap`, which also tells the kernel. As with `open`, the variadic argument can be declared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mremap(
    address: *mut c_void,
    length: usize,
    new_length: usize,
    flags: c_int,
    target: *mut c_void,
) -> *mut c_void {
    // SAFETY: as for `munmap`.
    let (before, result) = (Before::now(), unsafe { real_mremap(address, length, new_length, flags, target) });
    if result == address {
        let kept = new_length.next_multiple_of(real::page_size());
        before.unmapped(address.wrapping_byte_add(kept), length.saturating_sub(kept));
    } else if result != libc::MAP_FAILED {
        before.unmapped(address, length);
        before.unmapped(result, new_length);
    }
    result
}

/// libc's `shmat`. Whatever was registered at the segment's addresses has been replaced, as after `mmap`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmat(segment: c_int, address: *const c_void, flags: c_int) -> *mut c_void {
    let before = Before::now();
    // SAFETY: as for `munmap`. All zeros are a valid `shmid_ds`.
    unsafe {
        let result = next!(shmat: fn(c_int, *const c_void, c_int) -> *mut c_void)(segment, address, flags);
        let mut status: libc::shmid_ds = std::mem::zeroed();
        if before.0 != 0 && result != libc::MAP_FAILED && libc::shmctl(segment, libc::IPC_STAT, &mut status) == 0 {
            before.unmapped(result, status.shm_segsz);
        }
        result
    }
}

/// Runs a call of the allocator that may give up `block`, and reports what it has unmapped: the block
/// if it had a mapping of its own, or the top of the heap.
///
/// # Safety
/// `block` must be null or a live allocation.
unsafe fn releasing<T>(block: *mut c_void, release: impl FnOnce() -> T) -> T {
    let (before, usable_size) = (Before::now(), USABLE_SIZE.load(Relaxed));
    if before.0 == 0 || block.is_null() || usable_size.is_null() {
        return release();
    }
    let page = real::page_size();
    let top = || __curbrk.load(Relaxed).next_multiple_of(page);
    // SAFETY: the function has this type, and the caller vouches for `block`.
    let size =
        unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_void) -> usize>(usable_size)(block) };
    let (old_top, result) = (top(), release());
    before.report(Call::Unmapped, top()..old_top);
    // SAFETY: `MS_ASYNC` only looks whether the page is mapped.
    let is_unmapped = || unsafe { rustix::mm::msync(block.map_addr(|at| at / page * page), 1, MsyncFlags::ASYNC) } == Err(Errno::NOMEM);
    if size >= page && before.may_overlap(&(block.addr()..block.addr() + size)) && is_unmapped() {
        before.unmapped(block, size);
    }
    result
}

/// libc's `free`, which also tells the kernel of what it unmaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(block: *mut c_void) {
    static IS_SOUGHT: AtomicBool = AtomicBool::new(false);
    if NEXT_FREE.load(Relaxed).is_null() {
        // This call has come before the constructor. `dlsym` may free its last error message, which is then lost.
        if block.is_null() || IS_SOUGHT.swap(true, Relaxed) {
            return;
        }
        NEXT_FREE.store(real::find("free\0"), Relaxed);
    }
    // SAFETY: the argument goes to the function that the caller meant it for.
    unsafe {
        let real = std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_void)>(NEXT_FREE.load(Relaxed));
        releasing(block, || real(block));
    }
}

/// libc's `realloc`, which also tells the kernel of what it unmaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    type Realloc = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;
    if NEXT_REALLOC.load(Relaxed).is_null() {
        NEXT_REALLOC.store(real::find("realloc\0"), Relaxed);
    }
    // SAFETY: as for `free`.
    unsafe { releasing(block, || std::mem::transmute::<*mut c_void, Realloc>(NEXT_REALLOC.load(Relaxed))(block, size)) }
}
