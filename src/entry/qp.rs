// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Creating, changing and destroying queue pairs.

use core::ffi::{c_int, c_uint, c_void};
use core::ptr;

use super::versioned::{Versioned, through};
use super::{Call, efadv_call, efadv_member, post};
use crate::error::{Error, Result, reserved};
use crate::ibverbs::{Created, Lent, QpAttr, QpStruct};
use crate::sys::attr::*;
use crate::sys::efadv::{efadv_qp, efadv_qp_init_attr, efadv_wq_attr};
use crate::sys::verbs::*;
use crate::verbs::context::Context;
use crate::verbs::cq::Cq;
use crate::verbs::domain::Pd;
use crate::verbs::qp::{self, Qp, QpRequest};
use crate::verbs::qp_states::{self, Change};
use crate::verbs::refusals;

/// What `ibv_qp_init_attr_ex` adds to `ibv_qp_init_attr`, as far as EFA supports it.
struct Extension {
    comp_mask: u32,
    pd: *mut ibv_pd,
    send_ops_flags: u64,
}

impl Extension {
    fn only(pd: *mut ibv_pd) -> Self {
        Self { comp_mask: IBV_QP_INIT_ATTR_PD, pd, send_ops_flags: 0 }
    }

    /// # Safety
    /// The mask of `attr` is readable, and so are the members that it names.
    unsafe fn of(attr: *mut ibv_qp_init_attr_ex) -> Self {
        // SAFETY: each member is read only if the mask names it.
        unsafe {
            let comp_mask = (*attr).comp_mask;
            Self {
                comp_mask,
                pd: if comp_mask & IBV_QP_INIT_ATTR_PD != 0 { (*attr).pd } else { ptr::null_mut() },
                send_ops_flags: if comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
                    (*attr).send_ops_flags
                } else {
                    0
                },
            }
        }
    }
}

/// Creates a QP, and writes its capacities back to `caller`, which changes only on success.
///
/// # Safety
/// The arguments are the application's attributes for a QP of this context, and `caller` is writable.
unsafe fn create<'a>(
    context: &'a Context,
    caller: *mut ibv_qp_init_attr,
    extension: Extension,
    efa: &efadv_qp_init_attr,
) -> Result<Created<'a, Qp>> {
    let Extension { comp_mask, pd, send_ops_flags } = extension;
    // SAFETY: the objects that the application names are live during the call. With a thread domain, it promises that
    // its calls on the objects in that domain do not overlap.
    unsafe {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = caller.read();
        let unsupported = [0; 7];
        let attr = QpAttr::new(ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask,
            pd,
            unsupported,
            send_ops_flags,
        });
        let (pd, send_cq, receive_cq) = (Lent::<Pd>::argument(pd)?, Lent::argument(send_cq)?, Lent::argument(recv_cq)?);
        let (mut qp, granted) = qp::create(context, QpRequest { attr, efa, pd, send_cq, receive_cq })?;
        // A queue needs no lock only if its poller is in the same thread domain.
        let one_thread =
            |cq: Option<Lent<Cq>>| pd.zip(cq).is_some_and(|(pd, cq)| pd.has_thread_domain() && cq.domain.is_on(pd));
        qp.body_mut().queues.set_elided([send_cq, receive_cq].map(one_thread));
        if comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            post::install(&qp, &context.limits, send_ops_flags, efa.wr_flags);
        }
        (*caller).cap = granted;
        Ok(qp)
    }
}

fn require_ud(qp_type: c_uint) -> Result<()> {
    match qp_type {
        IBV_QPT_UD => Ok(()),
        _ => Err(Error::unsupported("qp_type must be IBV_QPT_UD; for SRD use efadv_create_qp_ex").got(qp_type.into())),
    }
}

fn require_driver_type(qp_type: c_uint) -> Result<()> {
    match qp_type {
        IBV_QPT_DRIVER => Ok(()),
        _ => Err(Error::invalid("qp_type must be IBV_QPT_DRIVER").got(qp_type.into())),
    }
}

pub(super) unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: libibverbs passes a domain of ours, and the application's attributes.
    unsafe {
        Call::on(pd, "ibv_create_qp").object(|| {
            require_ud((*attr).qp_type)?;
            create(Context::from_c((*pd).context), attr, Extension::only(pd), &efadv_qp_init_attr::default())
        })
    }
}

pub(super) unsafe extern "C" fn create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
    // SAFETY: libibverbs passes a context of ours, and the application's attributes, which start as the plain ones do.
    unsafe {
        Call::new(context, "ibv_create_qp_ex").object(|| {
            require_ud((*attr).qp_type)?;
            create(Context::from_c(context), attr.cast(), Extension::of(attr), &efadv_qp_init_attr::default())
        })
    }
}

/// Creates a QP of type `IBV_QPT_DRIVER` with the transport `driver_qp_type`, and rounds up the depths in `attr->cap`.
///
/// Returns NULL and sets errno on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_create_driver_qp(
    ibvpd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
    driver_qp_type: u32,
) -> *mut ibv_qp {
    // SAFETY: the application passes a live domain of some provider, and its attributes.
    unsafe {
        let call = efadv_call!((*ibvpd).context, efadv_create_driver_qp(ibvpd, attr, driver_qp_type));
        call.object(|| {
            let context = call.ours()?;
            require_driver_type((*attr).qp_type)?;
            create(context, attr, Extension::only(ibvpd), &efadv_qp_init_attr { driver_qp_type, ..Default::default() })
        })
    }
}

/// Creates a QP of type `IBV_QPT_DRIVER` as `efa_attr`, of size `inlen`, says, and rounds up the depths in
/// `attr_ex->cap`.
///
/// Returns NULL and sets errno on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_create_qp_ex(
    ibvctx: *mut ibv_context,
    attr_ex: *mut ibv_qp_init_attr_ex,
    efa_attr: *mut efadv_qp_init_attr,
    inlen: u32,
) -> *mut ibv_qp {
    // SAFETY: the application passes a live context of some provider, and attributes that start as the plain ones do.
    unsafe {
        let call = efadv_call!(ibvctx, efadv_create_qp_ex(ibvctx, attr_ex, efa_attr, inlen));
        call.object(|| {
            let context = call.ours()?;
            require_driver_type((*attr_ex).qp_type)?;
            let efa = Versioned::new(efa_attr, inlen, through!(efadv_qp_init_attr, driver_qp_type))?.read_all()?;
            reserved("the EFA comp_mask", efa.comp_mask)?;
            reserved("reserved", efa.reserved)?;
            create(context, attr_ex.cast(), Extension::of(attr_ex), &efa)
        })
    }
}

/// Gives the EFA setters of an extended QP. They last as long as it does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_qp_from_ibv_qp_ex(ibvqpx: *mut ibv_qp_ex) -> *mut efadv_qp {
    // SAFETY: the application passes NULL, or a live QP of some provider.
    unsafe { efadv_member!(efadv_qp_from_ibv_qp_ex(ibvqpx: *mut ibv_qp_ex) -> *mut efadv_qp, QpStruct) }
}

/// Fills `sq_attr` and `rq_attr`, each of size `inlen`, with the QP's rings and doorbells.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_qp_wqs(
    ibvqp: *mut ibv_qp,
    sq_attr: *mut efadv_wq_attr,
    rq_attr: *mut efadv_wq_attr,
    inlen: u32,
) -> c_int {
    let ends @ [oldest, _] = [through!(efadv_wq_attr, max_batch), through!(efadv_wq_attr, reserved)];
    // SAFETY: the application passes a live QP of some provider, and `inlen` writable bytes at each pointer.
    unsafe {
        let call = efadv_call!((*ibvqp).context, efadv_query_qp_wqs(ibvqp, sq_attr, rq_attr, inlen));
        call.status(|| {
            let context = call.ours()?;
            let (sq_attr, rq_attr) = (Versioned::new(sq_attr, inlen, oldest)?, Versioned::new(rq_attr, inlen, oldest)?);
            let [send, receive] = Qp::from_c(ibvqp).describe(context.limits.id64());
            sq_attr.write(&send, &ends);
            rq_attr.write(&receive, &ends);
            Qp::from_c(ibvqp).note_handed_out();
            Ok(())
        })
    }
}

/// # Safety
/// The members of `attr` that `mask` names are set. If it names none, `attr` may be null.
unsafe fn read_change(attr: *mut ibv_qp_attr, mask: c_int) -> Change {
    let (attr, named) = (attr.cast::<qp_attr>(), |bit| mask & bit != 0);
    // SAFETY: each member is read only if the mask names it.
    unsafe {
        Change {
            mask,
            state: named(IBV_QP_STATE).then(|| (*attr).qp_state),
            current_state: named(IBV_QP_CUR_STATE).then(|| (*attr).cur_qp_state),
            pkey_index: named(IBV_QP_PKEY_INDEX).then(|| (*attr).pkey_index),
            port: named(IBV_QP_PORT).then(|| (*attr).port_num),
            qkey: named(IBV_QP_QKEY).then(|| (*attr).qkey),
        }
    }
}

pub(super) unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: libibverbs passes a QP of ours, and the application sets the members of `attr` that `mask` names.
    unsafe {
        let (call, qp) = (Call::on(qp, "ibv_modify_qp"), Qp::from_c(qp));
        let change = read_change(attr, mask);
        let modify = || qp.modify(attr, mask).map_err(|error| change.explain(error, qp.state(), qp.qp_type()));
        call.status(|| match change.state {
            Some(IBV_QPS_RESET) => qp::reset(qp, modify),
            _ => modify(),
        })
    }
}

pub(super) unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut c_void,
    mask: c_int,
    init_attr: *mut c_void,
) -> c_int {
    // SAFETY: libibverbs passes a QP of ours, and the application's two structs to fill.
    unsafe {
        Call::on(qp, "ibv_query_qp").status(|| {
            Qp::from_c(qp).query(attr, mask, init_attr).map_err(|error| qp_states::explain_query(error, mask))
        })
    }
}

pub(super) unsafe extern "C" fn query_data_in_order(qp: *mut ibv_qp, _opcode: c_uint, _flags: u32) -> c_int {
    // SAFETY: libibverbs passes a QP of ours, whose context is open.
    unsafe { Context::from_c((*qp).context) }.data_in_order_caps()
}

pub(super) unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: libibverbs passes a QP of ours, which the application gives up.
    unsafe { Call::on(qp, "ibv_destroy_qp").status(|| Qp::destroy(qp).map_err(|error| refusals::destroy(error, None))) }
}
