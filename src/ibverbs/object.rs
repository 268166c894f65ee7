//! Objects that C holds by a pointer to a struct of its own, which they embed.

use core::cell::UnsafeCell;
use core::marker::PhantomPinned;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::Deref;

use super::Uverbs;
use crate::error::Result;
use crate::mem::{Reserved, Shared};
use crate::sys::verbs::ibv_context;

/// A C struct that libibverbs and the application write whenever they like. It is reached only through raw pointers.
#[repr(transparent)]
pub struct Opaque<C>(UnsafeCell<MaybeUninit<C>>, PhantomPinned);

// SAFETY: nothing can be done with it but take its address.
unsafe impl<C> Send for Opaque<C> {}
// SAFETY: as above.
unsafe impl<C> Sync for Opaque<C> {}

impl<C> Opaque<C> {
    #[inline(always)]
    pub fn get(&self) -> *mut C {
        self.0.get().cast()
    }
}

/// The C struct at the start of an object.
///
/// # Safety
/// It is valid when zeroed, and its first member is its `ibv_context *`.
pub unsafe trait CStruct {
    /// The command that destroys the kernel's side of the object.
    ///
    /// # Safety
    /// `this` was created.
    unsafe fn destroy(this: *mut Self) -> Result<()>;
}

/// The C struct comes first, so C's pointer is also ours.
#[repr(C)]
pub struct Object<C, T> {
    c_struct: Opaque<C>,
    body: T,
}

/// One reference belongs to C. The others belong to objects that need this one.
pub type Handle<C, T> = Shared<Object<C, T>>;

impl<C, T> Object<C, T> {
    /// # Safety
    /// `c_struct` points at the start of a live object of this type.
    #[inline(always)]
    pub unsafe fn from_c<'a, P>(c_struct: *mut P) -> &'a Self {
        // SAFETY: as required of the caller.
        unsafe { &*c_struct.cast() }
    }

    /// C's own reference, on loan.
    ///
    /// # Safety
    /// As for [`Self::from_c`], and the object is not a context.
    pub unsafe fn handle_from_c<P>(c_struct: *mut P) -> ManuallyDrop<Handle<C, T>> {
        // SAFETY: C got the pointer from `into_raw`, and keeps the reference.
        ManuallyDrop::new(unsafe { Shared::from_raw(c_struct.cast()) })
    }

    #[inline(always)]
    pub fn c_struct(&self) -> *mut C {
        self.c_struct.get()
    }

    pub(super) fn body_of(object: *mut Self) -> *mut T {
        object.wrapping_byte_add(memoffset::offset_of!(Self, body)).cast()
    }
}

impl<C: CStruct, T> Object<C, T> {
    /// This is not `Drop`, because the kernel may refuse, and the object must then stay usable.
    pub fn destroy_in_kernel(&self) -> Result<()> {
        // SAFETY: only a created C struct becomes an object.
        unsafe { C::destroy(self.c_struct()) }
    }

    #[inline(always)]
    pub fn uverbs(&self) -> &Uverbs {
        // SAFETY: the C struct starts with its context, which outlives it.
        unsafe { Uverbs::from_c(*self.c_struct().cast::<*mut ibv_context>()) }
    }
}

impl<C, T> Deref for Object<C, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.body
    }
}

/// An object that the kernel has created and whose body is still to be built. Dropping it undoes the command.
pub struct Pending<C: CStruct, T>(Reserved<Object<C, T>>);

impl<C: CStruct, T> Pending<C, T> {
    /// Runs `command` on a zeroed C struct at its final address, which the kernel is told.
    pub(super) fn create(command: impl FnOnce(*mut C) -> Result<()>) -> Result<Self> {
        let room = Reserved::<Object<C, T>>::try_new()?;
        command(room.as_ptr().cast())?;
        Ok(Self(room))
    }

    pub(super) fn c_struct(&self) -> *mut C {
        self.0.as_ptr().cast()
    }

    pub fn finish(self, body: T) -> Handle<C, T> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is not used again, and with its body written the object is whole.
        unsafe {
            let room = (&raw const this.0).read();
            Object::body_of(room.as_ptr()).write(body);
            room.assume_init()
        }
    }
}

impl<C: CStruct, T> Drop for Pending<C, T> {
    fn drop(&mut self) {
        // SAFETY: it was created. If the kernel refuses, closing the device frees it; nothing else can.
        let _refused = unsafe { C::destroy(self.c_struct()) };
    }
}
