// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `Arc` with fallible allocation, and with its address known before its value.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::allocation::{Contents, allocate, release};
use super::sync::AtomicUsize;
use crate::Result;

/// The value comes first, so that a pointer to it is a pointer to the allocation.
#[repr(C)]
struct Counted<T> {
    value: T,
    references: AtomicUsize,
}

/// A counted reference to a value on the heap.
///
/// ```
/// # use efa_core::mem::Shared;
/// let first = Shared::try_new(7)?;
/// let second = first.clone();
/// drop(first);
/// assert_eq!(*second, 7);
/// # Ok::<(), efa_core::Error>(())
/// ```
///
/// # Invariants
/// The pointer is to an initialised `Counted` from `allocate`. Its count is the number of `Shared` values that point
/// to it, including those that [`Self::into_raw`] has turned into pointers.
#[repr(transparent)]
pub struct Shared<T>(NonNull<Counted<T>>, PhantomData<Counted<T>>);

// SAFETY: a thread that has a reference may read the value, which needs `Sync`, and drop it, which needs `Send`.
unsafe impl<T: Send + Sync> Send for Shared<T> {}
// SAFETY: a thread that borrows a reference can clone it, so the bounds are those of `Send`.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// Moves `value` to the heap.
    pub fn try_new(value: T) -> Result<Self> {
        let room = Reserved::<T>::try_new()?;
        // SAFETY: nothing else knows the room, and it holds a valid value once that is written.
        unsafe {
            room.as_ptr().write(value);
            Ok(room.assume_init())
        }
    }

    /// Gives the value's address, which never changes.
    pub fn as_ptr(this: &Self) -> *mut T {
        this.0.as_ptr().cast()
    }

    /// Turns the reference into a pointer that still counts as one.
    pub fn into_raw(this: Self) -> *mut T {
        Self::as_ptr(&ManuallyDrop::new(this))
    }

    /// Undoes [`Self::into_raw`].
    ///
    /// # Safety
    /// `value` came from [`Self::into_raw`], and the result takes over its reference.
    pub unsafe fn from_raw(value: *mut T) -> Self {
        // SAFETY: `into_raw` never gives null.
        Self(unsafe { NonNull::new_unchecked(value.cast()) }, PhantomData)
    }

    /// Tells whether this is the only reference. It orders nothing.
    #[cfg(test)]
    pub fn is_unique(this: &Self) -> bool {
        this.references().load(Relaxed) == 1
    }

    fn references(&self) -> &AtomicUsize {
        // SAFETY: this reference is counted, so the allocation is live.
        unsafe { &(*self.0.as_ptr()).references }
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        self.references().fetch_add(1, Relaxed);
        Self(self.0, PhantomData)
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this reference is counted, so the value is live.
        unsafe { &*Self::as_ptr(self) }
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        if self.references().fetch_sub(1, AcqRel) == 1 {
            // SAFETY: the count shows that this was the last reference.
            unsafe {
                Self::as_ptr(self).drop_in_place();
                release(self.0, 1);
            }
        }
    }
}

/// Zeroed room for a [`Shared`] value that cannot be built until its address is known.
///
/// # Invariants
/// The pointer came from `allocate`, and this is its only owner.
pub struct Reserved<T>(NonNull<Counted<T>>);

impl<T> Reserved<T> {
    /// Allocates the room.
    pub fn try_new() -> Result<Self> {
        allocate(1, Contents::Zeroed).map(Self)
    }

    /// Gives the address that the value will have.
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr().cast()
    }

    /// Makes the first reference to the value that has been written into the room.
    ///
    /// # Safety
    /// The room holds a valid `T`.
    pub unsafe fn assume_init(self) -> Shared<T> {
        let counted = ManuallyDrop::new(self).0;
        // SAFETY: the allocation is live, and nothing else knows of its count yet.
        unsafe { (&raw mut (*counted.as_ptr()).references).write(AtomicUsize::new(1)) };
        Shared(counted, PhantomData)
    }
}

impl<T> Drop for Reserved<T> {
    fn drop(&mut self) {
        // SAFETY: by the invariant, this owns the allocation.
        unsafe { release(self.0, 1) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn the_last_reference_drops_the_value() {
        let witness = Arc::new(());
        let first = Shared::try_new(witness.clone()).unwrap();
        drop(first.clone());
        assert_eq!(Arc::strong_count(&witness), 2);
        drop(first);
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
