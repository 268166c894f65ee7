//! Locks and containers that `alloc` lacks. Allocation here is fallible, and each type checks its bounds once, when
//! it is built, so that the data path need not.

mod directory;
mod lock;
mod mailbox;
mod shared;
mod slots;
mod staging;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::alloc::Layout;
use core::ptr::NonNull;

pub use directory::{Directory, Found, Listed, Reader};
pub use lock::{Guard, Lock, OneThread};
pub use mailbox::Mailbox;
pub use shared::{Reserved, Shared};
pub use slots::{Slots, SlotsRef};
pub use staging::Staging;

use crate::error::{Error, Result};

/// A boxed slice of `len` items, made by `item` from their index.
pub fn try_slice<T>(len: usize, item: impl FnMut(usize) -> T) -> Result<Box<[T]>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| Error::OUT_OF_MEMORY)?;
    items.extend((0..len).map(item));
    Ok(items.into_boxed_slice())
}

/// A load that the optimiser will not merge with its neighbours.
#[inline(always)]
pub fn load_apart(bytes: &[u8; 2]) -> u16 {
    #[repr(C, packed)]
    struct Unaligned(u16);
    // SAFETY: the size and the alignment are those of `bytes`, and any bytes will do.
    u16::from_le(unsafe { bytes.as_ptr().cast::<Unaligned>().read_volatile() }.0)
}

#[derive(Clone, Copy)]
enum Contents {
    Zeroed,
    Undefined,
}

/// A block that `release` can free without knowing its size.
fn allocate<T>(layout: Layout, contents: Contents) -> Result<NonNull<T>> {
    /// What `malloc` guarantees on both architectures.
    const ALIGNMENT: usize = 16;
    if layout.align() > ALIGNMENT {
        return Err(Error::OUT_OF_MEMORY);
    }
    // SAFETY: both functions accept any size.
    let block = unsafe {
        match contents {
            Contents::Zeroed => libc::calloc(1, layout.size()),
            Contents::Undefined => libc::malloc(layout.size()),
        }
    };
    NonNull::new(block.cast()).ok_or(Error::OUT_OF_MEMORY)
}

fn allocate_array<T>(len: usize, contents: Contents) -> Result<NonNull<T>> {
    allocate(Layout::array::<T>(len).map_err(|_| Error::OUT_OF_MEMORY)?, contents)
}

/// # Safety
/// `block` came from `allocate`, and is not used again.
unsafe fn release<T>(block: NonNull<T>) {
    // SAFETY: as required of the caller.
    unsafe { libc::free(block.as_ptr().cast()) }
}
