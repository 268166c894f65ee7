// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Memory that C may write while Rust has a reference to what holds it.

use core::cell::UnsafeCell;
use core::marker::PhantomPinned;
use core::mem::MaybeUninit;

/// A C struct that libibverbs and the application write whenever they like.
///
/// # Invariants
/// It is reached only through raw pointers: no reference to the whole struct is ever made.
#[repr(transparent)]
pub struct Opaque<C>(UnsafeCell<MaybeUninit<C>>, PhantomPinned);

// SAFETY: safe code can only take its address.
unsafe impl<C> Send for Opaque<C> {}
// SAFETY: safe code can only take its address.
unsafe impl<C> Sync for Opaque<C> {}

impl<C> Opaque<C> {
    /// The struct's address.
    #[inline(always)]
    pub fn get(&self) -> *mut C {
        self.0.get().cast()
    }
}
