// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Completion counters.

use core::ffi::{c_int, c_void};
use core::mem;

use super::versioned::{Versioned, through};
use super::{Call, efadv_call, starts_a_cache_line};
use crate::error::Result;
use crate::ibverbs::{CounterPlace, CounterValue, Created, Dmabuf};
use crate::sys::attr::ibv_qp_attach_comp_cntr_attr;
use crate::sys::efadv::CounterFlags::{self, *};
use crate::sys::efadv::MemoryLocationType::EFADV_MEMORY_LOCATION_DMABUF;
use crate::sys::efadv::{efadv_comp_cntr_init_attr, efadv_memory_location};
use crate::sys::verbs::*;
use crate::verbs::context::Context;
use crate::verbs::counter::{self, Counter};
use crate::verbs::qp::Qp;
use crate::verbs::refusals;

pub(super) unsafe extern "C" fn query_caps(context: *mut ibv_context, caps: *mut c_void, size: usize) -> c_int {
    // SAFETY: libibverbs passes a context of ours, and `size` writable bytes.
    unsafe {
        Call::new(context, "ibv_query_comp_cntr_caps")
            .status(|| Context::from_c(context).kernel().query_counter_caps_into(caps, size))
    }
}

/// Where the application wants the completions and the errors to be counted.
fn places(efa: &efadv_comp_cntr_init_attr) -> [CounterPlace; 2] {
    let place = |flag: CounterFlags, location: &efadv_memory_location| {
        if efa.flags & flag as u32 == 0 {
            CounterPlace::Provider
        } else if location.r#type == EFADV_MEMORY_LOCATION_DMABUF as u8 {
            CounterPlace::Dmabuf(Dmabuf { fd: location.dmabuf.fd, offset: location.dmabuf.offset }, location.ptr.cast())
        } else {
            CounterPlace::Address(location.ptr.cast())
        }
    };
    [
        place(EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM, &efa.comp_cntr_ext_mem),
        place(EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM, &efa.err_cntr_ext_mem),
    ]
}

/// # Safety
/// `attr` is readable, the memory that the flags in `efa` name outlives the counter.
unsafe fn create_with<'a>(
    context: &'a Context,
    attr: *mut ibv_comp_cntr_init_attr,
    efa: &efadv_comp_cntr_init_attr,
) -> Result<Created<'a, Counter>> {
    // SAFETY: the caller says that it is readable.
    counter::check(&unsafe { attr.read() }, efa)?;
    let places = places(efa);
    // SAFETY: the caller vouches for the places.
    let counter = unsafe { context.kernel().create_counter(places) };
    Ok(counter.map_err(|error| refusals::create_counter(error, context, places))?.finish(()))
}

pub(super) unsafe extern "C" fn create(
    context: *mut ibv_context,
    attr: *mut ibv_comp_cntr_init_attr,
) -> *mut ibv_comp_cntr {
    // SAFETY: libibverbs passes a context of ours and the application's attributes. Zeroed EFA ones name no memory.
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
    // SAFETY: the application passes a live context of some provider, and lends the memory that it names.
    unsafe {
        let call = efadv_call!(ibvctx, efadv_create_comp_cntr(ibvctx, attr, efa_attr, inlen));
        call.object(|| {
            let context = call.ours()?;
            // This comes first, because a program built for an older libibverbs has no `attr` to give.
            context.kernel().library().require_counters()?;
            let efa = Versioned::new(efa_attr, inlen, through!(efadv_comp_cntr_init_attr, err_cntr_ext_mem))?;
            create_with(context, attr, &efa.read_all()?)
        })
    }
}

pub(super) unsafe extern "C" fn destroy(counter: *mut ibv_comp_cntr) -> c_int {
    const USERS: &str = "the counter is attached to a QP, and only destroying the QP detaches it";
    // SAFETY: libibverbs passes a counter of ours, which the application gives up.
    unsafe {
        Call::on(counter, "ibv_destroy_comp_cntr")
            .status(|| Counter::destroy(counter).map_err(|error| refusals::destroy(error, Some(USERS))))
    }
}

pub(super) unsafe extern "C" fn attach(
    qp: *mut ibv_qp,
    counter: *mut ibv_comp_cntr,
    attr: *mut ibv_qp_attach_comp_cntr_attr,
) -> c_int {
    // SAFETY: libibverbs passes a QP of ours, a live counter, and the application's attributes.
    unsafe {
        let (call, same_context) = (Call::on(qp, "ibv_qp_attach_comp_cntr"), (*qp).context == (*counter).context);
        let qp = Qp::from_c(qp);
        call.status(|| {
            let attached = qp.attach_counter(counter, attr);
            attached.map_err(|error| refusals::attach_counter(error, qp, (*attr).op_mask, same_context))
        })
    }
}

/// Declares an entry point that passes a new value or an amount on to the kernel.
macro_rules! modifier {
    ($name:ident, $verb:literal, $method:ident, $value:ident) => {
        pub(super) unsafe extern "C" fn $name(counter: *mut ibv_comp_cntr, count: u64) -> c_int {
            // SAFETY: libibverbs passes a counter of ours.
            let (call, counter) = unsafe { (Call::on(counter, $verb), Counter::from_c(counter)) };
            call.status(|| {
                let modified = counter.$method(CounterValue::$value, count);
                modified.map_err(|error| refusals::modify_counter(error, counter.uverbs(), count))
            })
        }
    };
}

modifier!(set, "ibv_set_comp_cntr", set, Completions);
modifier!(set_errors, "ibv_set_err_comp_cntr", set, Errors);
modifier!(increment, "ibv_inc_comp_cntr", add, Completions);
modifier!(increment_errors, "ibv_inc_err_comp_cntr", add, Errors);

/// Declares an entry point that loads one of the two values.
macro_rules! reader {
    ($name:ident, $value:ident) => {
        pub(super) unsafe extern "C" fn $name(counter: *mut ibv_comp_cntr, value: *mut u64) -> c_int {
            starts_a_cache_line();
            // SAFETY: libibverbs passes a live counter of ours, and the application's place for the value.
            unsafe {
                let Some(count) = Counter::from_c(counter).read(CounterValue::$value) else {
                    return unreadable(counter);
                };
                value.write(count);
            }
            0
        }
    };
}

reader!(read, Completions);
reader!(read_errors, Errors);

#[cold]
#[inline(never)]
unsafe extern "C" fn unreadable(counter: *mut ibv_comp_cntr) -> c_int {
    // SAFETY: the readers pass on their live counter.
    unsafe { Call::on(counter, "reading a counter") }.refuse(&counter::UNREADABLE)
}
