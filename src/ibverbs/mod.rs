//! The safe interface of libibverbs.
//!
//! Its private interface changes from release to release, so nothing is linked: [`library`] finds out at load time
//! which release is in the process. Nothing outside this module knows about releases.

mod commands;
mod completion;
mod context;
mod ioctl;
pub mod library;
pub mod log;
mod object;
mod probe;
pub mod release;
mod request;

pub use commands::{
    AhStruct, CounterPlace, CounterStruct, CqCommand, CqStruct, Dmabuf, QpCommand, QpStruct, any, checked,
    checked_if_known,
};
pub use completion::{CurrentCompletion, VacantWc, WcArray};
pub use context::{ContextBox, Uverbs};
pub use object::{CStruct, Handle, Object, Opaque, Pending};
pub use request::{BadWr, Buffers, InlineData, Message, Piece, RecvWr, SendWr, address_number};

use core::ffi::c_int;

pub fn errno() -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(errno: c_int) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno }
}
