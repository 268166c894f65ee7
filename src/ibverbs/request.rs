//! Views of the caller's work requests. Callers leave the fields that do not apply uninitialised, so each is read
//! on its own, and only when asked for.

use core::ffi::{c_int, c_uint};
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::slice;

use super::AhStruct;
use crate::sys::verbs::{ibv_ah, ibv_data_buf, ibv_recv_wr, ibv_send_wr, ibv_sge};

/// # Safety
/// `ah` is null or one of ours.
#[inline(always)]
pub unsafe fn address_number(ah: *mut ibv_ah) -> Option<u16> {
    // SAFETY: as required of the caller.
    (!ah.is_null()).then(|| unsafe { (*ah.cast::<AhStruct>()).number })
}

/// C allows a null pointer with no items; a slice does not.
///
/// # Safety
/// Unless `len` is 0, `items` is readable for that many during `'a`.
#[inline(always)]
unsafe fn items<'a, T>(items: *const T, len: usize) -> &'a [T] {
    // SAFETY: as required of the caller.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(items, len) } }
}

/// A caller's array of buffers, whose length is still to be checked.
pub struct Buffers<'a, B> {
    first: *const B,
    len: usize,
    caller: PhantomData<&'a [B]>,
}

impl<'a, B> Buffers<'a, B> {
    /// # Safety
    /// If it is used, the array is readable during `'a`; and if it is used for inline data, so is what it names.
    #[inline(always)]
    pub unsafe fn new(first: *const B, len: usize) -> Self {
        Self { first, len, caller: PhantomData }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn only(&self) -> Option<&'a B> {
        // SAFETY: promised in `new`.
        (self.len == 1).then(|| unsafe { &*self.first })
    }

    #[inline(always)]
    pub fn at_most(&self, limit: u32) -> Option<&'a [B]> {
        // SAFETY: promised in `new`.
        (self.len <= limit as usize).then(|| unsafe { items(self.first, self.len) })
    }
}

pub trait Buffer {
    fn address(&self) -> *const u8;
    fn length(&self) -> usize;
}

impl Buffer for ibv_sge {
    #[inline(always)]
    fn address(&self) -> *const u8 {
        ptr::with_exposed_provenance(self.addr as usize)
    }

    #[inline(always)]
    fn length(&self) -> usize {
        self.length as usize
    }
}

impl Buffer for ibv_data_buf {
    #[inline(always)]
    fn address(&self) -> *const u8 {
        self.addr.cast()
    }

    #[inline(always)]
    fn length(&self) -> usize {
        self.length
    }
}

impl<'a, B: Buffer> Buffers<'a, B> {
    /// The total length and the pieces of inline data, or the total length if it is above `limit`.
    #[inline(always)]
    pub fn inline_data(&self, limit: u32) -> Result<(u32, impl Iterator<Item = &'a [u8]> + use<'a, B>), u64> {
        // A count that came from a negative `int`.
        let buffers = self.at_most(c_int::MAX as u32).ok_or(u64::MAX)?;
        let total = buffers.iter().fold(0_usize, |total, buffer| total.saturating_add(buffer.length()));
        if total > limit as usize {
            return Err(total as u64);
        }
        // SAFETY: promised in `new`.
        Ok((total as u32, buffers.iter().map(|buffer| unsafe { items(buffer.address(), buffer.length()) })))
    }
}

/// Where a post call reports the request that it stopped at.
pub struct BadWr<C>(*mut *mut C);

impl<C> BadWr<C> {
    /// # Safety
    /// `place` is writable if a request is refused.
    #[inline(always)]
    pub unsafe fn new(place: *mut *mut C) -> Self {
        Self(place)
    }

    pub fn set(self, request: *mut C) {
        // SAFETY: promised in `new`.
        unsafe { self.0.write(request) }
    }
}

/// Declares the view of a list of requests.
macro_rules! request {
    ($view:ident, $c:ty, { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone, Copy)]
        pub struct $view<'a>(NonNull<$c>, PhantomData<&'a $c>);

        impl<'a> $view<'a> {
            /// # Safety
            /// `first` is null or heads a list that is valid, as the verbs API requires, during `'a`.
            #[inline(always)]
            pub unsafe fn new(first: *mut $c) -> Option<Self> {
                NonNull::new(first).map(|first| Self(first, PhantomData))
            }

            #[inline(always)]
            pub fn as_ptr(self) -> *mut $c {
                self.0.as_ptr()
            }

            #[inline(always)]
            pub fn next(self) -> Option<Self> {
                // SAFETY: promised in `new`.
                unsafe { Self::new((*self.as_ptr()).next) }
            }

            /// A negative count becomes one above every limit.
            #[inline(always)]
            pub fn buffers(self) -> Buffers<'a, ibv_sge> {
                // SAFETY: promised in `new`.
                unsafe { Buffers::new((*self.as_ptr()).sg_list, (*self.as_ptr()).num_sge as u32 as usize) }
            }

            $(
                #[inline(always)]
                pub fn $field(self) -> $type {
                    // SAFETY: promised in `new`.
                    unsafe { (*self.as_ptr()).$field }
                }
            )*
        }
    };
}

request!(RecvWr, ibv_recv_wr, {
    wr_id: u64,
});

request!(SendWr, ibv_send_wr, {
    wr_id: u64,
    opcode: c_uint,
    send_flags: c_uint,
    imm_data: u32,
    remote_qpn: u32,
    remote_qkey: u32,
});

impl SendWr<'_> {
    /// Only for a send: other opcodes use these bytes for something else.
    #[inline(always)]
    pub fn address_number(self) -> Option<u16> {
        // SAFETY: promised in `new`.
        unsafe { address_number((*self.as_ptr()).ah) }
    }
}
