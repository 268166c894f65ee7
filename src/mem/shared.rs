//! `Arc` with fallible allocation, and with its address known before its value.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::{Contents, allocate, release};
use crate::error::Result;

/// The value comes first, so that a pointer to it is a pointer to the block.
#[repr(C)]
struct Block<T> {
    value: T,
    references: AtomicUsize,
}

pub struct Shared<T>(NonNull<Block<T>>, PhantomData<Block<T>>);

// SAFETY: as for `Arc`.
unsafe impl<T: Send + Sync> Send for Shared<T> {}
// SAFETY: as for `Arc`.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub fn try_new(value: T) -> Result<Self> {
        let room = Reserved::<T>::try_new()?;
        // SAFETY: the room is ours, and holds a value once that is written.
        unsafe {
            room.as_ptr().write(value);
            Ok(room.assume_init())
        }
    }

    pub fn as_ptr(this: &Self) -> *mut T {
        this.0.as_ptr().cast()
    }

    pub fn into_raw(this: Self) -> *mut T {
        Self::as_ptr(&ManuallyDrop::new(this))
    }

    /// # Safety
    /// `value` came from [`Self::into_raw`], whose reference this takes over.
    pub unsafe fn from_raw(value: *mut T) -> Self {
        // SAFETY: `into_raw` never gives null.
        Self(unsafe { NonNull::new_unchecked(value.cast()) }, PhantomData)
    }

    pub fn is_unique(this: &Self) -> bool {
        this.references().load(Acquire) == 1
    }

    pub fn get_mut(this: &mut Self) -> Option<&mut T> {
        // SAFETY: no other handle exists, and none can be made while this one is borrowed.
        Self::is_unique(this).then(|| unsafe { &mut *Self::as_ptr(this) })
    }

    fn references(&self) -> &AtomicUsize {
        // SAFETY: the block lives as long as any handle.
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
        // SAFETY: the block lives as long as any handle.
        unsafe { &*Self::as_ptr(self) }
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        if self.references().fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this was the last handle.
            unsafe {
                Self::as_ptr(self).drop_in_place();
                release(self.0);
            }
        }
    }
}

/// Zeroed room for a [`Shared`] value.
pub struct Reserved<T>(NonNull<Block<T>>);

impl<T> Reserved<T> {
    pub fn try_new() -> Result<Self> {
        allocate(Layout::new::<Block<T>>(), Contents::Zeroed).map(Self)
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// The room holds a valid `T`.
    pub unsafe fn assume_init(self) -> Shared<T> {
        let shared = Shared(ManuallyDrop::new(self).0, PhantomData);
        shared.references().store(1, Relaxed);
        shared
    }
}

impl<T> Drop for Reserved<T> {
    fn drop(&mut self) {
        // SAFETY: the block is ours, and holds nothing to drop.
        unsafe { release(self.0) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn the_last_handle_drops_the_value() {
        let witness = Arc::new(());
        let mut first = Shared::try_new(witness.clone()).unwrap();
        let second = first.clone();
        assert!(Shared::get_mut(&mut first).is_none());
        drop(second);
        assert!(Shared::get_mut(&mut first).is_some());
        assert_eq!(Arc::strong_count(&witness), 2);
        drop(first);
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
