// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A stack whose items carry their own links, so that pushing one cannot fail.

use super::{Lock, Shared};

/// The place in an item for the one below it.
pub type Link<T> = Lock<Option<Shared<T>>>;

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
        *item.link().lock() = self.0.take();
        self.0 = Some(item);
    }

    pub fn pop(&mut self) -> Option<Shared<T>> {
        let top = self.0.take()?;
        self.0 = top.link().lock().take();
        Some(top)
    }
}

impl<T: Linked> Drop for Pile<T> {
    /// Left to themselves, the items would drop each other recursively, and a tall pile would overflow the stack.
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
