//! As much of libibverbs and libefa as the checks need, loaded at run time.
//!
//! Only public interfaces are used, which is why any release and either provider will do.

mod abi;
mod api;
mod counter;
mod cq;
mod device;
mod qp;

pub use abi::efadv::DeviceCaps;
pub use api::{Ibverbs, LIBEFA, REINSTALL, is_absence, libefa_file, libibverbs_file, load_libefa};
pub use cq::{Channel, Completion, Cq};
pub use device::{Ah, Device, Pd, Region};
pub use qp::{Operation, Qp, QpShape, Request, Transport};

use std::ffi::c_int;
use std::io;

use crate::failure::{Failure, Result};

/// For a verb that returns 0 or an errno.
fn check(verb: &'static str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        errno if errno > 0 => Err(Failure::Call { verb, errno }),
        _ => Err(from_errno(verb)),
    }
}

/// For a verb that returns an object, or NULL with errno set.
fn created<T>(verb: &'static str, object: *mut T) -> Result<*mut T> {
    match object.is_null() {
        true => Err(from_errno(verb)),
        false => Ok(object),
    }
}

fn from_errno(verb: &'static str) -> Failure {
    Failure::Call { verb, errno: io::Error::last_os_error().raw_os_error().unwrap_or_default() }
}

/// For a function that this libibverbs or provider may lack.
fn offered<F>(verb: &'static str, function: Option<F>) -> Result<F> {
    function.ok_or(Failure::Call { verb, errno: libc::EOPNOTSUPP })
}
