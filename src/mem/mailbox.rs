// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A place to leave a value for a thread that cannot be waited for.

use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::Shared;
use super::sync::AtomicPtr;

/// Room for one [`Shared`] value, which any thread may put in or take out.
///
/// # Invariants
/// The pointer is null, or came from [`Shared::into_raw`] and owns that reference.
pub struct Mailbox<T>(AtomicPtr<T>, PhantomData<Shared<T>>);

impl<T> Mailbox<T> {
    /// Makes a mailbox with nothing in it.
    pub fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// Tells whether there is nothing to take, at the cost of one plain load.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.load(Relaxed).is_null()
    }

    /// Puts `value` in, and returns what was there.
    pub fn replace(&self, value: Option<Shared<T>>) -> Option<Shared<T>> {
        let old = self.0.swap(value.map_or(ptr::null_mut(), Shared::into_raw), AcqRel);
        // SAFETY: by the invariant the pointer owned a reference, and the swap has handed it to this thread alone.
        (!old.is_null()).then(|| unsafe { Shared::from_raw(old) })
    }
}

impl<T> Drop for Mailbox<T> {
    fn drop(&mut self) {
        self.replace(None);
    }
}
