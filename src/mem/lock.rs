//! A spinlock that can stay locked across a return to C.

use core::cell::UnsafeCell;
use core::hint::spin_loop;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use static_assertions::assert_not_impl_any;

use crate::rarely;

/// The application's promise, made with a thread domain or a single-threaded CQ, that calls on an object do not
/// overlap.
#[derive(Clone, Copy, Debug)]
pub struct OneThread(());

impl OneThread {
    /// # Safety
    /// A lock built with the result never has two guards at once.
    pub const unsafe fn promised() -> Self {
        Self(())
    }

    /// For tests in the layers that forbid `unsafe`.
    #[cfg(test)]
    pub const FOR_A_TEST: Self = Self(());
}

/// It has no owner: a session that one thread opens, another may close.
pub struct Lock<T> {
    taken: AtomicBool,
    elided: bool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    /// With a promise, locking costs nothing and excludes nobody.
    pub fn new(value: T, promise: Option<OneThread>) -> Self {
        Self { taken: AtomicBool::new(false), elided: promise.is_some(), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.elided { Guard(self, PhantomData) } else { self.lock_unelided() }
    }

    /// Spares the test, for a caller that knows its outcome.
    #[inline(always)]
    pub fn lock_unelided(&self) -> Guard<'_, T> {
        while self.taken.swap(true, Acquire) {
            rarely();
            while self.is_taken() {
                spin_loop();
            }
        }
        Guard(self, PhantomData)
    }

    /// Whether taking the lock runs an atomic instruction.
    #[inline(always)]
    pub fn is_real(&self) -> bool {
        !self.elided
    }

    /// An elided lock never is.
    #[inline(always)]
    pub fn is_taken(&self) -> bool {
        self.taken.load(Relaxed)
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        (self.elided || !self.taken.swap(true, Acquire)).then(|| Guard(self, PhantomData))
    }

    /// Rebuilds the guard that was given to [`Guard::keep`].
    ///
    /// # Safety
    /// The lock was kept, and has no other guard.
    #[inline(always)]
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self, PhantomData)
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<*mut T>);

assert_not_impl_any!(Guard<'static, ()>: Send);

impl<T> Guard<'_, T> {
    /// Leaves the lock locked, for [`Lock::resume`].
    #[inline(always)]
    pub fn keep(self) {
        core::mem::forget(self);
    }

    #[inline(always)]
    pub fn is_real(&self) -> bool {
        self.0.is_real()
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Cheaper than asking whether the lock is elided, and harmless if it is.
        self.0.taken.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns() {
        let lock = Lock::new(0_u32, None);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *lock.lock() += 1));
            }
        });
        assert_eq!(*lock.lock(), 200_000);
    }

    #[test]
    fn a_kept_lock_can_be_released_by_another_thread() {
        let lock = Lock::new((), None);
        lock.lock().keep();
        assert!(lock.try_lock().is_none());
        std::thread::scope(|scope| {
            // SAFETY: kept above.
            scope.spawn(|| drop(unsafe { lock.resume() }));
        });
        assert!(lock.try_lock().is_some());
    }
}
