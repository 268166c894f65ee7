// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A spinlock that a session can keep from one call to the next, and that an application can do without.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{AtomicUsize, UnsafeCell, spin_loop};
use crate::rarely;

const FREE: usize = 0;
const TAKEN: usize = 1;

/// The kind of [`Lock`] that is always taken, and so is safe to take.
#[derive(Default)]
pub struct Always;

/// The kind of [`Lock`] that guards a queue. It is *elided*, which means not really taken, if the application has
/// promised that its calls on the queue never overlap. An elided lock excludes nobody, not even a second guard in the
/// same thread, so every way to a guard is `unsafe`:
///
/// ```compile_fail,E0599
/// # use efa_core::mem::{Elidable, Lock};
/// Lock::<_, Elidable>::new(0).lock();
/// ```
#[derive(Default)]
pub struct Elidable(bool);

/// A spinlock and the value that it protects. It has no owner, so one thread may release what another took.
///
/// ```
/// # use efa_core::mem::Lock;
/// let count: Lock<u32> = Lock::new(0);
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         scope.spawn(|| (0..1000).for_each(|_| *count.lock() += 1));
///     }
/// });
/// assert_eq!(*count.lock(), 4000);
/// ```
///
/// # Invariants
/// At most one [`Guard`] exists at a time, and the value is reached only through it or through `&mut self`.
#[repr(C)]
pub struct Lock<T, Kind = Always> {
    /// This is `FREE`, `TAKEN`, or the note of an open session, which is any larger number.
    state: AtomicUsize,
    kind: Kind,
    value: UnsafeCell<T>,
}

// SAFETY: by the invariant, one thread at a time reaches the value.
unsafe impl<T: Send, Kind: Sync> Sync for Lock<T, Kind> {}

impl<T, Kind: Default> Lock<T, Kind> {
    /// Makes a lock that is free, and is not elided.
    pub fn new(value: T) -> Self {
        Self { state: AtomicUsize::new(FREE), kind: Kind::default(), value: UnsafeCell::new(value) }
    }

    /// Gives the value to its only user, even if a session was left open.
    pub fn get_mut(&mut self) -> &mut T {
        // SAFETY: a guard borrows the lock, so `&mut self` shows that there is none.
        unsafe { &mut *self.value.get() }
    }

    #[inline(always)]
    fn take_from(&self, state: usize) -> Option<Guard<'_, T, Kind>> {
        self.state.compare_exchange(state, TAKEN, Acquire, Relaxed).ok().map(|_| Guard(self, PhantomData))
    }

    #[inline(always)]
    fn take(&self) -> Guard<'_, T, Kind> {
        let try_take = || self.state.compare_exchange(FREE, TAKEN, Acquire, Relaxed).is_ok();
        if !try_take() {
            rarely();
            while self.state.load(Relaxed) != FREE || !try_take() {
                spin_loop();
            }
        }
        Guard(self, PhantomData)
    }
}

impl<T> Lock<T> {
    /// Waits until the lock is free, and takes it.
    pub fn lock(&self) -> Guard<'_, T> {
        self.take()
    }
}

impl<T> Lock<T, Elidable> {
    /// Says whether the lock is elided.
    ///
    /// # Safety
    /// If it is, the application has promised that its data-path calls on this queue never overlap. It does that by
    /// putting the queue in a thread domain, or by asking for a single-threaded CQ.
    pub unsafe fn set_elided(&mut self, elided: bool) {
        self.kind = Elidable(elided);
    }

    /// Tells whether [`Self::lock_unless_elided`] leaves out the atomic instruction.
    #[inline(always)]
    pub fn is_elided(&self) -> bool {
        self.kind.0
    }

    /// Takes the lock, unless it is elided.
    ///
    /// # Safety
    /// The caller is serving one of the application's data-path calls on this queue, and has no other guard of it.
    #[inline(always)]
    pub unsafe fn lock_unless_elided(&self) -> Guard<'_, T, Elidable> {
        if self.is_elided() {
            // The main clients use no thread domain, so theirs is the path without a jump.
            rarely();
            return Guard(self, PhantomData);
        }
        self.take()
    }

    /// Makes a guard without taking the lock.
    ///
    /// # Safety
    /// As for [`Self::lock_unless_elided`]. The lock is elided, or the call belongs to a session that has left it taken
    /// with [`Guard::keep_locked`].
    #[inline(always)]
    pub unsafe fn resume(&self) -> Guard<'_, T, Elidable> {
        Guard(self, PhantomData)
    }

    /// Takes the lock if it is free, even if it is elided.
    ///
    /// # Safety
    /// As for [`Self::lock_unless_elided`].
    #[inline(always)]
    pub(crate) unsafe fn try_lock(&self) -> Option<Guard<'_, T, Elidable>> {
        self.take_from(FREE)
    }

    /// Takes the lock even if it is elided. A session on an elided lock is the caller's own, so this does not wait for
    /// it, and gives its note instead.
    ///
    /// # Safety
    /// As for [`Self::lock_unless_elided`].
    pub(crate) unsafe fn lock_past_session(&self) -> (Guard<'_, T, Elidable>, Option<usize>) {
        loop {
            let note = self.note().filter(|_| self.is_elided());
            if let Some(guard) =
                (note.is_some() || self.is_free()).then(|| self.take_from(note.unwrap_or(FREE))).flatten()
            {
                return (guard, note);
            }
            spin_loop();
        }
    }

    /// Gives the note of the open session, if there is one.
    #[inline(always)]
    pub(crate) fn note(&self) -> Option<usize> {
        Some(self.state.load(Relaxed)).filter(|&state| state > TAKEN)
    }

    /// Tells whether the lock was free a moment ago.
    #[inline(always)]
    pub(crate) fn is_free(&self) -> bool {
        self.state.load(Relaxed) == FREE
    }

    /// As [`Self::is_free`]. If it is, all that earlier holders did is visible to the caller, and all that the caller has
    /// done is visible to whoever really takes the lock next. Nobody has to wait for this.
    pub(crate) fn synchronise_if_free(&self) -> bool {
        self.state.compare_exchange(FREE, FREE, AcqRel, Relaxed).is_ok()
    }
}

/// Access to the value of a [`Lock`]. Dropping it releases the lock.
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard<'a, T, Kind = Always>(&'a Lock<T, Kind>, PhantomData<*mut T>);

impl<T> Guard<'_, T, Elidable> {
    /// Gives up the guard and leaves the lock as it is, as a session must when it returns to the application.
    #[inline(always)]
    pub fn keep_locked(self) {
        core::mem::forget(self);
    }

    /// Leaves a number above 1 in the lock until it is released, or with `None` marks it as taken and no more.
    #[inline(always)]
    pub(crate) fn set_note(&self, note: Option<usize>) {
        self.0.state.store(note.unwrap_or(TAKEN), Relaxed);
    }
}

impl<T, Kind> Deref for Guard<'_, T, Kind> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T, Kind> DerefMut for Guard<'_, T, Kind> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's only guard, and it is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T, Kind> Drop for Guard<'_, T, Kind> {
    #[inline(always)]
    fn drop(&mut self) {
        // An elided lock gets this store too, which costs less than asking whether it is elided.
        self.0.state.store(FREE, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_lock_can_be_released_by_another_thread() {
        let lock = Lock::<_, Elidable>::new(());
        // SAFETY: each guard is gone before the next is made, and the lock is kept when it is resumed.
        unsafe {
            lock.lock_unless_elided().keep_locked();
            assert!(lock.try_lock().is_none() && lock.note().is_none());
            std::thread::scope(|scope| drop(scope.spawn(|| drop(lock.resume()))));
            assert!(lock.try_lock().is_some());
        }
    }
}
