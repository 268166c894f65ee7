// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A stack whose items carry their own links, so that pushing one cannot fail.

use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::AcqRel;

use super::Shared;

/// The place in an item for the one below it.
///
/// # Invariants
/// The pointer is null, or came from [`Shared::into_raw`] and owns that reference.
pub struct Link<T>(AtomicPtr<T>, PhantomData<Shared<T>>);

impl<T> Link<T> {
    pub fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    fn replace(&self, below: Option<Shared<T>>) -> Option<Shared<T>> {
        let old = self.0.swap(below.map_or(ptr::null_mut(), Shared::into_raw), AcqRel);
        // SAFETY: by the invariant the pointer owned a reference, and the swap has handed it to this thread alone.
        (!old.is_null()).then(|| unsafe { Shared::from_raw(old) })
    }
}

/// A type that can be put on a [`Pile`].
pub trait Linked: Sized {
    /// Gives the item's link, which is empty while it is on no pile.
    fn link(&self) -> &Link<Self>;
}

/// A stack of shared items.
pub struct Pile<T: Linked>(Option<Shared<T>>);

impl<T: Linked> Pile<T> {
    pub const EMPTY: Self = Self(None);

    pub fn push(&mut self, item: Shared<T>) {
        item.link().replace(self.0.take());
        self.0 = Some(item);
    }

    pub fn pop(&mut self) -> Option<Shared<T>> {
        let top = self.0.take()?;
        self.0 = top.link().replace(None);
        Some(top)
    }
}

impl<T: Linked> Drop for Pile<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
