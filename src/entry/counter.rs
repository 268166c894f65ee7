//! Completion counters.

use core::ffi::{c_int, c_void};
use core::mem;

use super::context::ours;
use super::sized::{Versioned, through};
use super::{Call, destroy};
use crate::error::Result;
use crate::hw::CounterWord;
use crate::ibverbs::library::{Counters, library};
use crate::ibverbs::{CounterStruct, checked, checked_if_known};
use crate::mem::Shared;
use crate::sys::efadv::efadv_comp_cntr_init_attr;
use crate::sys::verbs::{ibv_comp_cntr, ibv_comp_cntr_init_attr, ibv_context, ibv_qp};
use crate::verbs::context::Context;
use crate::verbs::counter::{self, Counter, CounterBody};

pub(super) unsafe extern "C" fn query_caps(context: *mut ibv_context, caps: *mut c_void, size: usize) -> c_int {
    // SAFETY: the contract.
    unsafe {
        Call::new(context, "ibv_query_comp_cntr_caps").status(|| {
            let query = library()?.counters()?.ibv_cmd_query_comp_cntr_caps;
            checked_if_known("the query-counter-caps command", query(context, caps, size))
        })
    }
}

/// # Safety
/// The contract, under which the pointers in `efa` that its flags name outlive the counter.
unsafe fn create_with(
    context: &Context,
    attr: *mut ibv_comp_cntr_init_attr,
    efa: &efadv_comp_cntr_init_attr,
) -> Result<Shared<Counter>> {
    // SAFETY: as required of the caller.
    unsafe {
        let words =
            [&efa.comp_cntr_ext_mem, &efa.err_cntr_ext_mem].map(|location| CounterWord::at(location.ptr.cast()));
        counter::create(context, &attr.read(), efa, words)
    }
}

pub(super) unsafe extern "C" fn create(
    context: *mut ibv_context,
    attr: *mut ibv_comp_cntr_init_attr,
) -> *mut ibv_comp_cntr {
    // SAFETY: the contract; and zeroed EFA attributes ask for nothing.
    unsafe {
        Call::new(context, "ibv_create_comp_cntr")
            .object(|| create_with(Context::from_c(context), attr, &mem::zeroed()))
    }
}

/// Creates a completion counter whose values may live in the caller's memory, as `efa_attr`, of size `inlen`, says.
///
/// Returns NULL and sets errno on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_create_comp_cntr(
    ibvctx: *mut ibv_context,
    attr: *mut ibv_comp_cntr_init_attr,
    efa_attr: *mut efadv_comp_cntr_init_attr,
    inlen: u32,
) -> *mut ibv_comp_cntr {
    // SAFETY: the contract.
    unsafe {
        Call::new(ibvctx, "efadv_create_comp_cntr").object(|| {
            let context = ours(ibvctx)?;
            // First, because a program built for an older libibverbs has no `attr` to give.
            library()?.counters()?;
            let efa = Versioned::new(efa_attr, inlen, through!(efadv_comp_cntr_init_attr, err_cntr_ext_mem))?;
            create_with(context, attr, &efa.read_all()?)
        })
    }
}

pub(super) unsafe extern "C" fn destroy_counter(counter: *mut ibv_comp_cntr) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy::<CounterStruct, CounterBody, _>(counter, "ibv_destroy_comp_cntr") }
}

pub(super) unsafe extern "C" fn attach(qp: *mut ibv_qp, counter: *mut ibv_comp_cntr, attr: *mut c_void) -> c_int {
    // SAFETY: the contract.
    unsafe {
        Call::on(qp, "ibv_qp_attach_comp_cntr").status(|| {
            checked(
                "the attach-counter command",
                (library()?.counters()?.ibv_cmd_qp_attach_comp_cntr)(qp, counter, attr),
            )
        })
    }
}

/// Declares an entry point that passes a new value or an amount on to the kernel.
macro_rules! modifier {
    ($name:ident, $verb:literal, $command:ident) => {
        pub(super) unsafe extern "C" fn $name(counter: *mut ibv_comp_cntr, value: u64) -> c_int {
            // SAFETY: the contract.
            unsafe {
                Call::on(counter, $verb).status(|| {
                    let Counters { $command, .. } = library()?.counters()?;
                    checked("the modify-counter command", $command(counter, value))
                })
            }
        }
    };
}

modifier!(set, "ibv_set_comp_cntr", ibv_cmd_set_comp_cntr);
modifier!(set_errors, "ibv_set_err_comp_cntr", ibv_cmd_set_err_comp_cntr);
modifier!(increment, "ibv_inc_comp_cntr", ibv_cmd_inc_comp_cntr);
modifier!(increment_errors, "ibv_inc_err_comp_cntr", ibv_cmd_inc_err_comp_cntr);

/// Declares an entry point that loads one of the two values.
macro_rules! reader {
    ($name:ident, $word:ident) => {
        pub(super) unsafe extern "C" fn $name(counter: *mut ibv_comp_cntr, value: *mut u64) -> c_int {
            // SAFETY: the contract.
            unsafe {
                let Some(word) = &Counter::from_c(counter).$word else { return unreadable(counter) };
                value.write(word.read());
            }
            0
        }
    };
}

reader!(read, completions);
reader!(read_errors, errors);

#[cold]
#[inline(never)]
unsafe extern "C" fn unreadable(counter: *mut ibv_comp_cntr) -> c_int {
    // SAFETY: the contract.
    unsafe { Call::on(counter, "reading a counter") }.refuse(&counter::UNREADABLE)
}
