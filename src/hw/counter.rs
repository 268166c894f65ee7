//! A word of memory in which the device counts.

use core::ptr::NonNull;

use super::arch;

pub struct CounterWord(NonNull<u64>);

// SAFETY: it is only read, with one aligned load.
unsafe impl Send for CounterWord {}
// SAFETY: as above.
unsafe impl Sync for CounterWord {}

impl CounterWord {
    /// `None` if the address is null or misaligned.
    ///
    /// # Safety
    /// Otherwise it is readable whenever [`Self::read`] is called.
    pub unsafe fn at(address: *mut u64) -> Option<Self> {
        NonNull::new(address).filter(|word| word.is_aligned()).map(Self)
    }

    /// The count. The data that it covers is visible afterwards.
    #[inline(always)]
    pub fn read(&self) -> u64 {
        // SAFETY: promised in `at`.
        let count = unsafe { self.0.read_volatile() };
        arch::after_counter();
        count
    }
}
