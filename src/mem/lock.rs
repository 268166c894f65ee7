// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A spinlock.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use static_assertions::assert_not_impl_any;

use super::sync::{AtomicBool, UnsafeCell, spin_loop};
use crate::rarely;

/// A spinlock and the value that it protects. It has no owner, so one thread may release what another took.
///
/// # Invariants
/// At most one [`Guard`] exists at a time, and the value is reached only through it or through `&mut self`.
pub struct Lock<T> {
    taken: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: by the invariant, one thread at a time reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    /// Makes a lock that is free.
    pub fn new(value: T) -> Self {
        Self { taken: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// Waits until the lock is free, and takes it.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if !self.take() {
            rarely();
            while self.is_taken() || !self.take() {
                spin_loop();
            }
        }
        Guard(self, PhantomData)
    }

    /// Takes the lock if it is free.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.take().then(|| Guard(self, PhantomData))
    }

    #[inline(always)]
    fn take(&self) -> bool {
        !self.taken.swap(true, Acquire)
    }

    /// Tells whether somebody held the lock a moment ago.
    #[inline(always)]
    pub fn is_taken(&self) -> bool {
        self.taken.load(Relaxed)
    }

    /// Gives the value to its only user, even if the lock was left taken.
    pub fn get_mut(&mut self) -> &mut T {
        // SAFETY: a guard borrows the lock, so `&mut self` shows that there is none.
        unsafe { &mut *self.value.get() }
    }

    /// Gives the value's address, which only the holder of the lock may follow.
    #[inline(always)]
    pub(super) fn value(&self) -> *mut T {
        self.value.get()
    }

    /// Makes a guard without taking the lock.
    ///
    /// # Safety
    /// No other guard exists, or is made, while the result lives.
    #[inline(always)]
    pub(super) unsafe fn assume_held(&self) -> Guard<'_, T> {
        Guard(self, PhantomData)
    }
}

/// Access to the value of a [`Lock`]. Dropping it releases the lock.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<*mut T>);

assert_not_impl_any!(Guard<'static, ()>: Send, Sync, Clone);

impl<T> Guard<'_, T> {
    /// Gives up the guard and leaves the lock taken, as a session must when it returns to the application.
    #[inline(always)]
    pub fn keep_locked(self) {
        core::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.0.value() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's only guard, and it is borrowed exclusively.
        unsafe { &mut *self.0.value() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // If the lock was elided this changes nothing, and costs less than asking whether it was.
        self.0.taken.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns() {
        let lock = Lock::new(0_u32);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *lock.lock() += 1));
            }
        });
        assert_eq!(*lock.lock(), 200_000);
    }
}
