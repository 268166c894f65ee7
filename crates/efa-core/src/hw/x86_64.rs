// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Ordering on x86-64. These are the barriers of AWS's own drivers, the only ones known to work on the hardware.
//! `atomic::fence` would order against other CPUs only.

use core::arch::asm;
use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

#[inline(always)]
fn compiler_barrier() {
    // SAFETY: there is no instruction. The block only tells the compiler that any memory may be read or written.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

/// Orders write-combining stores: the send ring against its doorbell, in both directions.
#[inline(always)]
pub fn flush_write_combining() {
    // SAFETY: a fence changes no state.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) }
}

/// Comes before a batch's first store to the send ring, unless a lock's atomic instruction has done the same job.
#[inline(always)]
pub fn before_write_combining(after_atomic: bool) {
    if !after_atomic {
        flush_write_combining();
    }
}

/// Orders receive descriptors before their doorbell.
#[inline(always)]
pub fn before_receive_doorbell() {
    compiler_barrier();
}

/// Orders the read of a phase bit before those of its entry and the payload.
///
/// The kernel allocates a CQ's ring as ordinary cached pages, from which x86-64 does not reorder loads. AWS's kernel driver
/// reads the same entries behind `dma_rmb()`, which is a compiler barrier here. A dmabuf may be write-combining memory,
/// where loads can pass each other.
#[inline(always)]
pub fn after_phase(in_dmabuf: bool) {
    compiler_barrier();
    if in_dmabuf {
        // SAFETY: a fence changes no state.
        unsafe { asm!("lfence", options(nostack, preserves_flags)) }
    }
}

/// Orders the read of a counter before those of the data that it counts.
#[inline(always)]
pub fn after_counter() {
    compiler_barrier();
}

/// Stores 64 bytes of a WQE, as eight ascending words. `word` gives each by its index.
///
/// # Safety
/// `to` is 8-aligned and writable for 64 bytes.
#[inline(always)]
pub unsafe fn store_block(to: *mut u64, word: impl Fn(usize) -> u64) {
    // The optimiser does not always unroll a loop, and `word` is cheap only for a constant index.
    macro_rules! store {
        ($($index:literal)*) => {$(
            // SAFETY: the index is below 8, so the word is inside the caller's 64 bytes.
            unsafe { to.add($index).write_volatile(word($index)) };
        )*};
    }
    store!(0 1 2 3 4 5 6 7);
}

/// Writes a doorbell with one 32-bit store. It is assembly because arming a CQ races with its poller by design,
/// which a volatile store may not, and because an atomic one may be merged with the next.
///
/// # Safety
/// `register` is aligned and writable.
#[inline(always)]
pub unsafe fn store_register(register: *mut u32, value: u32) {
    // SAFETY: the instruction writes only the register, which the caller says is writable.
    unsafe { asm!("mov dword ptr [{}], {:e}", in(reg) register, in(reg) value, options(nostack, preserves_flags)) }
}

/// Starts fetching the cache line at `address`, without waiting for it.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: the instruction is a hint, which cannot fault and changes no state.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}
