// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! One libibverbs in this process: its release, and its private functions.

use core::ffi::{CStr, c_int, c_void};
use core::fmt;
use core::mem::transmute_copy;

use efa_abi::private_abi::{PrivateAbi, REGISTER_PREFIX};

use super::probe::{Layout, Scratch};
use super::release::{NEWEST, Op, Release};
use crate::error::{Error, Result};
use crate::os::Line;
use crate::os::dynamic::SharedObject;
use crate::os::log::VerbsLog;
use crate::sys::driver::{verbs_device_ops, verbs_mr};
use crate::sys::verbs::{ibv_ah, ibv_comp_cntr, ibv_context, ibv_cq, ibv_device, ibv_pd, ibv_qp};

/// A pointer to a struct whose layout is the business of libibverbs, or of the application.
pub(super) type Any = *mut c_void;

/// A function of `libibverbs`. Without a `version`, it is the default one.
///
/// # Safety
/// `F` is the type of a pointer to the function `name`.
pub(super) unsafe fn resolve<F>(libibverbs: &SharedObject, name: &CStr, version: Option<&CStr>) -> Option<F> {
    // SAFETY: the caller vouches for the type.
    libibverbs.symbol(name, version).map(|address| unsafe { transmute_copy(&address) })
}

/// Replaces each name in `functions` by the address of that private function, unless one is missing.
///
/// # Safety
/// Each is a C string.
#[inline(never)]
unsafe fn resolve_all(libibverbs: &SharedObject, abi: PrivateAbi, functions: &mut [*const c_void]) -> Option<()> {
    functions.iter_mut().try_for_each(|function| {
        // SAFETY: the caller says that it is a C string.
        let name = unsafe { CStr::from_ptr(function.cast()) };
        *function = libibverbs.symbol(name, Some(abi.version()))?.as_ptr();
        Some(())
    })
}

/// Declares a struct of functions, each named after its symbol, that are resolved all together or not at all.
macro_rules! imports {
    ($(#[$doc:meta])* $group:ident { $($name:ident: fn($($argument:tt)*) $(-> $result:ty)?,)* }) => {
        $(#[$doc])*
        #[repr(C)]
        pub(super) struct $group {
            $(pub $name: unsafe extern "C" fn($($argument)*) $(-> $result)?,)*
        }

        impl $group {
            fn resolve(libibverbs: &SharedObject, abi: PrivateAbi) -> Option<Self> {
                let mut functions = [$(concat!(stringify!($name), "\0")),*].map(|name| name.as_ptr().cast());
                // SAFETY: each name ends in a NUL. The struct is as many pointers, in the same order, and each field
                // has its function's type in every known ABI.
                unsafe { resolve_all(libibverbs, abi, &mut functions).map(|()| transmute_copy(&functions)) }
            }
        }
    };
}

imports! {
    /// The functions that build a context, and so are enough to measure one.
    Contexts {
        _verbs_init_and_alloc_context: fn(*mut ibv_device, c_int, usize, usize, u32) -> Any,
        verbs_set_ops: fn(Any, *const usize),
        verbs_uninit_context: fn(Any),
    }
}

imports! {
    /// The functions that every supported release has.
    Commands {
        execute_ioctl: fn(*mut ibv_context, Any) -> c_int,
        verbs_init_cq: fn(*mut ibv_cq, *mut ibv_context, Any, Any),
        // The signatures of these two depend on the release, so their callers cast them.
        ibv_cmd_get_context: fn(),
        ibv_cmd_create_cq_ex: fn(),
        ibv_cmd_query_device_any: fn(*mut ibv_context, Any, Any, usize, Any, *mut usize) -> c_int,
        ibv_cmd_query_port: fn(*mut ibv_context, u8, Any, Any, usize) -> c_int,
        ibv_cmd_alloc_pd: fn(*mut ibv_context, *mut ibv_pd, Any, usize, Any, usize) -> c_int,
        ibv_cmd_dealloc_pd: fn(*mut ibv_pd) -> c_int,
        ibv_cmd_reg_mr: fn(*mut ibv_pd, Any, usize, u64, c_int, *mut verbs_mr, Any, usize, Any, usize) -> c_int,
        // The last argument came with release 54. Earlier ones ignore it, as both calling conventions allow.
        ibv_cmd_reg_dmabuf_mr: fn(*mut ibv_pd, u64, usize, u64, c_int, c_int, *mut verbs_mr, Any) -> c_int,
        ibv_cmd_dereg_mr: fn(*mut verbs_mr) -> c_int,
        ibv_cmd_create_ah: fn(*mut ibv_pd, *mut ibv_ah, Any, Any, usize) -> c_int,
        ibv_cmd_destroy_ah: fn(*mut ibv_ah) -> c_int,
        ibv_cmd_destroy_cq: fn(*mut ibv_cq) -> c_int,
        ibv_cmd_create_qp_ex: fn(*mut ibv_context, Any, Any, Any, usize, Any, usize) -> c_int,
        ibv_cmd_query_qp: fn(*mut ibv_qp, Any, c_int, Any, Any, usize) -> c_int,
        ibv_cmd_modify_qp: fn(*mut ibv_qp, Any, c_int, Any, usize) -> c_int,
        ibv_cmd_destroy_qp: fn(*mut ibv_qp) -> c_int,
    }
}

imports! {
    /// The function that came with release 62.
    PortSpeed {
        ibv_cmd_query_port_speed: fn(*mut ibv_context, u32, *mut u64) -> c_int,
    }
}

imports! {
    /// The functions that came with release 65.
    Counters {
        ibv_cmd_query_comp_cntr_caps: fn(*mut ibv_context, Any, usize) -> c_int,
        ibv_cmd_create_comp_cntr: fn(*mut ibv_context, *mut ibv_comp_cntr, Any) -> c_int,
        ibv_cmd_destroy_comp_cntr: fn(*mut ibv_comp_cntr) -> c_int,
        ibv_cmd_set_comp_cntr: fn(*mut ibv_comp_cntr, u64) -> c_int,
        ibv_cmd_set_err_comp_cntr: fn(*mut ibv_comp_cntr, u64) -> c_int,
        ibv_cmd_inc_comp_cntr: fn(*mut ibv_comp_cntr, u64) -> c_int,
        ibv_cmd_inc_err_comp_cntr: fn(*mut ibv_comp_cntr, u64) -> c_int,
        ibv_cmd_qp_attach_comp_cntr: fn(*mut ibv_qp, *mut ibv_comp_cntr, Any) -> c_int,
    }
}

/// A libibverbs that the provider can serve.
///
/// # Invariants
/// Every function is from the same library, which is never unloaded and has the layouts of `release`.
pub struct Library {
    pub(super) release: &'static Release,
    pub(super) contexts: Contexts,
    pub(super) commands: Commands,
    pub(super) register_driver: unsafe extern "C" fn(*const verbs_device_ops),
    /// It came with release 37.
    pub(super) log: Option<VerbsLog>,
    pub(super) port_speed: Option<PortSpeed>,
    pub(super) counters: Option<Counters>,
    /// Where a context's private part keeps `use_ioctl_write`, in bytes, if the probe found that.
    pub(super) ioctl_flag_offset: Option<usize>,
    pub(super) understands_ordering_caps: bool,
}

/// Why the provider cannot serve a libibverbs.
pub enum Unsupported<'a> {
    /// It names no private ABI.
    NoAbi,
    /// The number of its ABI is unknown.
    Abi(PrivateAbi<'a>),
    /// It lacks a function that every known release has.
    Functions(PrivateAbi<'a>),
    /// Its measured layout is none of the known ones.
    Layout(PrivateAbi<'a>, Layout),
    /// There was no memory in which to measure it, or to keep the result.
    OutOfMemory,
}

impl Library {
    /// The private ABI that a libibverbs offers, or that a C provider needs.
    pub fn abi_of(library: &SharedObject) -> Option<PrivateAbi<'_>> {
        PrivateAbi::all_in(library.strings()).next()
    }

    /// Measures a libibverbs, and takes every function from that one library, whatever else the process has.
    ///
    /// # Safety
    /// `libibverbs` is a libibverbs whose own calls of its private functions reach no other copy.
    pub unsafe fn identify(libibverbs: &SharedObject) -> core::result::Result<Self, Unsupported<'_>> {
        let abi = Self::abi_of(libibverbs).ok_or(Unsupported::NoAbi)?;
        if !Release::knows(abi) {
            return Err(Unsupported::Abi(abi));
        }
        let contexts = Contexts::resolve(libibverbs, abi).ok_or(Unsupported::Functions(abi))?;
        let scratch = Scratch::new(libibverbs, &contexts).ok_or(Unsupported::OutOfMemory)?;
        let layout = scratch.measure();
        let release = Release::find(abi, |release| layout.is_of(release)).ok_or(Unsupported::Layout(abi, layout))?;
        let understands_ordering_caps = scratch.understands_ordering_caps(release);
        drop(scratch);

        let register_name = Line::of(format_args!("{REGISTER_PREFIX}{}", abi.name()));
        // SAFETY: the fields that take these two have their types, which are the same in every known ABI.
        let (register_driver, log) = unsafe {
            let version = Some(abi.version());
            (resolve(libibverbs, register_name.as_c_str(), version), resolve(libibverbs, c"__verbs_log", version))
        };
        let library = Self {
            release,
            contexts,
            commands: Commands::resolve(libibverbs, abi).ok_or(Unsupported::Functions(abi))?,
            register_driver: register_driver.ok_or(Unsupported::Functions(abi))?,
            log,
            port_speed: PortSpeed::resolve(libibverbs, abi),
            counters: release.slot(Op::CreateCompCntr).and_then(|_| Counters::resolve(libibverbs, abi)),
            ioctl_flag_offset: layout.ioctl_flag_offset,
            understands_ordering_caps,
        };
        libibverbs.keep_loaded();
        Ok(library)
    }

    /// Whether it has completion counters.
    pub fn has_counters(&self) -> bool {
        self.counters.is_some()
    }

    /// Whether it can create a CQ whose ring is in a dmabuf.
    pub fn has_dmabuf_cqs(&self) -> bool {
        self.release.cq_takes_memory()
    }

    /// Whether it knows that data may be in order within 128 bytes only. Before release 46, any answer to
    /// `query_qp_data_in_order` but 0 promised that a whole message is in order.
    pub fn understands_ordering_caps(&self) -> bool {
        self.understands_ordering_caps
    }

    /// EOPNOTSUPP unless it has completion counters.
    pub fn require_counters(&self) -> Result<()> {
        self.counters().map(drop)
    }

    pub(super) fn counters(&self) -> Result<&Counters> {
        self.counters.as_ref().ok_or(Error::unsupported("completion counters need libibverbs 65 or later"))
    }

    pub(super) fn port_speed(&self) -> Result<&PortSpeed> {
        self.port_speed.as_ref().ok_or(Error::unsupported("the port speed needs libibverbs 62 or later"))
    }
}

impl fmt::Display for Unsupported<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAbi => f.write_str("libibverbs has no IBVERBS_PRIVATE version"),
            Self::Abi(abi) => write!(f, "libibverbs has the unknown ABI {abi}"),
            Self::Functions(abi) => write!(f, "libibverbs has {abi} but lacks some of its functions"),
            Self::Layout(abi, layout) => write!(f, "libibverbs has {abi} and an unknown layout ({layout})"),
            Self::OutOfMemory => return f.write_str("out of memory"),
        }?;
        write!(f, ", and libefa-rs supports rdma-core 39 to {}", NEWEST.number)
    }
}
