// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The provider's objects. Each starts with a C struct, and C holds it by a pointer to that struct.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;

use super::context::{ContextStruct, Uverbs};
use super::opaque::Opaque;
use crate::error::{Error, Result};
use crate::loader::Driver;
use crate::os::cancel;
use crate::sys::verbs::ibv_context;
use efa_core::mem::{Reserved, Shared};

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
/// A create command has filled the C struct, at this address. While safe code has a reference to the whole object, the
/// object has not been destroyed and its context is open.
#[repr(C)]
pub struct Object<C, T> {
    c_struct: Opaque<C>,
    body: T,
}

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
            C::destroy(c_struct.cast(), Self::from_c(c_struct).uverbs())?;
            drop(Shared::<Self>::from_raw(c_struct.cast()));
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

impl<T> Object<ContextStruct, T> {
    /// The way to the kernel.
    #[inline(always)]
    pub fn kernel(&self) -> &Uverbs {
        // SAFETY: the C struct is the context, which is open while the object lives.
        unsafe { Uverbs::from_c(self.c_struct().cast()) }
    }
}

impl<C, T> Deref for Object<C, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.body
    }
}

/// C's reference to an object, on loan for one call.
///
/// # Invariants
/// The pointer is C's counted reference, and C neither destroys the object nor closes its context during `'a`.
pub struct Lent<'a, O>(NonNull<O>, PhantomData<&'a O>);

impl<C: CStruct, T> Lent<'_, Object<C, T>> {
    /// Borrows C's reference.
    ///
    /// # Safety
    /// `c_struct` points at the start of an object of this type that stays live while the result does.
    pub unsafe fn of<P>(c_struct: *mut P) -> Self {
        // SAFETY: a pointer to an object is not null.
        Self(unsafe { NonNull::new_unchecked(c_struct.cast()) }, PhantomData)
    }

    /// As [`Self::of`], for an object that the application has named in an argument. libibverbs does not check that
    /// such an object is this provider's, so that is EINVAL here.
    ///
    /// # Safety
    /// `c_struct` is null, or points at an object of this kind, of any provider, that stays live while the result does.
    pub unsafe fn argument<P>(c_struct: *mut P) -> Result<Option<Self>> {
        let Some(object) = NonNull::new(c_struct.cast()) else { return Ok(None) };
        // SAFETY: every provider's object starts with its context, which holds its device.
        if !unsafe { Driver::owns((**c_struct.cast::<*mut ibv_context>()).device) } {
            return Err(Error::invalid("a CQ or a domain in the attributes belongs to another provider's device"));
        }
        Ok(Some(Self(object, PhantomData)))
    }

    /// Takes a reference that outlasts the call.
    pub fn keep(self) -> Kept<Object<C, T>> {
        // SAFETY: by the invariant the pointer is a counted reference. C keeps it, because this copy is not dropped.
        Kept(Shared::clone(&ManuallyDrop::new(unsafe { Shared::from_raw(self.0.as_ptr()) })))
    }
}

impl<'a, O> Lent<'a, O> {
    /// The object, for as long as it is lent.
    pub fn get(self) -> &'a O {
        // SAFETY: by the invariant, the object is live.
        unsafe { self.0.as_ref() }
    }
}

impl<O> Clone for Lent<'_, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<O> Copy for Lent<'_, O> {}

impl<O> Deref for Lent<'_, O> {
    type Target = O;

    fn deref(&self) -> &O {
        self.get()
    }
}

/// The reference that one object has to another. It keeps the memory, but the application may destroy the object and
/// close its context all the same. So it leads only to the body, and gives no way to the kernel.
pub struct Kept<O>(pub(super) Shared<O>);

impl<O> Kept<O> {
    /// Whether this is a reference to `object`.
    pub fn is(&self, object: Lent<O>) -> bool {
        Shared::as_ptr(&self.0) == object.0.as_ptr()
    }
}

impl<C, T> Deref for Kept<Object<C, T>> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.body
    }
}

/// C's reference to a new object, on its way there.
///
/// The kernel has the object's address, and for a counter the device writes there. So only [`Object::destroy`] may free
/// it, and dropping this leaks it instead.
///
/// # Invariants
/// The object has not been destroyed, this is the only reference to it, and its context is open during `'a`.
#[must_use]
pub struct Created<'a, O>(ManuallyDrop<Shared<O>>, PhantomData<&'a Uverbs>);

impl<O> Created<'_, O> {
    /// The pointer that C gets.
    pub fn into_c(self) -> *mut O {
        Shared::as_ptr(&self.0)
    }
}

impl<C, T> Created<'_, Object<C, T>> {
    /// The body, which no other thread can reach yet.
    pub fn body_mut(&mut self) -> &mut T {
        // SAFETY: by the invariant there is no other reference, and C does not know of the body.
        unsafe { &mut *Object::body_of(Shared::as_ptr(&self.0)) }
    }
}

impl<O> Deref for Created<'_, O> {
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

    /// Completes the object with its body, which C may then use from any thread and for any length of time.
    pub fn finish(self, body: T) -> Created<'a, Object<C, T>>
    where
        T: Send + Sync + 'static,
    {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is not used again, and with its body written the object is whole.
        unsafe {
            let room = ManuallyDrop::take(&mut this.room);
            Object::body_of(room.as_ptr()).write(body);
            Created(ManuallyDrop::new(room.assume_init()), PhantomData)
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
