//! Creating, changing and destroying queue pairs.

use core::ffi::{c_int, c_uint, c_void};
use core::ptr;

use super::context::ours;
use super::sized::{Versioned, through};
use super::{Call, destroy, optional, post};
use crate::error::{Error, Result, reserved};
use crate::ibverbs::library::library;
use crate::ibverbs::{QpStruct, any, checked};
use crate::mem::Shared;
use crate::sys::efadv::{efadv_qp, efadv_qp_init_attr, efadv_wq_attr};
use crate::sys::kernel::{ibv_modify_qp, ibv_query_qp};
use crate::sys::verbs::*;
use crate::verbs::context::Context;
use crate::verbs::qp::{self, Qp, QpBody, QpRequest};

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
    /// The contract.
    unsafe fn of(attr: *mut ibv_qp_init_attr_ex) -> Self {
        // SAFETY: a member exists if the mask says so.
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

/// The caller's struct changes only on success.
///
/// # Safety
/// The contract.
unsafe fn create(
    context: &Context,
    caller: *mut ibv_qp_init_attr,
    extension: Extension,
    efa: &efadv_qp_init_attr,
) -> Result<Shared<Qp>> {
    let Extension { comp_mask, pd, send_ops_flags } = extension;
    // SAFETY: the contract.
    unsafe {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = caller.read();
        let unsupported = [0; 7];
        let attr = ibv_qp_init_attr_ex {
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
        };
        let (pd, send_cq, receive_cq) = (optional(pd), optional(send_cq), optional(recv_cq));
        let request =
            QpRequest { attr, efa, pd: pd.as_deref(), send_cq: send_cq.as_deref(), receive_cq: receive_cq.as_deref() };
        let (qp, granted) = qp::create(context, request)?;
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
    // SAFETY: the contract.
    unsafe {
        Call::on(pd, "ibv_create_qp").object(|| {
            require_ud((*attr).qp_type)?;
            create(Context::from_c((*pd).context), attr, Extension::only(pd), &efadv_qp_init_attr::default())
        })
    }
}

pub(super) unsafe extern "C" fn create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
    // SAFETY: the contract. The extended struct starts as the plain one does.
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
    // SAFETY: the contract.
    unsafe {
        Call::on(ibvpd, "efadv_create_driver_qp").object(|| {
            let context = ours((*ibvpd).context)?;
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
    // SAFETY: the contract. The extended struct starts as the plain one does.
    unsafe {
        Call::new(ibvctx, "efadv_create_qp_ex").object(|| {
            let context = ours(ibvctx)?;
            require_driver_type((*attr_ex).qp_type)?;
            let efa = Versioned::new(efa_attr, inlen, through!(efadv_qp_init_attr, driver_qp_type))?.read_all()?;
            reserved("the EFA comp_mask", efa.comp_mask)?;
            reserved("reserved", efa.reserved)?;
            create(context, attr_ex.cast(), Extension::of(attr_ex), &efa)
        })
    }
}

/// Gives the EFA setters of an extended QP. They last as long as it does.
///
/// Returns NULL and sets errno if the QP is not of an EFA device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_qp_from_ibv_qp_ex(ibvqpx: *mut ibv_qp_ex) -> *mut efadv_qp {
    // SAFETY: the contract.
    unsafe {
        Call::on(ibvqpx, "efadv_qp_from_ibv_qp_ex").pointer(|| {
            ours((*ibvqpx).qp_base.context)?;
            Ok(&raw mut (*ibvqpx.cast::<QpStruct>()).efadv)
        })
    }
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
    // SAFETY: the contract.
    unsafe {
        Call::on(ibvqp, "efadv_query_qp_wqs").status(|| {
            let context = ours((*ibvqp).context)?;
            let (sq_attr, rq_attr) = (Versioned::new(sq_attr, inlen, oldest)?, Versioned::new(rq_attr, inlen, oldest)?);
            let [send, receive] = Qp::from_c(ibvqp).describe(context.limits.id64());
            sq_attr.write(&send, &ends);
            rq_attr.write(&receive, &ends);
            Ok(())
        })
    }
}

/// libibverbs stores the new state afterwards.
pub(super) unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let from = (*qp).state;
        let to = (mask & IBV_QP_STATE != 0).then(|| (*attr).qp_state);
        let modify = || {
            let (modify, mut command) = (library()?.commands.ibv_cmd_modify_qp, ibv_modify_qp::default());
            let errno = modify(qp, attr.cast(), mask, any(&mut command), size_of::<ibv_modify_qp>());
            checked("the modify-QP command", errno)
                .map_err(|error| error.in_transition(from, to.unwrap_or(from), mask as u32))
        };
        Call::on(qp, "ibv_modify_qp").status(|| match to {
            Some(IBV_QPS_RESET) => qp::reset(Context::from_c((*qp).context), Qp::from_c(qp), modify),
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
    let mut command = ibv_query_qp::default();
    // SAFETY: the contract.
    unsafe {
        Call::on(qp, "ibv_query_qp").status(|| {
            let query = library()?.commands.ibv_cmd_query_qp;
            checked(
                "the query-QP command",
                query(qp, attr, mask, init_attr, any(&mut command), size_of::<ibv_query_qp>()),
            )
        })
    }
}

pub(super) unsafe extern "C" fn query_data_in_order(qp: *mut ibv_qp, _opcode: c_uint, _flags: u32) -> c_int {
    // SAFETY: the contract.
    unsafe { Context::from_c((*qp).context) }.data_in_order_caps()
}

pub(super) unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy::<QpStruct, QpBody, _>(qp, "ibv_destroy_qp") }
}
