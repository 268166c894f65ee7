// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Loading the libraries and finding their functions.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::fs;
use std::mem::zeroed;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

use efa_abi::attr::*;
use efa_abi::efadv::*;
use efa_abi::verbs::*;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::abi::*;
use super::call::created;
use crate::failure::{self, Failure};

const LIBIBVERBS: &str = "libibverbs.so.1";
const LIBEFA: &str = "libefa.so.1";

/// Declares a struct of functions that are found as they would be for a program linked to them.
macro_rules! functions {
    ($(#[$doc:meta])* $group:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        pub struct $group {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $group {
            /// Looks every function up. The error is the dynamic linker's.
            pub(super) fn find() -> Result<Self, String> {
                let program = Library::this();
                Ok(Self {$(
                    // SAFETY: the field has the function's type, and no library is ever unloaded.
                    $name: *unsafe { program.get(stringify!($name).as_bytes()) }
                        .map_err(|_| concat!("it has no ", stringify!($name)))?,
                )*})
            }
        }
    };
}

functions! {
    /// The functions that every supported release of libibverbs has.
    Ibverbs {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_get_device_name(*mut ibv_device) -> *const c_char;
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut u8, usize, c_uint) -> *mut mr;
        ibv_dereg_mr(*mut mr) -> c_int;
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, c_uint);
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
    }
}

functions! {
    /// The functions for completion counters, which libibverbs has from release 65.
    CounterVerbs {
        _ibv_query_comp_cntr_caps(*mut ibv_context, *mut ibv_comp_cntr_caps, usize) -> c_int;
        ibv_create_comp_cntr(*mut ibv_context, *mut ibv_comp_cntr_init_attr) -> *mut ibv_comp_cntr;
        ibv_destroy_comp_cntr(*mut ibv_comp_cntr) -> c_int;
        ibv_qp_attach_comp_cntr(*mut ibv_qp, *mut ibv_comp_cntr, *mut ibv_qp_attach_comp_cntr_attr) -> c_int;
        ibv_set_comp_cntr(*mut ibv_comp_cntr, u64) -> c_int;
        ibv_inc_comp_cntr(*mut ibv_comp_cntr, u64) -> c_int;
        ibv_read_comp_cntr(*mut ibv_comp_cntr, *mut u64) -> c_int;
        ibv_read_err_comp_cntr(*mut ibv_comp_cntr, *mut u64) -> c_int;
    }
}

functions! {
    /// The provider's own functions.
    Efadv {
        efadv_query_device(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int;
        efadv_create_qp_ex(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut efadv_qp_init_attr, u32) -> *mut ibv_qp;
    }
}

/// Loads a library for good. The error is the dynamic linker's message.
fn load(name: &str) -> Result<(), String> {
    // SAFETY: its constructors run in a worker process, which is there to take that risk.
    let library = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) };
    library.map(std::mem::forget).map_err(|error| error.to_string())
}

/// Loads the provider, as the dynamic linker would for a program that links it.
pub fn load_libefa() -> Result<(), String> {
    load(LIBEFA)
}

/// The file that holds the code at this address.
fn file_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` takes any address, and when it succeeds it names a file that stays loaded.
    let name = unsafe {
        let mut place: libc::Dl_info = zeroed();
        (libc::dladdr(address, &mut place) != 0).then(|| CStr::from_ptr(place.dli_fname))?
    };
    fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()
}

/// The file of the library with this SONAME, if one is loaded, whatever the file is called.
fn loaded_file(soname: &str, function: &str) -> Option<PathBuf> {
    // SAFETY: nothing new is loaded, and the symbol is used only for its address.
    file_at(unsafe {
        let library = Library::open(Some(soname), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        library.get::<*mut c_void>(function.as_bytes()).ok()?.into_raw()
    })
}

/// The file that is loaded as `libibverbs.so.1`.
pub fn libibverbs_file() -> Option<PathBuf> {
    loaded_file(LIBIBVERBS, "ibv_get_device_list")
}

/// The file that is loaded as `libefa.so.1`.
pub fn libefa_file() -> Option<PathBuf> {
    loaded_file(LIBEFA, "efadv_create_driver_qp")
}

/// Whether the loaded libibverbs knows that the kernel copies registered pages at `fork`, or protects them itself.
pub fn is_fork_safe() -> Option<bool> {
    const IBV_FORK_DISABLED: c_int = 0;
    // SAFETY: the function has this type, and takes no arguments.
    let status = unsafe { Library::this().get::<extern "C" fn() -> c_int>(b"ibv_is_fork_initialized").ok()?() };
    Some(status != IBV_FORK_DISABLED)
}

/// The provider that libibverbs gave a device to.
pub struct Server {
    pub file: PathBuf,
    /// Whether the `efadv_` functions that this program would call take the device for another provider's.
    pub refuses_efadv: bool,
}

impl Ibverbs {
    /// Loads libibverbs, as the dynamic linker would for a program that links it.
    pub fn load() -> failure::Result<Self> {
        load(LIBIBVERBS).and_then(|()| Self::find()).map_err(Failure::Libibverbs)
    }

    /// Opens the first of the named devices that will open, to see whose code serves it.
    pub fn server(&self, names: &[String]) -> Option<Server> {
        let mut devices = self.devices().ok()?.into_iter().filter(|(name, _)| names.contains(name));
        // SAFETY: the devices are from the list. The context starts with its operations, and is open until the end.
        // The attributes are integers, and their size is passed.
        unsafe {
            let context = devices.find_map(|(_, device)| NonNull::new((self.ibv_open_device)(device)))?.as_ptr();
            let file = file_at((*context.cast::<context_ops>()).post_recv as *const c_void);
            let refuses_efadv = Efadv::find().is_ok_and(|efadv| {
                let size = size_of::<efadv_device_attr>() as u32;
                (efadv.efadv_query_device)(context, &mut zeroed(), size) == libc::EOPNOTSUPP
            });
            (self.ibv_close_device)(context);
            Some(Server { file: file?, refuses_efadv })
        }
    }

    /// The devices by name. The list is never freed, so they stay valid.
    pub fn devices(&self) -> failure::Result<Vec<(String, *mut ibv_device)>> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, and each has a name.
        unsafe {
            let list = created("ibv_get_device_list", (self.ibv_get_device_list)(&mut count))?;
            let named = |&device| {
                let name = CStr::from_ptr((self.ibv_get_device_name)(device));
                (name.to_string_lossy().into_owned(), device)
            };
            Ok(std::slice::from_raw_parts(list, count as usize).iter().map(named).collect())
        }
    }
}
