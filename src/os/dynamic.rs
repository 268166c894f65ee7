// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The shared libraries in this process, as the dynamic loader knows them.

use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::{self, MaybeUninit};
use core::ptr::{self, NonNull};
use core::{iter, slice};

use super::Path;

const DT_NULL: i64 = 0;
const DT_STRTAB: i64 = 5;
const DT_STRSZ: i64 = 10;
const DT_VERDEF: i64 = 0x6fff_fffc;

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

/// `Elf64_Verdef`. Both offsets count from its own start.
#[repr(C)]
struct VersionDefinition {
    _unused: [u32; 3],
    /// Leads to the offset of the version's name in the string table.
    name_offset: u32,
    next_offset: u32,
}

/// The dynamic section of a library.
///
/// # Invariants
/// `entries` is the section of a library that the loader has mapped at `base`, and that stays mapped meanwhile.
#[derive(Clone, Copy)]
struct DynamicSection {
    base: usize,
    entries: *const DynamicEntry,
}

impl DynamicSection {
    #[inline(never)]
    fn value(self, tag: i64) -> Option<usize> {
        // SAFETY: the section is mapped, and reading stops at its last entry, which is `DT_NULL`.
        let entries = (0..).map(|index| unsafe { &*self.entries.add(index) });
        entries.take_while(|entry| entry.tag != DT_NULL).find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    /// The loader adds the base to some of the section's addresses, and leaves the others as they are in the file.
    fn address<T>(self, tag: i64) -> Option<*const T> {
        let value = self.value(tag)?;
        Some(ptr::with_exposed_provenance(if value < self.base { self.base.wrapping_add(value) } else { value }))
    }

    #[inline(never)]
    fn strings(&self) -> &[u8] {
        let table = self.address(DT_STRTAB).zip(self.value(DT_STRSZ));
        // SAFETY: these are the place and the size of the mapped string table, which nothing writes.
        table.map_or(&[], |(start, len)| unsafe { slice::from_raw_parts(start, len) })
    }

    fn defines_version(self, version: &CStr) -> bool {
        let mut definitions = iter::successors(self.address::<VersionDefinition>(DT_VERDEF), |&definition| {
            // SAFETY: the loader has followed this same chain. An offset of 0 ends it.
            let offset = unsafe { (*definition).next_offset };
            (offset != 0).then(|| definition.wrapping_byte_add(offset as usize))
        });
        definitions.any(|definition| {
            // SAFETY: each definition has a name, which the loader has read in the same way.
            let name = unsafe { definition.byte_add((*definition).name_offset as usize).cast::<u32>().read() };
            self.strings().get(name as usize..).is_some_and(|name| name.starts_with(version.to_bytes_with_nul()))
        })
    }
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
    #[inline(never)]
    pub fn loaded(name: &CStr) -> Option<Self> {
        Self::open(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    /// The program itself. Its symbols are those of the whole global scope.
    pub fn program() -> Option<Self> {
        Self::open(ptr::null(), libc::RTLD_LAZY)
    }

    /// The library in whose code or data `address` lies.
    #[inline(never)]
    pub fn containing(address: *const c_void) -> Option<Self> {
        let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the address is only compared. The struct is all pointers, and its path is null or a C string.
        unsafe {
            libc::dladdr(address, found.as_mut_ptr());
            let path = found.assume_init().dli_fname;
            if path.is_null() { None } else { Self::loaded(CStr::from_ptr(path)) }
        }
    }

    /// This library: the provider.
    #[inline(never)]
    pub fn own() -> Option<Self> {
        Self::containing(note_if_defining as *const c_void)
    }

    /// Each loaded library that defines this symbol version, in the order of loading. Wheels rename the libraries
    /// that they bundle, but not their versions.
    pub fn all_defining(version: &CStr) -> impl Iterator<Item = Self> + use<> {
        let mut search = Search { version, paths: Vec::new() };
        // SAFETY: the callback takes its argument as a `Search`, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(note_if_defining), (&raw mut search).cast()) };
        // They are opened only now, because the callback runs under one of the loader's locks.
        search.paths.into_iter().filter_map(|path| Self::loaded(path.as_c_str()))
    }

    #[inline(never)]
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
    #[inline(never)]
    pub fn path(&self) -> &CStr {
        // SAFETY: the record and its path last as long as the handle.
        unsafe { CStr::from_ptr((*self.map).path) }
    }

    /// The names of all that the library imports and exports, each ending in a NUL.
    pub fn strings(&self) -> &[u8] {
        // SAFETY: the record lasts as long as the handle, and so does the mapping that holds the strings.
        unsafe { &*ptr::from_ref(DynamicSection { base: (*self.map).base, entries: (*self.map).dynamic }.strings()) }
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
    #[inline(never)]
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
#[inline(never)]
unsafe fn look_up(handle: *mut c_void, name: &CStr, version: Option<&CStr>) -> Option<NonNull<c_void>> {
    // SAFETY: the caller vouches for the handle, and the rest are C strings.
    NonNull::new(unsafe {
        match version {
            Some(version) => libc::dlvsym(handle, name.as_ptr(), version.as_ptr()),
            None => libc::dlsym(handle, name.as_ptr()),
        }
    })
}

struct Search<'a> {
    version: &'a CStr,
    paths: Vec<Path>,
}

/// # Safety
/// The arguments are those of a callback of `dl_iterate_phdr`, which was given a [`Search`].
unsafe extern "C" fn note_if_defining(library: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader describes a library that stays mapped until the callback returns.
    let (search, base, path, segments) = unsafe {
        let libc::dl_phdr_info { dlpi_addr, dlpi_name, dlpi_phdr, dlpi_phnum, .. } = *library;
        let segments = slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
        (&mut *search.cast::<Search>(), dlpi_addr as usize, CStr::from_ptr(dlpi_name), segments)
    };
    let defines = segments.iter().filter(|segment| segment.p_type == libc::PT_DYNAMIC).any(|segment| {
        let entries = ptr::with_exposed_provenance(base.wrapping_add(segment.p_vaddr as usize));
        DynamicSection { base, entries }.defines_version(search.version)
    });
    if defines && search.paths.try_reserve_exact(1).is_ok() {
        search.paths.push(Path::joined(&[path.to_bytes()]));
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_found_by_its_version_its_name_or_an_address() {
        let c_library = SharedObject::loaded(c"libc.so.6").unwrap();
        assert!(SharedObject::all_defining(c"GLIBC_2.17").any(|library| library == c_library));
        assert_eq!(SharedObject::all_defining(c"GLIBC_2.").count(), 0);
        let function = c_library.symbol(c"getpid", None).unwrap();
        assert!(SharedObject::containing(function.as_ptr()).unwrap() == c_library);
        assert!(c_library.strings().split(|&byte| byte == 0).any(|name| name == b"libc.so.6"));
        assert!(SharedObject::containing(ptr::null()).is_none());
    }
}
