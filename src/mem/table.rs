// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! An array whose index wraps around, and so needs no bounds check.

use alloc::boxed::Box;

use super::allocation::{Zeroable, try_zeroed_slice};
use crate::error::Result;

/// An array in which indices that agree in their low bits name the same item.
///
/// # Invariants
/// `items` has `mask + 1` elements.
pub struct Table<T> {
    items: Box<[T]>,
    mask: u32,
}

impl<T: Zeroable> Table<T> {
    /// Makes a table of default values. Its length is `len` rounded up to a power of two.
    pub fn try_new(len: u32) -> Result<Self> {
        let len = (len as usize).next_power_of_two();
        Ok(Self { items: try_zeroed_slice(len)?, mask: (len - 1) as u32 })
    }
}

impl<T> Table<T> {
    /// Gives the smallest index that names the same item as `index`.
    #[inline(always)]
    pub fn wrap(&self, index: u32) -> u32 {
        index & self.mask
    }

    /// Gives the item that `index` names.
    #[inline(always)]
    pub fn at(&self, index: u32) -> &T {
        // SAFETY: a wrapped index is at most `mask`, which by the invariant is in bounds.
        unsafe { self.items.get_unchecked(self.wrap(index) as usize) }
    }

    /// Gives the item that `index` names, for changing it.
    pub fn at_mut(&mut self, index: u32) -> &mut T {
        let index = self.wrap(index) as usize;
        // SAFETY: a wrapped index is at most `mask`, which by the invariant is in bounds.
        unsafe { self.items.get_unchecked_mut(index) }
    }
}
