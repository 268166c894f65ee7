// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The private functions of libibverbs that the provider calls. They are looked up, since no one link suits every release.

use core::ffi::{CStr, c_int, c_void};
use core::mem::transmute_copy;

use efa_abi::private_abi::PrivateAbi;

use super::dynamic::SharedObject;
use crate::sys::driver::verbs_mr;
use crate::sys::verbs::{ibv_ah, ibv_comp_cntr, ibv_context, ibv_cq, ibv_device, ibv_pd, ibv_qp};

/// A pointer to a struct whose layout is the business of libibverbs, or of the application.
pub type Any = *mut c_void;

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
        pub struct $group {
            $(pub $name: unsafe extern "C" fn($($argument)*) $(-> $result)?,)*
        }

        impl $group {
            pub(super) fn resolve(libibverbs: &SharedObject, abi: PrivateAbi) -> Option<Self> {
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
        // These two gained an argument in releases 57 and 59, so their callers cast them.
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
