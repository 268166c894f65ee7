// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Loading libibverbs and libefa, and finding out which were loaded.
//!
//! [`Device`](crate::Device) loads them by itself. The functions here are for tools that diagnose an installation.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::mem::{transmute, zeroed};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::{fs, slice};

use efa_abi::attr::*;
use efa_abi::efadv::*;
use efa_abi::verbs::*;

use crate::error::{Error, Result, from_errno};
use crate::sys::*;

const LIBIBVERBS: &CStr = c"libibverbs.so.1";
const LIBEFA: &CStr = c"libefa.so.1";

/// Declares a struct of functions that are found as they would be for a program linked to them.
macro_rules! functions {
    ($(#[$doc:meta])* $group:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        pub(crate) struct $group {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $group {
            /// Looks every function up. The error names one that is missing.
            pub fn find() -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the name ends in a zero, the field has the function's type, and no library is unloaded.
                    $name: unsafe {
                        let found = libc::dlsym(libc::RTLD_DEFAULT, concat!(stringify!($name), "\0").as_ptr().cast());
                        transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(found)
                    }
                    .ok_or(concat!("it has no ", stringify!($name)))?,
                )*})
            }
        }
    };
}

functions! {
    /// The functions that every supported release of libibverbs has.
    Ibverbs {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_get_device_name(*mut ibv_device) -> *const c_char;
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut u8, usize, c_uint) -> *mut mr;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut mr;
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
    /// The provider's functions in every supported release.
    Efadv {
        efadv_query_device(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int;
        efadv_query_ah(*mut ibv_ah, *mut efadv_ah_attr, u32) -> c_int;
        efadv_create_qp_ex(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut efadv_qp_init_attr, u32) -> *mut ibv_qp;
    }
}

functions! {
    /// The functions that hand out the rings, which the stock provider has from release 59.
    RingQueries {
        efadv_query_qp_wqs(*mut ibv_qp, *mut efadv_wq_attr, *mut efadv_wq_attr, u32) -> c_int;
        efadv_query_cq(*mut ibv_cq, *mut efadv_cq_attr, u32) -> c_int;
    }
}

functions! {
    /// A function that older releases of libibverbs lack.
    ForkQuery {
        ibv_is_fork_initialized() -> c_int;
    }
}

functions! {
    /// The query for the deepest send queue, which older stock providers lack.
    DepthQuery {
        efadv_get_max_sq_depth(*mut ibv_context, *mut efadv_sq_depth_attr, u32) -> c_int;
    }
}

functions! {
    /// The query for the order in which data lands, which older releases of libibverbs lack.
    OrderQuery {
        ibv_query_qp_data_in_order(*mut ibv_qp, c_uint, u32) -> c_int;
    }
}

functions! {
    /// The query for a port's speed, which older releases of libibverbs lack.
    SpeedQuery {
        ibv_query_port_speed(*mut ibv_context, u32, *mut u64) -> c_int;
    }
}

functions! {
    /// The query for the kernel's index of a device, which older releases of libibverbs lack.
    IndexQuery {
        ibv_get_device_index(*mut ibv_device) -> c_int;
    }
}

/// Loads a library for good. The error is the dynamic linker's message.
fn load(name: &CStr) -> Result<(), String> {
    // SAFETY: these are the libraries that a program linked to them would load. After a failure there is a message,
    // which is this thread's own.
    unsafe {
        match libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
            true => Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned()),
            false => Ok(()),
        }
    }
}

impl Ibverbs {
    pub fn load() -> Result<Self> {
        load(LIBIBVERBS).and_then(|()| Self::find()).map_err(Error::Libibverbs)
    }

    /// Calls `visit` with the devices and their names. A device is valid until then, and while it is open.
    pub fn with_devices<T>(&self, visit: impl FnOnce(Vec<(String, *mut ibv_device)>) -> T) -> Result<T> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, each with a name, until it is freed.
        unsafe {
            let list = NonNull::new((self.ibv_get_device_list)(&mut count));
            let list = list.ok_or_else(|| from_errno("ibv_get_device_list"))?.as_ptr();
            let named =
                |&device| (CStr::from_ptr((self.ibv_get_device_name)(device)).to_string_lossy().into_owned(), device);
            let result = visit(slice::from_raw_parts(list, count as usize).iter().map(named).collect());
            (self.ibv_free_device_list)(list);
            Ok(result)
        }
    }
}

/// Loads libibverbs, as the dynamic linker would for a program that links it.
pub fn load_libibverbs() -> Result<()> {
    Ibverbs::load().map(drop)
}

/// Loads the provider in the same way. The error is the dynamic linker's message.
pub fn load_libefa() -> Result<(), String> {
    load(LIBEFA)
}

/// Names every device that libibverbs has a provider for, whether it is an EFA or not.
pub fn device_names() -> Result<Vec<String>> {
    Ibverbs::load()?.with_devices(|devices| devices.into_iter().map(|(name, _)| name).collect())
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
fn loaded_file(soname: &CStr, function: &CStr) -> Option<PathBuf> {
    // SAFETY: nothing new is loaded, and the symbol is used only for its address.
    file_at(unsafe {
        let library = NonNull::new(libc::dlopen(soname.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD))?;
        libc::dlsym(library.as_ptr(), function.as_ptr())
    })
}

/// Gives the file that is loaded as `libibverbs.so.1`.
pub fn libibverbs_file() -> Option<PathBuf> {
    loaded_file(LIBIBVERBS, c"ibv_get_device_list")
}

/// Gives the file that is loaded as `libefa.so.1`.
pub fn libefa_file() -> Option<PathBuf> {
    loaded_file(LIBEFA, c"efadv_create_driver_qp")
}

/// Tells whether the loaded libibverbs knows that the kernel copies registered pages at `fork`, or protects them itself.
pub fn is_fork_safe() -> Option<bool> {
    const IBV_FORK_DISABLED: c_int = 0;
    // SAFETY: the function takes no arguments, and changes nothing.
    Some(unsafe { (ForkQuery::find().ok()?.ibv_is_fork_initialized)() } != IBV_FORK_DISABLED)
}

/// The provider that libibverbs gave a device to.
#[derive(Debug)]
pub struct Server {
    /// The file that holds its code.
    pub file: PathBuf,
    /// Whether the `efadv_` functions that this program would call take the device for another provider's.
    pub refuses_efadv: bool,
}

/// Opens the first of the named devices that will open, to see whose code serves it. It does not load libefa.
pub fn server(names: &[String]) -> Option<Server> {
    let verbs = Ibverbs::load().ok()?;
    // SAFETY: the devices are from the list. The context starts with its operations, and is open until the end.
    // The attributes are integers, and their size is passed.
    let examine = |devices: Vec<(String, _)>| unsafe {
        let mut devices = devices.into_iter().filter(|(name, _)| names.contains(name));
        let context = devices.find_map(|(_, device)| NonNull::new((verbs.ibv_open_device)(device)))?.as_ptr();
        let file = file_at((*context.cast::<context_ops>()).post_recv as *const c_void);
        let refuses_efadv = Efadv::find().is_ok_and(|efadv| {
            let size = size_of::<efadv_device_attr>() as u32;
            (efadv.efadv_query_device)(context, &mut zeroed(), size) == libc::EOPNOTSUPP
        });
        (verbs.ibv_close_device)(context);
        Some(Server { file: file?, refuses_efadv })
    };
    verbs.with_devices(examine).ok()?
}
