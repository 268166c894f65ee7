// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Passes an `efadv_*` call on to the provider that drives its device.
//!
//! The dynamic loader sends these calls to us even where the stock provider has the device. None of this depends on
//! the constructor, because another library's constructor may call before ours has run.

use core::ffi::{CStr, c_void};
use core::iter;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU8};

use super::aside::{Reason, announce};
use super::dynamic::{self, SharedObject};
use crate::os::{cancel, keeping_errno};
use crate::sys::driver::verbs_device;
use crate::sys::verbs::ibv_context;
use efa_core::mem::Shared;

/// What the provider has done so far: one of the three values below.
static ROLE: AtomicU8 = AtomicU8::new(IDLE);
/// It has no device yet.
const IDLE: u8 = 0;
/// It has a device, and has forwarded no call.
const SERVING: u8 = 1;
/// It has forwarded a call.
const FORWARDING: u8 = 2;

/// Notes that libibverbs has given us a device.
pub fn note_own_device() {
    let _stays_forwarding = ROLE.compare_exchange(IDLE, SERVING, Relaxed, Relaxed);
}

/// Whether every QP and CQ that has `efadv` members is ours, so that `efadv_cq_from_ibv_cq_ex` and the like need not
/// look at theirs. Another provider's has such members only if a forwarded call has made it.
#[inline(always)]
pub fn all_objects_are_ours() -> bool {
    ROLE.load(Relaxed) == SERVING
}

/// One `efadv_*` function, and where other providers have it. libfabric calls some of them for each request, so each
/// provider is searched only once.
pub struct Export {
    name: &'static CStr,
    /// The newest target, which leads to the others. None is ever freed or changed.
    targets: AtomicPtr<Target>,
}

struct Target {
    /// An address inside the other provider, as a context shows it.
    clue: *const c_void,
    function: NonNull<c_void>,
    next: *const Target,
}

impl Export {
    /// The function with this name, which ends in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { unreachable!() };
        Self { name, targets: AtomicPtr::new(ptr::null_mut()) }
    }

    /// This function in the provider that drives `context`. `None` for another vendor's device, or for an EFA
    /// provider that is too old to have it.
    ///
    /// # Safety
    /// `context` is a live context of some other provider.
    #[cold]
    pub unsafe fn in_provider_of(&self, context: *mut ibv_context) -> Option<NonNull<c_void>> {
        // A tracer may have replaced the public pointer, and an unknown libibverbs may have moved the private one.
        // SAFETY: a context holds its device, which libibverbs follows with members of its own.
        let clues = unsafe { [(*(*context).device.cast::<verbs_device>()).ops.cast(), (*context).poll_cq] };
        // SAFETY: `remember` publishes only targets that are complete and never freed.
        let target_at = |target: *const Target| unsafe { target.as_ref() };
        let mut targets = iter::successors(target_at(self.targets.load(Acquire)), |target| target_at(target.next));
        targets.find(|target| clues.contains(&target.clue)).map(|target| target.function).or_else(|| self.search(clues))
    }

    #[cold]
    fn search(&self, clues: [*const c_void; 2]) -> Option<NonNull<c_void>> {
        let search_at = |clue| {
            let provider =
                SharedObject::containing(clue).filter(|found| Some(found) != SharedObject::own().as_ref())?;
            // The search goes on into the libraries that this one depends on, and we may be among them.
            let is_its_own =
                |function: &NonNull<_>| SharedObject::containing(function.as_ptr()).as_ref() == Some(&provider);
            let function = provider.symbol(self.name, None).filter(is_its_own)?;
            provider.keep_loaded();
            announce(&provider, &Reason::CameFirst);
            ROLE.store(FORWARDING, Relaxed);
            self.remember(clue, function);
            Some(function)
        };
        let function = keeping_errno(|| cancel::held_off(|| clues.into_iter().find_map(search_at)));
        dynamic::forget_error();
        function
    }

    /// If there is no memory, or another thread gets in first, the next call searches again.
    fn remember(&self, clue: *const c_void, function: NonNull<c_void>) {
        let next = self.targets.load(Acquire);
        let Ok(target) = Shared::try_new(Target { clue, function, next }) else { return };
        if self.targets.compare_exchange(next, Shared::as_ptr(&target), Release, Relaxed).is_ok() {
            Shared::into_raw(target);
        }
    }
}
