// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! An open device, and the ownership of the verbs objects on it.

use std::ffi::c_int;
use std::mem::{replace, zeroed};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};

use efa_abi::verbs::ibv_context;

use crate::error::{Error, Result, check, from_errno};
use crate::library::{CounterVerbs, Efadv, Ibverbs, RingQueries, load_libefa};
use crate::listing::Listing;
use crate::sys::{context_ops, extended_ops};

/// An open device, with the functions that work on it.
pub struct Context {
    pub verbs: Ibverbs,
    pub efadv: Efadv,
    pub counter_verbs: Option<CounterVerbs>,
    pub ring_queries: Option<RingQueries>,
    /// Whether the provider hands out the whole of a CQ's ring, once an endpoint has found out.
    pub offers_rings: OnceLock<bool>,
    /// The lists of the endpoints that take the direct way, once there has been one.
    pub listing: OnceLock<Listing>,
    raw: *mut ibv_context,
    /// The first failure to destroy an object, which `Drop` had no way to report.
    failure: OnceLock<Error>,
}

// SAFETY: the verbs may be called on a context from any threads at once.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// Opens the device as a program that links libefa would.
    pub fn open(name: &str) -> Result<Self> {
        let verbs = Ibverbs::load()?;
        let linked = load_libefa();
        let (efadv, raw) = verbs.with_devices(|devices| {
            // If that failed, libibverbs may by now have loaded a provider of the same SONAME.
            let efadv = linked.or_else(|_| load_libefa()).and_then(|()| Efadv::find()).map_err(Error::Libefa)?;
            let found = devices.into_iter().find(|(found, _)| found == name);
            let (_, device) = found.ok_or_else(|| Error::NoDevice(Some(name.to_owned())))?;
            // SAFETY: the device is from the list.
            let raw = NonNull::new(unsafe { (verbs.ibv_open_device)(device) });
            Ok::<_, Error>((efadv, raw.ok_or_else(|| from_errno("ibv_open_device"))?.as_ptr()))
        })??;
        let (counter_verbs, ring_queries) = (CounterVerbs::find().ok(), RingQueries::find().ok());
        Ok(Self {
            verbs,
            efadv,
            counter_verbs,
            ring_queries,
            offers_rings: OnceLock::new(),
            listing: OnceLock::new(),
            raw,
            failure: OnceLock::new(),
        })
    }

    pub fn raw(&self) -> *mut ibv_context {
        self.raw
    }

    /// The provider's functions, which libibverbs' inline verbs call through the context.
    pub fn ops(&self) -> &context_ops {
        // SAFETY: the context starts with them, and they do not change.
        unsafe { &*self.raw.cast() }
    }

    pub fn extended_ops(&self) -> &extended_ops {
        // SAFETY: every provider's context has them before it, and they do not change.
        unsafe { &*self.raw.cast::<extended_ops>().sub(1) }
    }

    /// Closes the device, and reports the first object that could not be destroyed.
    pub fn close(mut self) -> Result<()> {
        self.close_once()
    }

    fn close_once(&mut self) -> Result<()> {
        // The listing points to the device's name.
        self.listing.take();
        match (replace(&mut self.raw, null_mut()), self.failure.take()) {
            // An object that still exists refers to the context, so that must stay too.
            (_, Some(failure)) => Err(failure),
            (raw, None) if raw.is_null() => Ok(()),
            // SAFETY: each object held a reference to `self`, so all have been destroyed.
            (raw, None) => check("ibv_close_device", unsafe { (self.verbs.ibv_close_device)(raw) }),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _nobody_to_tell = self.close_once();
    }
}

/// A verbs object, which is destroyed when this is dropped.
pub struct Owned<T> {
    raw: *mut T,
    destroy: Destroy<T>,
    pub context: Arc<Context>,
}

/// The name of the verb that destroys a `T`, and its function.
pub type Destroy<T> = (&'static str, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: a verbs object belongs to no thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: a shared reference gives only the pointer.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what `verb` has just returned, which is null if it failed.
    ///
    /// # Safety
    /// The object is of this context, and `destroy` is its verb. The result is dropped after whatever uses the object,
    /// and before the objects that it uses.
    pub unsafe fn new(context: &Arc<Context>, verb: &'static str, raw: *mut T, destroy: Destroy<T>) -> Result<Self> {
        if raw.is_null() {
            return Err(from_errno(verb));
        }
        Ok(Self { raw, destroy, context: context.clone() })
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.raw
    }

    /// Destroys the object early, and tells whether the device has certainly let go of it.
    ///
    /// # Safety
    /// Nothing uses the object any more.
    pub unsafe fn destroy(&mut self) -> bool {
        let ((verb, destroy), raw) = (self.destroy, replace(&mut self.raw, null_mut()));
        // SAFETY: the object is live, and this was the last use of its pointer.
        let failure = (!raw.is_null()).then(|| check(verb, unsafe { destroy(raw) }).err()).flatten();
        failure.map(|failure| self.context.failure.set(failure)).is_none()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the caller of `new` has promised this order. The kernel refuses to destroy an object that is in use.
        unsafe { self.destroy() };
    }
}

/// Calls a verb that fills a value.
///
/// # Safety
/// Zeroes are a valid `T`, and so is whatever `fill` leaves.
pub unsafe fn query<T>(verb: &'static str, fill: impl FnOnce(*mut T) -> c_int) -> Result<T> {
    // SAFETY: the caller has promised that zeroes are a valid `T`.
    let mut value = unsafe { zeroed() };
    check(verb, fill(&raw mut value)).map(|()| value)
}
