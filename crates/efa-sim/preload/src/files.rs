// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The functions that take a path. glibc's functions do not call each other through the dynamic
//! linker, so each one that programs use on `/sys` is replaced on its own.

use std::ffi::{c_char, c_int, c_uint, c_void};

use efa_sim_kernel::identity::{CHAR_MAJOR, DeviceIndex};

use crate::paths::{self, PathBuffer};
use crate::real::next;
use crate::{descriptor, device};

type Path = *const c_char;
type Opaque = *mut c_void;

/// The type of a named argument, for use inside a repetition.
macro_rules! int {
    ($argument:ident) => {
        c_int
    };
}
macro_rules! path {
    ($argument:ident) => {
        Path
    };
}

/// Replaces functions that need nothing but their path moved.
macro_rules! redirect {
    ($([$($name:ident)+] $signature:tt -> $result:ty;)*) => {
        $($(redirect!(@one $name $signature $result);)+)*
    };
    (@one $name:ident ($($before:ident: $before_type:ty,)* @path $(, $after:ident: $after_type:ty)*) $result:ty) => {
        /// libc's function of this name, on the path's stand-in if it has one.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($before: $before_type,)* path: Path $(, $after: $after_type)*) -> $result {
            // SAFETY: the arguments go to the function that the caller meant them for.
            unsafe {
                let real = next!($name: fn($($before_type,)* Path $(, $after_type)*) -> $result);
                real($($before,)* PathBuffer::new().redirect(path) $(, $after)*)
            }
        }
    };
}

redirect! {
    [access eaccess euidaccess] (@path, mode: c_int) -> c_int;
    [faccessat] (folder: c_int, @path, mode: c_int, flags: c_int) -> c_int;
    [chdir] (@path) -> c_int;
    [fopen fopen64] (@path, mode: Path) -> Opaque;
    [opendir] (@path) -> Opaque;
    [scandir scandir64] (@path, list: Opaque, filter: Opaque, compare: Opaque) -> c_int;
    [readlink] (@path, buffer: Opaque, size: usize) -> isize;
    [readlinkat] (folder: c_int, @path, buffer: Opaque, size: usize) -> isize;
    [__readlink_chk] (@path, buffer: Opaque, size: usize, room: usize) -> isize;
    [getxattr lgetxattr] (@path, name: Path, value: Opaque, size: usize) -> isize;
    [listxattr llistxattr] (@path, list: Opaque, size: usize) -> isize;
}

/// Replaces the `open` family. On the 64-bit Linux ABIs a variadic integer travels as a named one
/// does, so the mode can be declared.
macro_rules! open {
    ($($name:ident($($folder:ident)?);)*) => {$(
        /// libc's function of this name, which also opens the devices and the stand-ins of their files.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($folder: c_int,)? path: Path, flags: c_int, mode: c_uint) -> c_int {
            // SAFETY: the arguments go to the function that the caller meant them for.
            unsafe {
                if let Some(id) = paths::device_node(path) {
                    return device::open(id, flags);
                }
                let real = next!($name: fn($(int!($folder),)? Path, c_int, c_uint) -> c_int);
                real($($folder,)? PathBuffer::new().redirect(path), flags, mode)
            }
        }
    )*};
}

open! {
    open(); open64(); __open_2(); __open64_2();
    openat(folder); openat64(folder); __openat_2(folder); __openat64_2(folder);
}

/// Makes a device's node, or an open device, look like the character device that it stands for.
fn disguise(status: &mut libc::stat, node: Option<DeviceIndex>) {
    if let Some(id) = node.or_else(|| descriptor::identify(status.st_mode, status.st_nlink == 0, status.st_size)) {
        status.st_mode = libc::S_IFCHR | 0o600;
        status.st_rdev = libc::makedev(CHAR_MAJOR, id.char_minor());
        status.st_size = 0;
    }
}

/// Replaces the `stat` family. Binaries built against glibc before 2.33 call the `__xstat` forms.
macro_rules! stat {
    ($([$($name:ident)+] $signature:tt;)*) => {
        $($(stat!(@one $name $signature);)+)*
    };
    (@one $name:ident ($($before:ident,)* $(@$path:ident,)? _ $(, $flags:ident)?)) => {
        /// libc's function of this name, but a simulated device looks like a character device.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($before: c_int,)* $($path: Path,)? status: *mut libc::stat $(, $flags: c_int)?) -> c_int {
            // SAFETY: the arguments go to the function that the caller meant them for, and on
            // success that has filled `status`.
            unsafe {
                let real = next!($name: fn(
                    $(int!($before),)* $(path!($path),)? *mut libc::stat $(, int!($flags))?
                ) -> c_int);
                let result = real($($before,)* $(PathBuffer::new().redirect($path),)? status $(, $flags)?);
                if result == 0 {
                    disguise(&mut *status, None$(.or(paths::device_node($path)))?);
                }
                result
            }
        }
    };
}

stat! {
    [stat stat64 lstat lstat64] (@path, _);
    [__xstat __xstat64 __lxstat __lxstat64] (version, @path, _);
    [fstatat fstatat64] (folder, @path, _, flags);
    [__fxstatat __fxstatat64] (version, folder, @path, _, flags);
    [fstat fstat64] (descriptor, _);
    [__fxstat __fxstat64] (version, descriptor, _);
}

/// libc's `statx`, but a simulated device looks like a character device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn statx(
    folder: c_int,
    path: Path,
    flags: c_int,
    mask: c_uint,
    status: *mut libc::statx,
) -> c_int {
    // SAFETY: as for `stat`.
    unsafe {
        let real = next!(statx: fn(c_int, Path, c_int, c_uint, *mut libc::statx) -> c_int);
        let result = real(folder, PathBuffer::new().redirect(path), flags, mask, status);
        if result == 0 {
            let status = &mut *status;
            let open_device =
                || descriptor::identify(status.stx_mode.into(), status.stx_nlink == 0, status.stx_size as i64);
            if let Some(id) = paths::device_node(path).or_else(open_device) {
                (status.stx_mode, status.stx_size) = (libc::S_IFCHR as u16 | 0o600, 0);
                (status.stx_rdev_major, status.stx_rdev_minor) = (CHAR_MAJOR, id.char_minor());
            }
        }
        result
    }
}

/// Replaces the functions that resolve a path, whose results programs take apart.
macro_rules! resolve {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// libc's function of this name, but a stand-in resolves to the path that it stands for.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(path: Path $(, $argument: $type)*) -> *mut c_char {
            // SAFETY: the arguments go to the function that the caller meant them for, which
            // returns null or the caller's own string.
            unsafe {
                let real = next!($name: fn(Path $(, $type)*) -> *mut c_char);
                let mut buffer = PathBuffer::new();
                let moved = buffer.redirect(path);
                let resolved = real(moved $(, $argument)*);
                if moved != path {
                    paths::hide_folder(resolved);
                }
                resolved
            }
        }
    )*};
}

resolve! {
    realpath(buffer: Opaque);
    __realpath_chk(buffer: Opaque, room: usize);
    canonicalize_file_name();
}
