// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The C provider's three tracepoints, with its provider name and arguments. Without the `usdt` feature they
//! compile to nothing.

use super::cq::Cq;
use super::qp::Qp;
use super::work_completion;
use crate::os::tracepoint;
use efa_core::queue::Completion;
use efa_core::wire::wqe::Draft;

/// Whether this build has the tracepoints.
pub const ENABLED: bool = cfg!(feature = "usdt");

/// Traces a receive request that has been posted.
#[inline(always)]
pub fn post_recv(qp: &Qp, wr_id: u64, num_sge: usize) {
    if ENABLED {
        tracepoint::post_recv(qp.uverbs().name_ptr(), wr_id, qp.number(), num_sge);
    }
}

/// Traces a send request that has its destination, unless its session has failed.
#[inline(always)]
pub fn post_send(qp: &Qp, wr_id: u64, draft: &Draft, destination: u32, ah: u16) {
    if ENABLED {
        tracepoint::post_send(
            qp.uverbs().name_ptr(),
            wr_id,
            draft.operation() as u8,
            (qp.number(), destination),
            ah,
            draft.data_length(),
        );
    }
}

/// Traces a completion that is being delivered.
#[inline(always)]
pub fn completion(cq: &Cq, completion: &Completion) {
    if ENABLED {
        let cqe = &completion.entry.copy();
        let local = cqe.qp_number().into();
        let (qps, ah) = if cqe.flags().is_send() {
            ((local, u32::MAX), u16::MAX)
        } else {
            ((cqe.source_qp().into(), local), cqe.source_ah())
        };
        let outcome = (work_completion::status(cqe.status()), work_completion::opcode(cqe));
        let length = work_completion::byte_len(cqe);
        tracepoint::process_completion(cq.uverbs().name_ptr(), completion.wr_id, outcome, qps, ah, length);
    }
}
