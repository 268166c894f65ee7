// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The shared libraries in this process, as the dynamic loader knows them.
//!
//! Of a library that is not libibverbs or an EFA provider, only the path is ever read.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::{self, MaybeUninit};
use core::ptr::{self, NonNull};
use core::{iter, slice};

use crate::os::joined;

const DT_NULL: i64 = 0;
const DT_STRTAB: i64 = 5;
const DT_STRSZ: i64 = 10;

/// The public head of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    path: *const c_char,
    dynamic: *const DynamicEntry,
    next: *const LinkMap,
    previous: *const LinkMap,
}

/// `Elf64_Dyn`.
#[repr(C)]
struct DynamicEntry {
    tag: i64,
    value: usize,
}

/// A reference to a loaded library, which keeps it loaded.
///
/// # Invariants
/// `handle` came from `dlopen` and is still open, and `map` is the loader's record of the same library.
pub struct SharedObject {
    handle: NonNull<c_void>,
    map: *const LinkMap,
}

impl SharedObject {
    /// Loads the library at `path`, keeping its symbols out of the global scope.
    ///
    /// # Safety
    /// The library's constructors are safe to run.
    pub unsafe fn load(path: &CStr) -> Option<Self> {
        Self::open(path.as_ptr(), libc::RTLD_NOW)
    }

    /// The library with this path or SONAME, if it is already loaded.
    pub fn loaded(name: &CStr) -> Option<Self> {
        Self::open(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    /// The program itself. Its symbols are those of the whole global scope.
    pub fn program() -> Option<Self> {
        Self::open(ptr::null(), libc::RTLD_LAZY)
    }

    /// The library in whose code or data `address` lies.
    pub fn containing(address: *const c_void) -> Option<Self> {
        let path = path_at(address);
        // SAFETY: a path that is not null is a C string.
        if path.is_null() { None } else { Self::loaded(unsafe { CStr::from_ptr(path) }) }
    }

    /// This library: the provider.
    pub fn own() -> Option<Self> {
        Self::containing(note_path as *const c_void)
    }

    /// Each loaded library whose file's name passes `is_wanted`, in the order of loading.
    pub fn all_named(is_wanted: fn(&[u8]) -> bool) -> impl Iterator<Item = Self> {
        let mut search = Search { is_wanted, paths: Vec::new() };
        // SAFETY: the callback takes its argument as a `Search`, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(note_path), (&raw mut search).cast()) };
        // They are opened only now, because the callback runs under one of the loader's locks.
        search.paths.into_iter().filter_map(|path| Self::loaded(&path))
    }

    fn open(name: *const c_char, flags: c_int) -> Option<Self> {
        let mut map = ptr::null::<LinkMap>();
        // SAFETY: the name is null or a C string, and only `load` brings in new code. The request stores one pointer,
        // and cannot fail for an open handle.
        unsafe {
            let handle = NonNull::new(libc::dlopen(name, flags))?;
            libc::dlinfo(handle.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            Some(Self { handle, map })
        }
    }

    /// The path by which the library was first loaded.
    pub fn path(&self) -> &CStr {
        // SAFETY: the record and its path last as long as the handle.
        unsafe { CStr::from_ptr((*self.map).path) }
    }

    /// The names of all that the library imports and exports, each ending in a NUL.
    pub fn strings(&self) -> &[u8] {
        let (Some(table), Some(len)) = (self.dynamic_value(DT_STRTAB), self.dynamic_value(DT_STRSZ)) else {
            return &[];
        };
        // SAFETY: the record lasts as long as the handle.
        let base = unsafe { (*self.map).base };
        // The loader adds the base to `DT_STRTAB` unless the section is read-only, so it is asked which address is right.
        let start = [table, table.wrapping_add(base)]
            .map(ptr::with_exposed_provenance::<u8>)
            .into_iter()
            .find(|start| path_at(start.cast()) == self.path().as_ptr());
        // SAFETY: these are the place and the size of the string table, which nothing writes and the handle keeps mapped.
        start.map_or(&[], |start| unsafe { slice::from_raw_parts(start, len) })
    }

    fn dynamic_value(&self, tag: i64) -> Option<usize> {
        // SAFETY: the handle keeps the section mapped, and reading stops at its last entry, which is `DT_NULL`.
        let entries = (0..).map(|index| unsafe { &*(*self.map).dynamic.add(index) });
        entries.take_while(|entry| entry.tag != DT_NULL).find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    /// Whether this library came into the process before `other`.
    ///
    /// # Safety
    /// No thread unloads a library meanwhile. That holds in a constructor, which runs under the loader's lock.
    pub unsafe fn precedes(&self, other: &Self) -> bool {
        // SAFETY: the caller says that no record leaves the loader's list.
        let previous = |&map: &*const LinkMap| Some(unsafe { (*map).previous }).filter(|map| !map.is_null());
        iter::successors(previous(&other.map), previous).any(|map| map == self.map)
    }

    /// The address of a symbol of this library or, failing that, of one that it depends on. Without a `version`, it
    /// is the default one.
    pub fn symbol(&self, name: &CStr, version: Option<&CStr>) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open.
        unsafe { look_up(self.handle.as_ptr(), name, version) }
    }

    /// Keeps the library loaded until the process ends.
    pub fn keep_loaded(&self) {
        mem::forget(Self::loaded(self.path()));
    }
}

impl PartialEq for SharedObject {
    fn eq(&self, other: &Self) -> bool {
        self.map == other.map
    }
}

impl Drop for SharedObject {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and this is its only owner.
        unsafe { libc::dlclose(self.handle.as_ptr()) };
    }
}

/// The address to which the loader would bind a symbol that the provider imported.
pub fn symbol_in_own_scope(name: &CStr, version: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: this handle is always valid.
    unsafe { look_up(libc::RTLD_DEFAULT, name, Some(version)) }
}

/// Discards the message of a failed look-up, which the application's next `dlerror` would take for its own.
pub fn forget_error() {
    // SAFETY: the call has no preconditions.
    unsafe { libc::dlerror() };
}

/// # Safety
/// `handle` is open, or is `RTLD_DEFAULT`.
unsafe fn look_up(handle: *mut c_void, name: &CStr, version: Option<&CStr>) -> Option<NonNull<c_void>> {
    // SAFETY: the caller vouches for the handle, and the rest are C strings.
    NonNull::new(unsafe {
        match version {
            Some(version) => libc::dlvsym(handle, name.as_ptr(), version.as_ptr()),
            None => libc::dlsym(handle, name.as_ptr()),
        }
    })
}

/// The path of the library that has `address` in one of its segments, or null.
fn path_at(address: *const c_void) -> *const c_char {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is only compared, and the struct is all pointers.
    unsafe {
        libc::dladdr(address, found.as_mut_ptr());
        found.assume_init().dli_fname
    }
}

/// The folder of `path` with its last slash, and the file's name.
pub fn split_path(path: &CStr) -> (&[u8], &[u8]) {
    let name = path.to_bytes().iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    path.to_bytes().split_at_checked(name).unwrap_or_default()
}

struct Search {
    is_wanted: fn(&[u8]) -> bool,
    paths: Vec<CString>,
}

/// # Safety
/// The arguments are those of a callback of `dl_iterate_phdr`, which was given a [`Search`].
unsafe extern "C" fn note_path(library: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader describes a library that stays loaded until the callback returns.
    let (search, path) = unsafe { (&mut *search.cast::<Search>(), CStr::from_ptr((*library).dlpi_name)) };
    if (search.is_wanted)(split_path(path).1) && search.paths.try_reserve_exact(1).is_ok() {
        search.paths.extend(joined(&[path.to_bytes()]));
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_found_by_its_file_its_soname_or_an_address() {
        let c_library = SharedObject::loaded(c"libc.so.6").unwrap();
        assert!(SharedObject::all_named(|name| name.starts_with(b"libc")).any(|library| library == c_library));
        assert_eq!(SharedObject::all_named(|name| name.contains(&b'/')).count(), 0);
        let function = c_library.symbol(c"getpid", None).unwrap();
        assert!(SharedObject::containing(function.as_ptr()).unwrap() == c_library);
        assert!(c_library.strings().split(|&byte| byte == 0).any(|name| name == b"libc.so.6"));
        assert!(SharedObject::containing(ptr::null()).is_none());
    }
}
