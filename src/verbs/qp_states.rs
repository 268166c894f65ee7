// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The kernel's rules for changing and querying a QP. The provider enforces none of them: it uses them to explain a
//! refusal.

use core::ffi::{c_int, c_uint};

use super::refusals::first_port;
use crate::error::{Error, Result, names, supported_flags};
use crate::sys::attr::*;
use crate::sys::verbs::*;

/// What `ibv_modify_qp` was asked. A member is `None` if the mask does not name it.
#[derive(Clone, Copy, Default)]
pub struct Change {
    /// The `IBV_QP_*` bits.
    pub mask: c_int,
    /// The state to move to.
    pub state: Option<c_uint>,
    /// The state that the kernel is to assume the QP is in.
    pub current_state: Option<c_uint>,
    /// The index into the port's table of partition keys.
    pub pkey_index: Option<u16>,
    /// The local port.
    pub port: Option<u8>,
    /// The Q_Key that senders must give.
    pub qkey: Option<u32>,
}

/// The attributes that EFA keeps for a QP.
const KEPT: c_int = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY;

/// The attributes that a transition needs and the others that it allows, or `None` if there is no such transition.
fn attributes(from: c_uint, to: c_uint, qp_type: c_uint) -> Option<(c_int, c_int)> {
    let rnr_retry = if qp_type == IBV_QPT_DRIVER { IBV_QP_RNR_RETRY } else { 0 };
    Some(match (from, to) {
        (IBV_QPS_RESET..=IBV_QPS_ERR, IBV_QPS_RESET) | (IBV_QPS_INIT..=IBV_QPS_ERR, IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
        (IBV_QPS_INIT, IBV_QPS_RTR) | (IBV_QPS_SQD, IBV_QPS_SQD) => (0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY | rnr_retry),
        (IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE, IBV_QPS_RTS) => (0, IBV_QP_CUR_STATE | IBV_QP_QKEY),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        _ => return None,
    })
}

impl Change {
    /// Explains the refusal of this change to a QP of this type, which is in `state`.
    pub fn explain(&self, error: Error, state: c_uint, qp_type: c_uint) -> Error {
        error.explained(|errno| self.rules(errno, state, qp_type))
    }

    /// The rules, in the order in which the kernel applies them.
    fn rules(&self, errno: c_int, state: c_uint, qp_type: c_uint) -> Result<()> {
        self.port.map_or(Ok(()), |port| first_port(port.into()))?;
        if errno == libc::EPERM && self.qkey.is_some_and(|qkey| qkey >> 31 != 0) {
            return Err(Error::invalid("qkey: one with its top bit set needs CAP_NET_RAW"));
        }
        let supported = KEPT | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY;
        supported_flags(names::QP_ATTR_MASK, self.mask as u32, supported as u32)?;

        let from = self.current_state.unwrap_or(state);
        let to = self.state.unwrap_or(from);
        let transition = |text, mask: c_int| Error::invalid(text).of_transition(from, to, mask as u32);
        let (needed, optional) = attributes(from, to, qp_type).ok_or(transition("is not allowed", 0))?;
        match (needed & !self.mask, self.mask & !(IBV_QP_STATE | needed | optional), self.pkey_index) {
            (missing @ 1.., _, _) => Err(transition("also needs ", missing)),
            (_, extra @ 1.., _) => Err(transition("does not take ", extra)),
            (_, _, Some(index @ 1..)) => Err(Error::invalid("pkey_index must be 0").got(index.into())),
            _ => Ok(()),
        }
    }
}

/// Explains a refusal of `ibv_query_qp` with this mask.
pub fn explain_query(error: Error, mask: c_int) -> Error {
    error.explained(|_| supported_flags(names::QP_ATTR_MASK, mask as u32, (KEPT | IBV_QP_CAP) as u32))
}
