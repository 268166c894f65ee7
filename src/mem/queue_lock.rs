// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The lock of a work queue or a CQ, which the application can elide and can hold from one call to the next.

use super::{Guard, Lock};
use crate::rarely;

/// A [`Lock`] that costs nothing once it is elided.
///
/// An elided lock excludes nobody, not even a second guard in the same thread. So the methods that could give a guard
/// of one are unsafe. An entry point calls one of them, once, and hands the guard down to the safe layers.
///
/// # Invariants
/// Safe code gets a guard only by really taking a lock that is not elided.
pub struct QueueLock<T> {
    lock: Lock<T>,
    elided: bool,
}

impl<T> QueueLock<T> {
    /// Makes a lock that is free, and is not elided.
    pub fn new(value: T) -> Self {
        Self { lock: Lock::new(value), elided: false }
    }

    /// Says whether the lock is elided.
    ///
    /// # Safety
    /// If it is, the application has promised that its data-path calls on this queue never overlap. It does that by
    /// putting the queue in a thread domain, or by asking for a single-threaded CQ.
    pub unsafe fn set_elided(&mut self, elided: bool) {
        self.elided = elided;
    }

    /// Takes the lock, unless it is elided.
    ///
    /// # Safety
    /// The caller is serving one of the application's data-path calls on this queue, and has no other guard of it.
    #[inline(always)]
    pub unsafe fn lock(&self) -> Guard<'_, T> {
        if self.elided {
            // The main clients use no thread domain, so theirs is the path without a jump.
            rarely();
            // SAFETY: the promise excludes other calls, and the caller excludes another guard in this one.
            return unsafe { self.lock.assume_held() };
        }
        self.lock.lock()
    }

    /// Takes the lock even if it is elided, and so excludes at least the other callers of this method.
    ///
    /// # Safety
    /// As for [`Self::lock`].
    #[inline(always)]
    pub unsafe fn lock_unelided(&self) -> Guard<'_, T> {
        self.lock.lock()
    }

    /// Rebuilds the guard of an open session.
    ///
    /// # Safety
    /// As for [`Self::lock`]. Unless the lock is elided, that call belongs to a session which left it taken with
    /// [`Guard::keep_locked`].
    #[inline(always)]
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        // SAFETY: the kept lock or the promise excludes other calls, and the caller excludes another guard in this one.
        unsafe { self.lock.assume_held() }
    }

    /// Takes the lock if it is free. Whether an elided lock is free cannot be known, so that gives `None`.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.elided { None } else { self.lock.try_lock() }
    }

    /// Tells whether [`Self::lock`] leaves out the atomic instruction.
    #[inline(always)]
    pub fn is_elided(&self) -> bool {
        self.elided
    }

    /// Tells whether somebody really held the lock a moment ago.
    #[inline(always)]
    pub fn is_taken(&self) -> bool {
        self.lock.is_taken()
    }

    /// Gives the value to its only user, even if a session was left open.
    pub fn get_mut(&mut self) -> &mut T {
        self.lock.get_mut()
    }

    /// Gives the value's address, for a guard of another type.
    #[inline(always)]
    pub(super) fn value(&self) -> *mut T {
        self.lock.value()
    }

    /// [`Self::lock`] for the tests of the layers that forbid `unsafe`.
    #[cfg(test)]
    pub fn lock_for_a_test(&self) -> Guard<'_, T> {
        // SAFETY: a test that elides the lock holds one guard at a time.
        unsafe { self.lock() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_lock_can_be_released_by_another_thread() {
        let lock = QueueLock::new(());
        lock.try_lock().unwrap().keep_locked();
        assert!(lock.try_lock().is_none());
        std::thread::scope(|scope| {
            // SAFETY: the lock was kept above.
            scope.spawn(|| drop(unsafe { lock.resume() }));
        });
        assert!(lock.try_lock().is_some());
    }

    #[test]
    fn safe_code_gets_no_guard_of_an_elided_lock() {
        let mut lock = QueueLock::new(());
        // SAFETY: no other thread has the lock.
        unsafe { lock.set_elided(true) };
        assert!(lock.try_lock().is_none());
    }
}
