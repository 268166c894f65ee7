// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Turns each of the ways in which verbs report errors into a [`Failure`].

use std::ffi::c_int;
use std::io;

use crate::failure::{Failure, Result};

/// Checks the result of a verb that returns 0 or an errno.
pub fn check(verb: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        errno if errno > 0 => Err(Failure::call(verb, errno)),
        _ => Err(from_errno(verb)),
    }
}

/// Checks the result of a verb that returns an object, or NULL with errno set.
pub fn created<T>(verb: &str, object: *mut T) -> Result<*mut T> {
    match object.is_null() {
        true => Err(from_errno(verb)),
        false => Ok(object),
    }
}

/// Checks that this libibverbs or provider has an optional function.
pub fn offered<F>(verb: &str, function: Option<F>) -> Result<F> {
    function.ok_or_else(|| Failure::call(verb, libc::EOPNOTSUPP))
}

fn from_errno(verb: &str) -> Failure {
    let errno = io::Error::last_os_error().raw_os_error().unwrap_or_default();
    Failure::call(verb, errno)
}
