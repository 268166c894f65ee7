// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The safe interface of libibverbs.
//!
//! Its private interface changes from release to release, so nothing is linked: [`Library`] finds out at load time
//! which release it is. Nothing above this module knows about releases.
//!
//! Whatever only the application can promise, such as that a pointer is valid or that the device may write some
//! memory, is the precondition of an `unsafe` function here, which `entry` calls.

mod completion;
mod context;
mod context_box;
mod counter;
mod cq;
mod domain;
mod ioctl;
mod object;
mod opaque;
mod qp;
mod request;
mod structs;

pub use completion::{CurrentCompletion, VacantWc, WcArray};
pub use context::{ContextStruct, Uverbs};
pub use context_box::ContextBox;
pub use counter::{CounterPlace, CounterStruct, CounterValue};
pub use cq::CqAttr;
pub use domain::{AhStruct, Dmabuf, PdStruct};
pub use object::{CStruct, Created, Kept, Lent, Object, Pending};
pub use qp::QpAttr;
pub use request::{BadWr, Buffers, InlineData, Message, Piece, RecvWr, SendWr, address_number};
pub use structs::{CqStruct, QpStruct};

use core::ffi::c_int;
use core::ptr;

use crate::error::{Error, Result};
use crate::loader::imports::Any;
pub use crate::loader::release::Op;
pub use crate::loader::{Driver, Library};
use crate::os::cancel;

/// Runs one of libibverbs' commands, which returns 0 or an errno. On an old kernel a command is a `write`, where a
/// cancelled thread would otherwise end with its work half done.
fn command(name: &'static str, run: impl FnOnce() -> c_int) -> Result<()> {
    checked(name, cancel::held_off(run))
}

fn checked(name: &'static str, errno: c_int) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(Error::failed(name, errno)) }
}

/// A buffer for a command or a reply, and its size, as libibverbs takes them.
fn buffer<T>(value: &mut T) -> (Any, usize) {
    (ptr::from_mut(value).cast(), size_of::<T>())
}
