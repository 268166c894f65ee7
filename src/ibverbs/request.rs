// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Views of the application's work requests.
//!
//! Applications leave the fields that do not apply uninitialised, and the pointers in them dangling. So each field is
//! read on its own, and a pointer can be followed only through a type that shows that it applies.

use core::ffi::{c_int, c_uint};
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::slice;

use efa_core::wire::Buffer;
use memoffset::offset_of;
use static_assertions::{assert_eq_align, assert_eq_size, const_assert_eq};

use super::AhStruct;
use crate::sys::verbs::*;

// The application's array of `ibv_sge` is read as one of `Buffer`.
assert_eq_size!(Buffer, ibv_sge);
assert_eq_align!(Buffer, ibv_sge);
const_assert_eq!(offset_of!(Buffer, length), offset_of!(ibv_sge, length));
const_assert_eq!(offset_of!(Buffer, lkey), offset_of!(ibv_sge, lkey));

/// Gives the device's number for an address handle, unless the pointer is null.
///
/// # Safety
/// `ah` is null, or a live address handle of this provider.
#[inline(always)]
pub unsafe fn address_number(ah: *mut ibv_ah) -> Option<u16> {
    // SAFETY: every address handle of this provider starts with an `AhStruct`, whose number never changes.
    (!ah.is_null()).then(|| unsafe { (*ah.cast::<AhStruct>()).number })
}

/// C allows a null pointer with no items, and a slice does not.
///
/// # Safety
/// Unless `len` is 0, `first` is readable for that many items during `'a`.
#[inline(always)]
unsafe fn items<'a, T>(first: *const T, len: usize) -> &'a [T] {
    // SAFETY: there is at least one item, so the caller has said that they are readable.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(first, len) } }
}

/// The application's array of buffers, whose length is still to be checked.
///
/// # Invariants
/// The array is readable during `'a`, unless its length came from a negative `int`. That is what the verbs API asks of
/// the application. To be no stricter than C, the callers still read it only after all their other checks.
pub struct Buffers<'a, B = Buffer> {
    first: *const B,
    len: usize,
    application: PhantomData<&'a [B]>,
}

impl<'a, B> Buffers<'a, B> {
    /// Wraps the arguments of a call.
    ///
    /// # Safety
    /// The application has passed this array, with this length, to a call that lasts for `'a`.
    #[inline(always)]
    pub unsafe fn new(first: *const B, len: usize) -> Self {
        Self { first, len, application: PhantomData }
    }

    /// Gives the length that the application has stated.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Gives the buffer, if there is exactly one.
    #[inline(always)]
    pub fn only(&self) -> Option<&'a B> {
        // SAFETY: the application has said that the array has one element.
        (self.len == 1).then(|| unsafe { &*self.first })
    }

    /// Gives the buffers, unless there are more than `limit`.
    #[inline(always)]
    pub fn at_most(&self, limit: u16) -> Option<&'a [B]> {
        // SAFETY: the application has said that the array has this length, and it is not a negative `int`.
        (self.len <= limit.into()).then(|| unsafe { items(self.first, self.len) })
    }
}

/// A C struct that names some bytes by their address and length.
///
/// # Safety
/// The methods give what the application has put in the struct.
pub unsafe trait Piece {
    /// Gives the address of the first byte.
    fn address(&self) -> *const u8;
    /// Gives the number of bytes.
    fn length(&self) -> usize;
}

// SAFETY: the methods return the struct's own members.
unsafe impl Piece for Buffer {
    #[inline(always)]
    fn address(&self) -> *const u8 {
        ptr::with_exposed_provenance(self.addr as usize)
    }

    #[inline(always)]
    fn length(&self) -> usize {
        self.length as usize
    }
}

// SAFETY: the methods return the struct's own members.
unsafe impl Piece for ibv_data_buf {
    #[inline(always)]
    fn address(&self) -> *const u8 {
        self.addr.cast()
    }

    #[inline(always)]
    fn length(&self) -> usize {
        self.length
    }
}

/// Data that the application has asked the provider to copy into a WQE. Unlike other buffers, which may be a GPU's,
/// these are for the CPU to read.
///
/// # Invariants
/// The array, and the bytes that each of its pieces names, are readable during `'a`.
pub struct InlineData<'a, P>(Buffers<'a, P>);

impl<P: Piece> InlineData<'_, P> {
    /// Wraps the arguments of a call.
    ///
    /// # Safety
    /// The application has passed these pieces as inline data to a call that lasts for `'a`.
    #[inline(always)]
    pub unsafe fn new(first: *const P, len: usize) -> Self {
        Self(Buffers { first, len, application: PhantomData })
    }

    /// Tells whether there are one or two pieces, as there nearly always are.
    #[inline(always)]
    pub fn has_few_pieces(&self) -> bool {
        matches!(self.0.len, 1 | 2)
    }

    /// Passes each piece to `copy`, with the length of those before it, and returns the total length. If that is above
    /// `limit`, it is the error, and no piece is read. `FEW` changes only the speed: it compiles the loops away for data
    /// that [`Self::has_few_pieces`].
    #[inline(always)]
    pub fn gather<const FEW: bool>(&self, limit: u8, mut copy: impl FnMut(usize, &[u8])) -> Result<u8, u64> {
        macro_rules! gather {
            ($len:expr) => {{
                // SAFETY: this is the array's length, and by the invariant the array is readable.
                let pieces = unsafe { items(self.0.first, $len) };
                let total = pieces.iter().fold(0_usize, |total, piece| total.saturating_add(piece.length()));
                if total > limit.into() {
                    return Err(total as u64);
                }
                let mut offset = 0;
                for piece in pieces {
                    // SAFETY: by the invariant, each piece's bytes are readable.
                    copy(offset, unsafe { items(piece.address(), piece.length()) });
                    offset += piece.length();
                }
                Ok(total as u8)
            }};
        }
        match self.0.len {
            1 if FEW => gather!(1),
            2 if FEW => gather!(2),
            len if len <= c_int::MAX as usize => gather!(len),
            // Such a count came from a negative `int`.
            _ => Err(u64::MAX),
        }
    }
}

/// The `bad_wr` argument of a post, through which it names the request that it stopped at.
///
/// # Invariants
/// The pointer is null, or writable during `'a`.
pub struct BadWr<'a, C>(*mut *mut C, PhantomData<&'a mut *mut C>);

impl<C> BadWr<'_, C> {
    /// Wraps the argument of a call.
    ///
    /// # Safety
    /// `place` is null, or writable for as long as the result lives.
    #[inline(always)]
    pub unsafe fn new(place: *mut *mut C) -> Self {
        Self(place, PhantomData)
    }

    /// Names `request` to the application, if it has given a place for that.
    pub fn set(self, request: *mut C) {
        if !self.0.is_null() {
            // SAFETY: by the invariant, the place is writable.
            unsafe { self.0.write(request) }
        }
    }
}

/// Declares the view of a request in a list, with readers for the fields that every such request has.
macro_rules! request {
    ($(#[$doc:meta])* $view:ident($c:ty) { $($field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        ///
        /// # Invariants
        /// The request and those after it are valid, as the verbs API requires, during `'a`.
        #[derive(Clone, Copy)]
        pub struct $view<'a>(NonNull<$c>, PhantomData<&'a $c>);

        impl<'a> $view<'a> {
            /// Views the first request of a list. A null pointer is an empty list, and gives `None`.
            ///
            /// # Safety
            /// The application has passed this list to a call that lasts for `'a`.
            #[inline(always)]
            pub unsafe fn new(first: *mut $c) -> Option<Self> {
                NonNull::new(first).map(|first| Self(first, PhantomData))
            }

            /// Gives the request's address, for [`BadWr::set`].
            #[inline(always)]
            pub fn as_ptr(self) -> *mut $c {
                self.0.as_ptr()
            }

            /// Gives the request after this one.
            #[inline(always)]
            pub fn next(self) -> Option<Self> {
                // SAFETY: the invariant covers this request and those after it.
                unsafe { Self::new((*self.as_ptr()).next) }
            }

            /// Gives the request's buffers. A negative count becomes one that is above every limit.
            #[inline(always)]
            pub fn buffers(self) -> Buffers<'a> {
                // SAFETY: by the invariant the request is readable, and these members name the application's array.
                unsafe { Buffers::new((*self.as_ptr()).sg_list.cast(), (*self.as_ptr()).num_sge as u32 as usize) }
            }

            $(
                #[doc = concat!("Reads the request's `", stringify!($field), "`.")]
                #[inline(always)]
                pub fn $field(self) -> $type {
                    // SAFETY: by the invariant the request is readable, and every request sets this member.
                    unsafe { (*self.as_ptr()).$field }
                }
            )*
        }
    };
}

request! {
    /// A request of `ibv_post_recv`.
    RecvWr(ibv_recv_wr) { wr_id: u64, }
}

request! {
    /// A request of `ibv_post_send`, with any opcode.
    SendWr(ibv_send_wr) { wr_id: u64, opcode: c_uint, send_flags: c_uint, }
}

impl<'a> SendWr<'a> {
    /// Gives the members that only a send has, if the opcode is a send's.
    #[inline(always)]
    pub fn as_message(self) -> Option<Message<'a>> {
        matches!(self.opcode(), IBV_WR_SEND | IBV_WR_SEND_WITH_IMM).then_some(Message(self))
    }
}

/// A request of `ibv_post_send` that sends a message. Other opcodes use its destination's bytes for something else.
///
/// # Invariants
/// The opcode is `IBV_WR_SEND` or `IBV_WR_SEND_WITH_IMM`.
#[derive(Clone, Copy)]
pub struct Message<'a>(SendWr<'a>);

impl<'a> Message<'a> {
    /// Gives the members that every request has.
    #[inline(always)]
    pub fn wr(self) -> SendWr<'a> {
        self.0
    }

    /// Gives the immediate data, in network order, if the opcode has any.
    #[inline(always)]
    pub fn immediate(self) -> Option<u32> {
        // SAFETY: the request is readable, and this opcode sets the member.
        (self.0.opcode() == IBV_WR_SEND_WITH_IMM).then(|| unsafe { (*self.0.as_ptr()).imm_data })
    }

    /// Gives the device's number for the address handle, unless that is null.
    #[inline(always)]
    pub fn address_number(self) -> Option<u16> {
        // SAFETY: the request is readable, and a send on a datagram QP names an address handle of that QP's device.
        unsafe { address_number((*self.0.as_ptr()).ah) }
    }

    /// Gives the destination's QP number and qkey.
    #[inline(always)]
    pub fn remote_qp(self) -> (u32, u32) {
        // SAFETY: the request is readable, and a send on a datagram QP sets these members.
        unsafe { ((*self.0.as_ptr()).remote_qpn, (*self.0.as_ptr()).remote_qkey) }
    }

    /// Gives the buffers as data to copy, if the flags ask for that.
    #[inline(always)]
    pub fn inline_data(self) -> Option<InlineData<'a, Buffer>> {
        (self.0.send_flags() & IBV_SEND_INLINE != 0).then(|| InlineData(self.0.buffers()))
    }
}
