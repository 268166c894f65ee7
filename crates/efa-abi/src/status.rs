// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The device's completion statuses, in words.

/// Returns the name and the usual cause of a status, which programs see as `vendor_err`.
pub fn describe(status: u8) -> Option<(&'static str, &'static str)> {
    Some(match status {
        0 => ("OK", "the request completed"),
        1 => (
            "FLUSHED",
            "the QP was moved to the error state or destroyed, or the request's address handle was destroyed",
        ),
        2 => ("LOCAL_ERROR_QP_INTERNAL_ERROR", "the device hit an internal error on this QP"),
        3 => ("LOCAL_ERROR_UNSUPPORTED_OP", "this device or QP type does not support the operation"),
        4 => ("LOCAL_ERROR_INVALID_AH", "the address handle is not valid for this QP's protection domain"),
        5 => ("LOCAL_ERROR_INVALID_LKEY", "the lkey is unknown, does not cover the buffer, or lacks the access right"),
        6 => ("LOCAL_ERROR_BAD_LENGTH", "the message is longer than the device allows"),
        7 => ("REMOTE_ERROR_BAD_ADDRESS", "the rkey is unknown, does not cover the range, or lacks the access right"),
        8 => ("REMOTE_ERROR_ABORT", "the peer reset the connection"),
        9 => ("REMOTE_ERROR_BAD_DEST_QPN", "the destination QP does not exist or is in the error state"),
        10 => ("REMOTE_ERROR_RNR", "the peer had no receive posted, and the retries ran out"),
        11 => ("REMOTE_ERROR_BAD_LENGTH", "the peer's receive buffers are shorter than the message"),
        12 => ("REMOTE_ERROR_BAD_STATUS", "the peer's device gave an unexpected reply"),
        13 => ("LOCAL_ERROR_UNRESP_REMOTE", "the peer stopped answering: its process or host has probably died"),
        14 => ("REMOTE_ERROR_UNKNOWN_PEER", "the RDMA target has no address handle for this sender"),
        15 => ("LOCAL_ERROR_UNREACH_REMOTE", "the peer never answered: check its address, subnet and security group"),
        18 => ("REMOTE_ERROR_FEATURE_MISMATCH", "the peer lacks, or has not enabled, a feature that the request needs"),
        _ => return None,
    })
}
