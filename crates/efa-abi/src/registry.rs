// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Keeping the records by which `efa-doctor inspect` finds a process's objects. The provider and `efa-rs` both do.
//!
//! [`records`] has the format. Each record lies inside its object, so listing one cannot fail. Only opening,
//! creating, resetting and destroying come here; the data path never does. No lock is shared between contexts, so a
//! child of `fork` can open a device whatever its parent's threads were doing.

use core::cell::UnsafeCell;
use core::ptr;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::records::{self, Link, List, Root};

/// Gives a number below 2^31 for a record. It comes again only after all the others, which takes far longer than a look.
pub fn next_serial() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Relaxed) & (u32::MAX >> 1)
}

/// The record of a context, and the lock of its lists. All zeroes are an empty one.
#[repr(C)]
pub struct Registry {
    pub record: records::Context,
    /// It is held for a few stores at a time, with no cancellation point among them.
    lock: UnsafeCell<libc::pthread_mutex_t>,
}

// SAFETY: the mutex is made to be shared, and the rest changes only through atomics.
unsafe impl Sync for Registry {}

impl Registry {
    /// Makes an empty one for the device whose name is at this address.
    pub fn new(device_name: u64) -> Self {
        Self {
            record: records::Context { device_name, ..Default::default() },
            lock: libc::PTHREAD_MUTEX_INITIALIZER.into(),
        }
    }

    /// Shows the context in a free place of the root. It must stay where it is until [`Self::hide`].
    pub fn show(&self, root: &Root) {
        if !Self::exchange_in(root, 0, self.address()) {
            root.unlisted.fetch_add(1, SeqCst);
        }
    }

    /// Undoes [`Self::show`].
    pub fn hide(&self, root: &Root) {
        if !Self::exchange_in(root, self.address(), 0) {
            root.unlisted.fetch_sub(1, SeqCst);
        }
    }

    fn address(&self) -> u64 {
        ptr::from_ref(&self.record).addr() as u64
    }

    fn exchange_in(root: &Root, old: u64, new: u64) -> bool {
        let mut places = root.contexts.iter().filter(|place| place.load(Relaxed) == old);
        places.any(|place| place.compare_exchange(old, new, SeqCst, Relaxed).is_ok())
    }

    /// Runs `change` under the lock, and lets a reader of `list` see that it happened.
    pub fn changing(&self, list: &List, change: impl FnOnce()) {
        // SAFETY: zeroes are an initialised mutex, which is reached only through the C library.
        unsafe { libc::pthread_mutex_lock(self.lock.get()) };
        list.changes.fetch_add(1, SeqCst);
        change();
        list.changes.fetch_add(1, SeqCst);
        // SAFETY: this thread has just locked it.
        unsafe { libc::pthread_mutex_unlock(self.lock.get()) };
    }

    /// Puts the record that starts with `link` on `list`.
    ///
    /// # Safety
    /// `list` is one of this context's, and the record is on no list. It stays where it is until it is given to
    /// [`Self::remove`], or `list` is never used again.
    pub unsafe fn insert(&self, list: &List, link: &Link) {
        let address = ptr::from_ref(link).expose_provenance() as u64;
        self.changing(list, || {
            let next = list.first.load(Relaxed);
            link.previous.store(0, Relaxed);
            link.next.store(next, Relaxed);
            // SAFETY: the address is from the list, under its lock.
            unsafe { link_at(next) }.into_iter().for_each(|next| next.previous.store(address, Relaxed));
            list.first.store(address, Relaxed);
        });
    }

    /// Takes the record that starts with `link` off `list`, if it is on it.
    ///
    /// # Safety
    /// `list` is one of this context's. The record is on it, or its link is zeroes.
    pub unsafe fn remove(&self, list: &List, link: &Link) {
        let address = ptr::from_ref(link).addr() as u64;
        self.changing(list, || {
            let (previous, next) = (link.previous.swap(0, Relaxed), link.next.swap(0, Relaxed));
            // SAFETY: both addresses are from the list, under its lock.
            let (before, after) = unsafe { (link_at(previous), link_at(next)) };
            let leads_here = before.map_or(&list.first, |before| &before.next);
            if leads_here.load(Relaxed) == address {
                leads_here.store(next, Relaxed);
                after.into_iter().for_each(|after| after.previous.store(previous, Relaxed));
            }
        });
    }
}

/// # Safety
/// `address` is 0 or that of a listed record, and the list's lock is held during `'a`.
unsafe fn link_at<'a>(address: u64) -> Option<&'a Link> {
    // SAFETY: a record starts with its link, and is removed, under the lock, before it is freed.
    unsafe { ptr::with_exposed_provenance::<Link>(address as usize).as_ref() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_leave_from_any_place_and_strangers_change_nothing() {
        let (registry, links) = (Registry::new(0), <[Link; 5]>::default());
        let list = &registry.record.qps;
        let listed = || {
            let index_of = |address| links.iter().position(|link| ptr::from_ref(link).addr() as u64 == address);
            let first = index_of(list.first.load(Relaxed));
            core::iter::successors(first, |&index| index_of(links[index].next.load(Relaxed))).collect::<Vec<_>>()
        };
        // SAFETY: the links outlive the list's last use.
        links[..4].iter().for_each(|link| unsafe { registry.insert(list, link) });
        for (index, left) in [(4, &[3, 2, 1, 0][..]), (2, &[3, 1, 0]), (0, &[3, 1]), (3, &[1]), (3, &[1]), (1, &[])] {
            // SAFETY: each link is on the list, or is zeroes.
            unsafe { registry.remove(list, &links[index]) };
            assert_eq!(listed(), left);
        }
        assert_eq!(list.changes.load(Relaxed), 20);
    }

    #[test]
    fn contexts_that_find_no_place_in_the_root_are_counted() {
        let root = Root::new("");
        let contexts: Vec<_> = (0..root.contexts.len() + 2).map(|_| Registry::new(0)).collect();
        let shown =
            || (root.contexts.iter().filter(|place| place.load(Relaxed) != 0).count(), root.unlisted.load(Relaxed));
        contexts.iter().for_each(|context| context.show(&root));
        assert_eq!(shown(), (root.contexts.len(), 2));
        contexts.iter().for_each(|context| context.hide(&root));
        assert_eq!(shown(), (0, 0));
    }
}
