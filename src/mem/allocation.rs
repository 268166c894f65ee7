// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Allocation that reports a lack of memory instead of aborting.

use alloc::alloc::{alloc, alloc_zeroed, dealloc};
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::alloc::Layout;
use core::ptr::{self, NonNull};

use super::Shared;
use super::sync::{AtomicBool, AtomicU64};
use crate::error::{Error, Result};

/// Allocates a slice of `len` items, each made by `item` from its index.
pub fn try_slice<T>(len: usize, item: impl FnMut(usize) -> T) -> Result<Box<[T]>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| Error::OUT_OF_MEMORY)?;
    items.extend((0..len).map(item));
    Ok(items.into_boxed_slice())
}

/// A type whose default value is all zero bytes.
///
/// # Safety
/// Zero bytes are a valid value of the type.
pub unsafe trait Zeroable: Default {}

// SAFETY: an atomic has the representation of its integer.
unsafe impl Zeroable for AtomicU64 {}
// SAFETY: a zero byte is `false`.
unsafe impl Zeroable for AtomicBool {}
// SAFETY: `Shared` is a transparent wrapper of a `NonNull`, so a null pointer is `None`.
unsafe impl<T> Zeroable for Option<Shared<T>> {}

/// Allocates a slice of default values without writing them, so that its pages cost nothing until they are used.
pub(super) fn try_zeroed_slice<T: Zeroable>(len: usize) -> Result<Box<[T]>> {
    // The model checker's atomics are not plain integers.
    if len == 0 || cfg!(all(test, loom)) {
        return try_slice(len, |_| T::default());
    }
    let items = allocate::<T>(len, Contents::Zeroed)?;
    // SAFETY: the global allocator gave this memory for `len` items, and zero bytes are a valid `T`.
    Ok(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(items.as_ptr(), len)) })
}

#[derive(Clone, Copy)]
pub(super) enum Contents {
    Zeroed,
    Uninitialised,
}

/// Allocates room for `len` values, which must come to at least one byte.
pub(super) fn allocate<T>(len: usize, contents: Contents) -> Result<NonNull<T>> {
    let layout = Layout::array::<T>(len).ok().filter(|layout| layout.size() != 0).ok_or(Error::OUT_OF_MEMORY)?;
    // SAFETY: the size is not zero.
    let memory = unsafe {
        match contents {
            Contents::Zeroed => alloc_zeroed(layout),
            Contents::Uninitialised => alloc(layout),
        }
    };
    NonNull::new(memory.cast()).ok_or(Error::OUT_OF_MEMORY)
}

/// Frees memory without dropping what it holds.
///
/// # Safety
/// `memory` came from [`allocate`] with this `len`, and is not used again.
pub(super) unsafe fn release<T>(memory: NonNull<T>, len: usize) {
    // SAFETY: `allocate` succeeded with this same layout.
    unsafe { dealloc(memory.as_ptr().cast(), Layout::from_size_align_unchecked(size_of::<T>() * len, align_of::<T>())) }
}
