// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `ibv_poll_cq` and the steps of a poll session, with their errnos.
//!
//! Each tries the poller's fast form, and ends by jumping to a function of its own for the slow one, so that the common
//! path saves no registers for a call.

use core::ffi::{c_int, c_uint};

use efa_core::queue::{Completion, Credit, Halt, Miss, Poller};

use super::cq::Cq;
use super::{diagnostics, trace, work_completion};
use crate::error::Error;
use crate::ibverbs::{CurrentCompletion, WcArray};
use crate::sys::verbs::IBV_WC_SUCCESS;

/// Fills `out` with as many completions as there are. Returns their number, or a negated errno.
#[inline(always)]
pub fn poll_cq<const ONE_RING: bool, const ID64: bool>(cq: &Cq, mut poller: Poller, mut out: WcArray) -> c_int {
    #[cold]
    #[inline(never)]
    fn slow<const ONE_RING: bool, const ID64: bool>(cq: &Cq, mut poller: Poller, out: WcArray, room: c_int) -> c_int {
        poll_cq_slow::<ONE_RING, ID64>(cq, &mut poller, out, room)
    }
    let room = out.room();
    while let Some(wc) = out.vacancy() {
        let taken = poller.take_fast::<ONE_RING, ID64>(
            Credit::AtOnce,
            #[inline(always)]
            |completion| {
                trace::completion(cq, completion);
                work_completion::fill(wc, completion, IBV_WC_SUCCESS, 0);
            },
        );
        match taken {
            Ok(()) => {}
            Err(Halt::Empty) if out.room() != room => break,
            Err(_) => return slow::<ONE_RING, ID64>(cq, poller, out, room),
        }
    }
    poller.acknowledge::<ONE_RING>();
    room - out.room()
}

/// Continues [`poll_cq`], whose array had `room` at first. A stale entry ends the batch, and is an error only if it
/// comes first.
pub fn poll_cq_slow<const ONE_RING: bool, const ID64: bool>(
    cq: &Cq,
    poller: &mut Poller,
    mut out: WcArray,
    room: c_int,
) -> c_int {
    while out.room() != 0 {
        let taken = poller.take::<ONE_RING, ID64>(Credit::AtOnce, |completion| {
            if let Some(wc) = out.vacancy() {
                work_completion::fill(wc, completion, status(cq, completion), completion.entry.copy().status());
            }
        });
        match taken.map_err(|miss| errno(cq, miss)) {
            Ok(()) => {}
            Err(_) if out.room() != room => break,
            Err(libc::ENOENT) => return 0,
            Err(errno) => return -errno,
        }
    }
    poller.acknowledge::<false>();
    room - out.room()
}

/// Takes a session's first step, and returns 0 or an errno. The session stays open only if that step succeeds.
#[inline(always)]
pub fn start<const ONE_RING: bool, const ID64: bool>(cq: &Cq, mut poller: Poller, out: CurrentCompletion) -> c_int {
    #[cold]
    #[inline(never)]
    fn slow(cq: &Cq, mut poller: Poller, out: CurrentCompletion) -> c_int {
        step_slow(cq, &mut poller, out).map(|()| poller.pause()).map_or_else(|miss| errno(cq, miss), |()| 0)
    }
    if step_fast::<ONE_RING, ID64>(cq, &mut poller, out, false).is_err() {
        return slow(cq, poller, out);
    }
    poller.pause();
    0
}

/// Takes a session's next step, and returns 0 or an errno. The session stays open.
#[inline(always)]
pub fn next<const ONE_RING: bool, const ID64: bool>(cq: &Cq, mut poller: Poller, out: CurrentCompletion) -> c_int {
    #[cold]
    #[inline(never)]
    fn slow(cq: &Cq, mut poller: Poller, out: CurrentCompletion) -> c_int {
        let Err(miss) = step_slow(cq, &mut poller, out) else {
            poller.pause();
            return 0;
        };
        poller.pause_after(miss == Miss::Empty);
        errno(cq, miss)
    }
    match step_fast::<ONE_RING, ID64>(cq, &mut poller, out, true) {
        Ok(()) => {
            poller.pause();
            0
        }
        Err(Halt::Empty) => {
            poller.pause_after(true);
            libc::ENOENT
        }
        Err(Halt::Unusual) => slow(cq, poller, out),
    }
}

#[inline(always)]
fn step_fast<const ONE_RING: bool, const ID64: bool>(
    cq: &Cq,
    poller: &mut Poller,
    out: CurrentCompletion,
    in_backlog: bool,
) -> Result<(), Halt> {
    poller.take_fast::<ONE_RING, ID64>(
        Credit::OnResuming,
        #[inline(always)]
        |completion| {
            if in_backlog {
                completion.entry.prefetch_later();
            }
            trace::completion(cq, completion);
            out.set(completion.wr_id, IBV_WC_SUCCESS, completion.entry.copy());
        },
    )
}

fn step_slow(cq: &Cq, poller: &mut Poller, out: CurrentCompletion) -> Result<(), Miss> {
    let step = poller.take_slow(Credit::OnResuming, |completion| {
        out.set(completion.wr_id, status(cq, completion), completion.entry.copy());
    });
    // libfabric reads the `vendor_err` of a stale entry, to tell whether it was only flushed.
    if let Err(Miss::Stale(cqe)) = step {
        out.set_entry(cqe);
    }
    step
}

/// Gives the verbs status of any completion. It also traces the completion, and logs a failure.
#[inline(always)]
fn status(cq: &Cq, completion: &Completion) -> c_uint {
    let cqe = completion.entry.copy();
    let status = work_completion::status(cqe.status());
    if status != IBV_WC_SUCCESS {
        diagnostics::failed_completion(cq.uverbs(), completion.wr_id, &cqe);
    }
    trace::completion(cq, completion);
    status
}

/// Gives the errno of a poll that delivered nothing, and logs why unless the CQ was just empty.
fn errno(cq: &Cq, miss: Miss) -> c_int {
    match miss {
        Miss::Empty => libc::ENOENT,
        Miss::Stale(cqe) => {
            diagnostics::stale_completion(cq.uverbs(), cqe.qp_number());
            libc::EINVAL
        }
        Miss::Unmapped => {
            refuse(cq, "polling", Error::unsupported("the CQ is in a dmabuf that was given without a CPU pointer"))
        }
    }
}

/// Logs why a poll was refused, and gives its errno.
#[cold]
pub fn refuse(cq: &Cq, verb: &str, error: Error) -> c_int {
    diagnostics::refused(cq.uverbs().name(), verb, &error);
    error.errno()
}
