//! A place to leave a value for a thread that cannot be waited for.

use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::Shared;

/// The pointer is null or owns a reference.
pub struct Mailbox<T>(AtomicPtr<T>, PhantomData<Shared<T>>);

impl<T> Mailbox<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.load(Relaxed).is_null()
    }

    pub fn replace(&self, value: Option<Shared<T>>) -> Option<Shared<T>> {
        let old = self.0.swap(value.map_or(ptr::null_mut(), Shared::into_raw), AcqRel);
        // SAFETY: the swap has handed us the reference.
        (!old.is_null()).then(|| unsafe { Shared::from_raw(old) })
    }
}

impl<T> Drop for Mailbox<T> {
    fn drop(&mut self) {
        self.replace(None);
    }
}
