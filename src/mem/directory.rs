//! A table that one reader searches without waiting, and that writers change without waiting for the reader.
//!
//! A poll session holds the CQ's lock for as long as the application likes, and the application may destroy a QP
//! inside it. So removing an entry cannot take that lock. It unlinks the entry and leaves it on a list of retired
//! ones, which whoever next has the lock frees.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use super::{Contents, Guard, Lock, OneThread, Shared, allocate_array, release};
use crate::error::Result;

/// A value that a directory can hold.
#[repr(C)]
pub struct Listed<T> {
    value: T,
    next_retired: AtomicPtr<Listed<T>>,
}

impl<T> Listed<T> {
    pub fn try_new(value: T) -> Result<Shared<Self>> {
        Shared::try_new(Self { value, next_retired: AtomicPtr::new(NEVER_LISTED.cast()) })
    }
}

/// In `next_retired`, until the value is inserted. It has one link, so it can be inserted only once.
const NEVER_LISTED: *mut u64 = ptr::dangling_mut();

impl<T> Deref for Listed<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Listed<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// Each key has two entries, its sides. Each pointer in `sides`, and each on the `retired` list, owns a reference.
pub struct Directory<T> {
    /// The halves of one array.
    sides: [NonNull<AtomicPtr<Listed<T>>>; 2],
    mask: u32,
    /// How many pointers `sides` holds.
    listed: AtomicU32,
    lock: Lock<()>,
    /// Null, or an entry that is in `sides` or retired, and is not to be freed.
    held: AtomicPtr<Listed<T>>,
    retired: AtomicPtr<Listed<T>>,
    owns: PhantomData<Shared<Listed<T>>>,
}

// SAFETY: the array is owned and atomic, and its entries are shared as `Shared` shares them.
unsafe impl<T: Send + Sync> Send for Directory<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Directory<T> {}

impl<T> Directory<T> {
    /// Keys that agree in the bits of `mask` share their entries.
    pub fn try_new(mask: u16, promise: Option<OneThread>) -> Result<Self> {
        let keys = usize::from(mask) + 1;
        let first = allocate_array(2 * keys, Contents::Zeroed)?;
        Ok(Self {
            // SAFETY: the middle of the array.
            sides: [first, unsafe { first.add(keys) }],
            mask: mask.into(),
            listed: AtomicU32::new(0),
            lock: Lock::new((), promise),
            held: AtomicPtr::default(),
            retired: AtomicPtr::default(),
            owns: PhantomData,
        })
    }

    #[inline(always)]
    pub fn lock(&self) -> Reader<'_, T> {
        Reader { directory: self, guard: self.lock.lock() }
    }

    pub fn try_lock(&self) -> Option<Reader<'_, T>> {
        self.lock.try_lock().map(|guard| Reader { directory: self, guard })
    }

    /// # Safety
    /// As for [`Lock::resume`].
    #[inline(always)]
    pub unsafe fn resume(&self) -> Reader<'_, T> {
        // SAFETY: as required of the caller.
        Reader { directory: self, guard: unsafe { self.lock.resume() } }
    }

    /// Retires whatever was there. A value that was inserted before is ignored.
    pub fn insert(&self, key: u16, side: bool, value: &Shared<Listed<T>>) {
        if value.next_retired.compare_exchange(NEVER_LISTED.cast(), ptr::null_mut(), Relaxed, Relaxed).is_ok() {
            let displaced = self.entry(key, side).swap(Shared::into_raw(value.clone()), AcqRel);
            self.listed.fetch_add(displaced.is_null().into(), Relaxed);
            self.retire(displaced);
        }
        self.tidy();
    }

    /// Retires `value`, unless a newer one has already taken its place.
    pub fn remove(&self, key: u16, side: bool, value: &Shared<Listed<T>>) {
        let value = Shared::as_ptr(value);
        if let Ok(unlinked) = self.entry(key, side).compare_exchange(value, ptr::null_mut(), AcqRel, Relaxed) {
            self.listed.fetch_sub(1, Relaxed);
            self.retire(unlinked);
        }
        self.tidy();
    }

    #[inline(always)]
    fn entry(&self, key: u16, side: bool) -> &AtomicPtr<Listed<T>> {
        let [first, second] = &self.sides;
        // SAFETY: each side has `mask + 1` entries, and zero is a null pointer.
        unsafe { if side { second } else { first }.add((u32::from(key) & self.mask) as usize).as_ref() }
    }

    /// Takes over the reference that `unlinked` owns.
    fn retire(&self, unlinked: *mut Listed<T>) {
        // SAFETY: the reference keeps it alive, and until it is on the list nobody else will free it.
        let Some(listed) = (unsafe { unlinked.as_ref() }) else { return };
        let _always_ok = self.retired.fetch_update(Release, Relaxed, |head| {
            listed.next_retired.store(head, Relaxed);
            Some(unlinked)
        });
    }

    fn tidy(&self) {
        if self.has_retired() {
            if let Some(mut reader) = self.try_lock() {
                reader.free_retired();
            }
        }
    }

    #[inline(always)]
    pub fn has_real_lock(&self) -> bool {
        self.lock.is_real()
    }

    #[inline(always)]
    pub fn is_locked(&self) -> bool {
        self.lock.is_taken()
    }

    /// Whether a reader has called [`Found::hold`].
    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        !self.held.load(Relaxed).is_null()
    }

    #[inline(always)]
    fn has_retired(&self) -> bool {
        !self.retired.load(Relaxed).is_null()
    }
}

impl<T> Drop for Directory<T> {
    fn drop(&mut self) {
        // Usually everything has been removed, and the array needs no search.
        let keys = if *self.listed.get_mut() == 0 { 0 } else { self.mask + 1 };
        for key in (0..keys).map(|key| key as u16) {
            self.retire(self.entry(key, false).load(Relaxed));
            self.retire(self.entry(key, true).load(Relaxed));
        }
        *self.held.get_mut() = ptr::null_mut();
        // SAFETY: `&mut self` excludes every guard, even if a session was left open. The array is not used again.
        unsafe {
            self.resume().free_retired();
            release(self.sides[0]);
        }
    }
}

/// The directory, locked. What it finds stays alive while it is borrowed.
pub struct Reader<'a, T> {
    directory: &'a Directory<T>,
    guard: Guard<'a, ()>,
}

impl<T> Reader<'_, T> {
    #[inline(always)]
    pub fn get(&self, key: u16, side: bool) -> Option<Found<'_, T>> {
        let listed = NonNull::new(self.directory.entry(key, side).load(Acquire))?;
        Some(Found { listed, directory: self.directory })
    }

    #[inline(always)]
    pub fn held(&self) -> Option<&T> {
        // SAFETY: a held entry is not freed, and after that not while the reader is borrowed.
        unsafe { self.directory.held.load(Relaxed).as_ref() }.map(Listed::deref)
    }

    /// Ends [`Found::hold`].
    #[inline(always)]
    pub fn take_held(&self) -> Option<&T> {
        self.held().inspect(|_| self.directory.held.store(ptr::null_mut(), Relaxed))
    }

    #[inline(always)]
    pub fn tidy_and_unlock(self) {
        #[cold]
        #[inline(never)]
        fn tidy<T>(mut reader: Reader<T>) {
            reader.free_retired();
        }
        if self.directory.has_retired() {
            tidy(self);
        }
    }

    fn free_retired(&mut self) {
        let directory = self.directory;
        let mut next = directory.retired.swap(ptr::null_mut(), Acquire);
        while !next.is_null() {
            let listed = next;
            // SAFETY: the list owned a reference, which is now ours. The entry is unlinked, and `&mut self` ends
            // every borrow of it.
            unsafe {
                next = (*listed).next_retired.load(Relaxed);
                if listed == directory.held.load(Relaxed) {
                    directory.retire(listed);
                } else {
                    drop(Shared::from_raw(listed));
                }
            }
        }
    }

    /// Leaves the directory locked, for [`Directory::resume`].
    #[inline(always)]
    pub fn keep(self) {
        self.guard.keep();
    }
}

pub struct Found<'a, T> {
    listed: NonNull<Listed<T>>,
    directory: &'a Directory<T>,
}

impl<T> Found<'_, T> {
    /// Keeps the entry alive past the reader's borrow, even if it is removed, until [`Reader::take_held`].
    #[inline(always)]
    pub fn hold(self) {
        self.directory.held.store(self.listed.as_ptr(), Relaxed);
    }
}

impl<T> Deref for Found<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only a mutably borrowed reader frees entries, and this borrows the one reader.
        unsafe { self.listed.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(value: u32) -> Shared<Listed<u32>> {
        Listed::try_new(value).unwrap()
    }

    #[test]
    fn removing_a_displaced_value_spares_its_successor() {
        let directory = Directory::try_new(3, None).unwrap();
        let (old, new) = (listed(1), listed(2));
        directory.insert(1, true, &old);
        directory.insert(5, true, &new);
        directory.remove(1, true, &old);
        assert!(Shared::is_unique(&old));
        assert_eq!(directory.lock().get(5, true).as_deref(), Some(&2));
        assert!(directory.lock().get(5, false).is_none());
        drop(directory);
        assert!(Shared::is_unique(&new));
    }

    #[test]
    fn a_removed_value_outlives_the_reader_and_its_hold() {
        let directory = Directory::try_new(0, None).unwrap();
        let value = listed(7);
        directory.insert(0, false, &value);

        let mut reader = directory.lock();
        reader.get(0, false).unwrap().hold();
        directory.remove(0, false, &value);
        assert!(reader.get(0, false).is_none());
        reader.free_retired();
        assert!(!Shared::is_unique(&value));

        assert_eq!(reader.take_held(), Some(&7));
        reader.free_retired();
        assert!(Shared::is_unique(&value));
    }
}
