// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Finds rdma-core's own EFA provider. It has our SONAME, so it can be loaded only by its path.

use alloc::ffi::CString;
use core::ffi::CStr;
use core::ptr::{self, NonNull};

use super::dynamic::{SharedObject, split_path};
use super::library::Library;
use crate::os::joined;

/// The stock provider of `libibverbs`, if it is loaded.
pub fn loaded_for(libibverbs: &SharedObject) -> Option<SharedObject> {
    SharedObject::all_named(|name| name.starts_with(b"libefa.") || name.starts_with(b"libefa-"))
        .find(|provider| is_stock_for(provider, libibverbs))
}

/// Loads the stock provider of `libibverbs`, which then registers itself. It is looked for beside libibverbs, and
/// then beside this library.
pub fn load_for(libibverbs: &SharedObject) -> Option<SharedObject> {
    let provider = load_beside(libibverbs, libibverbs).or_else(|| load_beside(&SharedObject::own()?, libibverbs))?;
    provider.keep_loaded();
    Some(provider)
}

/// Tries libibverbs' plugin, the files that our packages have moved to `libefa-rs-stock`, and the versioned file.
fn load_beside(neighbour: &SharedObject, libibverbs: &SharedObject) -> Option<SharedObject> {
    let neighbour = real_path(neighbour.path())?;
    let (lib_dir, abi) = (split_path(&neighbour).0, Library::abi_of(libibverbs)?);
    let plugin_in = |folder: &[u8]| {
        try_file(&joined(&[lib_dir, folder, b"libefa-rdmav", abi.name().as_bytes(), b".so"])?, libibverbs)
    };
    let library_in = |folder: &[u8]| try_folder(&joined(&[lib_dir, folder])?, libibverbs);
    plugin_in(b"libibverbs/")
        .or_else(|| plugin_in(b"libefa-rs-stock/"))
        .or_else(|| library_in(b"libefa-rs-stock/"))
        .or_else(|| library_in(b""))
}

/// Tries each `libefa.so.1*` in `folder`, whose path ends in a slash.
fn try_folder(folder: &CStr, libibverbs: &SharedObject) -> Option<SharedObject> {
    let mut found = None;
    // SAFETY: the path is a C string. The stream is open until the end, and an entry lasts until the next is read.
    unsafe {
        let stream = NonNull::new(libc::opendir(folder.as_ptr()))?.as_ptr();
        while found.is_none() {
            let Some(entry) = NonNull::new(libc::readdir(stream)) else { break };
            let name = CStr::from_ptr((&raw const (*entry.as_ptr()).d_name).cast()).to_bytes();
            if name.starts_with(b"libefa.so.1") {
                found = joined(&[folder.to_bytes(), name]).and_then(|path| try_file(&path, libibverbs));
            }
        }
        libc::closedir(stream);
    }
    found
}

fn try_file(path: &CStr, libibverbs: &SharedObject) -> Option<SharedObject> {
    /// How the file's name starts in every installation of this provider.
    const OURS: &[u8] = b"libefa.so.1.999.";
    let path = real_path(path).filter(|path| !split_path(path).1.starts_with(OURS))?;
    // SAFETY: the file is installed as an EFA provider, whose constructor only registers it. The loader refuses one
    // that was built for another ABI before it runs any of its code.
    let provider = unsafe { SharedObject::load(&path) }?;
    is_stock_for(&provider, libibverbs).then_some(provider)
}

/// Unlike this provider, a C one is linked to the private symbols of the libibverbs that it depends on.
fn is_stock_for(provider: &SharedObject, libibverbs: &SharedObject) -> bool {
    let private_function = |library: &SharedObject| {
        Library::abi_of(library).and_then(|abi| library.symbol(c"verbs_set_ops", Some(abi.version())))
    };
    private_function(provider).is_some_and(|function| Some(function) == private_function(libibverbs))
}

fn real_path(path: &CStr) -> Option<CString> {
    // SAFETY: the path is a C string. A result that is not null is one too, from `malloc`.
    unsafe {
        let real = NonNull::new(libc::realpath(path.as_ptr(), ptr::null_mut()))?.as_ptr();
        let copy = joined(&[CStr::from_ptr(real).to_bytes()]);
        libc::free(real.cast());
        copy
    }
}
