// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The structs of `efadv.h` grow at the end, and each comes with its `inlen`, its size as the caller was compiled.
//! No byte past that is read or written.

use core::mem::MaybeUninit;
use core::{ptr, slice};

use crate::error::{Error, Result};

/// The length of a struct up to the end of one of its fields.
macro_rules! through {
    ($type:ty, $field:ident) => {
        memoffset::span_of!($type, $field).end
    };
}
pub(super) use through;

/// A caller's struct, of which the fields in the first `needed` bytes are known to exist.
///
/// # Invariants
/// `start` is valid for `inlen` bytes, any bytes are a valid `T`, and a `T` has no padding where it is written.
pub struct Versioned<T> {
    start: *mut T,
    inlen: usize,
}

impl<T> Versioned<T> {
    /// EINVAL if the struct is shorter than `needed`, or is missing.
    ///
    /// # Safety
    /// `start` is null or valid for `inlen` bytes. Any bytes are a valid `T`, and a `T` that is written has no padding
    /// in the part that the caller has.
    pub unsafe fn new(start: *mut T, inlen: u32, needed: usize) -> Result<Self> {
        if (inlen as usize) < needed {
            return Err(Error::short_struct(inlen, needed as u32));
        }
        if start.is_null() {
            return Err(Error::invalid("the attribute struct is NULL"));
        }
        Ok(Self { start, inlen: inlen as usize })
    }

    /// Whether the caller's struct has the field that ends at `end`.
    pub fn reaches(&self, end: usize) -> bool {
        self.inlen >= end
    }

    /// A copy of the struct, in which the fields that the caller lacks are zero.
    pub fn read(&self) -> T {
        let mut value = MaybeUninit::<T>::zeroed();
        // SAFETY: the length is within both structs, and any bytes are a valid `T`.
        unsafe {
            ptr::copy_nonoverlapping(
                self.start.cast::<u8>(),
                value.as_mut_ptr().cast(),
                self.inlen.min(size_of::<T>()),
            );
            value.assume_init()
        }
    }

    /// As [`Self::read`], but a newer caller must not be using fields that we do not know.
    pub fn read_all(&self) -> Result<T> {
        let (unknown, len) = self.unknown();
        // SAFETY: these bytes end at `inlen`.
        if unsafe { slice::from_raw_parts(unknown, len) }.iter().any(|&byte| byte != 0) {
            return Err(Error::invalid("the struct sets fields that this provider does not know"));
        }
        Ok(self.read())
    }

    /// Writes up to the last of `ends` that the caller reaches, so that no field is written in part.
    pub fn write(&self, value: &T, ends: &[usize]) {
        let len = ends.iter().copied().filter(|&end| self.reaches(end)).max().unwrap_or(0).min(size_of::<T>());
        // SAFETY: the length is within both structs, and covers no padding.
        unsafe { ptr::copy_nonoverlapping(ptr::from_ref(value).cast::<u8>(), self.start.cast(), len) }
    }

    /// Zeroes every byte of the caller's, known to us or not.
    pub fn clear(&self) {
        // SAFETY: the struct is valid for `inlen` bytes.
        unsafe { self.start.cast::<u8>().write_bytes(0, self.inlen) }
    }

    fn unknown(&self) -> (*const u8, usize) {
        let known = self.inlen.min(size_of::<T>());
        (self.start.cast::<u8>().wrapping_add(known), self.inlen - known)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Fields = [u8; 16];
    const ENDS: [usize; 3] = [4, 8, 16];

    fn with_caller<R>(bytes: &mut [u8], inlen: usize, body: impl FnOnce(Versioned<Fields>) -> R) -> Result<R> {
        // SAFETY: the tests pass at least `inlen` bytes.
        unsafe { Versioned::new(bytes.as_mut_ptr().cast(), inlen as u32, 4) }.map(body)
    }

    #[test]
    fn every_inlen_is_written_in_whole_fields_only() {
        for inlen in 0..=24 {
            let mut bytes = [0xaa; 32];
            let result = with_caller(&mut bytes, inlen, |caller| caller.write(&[1; 16], &ENDS));
            assert_eq!(result.is_ok(), inlen >= 4);
            let written = ENDS.into_iter().rfind(|&end| end <= inlen).unwrap_or(0);
            assert_eq!(bytes.to_vec(), [vec![1; written], vec![0xaa; 32 - written]].concat(), "inlen {inlen}");
        }
    }

    #[test]
    fn every_inlen_is_read_and_cleared_no_further() {
        for inlen in 4..=24 {
            let mut bytes = [0xaa; 32];
            let read = with_caller(&mut bytes, inlen, |caller| caller.read_all()).unwrap();
            match inlen {
                ..=16 => assert_eq!(read.unwrap().to_vec(), [vec![0xaa; inlen], vec![0; 16 - inlen]].concat()),
                _ => assert_eq!(read.unwrap_err().errno(), libc::EINVAL),
            }
            assert_eq!(
                with_caller(&mut bytes, inlen, |caller| {
                    caller.clear();
                    caller.read_all()
                }),
                Ok(Ok([0; 16]))
            );
            assert_eq!(bytes.to_vec(), [vec![0; inlen], vec![0xaa; 32 - inlen]].concat());
        }
    }
}
