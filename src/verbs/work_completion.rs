// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A completion entry in the terms of the verbs API.

use core::ffi::c_uint;

use crate::ibverbs::VacantWc;
use crate::sys::verbs::*;
use efa_core::queue::{Completion, Side};
use efa_core::rarely;
use efa_core::wire::cqe::{Cqe, Flags};

/// Fills an element of `ibv_poll_cq`'s array. `status` is the verbs API's, and `vendor_err` the device's.
#[inline(always)]
pub fn fill(wc: VacantWc, completion: &Completion, status: c_uint, vendor_err: u8) {
    // Each field comes from a fresh copy, so that it is loaded where it is stored and needs no register of its own.
    let cqe = || completion.entry.copy();
    let mut wc = wc.occupy(completion.wr_id);
    if completion.side == Side::Send {
        wc.set_outcome(status, opcode_of(IBV_WC_SEND, cqe().flags()));
        return wc.set_sent(vendor_err.into(), cqe().qp_number().into());
    }
    wc.set_ends(cqe().qp_number().into(), cqe().source_qp().into(), cqe().source_ah());
    if cqe().flags().is_bare_message() {
        wc.set_outcome(status, IBV_WC_RECV);
        return wc.set_received(vendor_err.into(), cqe().short_length().into());
    }
    rarely();
    if cqe().flags().has_immediate() {
        wc.set_immediate(cqe().immediate().to_be());
    }
    wc.set_outcome(status, opcode_of(IBV_WC_RECV, cqe().flags()));
    wc.set_received(vendor_err.into(), cqe().length());
}

/// Translates the device's status. [`efa_abi::status`] has the meaning of its numbers.
pub fn status(device_status: u8) -> c_uint {
    match device_status {
        0 => IBV_WC_SUCCESS,
        1 => IBV_WC_WR_FLUSH_ERR,
        2..=4 => IBV_WC_LOC_QP_OP_ERR,
        5 => IBV_WC_LOC_PROT_ERR,
        6 => IBV_WC_LOC_LEN_ERR,
        7 => IBV_WC_REM_ACCESS_ERR,
        8 => IBV_WC_REM_ABORT_ERR,
        9 => IBV_WC_REM_INV_RD_REQ_ERR,
        10 => IBV_WC_RNR_RETRY_EXC_ERR,
        11 | 18 => IBV_WC_REM_INV_REQ_ERR,
        12 => IBV_WC_BAD_RESP_ERR,
        13 | 15 => IBV_WC_RESP_TIMEOUT_ERR,
        14 => IBV_WC_REM_OP_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

/// Gives the opcode. An RDMA read completes as a send, as with C: libfabric 1.17 knows no other answer.
#[inline(always)]
pub fn opcode(cqe: &Cqe) -> c_uint {
    // libfabric asks this of every completion. The table takes 3 instructions, where working it out takes 13.
    static BY_FLAGS: [u8; 256] = {
        let (mut table, mut flags) = ([0; 256], 0_u8);
        let mut rest: &mut [u8] = &mut table;
        while let [opcode, later @ ..] = rest {
            *opcode = opcode_of(if Flags(flags).is_send() { IBV_WC_SEND } else { IBV_WC_RECV }, Flags(flags)) as u8;
            (rest, flags) = (later, flags.wrapping_add(1));
        }
        table
    };
    BY_FLAGS.get(usize::from(cqe.flags().0)).map_or(0, |&opcode| opcode.into())
}

/// `message` is the opcode that a message has at the entry's end. That of an RDMA write is one more, at either end.
#[inline(always)]
const fn opcode_of(message: c_uint, flags: Flags) -> c_uint {
    const { assert!(IBV_WC_RDMA_WRITE == IBV_WC_SEND + 1 && IBV_WC_RECV_RDMA_WITH_IMM == IBV_WC_RECV + 1) };
    message + flags.is_rdma_write() as c_uint
}

/// Gives `wc_flags`. UCX relies on `IBV_WC_GRH` never being set, although a UD receive's length includes a GRH.
#[inline(always)]
pub fn flags(cqe: &Cqe) -> c_uint {
    if cqe.flags().has_immediate() { IBV_WC_WITH_IMM } else { 0 }
}

/// Gives the length that an extended CQ reports, which is 0 for a send.
#[inline(always)]
pub fn byte_len(cqe: &Cqe) -> u32 {
    if cqe.flags().names_receive_queue() { cqe.length() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use efa_abi::status::describe;

    #[test]
    fn statuses_have_the_c_providers_numbers() {
        let known = [0, 5, 2, 2, 2, 4, 1, 10, 16, 15, 13, 9, 7, 20, 11, 20, 21, 21, 9];
        for device in 0..=u8::MAX {
            let expected = known.get(usize::from(device)).copied().unwrap_or(21);
            assert_eq!(status(device), expected);
            assert_eq!(describe(device).is_some(), expected != IBV_WC_GENERAL_ERR);
        }
    }
}
