// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The provider's objects. Each starts with a C struct, and C holds it by a pointer to that struct.

use core::cell::UnsafeCell;
use core::marker::PhantomPinned;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::Deref;

use super::Uverbs;
use crate::error::Result;
use crate::mem::{Reserved, Shared};
use crate::os::cancel;
use crate::sys::verbs::ibv_context;

/// A C struct that libibverbs and the application write whenever they like.
///
/// # Invariants
/// It is reached only through raw pointers: no reference to the whole struct is ever made.
#[repr(transparent)]
pub struct Opaque<C>(UnsafeCell<MaybeUninit<C>>, PhantomPinned);

// SAFETY: safe code can only take its address.
unsafe impl<C> Send for Opaque<C> {}
// SAFETY: safe code can only take its address.
unsafe impl<C> Sync for Opaque<C> {}

impl<C> Opaque<C> {
    /// The struct's address.
    #[inline(always)]
    pub fn get(&self) -> *mut C {
        self.0.get().cast()
    }
}

/// The C struct at the start of an object other than a context.
///
/// # Safety
/// It is valid when zeroed, and its first member is its `ibv_context *`.
pub unsafe trait CStruct {
    /// Destroys the kernel's side of the object. The kernel may refuse, and the object then stays usable.
    ///
    /// # Safety
    /// `this` was created and has not been destroyed, and `uverbs` is its context. Unless cancellation is held off,
    /// no Rust frame on the stack holds a lock or a value that needs to be dropped.
    unsafe fn destroy(this: *mut Self, uverbs: &Uverbs) -> Result<()>;
}

/// A C struct, followed by the provider's own part, the body. So C's pointer is also ours.
///
/// # Invariants
/// A create command has filled the C struct, at this address, on a context of ours that is still open.
#[repr(C)]
pub struct Object<C, T> {
    c_struct: Opaque<C>,
    body: T,
}

/// A counted reference to an object. One belongs to C, and the others to objects that need this one.
pub type Handle<C, T> = Shared<Object<C, T>>;

impl<C, T> Object<C, T> {
    /// The object that C's pointer leads to.
    ///
    /// # Safety
    /// `c_struct` points at the start of an object of this type, which lives during `'a`.
    #[inline(always)]
    pub unsafe fn from_c<'a, P>(c_struct: *mut P) -> &'a Self {
        // SAFETY: the caller says that it is such an object.
        unsafe { &*c_struct.cast() }
    }

    /// C's own reference to an object, on loan.
    ///
    /// # Safety
    /// `c_struct` points at the start of a live object of this type, which is not a context.
    pub unsafe fn handle_from_c<P>(c_struct: *mut P) -> ManuallyDrop<Handle<C, T>> {
        // SAFETY: C got the pointer from `into_raw`. It keeps that reference, because this one is not dropped.
        ManuallyDrop::new(unsafe { Shared::from_raw(c_struct.cast()) })
    }

    /// The address that C knows the object by.
    #[inline(always)]
    pub fn c_struct(&self) -> *mut C {
        self.c_struct.get()
    }

    pub(super) fn body_of(object: *mut Self) -> *mut T {
        object.wrapping_byte_add(memoffset::offset_of!(Self, body)).cast()
    }
}

impl<C: CStruct, T> Object<C, T> {
    /// Destroys the kernel's side of an object and, unless the kernel refuses, drops C's reference.
    ///
    /// # Safety
    /// `c_struct` points at the start of a live object of this type. After success, C does not use it again. The
    /// thread may be cancelled here, so no Rust frame on the stack holds a lock or a value that needs to be dropped.
    pub unsafe fn destroy<P>(c_struct: *mut P) -> Result<()> {
        // SAFETY: the caller says that the object is live, and gives up its reference.
        unsafe {
            let object = Self::handle_from_c(c_struct);
            C::destroy(object.c_struct(), object.uverbs())?;
            drop(ManuallyDrop::into_inner(object));
        }
        Ok(())
    }

    /// The context on which the object was made.
    #[inline(always)]
    pub fn uverbs(&self) -> &Uverbs {
        // SAFETY: the C struct starts with its context, which is ours and open.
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

/// C's reference to a new object, on its way there.
///
/// The kernel has the object's address, and for a counter the device writes there. So only [`Object::destroy`] may free
/// it, and dropping this leaks it instead.
///
/// # Invariants
/// The object has not been destroyed, and this is the only reference to it.
#[must_use]
pub struct Created<O>(ManuallyDrop<Shared<O>>);

impl<O> Created<O> {
    /// The pointer that C gets.
    pub fn into_c(self) -> *mut O {
        Shared::as_ptr(&self.0)
    }
}

impl<O> Deref for Created<O> {
    type Target = O;

    fn deref(&self) -> &O {
        &self.0
    }
}

/// An object that the kernel has created and whose body is still to be built. Dropping it undoes the command.
///
/// # Invariants
/// A create command on `uverbs` has filled the C struct in `room`. The body is zeroes.
pub struct Pending<'a, C: CStruct, T> {
    room: ManuallyDrop<Reserved<Object<C, T>>>,
    uverbs: &'a Uverbs,
}

impl<'a, C: CStruct, T> Pending<'a, C, T> {
    /// Runs a create command on a zeroed C struct, which is at its final address because the kernel is told that.
    pub(super) fn create(uverbs: &'a Uverbs, command: impl FnOnce(*mut C) -> Result<()>) -> Result<Self> {
        let room = Reserved::<Object<C, T>>::try_new()?;
        command(room.as_ptr().cast())?;
        Ok(Self { room: ManuallyDrop::new(room), uverbs })
    }

    pub(super) fn c_struct(&self) -> *mut C {
        self.room.as_ptr().cast()
    }

    /// Completes the object with its body.
    pub fn finish(self, body: T) -> Created<Object<C, T>> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is not used again, and with its body written the object is whole.
        unsafe {
            let room = ManuallyDrop::take(&mut this.room);
            Object::body_of(room.as_ptr()).write(body);
            Created(ManuallyDrop::new(room.assume_init()))
        }
    }
}

impl<C: CStruct, T> Drop for Pending<'_, C, T> {
    fn drop(&mut self) {
        // SAFETY: the object was created, and nothing else knows of it. If the kernel refuses, it still has the
        // address, so the memory is not freed.
        unsafe {
            if cancel::held_off(|| C::destroy(self.c_struct(), self.uverbs)).is_ok() {
                ManuallyDrop::drop(&mut self.room);
            }
        }
    }
}
