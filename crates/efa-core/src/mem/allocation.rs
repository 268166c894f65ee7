// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Allocation that reports a lack of memory instead of aborting.

use alloc::alloc::{alloc, alloc_zeroed, dealloc};
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::alloc::Layout;
use core::ptr::{self, NonNull};

use super::sync::{AtomicPtr, AtomicU16};
use crate::{Error, Result};

/// Allocates a slice of `len` items, each made by `item` from its index.
///
/// ```
/// # use efa_core::{Error, mem::try_slice};
/// assert_eq!(*try_slice(3, |index| index * 10)?, [0, 10, 20]);
/// assert_eq!(try_slice(usize::MAX, |index| index), Err(Error::OutOfMemory));
/// # Ok::<(), Error>(())
/// ```
pub fn try_slice<T>(len: usize, item: impl FnMut(usize) -> T) -> Result<Box<[T]>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| Error::OutOfMemory)?;
    items.extend((0..len).map(item));
    Ok(items.into_boxed_slice())
}

/// A type whose default value is all zero bytes.
///
/// # Safety
/// Zero bytes are a valid value of the type.
pub unsafe trait Zeroable: Default {}

// SAFETY: an atomic has the representation of its integer.
unsafe impl Zeroable for AtomicU16 {}
// SAFETY: an atomic has the representation of its pointer, and zero bytes are null.
unsafe impl<T> Zeroable for AtomicPtr<T> {}

/// Allocates a slice of default values without writing them, so that its pages cost nothing until they are used.
pub fn try_zeroed_slice<T: Zeroable>(len: usize) -> Result<Box<[T]>> {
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
    let layout = Layout::array::<T>(len).ok().filter(|layout| layout.size() != 0).ok_or(Error::OutOfMemory)?;
    // SAFETY: the size is not zero.
    let memory = unsafe {
        match contents {
            Contents::Zeroed => alloc_zeroed(layout),
            Contents::Uninitialised => alloc(layout),
        }
    };
    NonNull::new(memory.cast()).ok_or(Error::OutOfMemory)
}

/// Frees memory without dropping what it holds.
///
/// # Safety
/// `memory` came from [`allocate`] with this `len`, and is not used again.
pub(super) unsafe fn release<T>(memory: NonNull<T>, len: usize) {
    // SAFETY: `allocate` succeeded with this same layout.
    unsafe { dealloc(memory.as_ptr().cast(), Layout::from_size_align_unchecked(size_of::<T>() * len, align_of::<T>())) }
}
