// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A word of memory in which the device counts.

use core::ptr::NonNull;

use super::arch;

/// One of the two values of a completion counter.
///
/// ```
/// # use efa_core::hw::CounterWord;
/// let mut completions = 7_u64;
/// // SAFETY: `completions` outlives the word.
/// let word = unsafe { CounterWord::at(&mut completions) }.unwrap();
/// assert_eq!(word.read(), 7);
/// ```
///
/// # Invariants
/// The pointer is aligned, and readable whenever [`Self::read`] is called.
pub struct CounterWord(NonNull<u64>);

// SAFETY: the word belongs to no thread.
unsafe impl Send for CounterWord {}
// SAFETY: the word is only read, with one aligned load.
unsafe impl Sync for CounterWord {}

impl CounterWord {
    /// Names the word at `address`. A null or misaligned address gives `None`.
    ///
    /// # Safety
    /// Any other address is readable whenever [`Self::read`] is called.
    pub unsafe fn at(address: *mut u64) -> Option<Self> {
        NonNull::new(address).filter(|word| word.is_aligned()).map(Self)
    }

    /// Reads the count. The data that it covers is visible afterwards.
    #[inline(always)]
    pub fn read(&self) -> u64 {
        // SAFETY: by the invariant, the word is aligned and readable.
        let count = unsafe { self.0.read_volatile() };
        arch::after_counter();
        count
    }
}
