// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The provider's registration with a libibverbs.
//!
//! A process may have several copies of libibverbs, because Python wheels bundle their own. Each gets a [`Driver`]
//! of its own, and notes that driver in each device that it offers us. So a device, and all that is made from it, is
//! bound to exactly one libibverbs: the one that called us for it.

use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::{iter, ptr};

use super::library::Library;
use crate::error::Result;
use crate::os::log;
use crate::sys::driver::{verbs_device, verbs_device_ops};
use crate::sys::verbs::ibv_device;
use efa_core::mem::Shared;

/// The provider, as one libibverbs knows it.
///
/// # Invariants
/// It is never freed or changed. `ops` comes first, so a pointer to that is a pointer to the driver.
#[repr(C)]
pub struct Driver {
    ops: verbs_device_ops,
    library: Library,
    next: Option<&'static Driver>,
}

/// The newest driver, which leads to the others.
static DRIVERS: AtomicPtr<Driver> = AtomicPtr::new(ptr::null_mut());

impl Driver {
    /// Asks `library` to offer its EFA devices to `ops`.
    ///
    /// # Safety
    /// `ops` makes its contexts with `ContextBox`, and no other thread calls this meanwhile.
    pub unsafe fn register(ops: verbs_device_ops, library: Library) -> Result<&'static Self> {
        let driver = Shared::into_raw(Shared::try_new(Self { ops, library, next: Self::newest() })?);
        DRIVERS.store(driver, Release);
        // SAFETY: the driver is never freed, as libibverbs requires, and its library stays loaded.
        unsafe {
            let library = &(*driver).library;
            library.log.into_iter().for_each(|function| log::fall_back_on(function));
            (library.register_driver)(driver.cast());
            Ok(&*driver)
        }
    }

    /// Whether this provider drives `device`.
    ///
    /// # Safety
    /// `device` is a live device of any provider.
    pub unsafe fn owns(device: *mut ibv_device) -> bool {
        // SAFETY: libibverbs makes every device a `verbs_device`.
        let ops = unsafe { (*device.cast::<verbs_device>()).ops };
        iter::successors(Self::newest(), |driver| driver.next).any(|driver| ptr::eq(&driver.ops, ops))
    }

    /// The libibverbs that offered us `device`.
    ///
    /// # Safety
    /// `device` is live, and this provider drives it.
    #[inline]
    pub unsafe fn library_of(device: *mut ibv_device) -> &'static Library {
        // SAFETY: libibverbs has stored in the device the pointer that `register` gave it.
        unsafe { &(*(*device.cast::<verbs_device>()).ops.cast::<Self>()).library }
    }

    fn newest() -> Option<&'static Self> {
        // SAFETY: `register` stores only drivers that are complete and never freed.
        unsafe { DRIVERS.load(Acquire).as_ref() }
    }
}
