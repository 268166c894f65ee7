// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Finds rdma-core's own EFA provider. It has our SONAME, so it can be loaded only by its path.

use core::ffi::CStr;
use core::ptr;

use crate::ibverbs::Library;
use crate::os::dynamic::SharedObject;
use crate::os::{Line, Path};

/// The stock provider of `libibverbs`, if it is loaded.
pub fn loaded_for(libibverbs: &SharedObject) -> Option<SharedObject> {
    SharedObject::all_defining(c"EFA_1.0").find(|provider| is_stock_for(provider, libibverbs))
}

/// Loads the stock provider of `libibverbs`, which then registers itself.
///
/// It is looked for in the folder of libibverbs, and then in ours: as libibverbs' plugin, among the files that our
/// packages have moved to `libefa-rs-stock`, and under its own versioned name.
pub fn load_for(libibverbs: &SharedObject) -> Option<SharedObject> {
    const LIBRARY: &[u8] = b"libefa.so.1";
    let plugin = Line::of(format_args!("{}", Library::abi_of(libibverbs)?.plugin_name()));
    let plugin = plugin.as_c_str().to_bytes();
    let places: [(&[u8], &[u8]); 4] =
        [(b"libibverbs/", plugin), (b"libefa-rs-stock/", plugin), (b"libefa-rs-stock/", LIBRARY), (b"", LIBRARY)];

    let provider = load_beside(libibverbs, &places, libibverbs)
        .or_else(|| load_beside(&SharedObject::own()?, &places, libibverbs))?;
    provider.keep_loaded();
    Some(provider)
}

/// Each of `places` is a subfolder of the folder that holds `neighbour`, and the start of a file's name there.
#[inline(never)]
fn load_beside(neighbour: &SharedObject, places: &[(&[u8], &[u8])], libibverbs: &SharedObject) -> Option<SharedObject> {
    let neighbour = real_path(neighbour.path())?;
    let (lib_dir, _) = split_path(&neighbour);
    places.iter().find_map(|(subfolder, prefix)| {
        find_in_folder(&Path::joined(&[lib_dir, subfolder]), prefix, |path| try_file(path, libibverbs))
    })
}

fn try_file(path: &CStr, libibverbs: &SharedObject) -> Option<SharedObject> {
    /// How the file's name starts in every installation of this provider.
    const OURS: &[u8] = b"libefa.so.1.999.";
    let path = real_path(path).filter(|path| !split_path(path).1.starts_with(OURS))?;
    // SAFETY: the file is installed as an EFA provider, whose constructor only registers it. The loader refuses one
    // that was built for another ABI before it runs any of its code.
    let provider = unsafe { SharedObject::load(path.as_c_str()) }?;
    is_stock_for(&provider, libibverbs).then_some(provider)
}

/// Unlike this provider, a C one is linked to the private symbols of the libibverbs that it depends on.
#[inline(never)]
fn is_stock_for(provider: &SharedObject, libibverbs: &SharedObject) -> bool {
    let private_function = |library: &SharedObject| {
        Library::abi_of(library).and_then(|abi| library.symbol(c"verbs_set_ops", Some(abi.version())))
    };
    private_function(provider).is_some_and(|function| Some(function) == private_function(libibverbs))
}

/// The folder with its last slash, and the file's name.
#[inline(never)]
fn split_path(path: &Path) -> (&[u8], &[u8]) {
    let path = path.as_c_str().to_bytes();
    let name = path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    path.split_at_checked(name).unwrap_or_default()
}

#[inline(never)]
fn real_path(path: &CStr) -> Option<Path> {
    // SAFETY: the path is a C string. A result that is not null is one too, from `malloc`.
    unsafe {
        let real = libc::realpath(path.as_ptr(), ptr::null_mut());
        let copy = (!real.is_null()).then(|| Path::joined(&[CStr::from_ptr(real).to_bytes()]));
        libc::free(real.cast());
        copy
    }
}

/// The first thing that `try_path` makes of a file in `folder` whose name starts with `prefix`.
#[inline(never)]
fn find_in_folder<R>(folder: &Path, prefix: &[u8], try_path: impl Fn(&CStr) -> Option<R>) -> Option<R> {
    let mut found = None;
    // SAFETY: the path is a C string. The stream is open until the end, and an entry lasts until the next is read.
    unsafe {
        let stream = ptr::NonNull::new(libc::opendir(folder.as_c_str().as_ptr()))?.as_ptr();
        while found.is_none() {
            let Some(entry) = ptr::NonNull::new(libc::readdir(stream)) else { break };
            let name = CStr::from_ptr((&raw const (*entry.as_ptr()).d_name).cast()).to_bytes();
            if name.starts_with(prefix) {
                found = try_path(Path::joined(&[folder.as_c_str().to_bytes(), name]).as_c_str());
            }
        }
        libc::closedir(stream);
    }
    found
}
