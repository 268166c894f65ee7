// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The lists of records by which `efa-doctor inspect` finds the provider's objects from another process.
//!
//! [`efa_abi::records`] has the format. Each record lies inside its object, so listing one cannot fail. Only opening,
//! creating, resetting and destroying come here; the data path never does.

use core::ptr;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use efa_abi::records::{Link, List, Root};

/// A reader finds this in the library's data by its first bytes, so it needs no symbol.
#[used]
pub static ROOT: Root = Root::new(env!("CARGO_PKG_VERSION"));

/// Guards every list. It is held for a few stores at a time, with no cancellation point among them.
static mut LOCK: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

extern "C" fn lock() {
    // SAFETY: the mutex is initialised, and is reached only through the C library.
    unsafe { libc::pthread_mutex_lock(&raw mut LOCK) };
}

extern "C" fn unlock() {
    // SAFETY: each call follows `lock` on the same thread, or on its copy in a child.
    unsafe { libc::pthread_mutex_unlock(&raw mut LOCK) };
}

/// Has `fork` wait for the lock, so that a child inherits whole lists and a lock that is free.
pub(super) fn prepare_for_forks() {
    extern "C" fn install() {
        // SAFETY: the handlers stay valid, because the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
    }
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    // SAFETY: the control is initialised, and is reached only through the C library.
    unsafe { libc::pthread_once(&raw mut ONCE, install) };
}

/// Runs `change` under the lock, and lets a reader of `list` see that it happened.
pub(super) fn changing(list: &List, change: impl FnOnce()) {
    lock();
    list.changes.fetch_add(1, SeqCst);
    change();
    list.changes.fetch_add(1, SeqCst);
    unlock();
}

/// # Safety
/// `address` is 0 or that of a listed record, and the lock is held during `'a`.
unsafe fn link_at<'a>(address: u64) -> Option<&'a Link> {
    // SAFETY: a record starts with its link, and is removed, under the lock, before it is freed.
    unsafe { ptr::with_exposed_provenance::<Link>(address as usize).as_ref() }
}

/// Puts the record that starts with `link` on `list`.
///
/// # Safety
/// The record is on no list. It stays where it is until it is given to [`remove`], or `list` is never used again.
#[inline(never)]
pub(super) unsafe fn insert(list: &List, link: &Link) {
    let address = ptr::from_ref(link).expose_provenance() as u64;
    changing(list, || {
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
/// The record is on `list`, or its link is zeroes.
#[inline(never)]
pub(super) unsafe fn remove(list: &List, link: &Link) {
    let address = ptr::from_ref(link).addr() as u64;
    changing(list, || {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_leave_from_any_place_and_strangers_change_nothing() {
        let (list, links) = (List::default(), <[Link; 5]>::default());
        let listed = || {
            let index_of = |address| links.iter().position(|link| ptr::from_ref(link).addr() as u64 == address);
            let first = index_of(list.first.load(Relaxed));
            core::iter::successors(first, |&index| index_of(links[index].next.load(Relaxed))).collect::<Vec<_>>()
        };
        // SAFETY: the links outlive the list's last use.
        links[..4].iter().for_each(|link| unsafe { insert(&list, link) });
        for (index, left) in [(4, &[3, 2, 1, 0][..]), (2, &[3, 1, 0]), (0, &[3, 1]), (3, &[1]), (3, &[1]), (1, &[])] {
            // SAFETY: each link is on the list, or is zeroes.
            unsafe { remove(&list, &links[index]) };
            assert_eq!(listed(), left);
        }
        assert_eq!(list.changes.load(Relaxed), 20);
    }
}
