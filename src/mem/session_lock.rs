// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The lock of a CQ, which knows whether a session has kept it.
//!
//! Applications call `ibv_next_poll` and `ibv_end_poll` even after `ibv_start_poll` has failed. So unlike a send
//! session's calls, these cannot take it for granted that the lock is held.

use core::marker::PhantomData;
use core::mem::{self, ManuallyDrop};
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::{Guard, QueueLock};
use crate::rarely;

/// A [`QueueLock`] with a word for the state of its session. Zero means that no session is open.
///
/// # Invariants
/// While the word is not zero, the lock is taken or elided. Only a guard sets the word, and it then stays locked.
pub struct SessionLock<T> {
    lock: QueueLock<T>,
    session: AtomicU32,
}

impl<T> SessionLock<T> {
    /// Makes a lock that is free, and is not elided.
    pub fn new(value: T) -> Self {
        Self { lock: QueueLock::new(value), session: AtomicU32::new(0) }
    }

    /// Says whether the lock is elided, and forgets any session.
    ///
    /// # Safety
    /// As for [`QueueLock::set_elided`].
    pub unsafe fn set_elided(&mut self, elided: bool) {
        *self.session.get_mut() = 0;
        // SAFETY: the caller makes the same promise.
        unsafe { self.lock.set_elided(elided) }
    }

    /// Takes the lock, unless it is elided.
    ///
    /// # Safety
    /// As for [`QueueLock::lock`].
    #[inline(always)]
    pub unsafe fn lock(&self) -> SessionGuard<'_, T> {
        // SAFETY: the caller makes the same promise.
        self.adopt(unsafe { self.lock.lock() })
    }

    /// Takes the lock even if it is elided.
    ///
    /// # Safety
    /// As for [`QueueLock::lock`].
    #[inline(always)]
    pub unsafe fn lock_unelided(&self) -> SessionGuard<'_, T> {
        // SAFETY: the caller makes the same promise.
        self.adopt(unsafe { self.lock.lock_unelided() })
    }

    /// Gives the guard and the word of the open session, if there is one.
    ///
    /// # Safety
    /// As for [`QueueLock::lock`]. If a session is open, the call belongs to it.
    #[inline(always)]
    pub unsafe fn resume(&self) -> Option<(SessionGuard<'_, T>, u32)> {
        let session = self.session();
        // Most words have their top bit set, which then takes the same test that the caller makes next.
        if session as i32 >= 0 {
            rarely();
            if session == 0 {
                return None;
            }
        }
        // SAFETY: by the invariant an open session has kept the lock, and the caller says that it is its own.
        Some((self.adopt(unsafe { self.lock.resume() }), session))
    }

    /// Takes the lock if it is free and not elided.
    pub fn try_lock(&self) -> Option<SessionGuard<'_, T>> {
        self.lock.try_lock().map(|guard| self.adopt(guard))
    }

    /// Reads the session's word.
    #[inline(always)]
    pub fn session(&self) -> u32 {
        self.session.load(Relaxed)
    }

    /// Tells whether [`Self::lock`] leaves out the atomic instruction.
    #[inline(always)]
    pub fn is_elided(&self) -> bool {
        self.lock.is_elided()
    }

    /// Tells whether somebody really held the lock a moment ago.
    #[inline(always)]
    pub fn is_taken(&self) -> bool {
        self.lock.is_taken()
    }

    /// [`Self::lock`] for the tests of the layers that forbid `unsafe`.
    #[cfg(test)]
    pub fn lock_for_a_test(&self) -> SessionGuard<'_, T> {
        self.adopt(self.lock.lock_for_a_test())
    }

    /// [`Self::set_elided`] for the same tests.
    #[cfg(test)]
    pub fn set_elided_for_a_test(&mut self, elided: bool) {
        // SAFETY: a test that elides the lock polls from one thread.
        unsafe { self.set_elided(elided) }
    }

    #[inline(always)]
    fn adopt(&self, guard: Guard<T>) -> SessionGuard<'_, T> {
        guard.keep_locked();
        SessionGuard(self, PhantomData)
    }
}

/// Access to the value of a [`SessionLock`]. Dropping it releases the lock, unless an open session needs it.
///
/// # Invariants
/// It stands for the only guard of the inner lock. It is one pointer, so that it is passed in one register.
pub struct SessionGuard<'a, T>(&'a SessionLock<T>, PhantomData<*mut T>);

impl<T> SessionGuard<'_, T> {
    /// Returns to the application, and leaves the lock as it is.
    #[inline(always)]
    pub fn keep_locked(self) {
        mem::forget(self);
    }

    /// Ends the session, and releases the lock.
    #[inline(always)]
    pub fn close(self) {
        self.0.session.store(0, Relaxed);
        ManuallyDrop::new(self).release();
    }

    /// Gives the value, and the means to set the session's word meanwhile.
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut T, SessionWord<'_>) {
        let word = SessionWord(&self.0.session);
        (self, word)
    }

    /// This is the last use of `self`.
    #[inline(always)]
    fn release(&mut self) {
        // SAFETY: by the invariant the lock is held, and there is no other guard.
        drop(unsafe { self.0.lock.resume() });
    }
}

impl<T> Deref for SessionGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this stands for the lock's only guard.
        unsafe { &*self.0.lock.value() }
    }
}

impl<T> DerefMut for SessionGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this stands for the lock's only guard, and is borrowed exclusively.
        unsafe { &mut *self.0.lock.value() }
    }
}

impl<T> Drop for SessionGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.session() == 0 || self.0.is_elided() {
            self.release();
        }
    }
}

/// The word of a [`SessionLock`] whose guard is borrowed.
#[derive(Clone, Copy)]
pub struct SessionWord<'a>(&'a AtomicU32);

impl SessionWord<'_> {
    /// Opens a session, or records its next step. While the word is not zero, dropping the guard keeps the lock.
    #[inline(always)]
    pub fn set(self, word: u32) {
        self.0.store(word, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_session_keeps_the_lock_even_if_its_guard_is_dropped() {
        let lock = SessionLock::new(());
        lock.try_lock().unwrap().parts().1.set(7);
        assert!(lock.try_lock().is_none());
        // SAFETY: this thread opened the session, and has no other guard.
        let (guard, word) = unsafe { lock.resume() }.unwrap();
        guard.close();
        // SAFETY: no session is open.
        assert!(word == 7 && unsafe { lock.resume() }.is_none() && lock.try_lock().is_some());
    }
}
