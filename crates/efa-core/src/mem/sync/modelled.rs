// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! loom's atomics and cell, behind the interface of the standard library's.
//!
//! A test can weaken the ordering on one line of the source to `Relaxed`, to show that the models would notice.

use std::panic::Location;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

pub use loom::hint::spin_loop;
pub use loom::sync::atomic::fence;

/// The environment variable that names the line to weaken, as `FILE:LINE`.
pub const WEAKEN: &str = "LIBEFA_LOOM_WEAKEN";

#[track_caller]
fn weakened(ordering: Ordering) -> Ordering {
    static LINE: LazyLock<Option<String>> = LazyLock::new(|| std::env::var(WEAKEN).ok());
    let caller = Location::caller();
    match &*LINE {
        Some(line) if format!("{}:{}", caller.file(), caller.line()).ends_with(line) => Ordering::Relaxed,
        _ => ordering,
    }
}

macro_rules! atomic {
    ($name:ident$(<$pointee:ident>)?: $value:ty, $($update:ident),*) => {
        /// loom's atomic, with orderings that a test can weaken.
        pub struct $name$(<$pointee>)?(loom::sync::atomic::$name$(<$pointee>)?);

        impl$(<$pointee>)? Default for $name$(<$pointee>)? {
            fn default() -> Self {
                Self(Default::default())
            }
        }

        #[allow(dead_code, reason = "not every width uses every operation")]
        impl$(<$pointee>)? $name$(<$pointee>)? {
            /// Makes an atomic that holds `value`.
            pub fn new(value: $value) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }

            /// Reads the value.
            #[track_caller]
            pub fn load(&self, ordering: Ordering) -> $value {
                self.0.load(weakened(ordering))
            }

            /// Replaces the value.
            #[track_caller]
            pub fn store(&self, value: $value, ordering: Ordering) {
                self.0.store(value, weakened(ordering));
            }

            /// Replaces the value if it is `current`.
            #[track_caller]
            pub fn compare_exchange(&self, current: $value, new: $value, success: Ordering, failure: Ordering) -> Result<$value, $value> {
                self.0.compare_exchange(current, new, weakened(success), weakened(failure))
            }

            $(
                /// Changes the value, and returns the old one.
                #[track_caller]
                pub fn $update(&self, value: $value, ordering: Ordering) -> $value {
                    self.0.$update(value, weakened(ordering))
                }
            )*
        }
    };
}

atomic!(AtomicBool: bool, swap);
atomic!(AtomicU16: u16,);
atomic!(AtomicU32: u32,);
atomic!(AtomicU64: u64, fetch_or);
atomic!(AtomicUsize: usize, swap, fetch_add, fetch_sub);
atomic!(AtomicPtr<T>: *mut T, swap);

/// A cell for which loom counts each request for the pointer as a write.
pub struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    /// Makes a cell that holds `value`.
    pub fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    /// Gives the value's address.
    pub fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}
