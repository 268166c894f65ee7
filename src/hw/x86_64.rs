//! Ordering on x86-64. These are rdma-core's barriers, the only ones known to work on the hardware.
//! `atomic::fence` would order against other CPUs only.

use core::arch::asm;

#[inline(always)]
fn compiler_barrier() {
    // SAFETY: no instruction; the implied memory clobber is the point.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

/// Orders write-combining stores: the send ring against its doorbell, in both directions.
#[inline(always)]
pub fn flush_write_combining() {
    // SAFETY: a fence changes no state.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) }
}

/// Before a batch's first store to the send ring. A lock's atomic instruction has already done the job.
#[inline(always)]
pub fn before_write_combining(after_atomic: bool) {
    if !after_atomic {
        flush_write_combining();
    }
}

/// Between receive descriptors and their doorbell.
#[inline(always)]
pub fn before_receive_doorbell() {
    compiler_barrier();
}

/// Between a phase bit and the rest of its entry, and the payload.
#[inline(always)]
pub fn after_phase() {
    // SAFETY: a fence changes no state.
    unsafe { asm!("lfence", options(nostack, preserves_flags)) }
}

/// Between a counter and the data that it counts.
#[inline(always)]
pub fn after_counter() {
    compiler_barrier();
}

/// Stores 64 bytes of a WQE, as eight ascending words.
///
/// # Safety
/// `to` is 8-aligned and writable for 64 bytes.
#[inline(always)]
pub unsafe fn store_block(to: *mut u64, word: impl Fn(usize) -> u64) {
    for index in 0..8 {
        // SAFETY: inside the block.
        unsafe { to.add(index).write_volatile(word(index)) }
    }
}

/// One 32-bit store. It is assembly because arming a CQ races with its poller by design, which a volatile store
/// may not, and an atomic one may be merged with the next.
///
/// # Safety
/// `register` is aligned and writable.
#[inline(always)]
pub unsafe fn store_register(register: *mut u32, value: u32) {
    // SAFETY: writes the register and nothing else.
    unsafe { asm!("mov dword ptr [{}], {:e}", in(reg) register, in(reg) value, options(nostack, preserves_flags)) }
}
