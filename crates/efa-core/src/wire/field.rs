// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Fields at fixed offsets in the bytes of an entry.

use core::marker::PhantomData;

use crate::mem::load_apart;

/// A value that can be a field.
pub trait Value: Copy + Default {
    /// Reads the value from the start of `bytes`, if they are long enough.
    fn read(bytes: &[u8]) -> Option<Self>;

    /// Writes the value at the start of `bytes`, if they are long enough.
    fn write(self, bytes: &mut [u8]);
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Value for $integer {
            #[inline(always)]
            fn read(bytes: &[u8]) -> Option<Self> {
                bytes.first_chunk().copied().map(Self::from_le_bytes)
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8]) {
                if let Some(field) = bytes.first_chunk_mut() {
                    *field = self.to_le_bytes();
                }
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, u128);

/// A field of type `T`. The offsets are constants inside the entry, so the bounds checks compile away.
#[derive(Clone, Copy)]
pub struct Field<T> {
    /// The offset of the field's first byte.
    pub offset: usize,
    value: PhantomData<T>,
}

impl<T: Value> Field<T> {
    /// Names the field that starts at byte `offset`.
    pub const fn at(offset: usize) -> Self {
        Self { offset, value: PhantomData }
    }

    /// Gives the offset after the field's last byte.
    pub const fn end(self) -> usize {
        self.offset + size_of::<T>()
    }

    /// Reads the field of `entry`.
    #[inline(always)]
    pub fn get(self, entry: &[u8]) -> T {
        entry.get(self.offset..).and_then(T::read).unwrap_or_default()
    }

    /// Writes the field of `entry`.
    #[inline(always)]
    pub fn set(self, entry: &mut [u8], value: T) {
        value.write(entry.get_mut(self.offset..).unwrap_or_default());
    }

    /// Gives the field at its place in its 8-byte word, by a load of exactly the field's own size.
    #[inline(always)]
    pub fn share_of_word(self, entry: &[u8]) -> u64 {
        entry.get(self.offset..self.end()).map_or(0, |bytes| load_apart(bytes) << (self.offset % 8 * 8))
    }
}

/// Declares fields in the order of their offsets. Fields that overlap do not compile.
macro_rules! fields {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $offset:literal,)*) => {
        $($(#[$doc])* const $name: Field<$type> = Field::at($offset);)*
        const _: usize = {
            let mut end = 0;
            $(
                assert!($name.offset >= end, concat!(stringify!($name), " overlaps the field before it"));
                end = $name.end();
            )*
            end
        };
    };
}
pub(super) use fields;
