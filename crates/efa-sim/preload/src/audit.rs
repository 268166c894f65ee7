//! `--provider`, through the dynamic linker's auditing interface. A search path would lose to a
//! `DT_RPATH`, and preloading the provider would break every program that has no libibverbs.

use std::ffi::{CStr, c_char, c_uint};

use efa_sim_model::protocol::PROVIDER_VARIABLE;

use crate::variable;

#[unsafe(no_mangle)]
pub extern "C" fn la_version(version: c_uint) -> c_uint {
    // The one hook used here is the same in both versions so far.
    version.min(2)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn la_objsearch(
    name: *const c_char,
    _cookie: *mut usize,
    stage: c_uint,
) -> *const c_char {
    const AS_REQUESTED: c_uint = 1;
    // SAFETY: the dynamic linker passes a C string.
    let path = unsafe { CStr::from_ptr(name) }.to_bytes();
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let is_provider =
        file == b"libefa.so.1" || (file.starts_with(b"libefa-rdmav") && file.ends_with(b".so"));
    match (stage == AS_REQUESTED && is_provider)
        .then(|| variable(PROVIDER_VARIABLE))
        .flatten()
    {
        Some(provider) => provider.as_ptr(),
        None => name,
    }
}
