// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Ordering on aarch64. These are rdma-core's barriers, the only ones known to work on the hardware.
//! `atomic::fence` would order against other CPUs only.

use core::arch::aarch64::uint64x2_t;
use core::arch::asm;
use core::mem::transmute;

/// Orders write-combining stores: the send ring against its doorbell, in both directions.
#[inline(always)]
pub fn flush_write_combining() {
    // SAFETY: a barrier changes no state.
    unsafe { asm!("dsb st", options(nostack, preserves_flags)) }
}

/// Comes before a batch's first store to the send ring. On Arm a lock does not order device memory.
#[inline(always)]
pub fn before_write_combining(_after_atomic: bool) {
    flush_write_combining();
}

/// Orders receive descriptors before their doorbell.
#[inline(always)]
pub fn before_receive_doorbell() {
    // SAFETY: a barrier changes no state.
    unsafe { asm!("dmb oshst", options(nostack, preserves_flags)) }
}

/// Orders the read of a phase bit before those of its entry and the payload.
#[inline(always)]
pub fn after_phase(_in_dmabuf: bool) {
    // SAFETY: a barrier changes no state.
    unsafe { asm!("dmb oshld", options(nostack, preserves_flags)) }
}

/// Orders the read of a counter before those of the data that it counts.
#[inline(always)]
pub fn after_counter() {
    after_phase(true);
}

/// Stores 64 bytes of a WQE with one instruction, so that they leave the core as one write. `word` gives each
/// of the eight words by its index.
///
/// # Safety
/// `to` is 8-aligned and writable for 64 bytes.
#[inline(always)]
pub unsafe fn store_block(to: *mut u64, word: impl Fn(usize) -> u64) {
    // `st4` interleaves: it stores the low lanes of its four registers, then the high ones.
    // SAFETY: any two words are a valid vector.
    let lanes = |low, high| unsafe { transmute::<[u64; 2], uint64x2_t>([low, high]) };
    // SAFETY: the instruction writes only the 64 bytes that the caller says are writable.
    unsafe {
        asm!(
            "st4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            to = in(reg) to,
            in("v0") lanes(word(0), word(4)),
            in("v1") lanes(word(1), word(5)),
            in("v2") lanes(word(2), word(6)),
            in("v3") lanes(word(3), word(7)),
            options(nostack, preserves_flags),
        );
    }
}

/// Writes a doorbell with one 32-bit store, which two threads may race to make.
///
/// # Safety
/// `register` is aligned and writable.
#[inline(always)]
pub unsafe fn store_register(register: *mut u32, value: u32) {
    // SAFETY: the instruction writes only the register, which the caller says is writable.
    unsafe { asm!("str {:w}, [{}]", in(reg) value, in(reg) register, options(nostack, preserves_flags)) }
}

/// Starts fetching the cache line at `address`, without waiting for it.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: the instruction is a hint, which cannot fault and changes no state.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) }
}
