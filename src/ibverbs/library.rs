//! The libibverbs in this process: its release, and its private functions.

#[cfg(test)]
#[path = "fake.rs"]
pub mod fake;

use core::cell::UnsafeCell;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::fmt;
use core::mem::transmute_copy;

use super::log::{Line, to_stderr};
use super::probe::{Layout, Scratch};
use super::release::{RELEASES, Release};
use crate::error::{Error, Result};
use crate::sys::driver::{verbs_device_ops, verbs_mr};
use crate::sys::verbs::{ibv_ah, ibv_comp_cntr, ibv_context, ibv_cq, ibv_device, ibv_pd, ibv_qp};

/// A struct whose layout is the business of libibverbs, or of the caller.
type Any = *mut c_void;

/// # Safety
/// `F` is the type of a pointer to the function `name`.
unsafe fn resolve<F>(name: &CStr, version: &CStr) -> Option<F> {
    // SAFETY: both are C strings, and the caller vouches for the type.
    unsafe {
        let address = libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr());
        (!address.is_null()).then(|| transmute_copy(&address))
    }
}

/// Declares a struct of functions, each named after its symbol, that are resolved all together or not at all.
macro_rules! imports {
    ($(#[$doc:meta])* $group:ident { $($name:ident: fn($($argument:tt)*) $(-> $result:ty)?,)* }) => {
        $(#[$doc])*
        pub struct $group {
            $(pub $name: unsafe extern "C" fn($($argument)*) $(-> $result)?,)*
        }

        impl $group {
            pub(super) fn resolve(version: &CStr) -> Option<Self> {
                Some(Self {$(
                    // SAFETY: the name ends in its only NUL, and the field has the function's type.
                    $name: unsafe {
                        resolve(CStr::from_bytes_with_nul_unchecked(concat!(stringify!($name), "\0").as_bytes()), version)?
                    },
                )*})
            }
        }
    };
}

imports! {
    /// Enough to build a context, and so to measure one.
    Contexts {
        _verbs_init_and_alloc_context: fn(*mut ibv_device, c_int, usize, usize, u32) -> Any,
        verbs_set_ops: fn(Any, *const usize),
        verbs_uninit_context: fn(Any),
    }
}

imports! {
    /// Every supported release has these.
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
    /// From release 37.
    Logging {
        __verbs_log: fn(Any, u32, *const c_char, ...),
    }
}

imports! {
    /// From release 62.
    PortSpeed {
        ibv_cmd_query_port_speed: fn(*mut ibv_context, u32, *mut u64) -> c_int,
    }
}

imports! {
    /// From release 65.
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

pub struct Library {
    pub release: &'static Release,
    pub contexts: Contexts,
    pub commands: Commands,
    pub logging: Option<Logging>,
    port_speed: Option<PortSpeed>,
    counters: Option<Counters>,
    /// Before release 46, any non-zero answer to `query_qp_data_in_order` promises that a whole message is in order.
    pub understands_ordering_caps: bool,
}

impl Library {
    pub fn port_speed(&self) -> Result<&PortSpeed> {
        self.port_speed.as_ref().ok_or(Error::unsupported("the port speed needs libibverbs 62 or later"))
    }

    pub fn counters(&self) -> Result<&Counters> {
        self.counters.as_ref().ok_or(Error::unsupported("completion counters need libibverbs 65 or later"))
    }
}

struct SetOnce(UnsafeCell<Option<Library>>);

// SAFETY: only `register` writes it, before anything can read it.
unsafe impl Sync for SetOnce {}

static LIBRARY: SetOnce = SetOnce(UnsafeCell::new(None));

#[inline]
pub fn library() -> Result<&'static Library> {
    // SAFETY: it does not change after the constructor.
    unsafe { &*LIBRARY.0.get() }.as_ref().ok_or(Error::unsupported("this libibverbs is not supported"))
}

/// Identifies libibverbs and registers the driver with it, or says on stderr why not.
///
/// # Safety
/// Only the library's constructor calls this.
pub unsafe fn register(driver: &'static verbs_device_ops) {
    match identify() {
        // SAFETY: nothing else runs in the library yet, and `driver` lives for ever.
        Ok((library, register)) => unsafe {
            *LIBRARY.0.get() = Some(library);
            register(driver);
        },
        Err(found) => {
            let [.., newest] = &RELEASES;
            to_stderr(format_args!(
                "EFA devices are disabled: found {found}; supported are the libibverbs of rdma-core 39 to {}",
                newest.number
            ));
        }
    }
    // A failed look-up leaves a message that the application's next `dlerror` would take for its own.
    // SAFETY: the call has no preconditions.
    unsafe { libc::dlerror() };
}

type Register = unsafe extern "C" fn(*const verbs_device_ops);

enum Unsupported {
    Abi,
    Unmeasured(&'static str),
    Layout(&'static str, Layout),
    Functions(&'static str),
}

fn identify() -> core::result::Result<(Library, Register), Unsupported> {
    let (abi, contexts) = RELEASES
        .iter()
        .rev()
        .find_map(|release| Some((release.abi, Contexts::resolve(release.abi)?)))
        .ok_or(Unsupported::Abi)?;
    let abi_name = abi.to_str().unwrap_or_default();

    let scratch = Scratch::new(&contexts).ok_or(Unsupported::Unmeasured(abi_name))?;
    let layout = scratch.measure();
    let release = RELEASES
        .iter()
        .find(|release| release.abi == abi && layout.is_of(release))
        .ok_or(Unsupported::Layout(abi_name, layout))?;
    let understands_ordering_caps = scratch.understands_ordering_caps(release);
    drop(scratch);

    let name = Line::of(format_args!(
        "verbs_register_driver_{}",
        abi_name.strip_prefix("IBVERBS_PRIVATE_").unwrap_or_default()
    ));
    // SAFETY: that function has this type in every release.
    let register = unsafe { resolve::<Register>(name.as_c_str(), abi) };
    let (commands, register) = Commands::resolve(abi).zip(register).ok_or(Unsupported::Functions(abi_name))?;
    let (logging, port_speed, counters) = (Logging::resolve(abi), PortSpeed::resolve(abi), Counters::resolve(abi));
    Ok((Library { release, contexts, commands, logging, port_speed, counters, understands_ordering_caps }, register))
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abi => f.write_str("a libibverbs with an unknown IBVERBS_PRIVATE version"),
            Self::Unmeasured(abi) => write!(f, "a libibverbs with {abi} whose context could not be measured"),
            Self::Layout(abi, layout) => write!(f, "a libibverbs with {abi} and an unknown layout ({layout})"),
            Self::Functions(abi) => write!(f, "a libibverbs with {abi} that lacks some of its functions"),
        }
    }
}
