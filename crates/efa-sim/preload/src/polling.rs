// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Counting the completions that a program polls, in each CQ's [`tally`].
//!
//! From that the device knows when a CQ is overrun, and which buffers the program may not touch yet.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use efa_sim_kernel::protocol::Call;
use efa_sim_model::tally;

use crate::objects::{self, Slot};
use crate::sampling::Sampler;
use crate::verbs::{Context, Cq, POLL_CQ};

type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut c_void) -> c_int;
type Start = unsafe extern "C" fn(*mut Cq, *mut c_void) -> c_int;
type Next = unsafe extern "C" fn(*mut Cq) -> c_int;
type End = unsafe extern "C" fn(*mut Cq);

static SAMPLER: Sampler = Sampler::new();
/// One more than the number of forks that led to this process.
static GENERATION: AtomicU32 = AtomicU32::new(1);

/// To be called in the child of a `fork`, whose copies of the tallies the device does not read.
pub fn forked() {
    GENERATION.fetch_add(1, Relaxed);
}

/// Wraps a context's `ibv_poll_cq`.
pub fn watch_context(context: &Context, slot: &Slot) {
    SAMPLER.prepare();
    slot.wrap(0, &context.operations[POLL_CQ], poll_cq as PollCq as *mut c_void);
}

/// Gives a CQ that is being made a tally, unless that would miss polls and so raise false alarms. The
/// context's first CQ may have been made by a child, or by a thread that has yet to call `watch_context`.
pub fn start_counting(context: &Context, cq: *mut Cq) {
    let is_watched = context.operations[POLL_CQ].load(SeqCst) == poll_cq as PollCq as *mut c_void;
    if let Some(slot) = is_watched.then(|| objects::insert(cq)).flatten() {
        slot.counted_in.store(GENERATION.load(Relaxed), Relaxed);
        context.tell(Call::Tally, [cq as u64, slot.tally.as_ptr() as u64]);
    }
}

/// Tells the device that a CQ's tally may miss some polls from now on.
///
/// # Safety
/// `cq` must point to a live `ibv_cq`.
pub unsafe fn stop_counting(cq: *mut Cq) {
    if objects::find(cq).is_some_and(|slot| slot.counted_in.swap(0, Relaxed) != 0) {
        // SAFETY: passed on from the caller.
        unsafe { (*(*cq).context).tell(Call::Tally, [cq as u64, 0]) };
    }
}

/// Wraps the operations of an extended CQ.
///
/// # Safety
/// `cq` must be null, or point to a live `ibv_cq` that its provider has finished making.
pub unsafe fn watch_cq(cq: *mut Cq) {
    let wrappers = [start as Start as *mut c_void, next as Next as *mut c_void, end as End as *mut c_void];
    if let Some(slot) = objects::find(cq) {
        for (index, wrapper) in wrappers.into_iter().enumerate().rev() {
            // SAFETY: passed on from the caller.
            slot.wrap(index, unsafe { &(*cq).polling[index] }, wrapper);
        }
    }
}

/// Runs a poll, and counts the completions that `taken` finds in its result.
///
/// # Safety
/// `cq` must point to a live `ibv_cq`, and `slot` must be its own.
unsafe fn count(cq: *mut Cq, slot: &Slot, poll: impl FnOnce() -> c_int, taken: fn(c_int) -> c_int) -> c_int {
    let [polled, bits] = &slot.tally;
    match slot.counted_in.load(Relaxed) {
        0 => return poll(),
        generation if generation == GENERATION.load(Relaxed) => {}
        _ => {
            // SAFETY: passed on from the caller.
            unsafe { stop_counting(cq) };
            return poll();
        }
    }
    let news = tally::IN_USE | if slot.pollers.fetch_add(1, SeqCst) == 0 { 0 } else { tally::OVERLAPPED };
    if bits.load(Relaxed) & news != news {
        bits.fetch_or(news, SeqCst);
    }
    let result = poll();
    if let Ok(taken @ 1..) = u64::try_from(taken(result)) {
        // SAFETY: passed on from the caller.
        SAMPLER.sample(|| unsafe { (*(*cq).context).tell(Call::Polled, [cq as u64, 0]) });
        polled.fetch_add(taken, SeqCst);
    }
    slot.pollers.fetch_sub(1, SeqCst);
    result
}

/// Counts the entry of a `start_poll` that was already running when the CQ was wrapped.
fn join_session(slot: &Slot) {
    if !slot.in_session.load(Relaxed) {
        slot.in_session.store(true, Relaxed);
        slot.tally[0].fetch_add(1, SeqCst);
    }
}

unsafe extern "C" fn poll_cq(cq: *mut Cq, room: c_int, completions: *mut c_void) -> c_int {
    // SAFETY: the caller passes a live CQ, and the arguments go to the function that it meant.
    unsafe {
        let Some(context) = objects::find((*cq).context) else { return -libc::EINVAL };
        let poll = || context.original::<PollCq>(0)(cq, room, completions);
        objects::find(cq).map_or_else(poll, |slot| count(cq, slot, poll, |polled| polled))
    }
}

unsafe extern "C" fn start(cq: *mut Cq, attributes: *mut c_void) -> c_int {
    let Some(slot) = objects::find(cq) else { return libc::EINVAL };
    // SAFETY: as for `poll_cq`.
    let result = unsafe { count(cq, slot, || slot.original::<Start>(0)(cq, attributes), |error| (error == 0).into()) };
    if result == 0 {
        slot.in_session.store(true, Relaxed);
    }
    result
}

unsafe extern "C" fn next(cq: *mut Cq) -> c_int {
    let Some(slot) = objects::find(cq) else { return libc::EINVAL };
    join_session(slot);
    // SAFETY: as for `poll_cq`.
    unsafe { count(cq, slot, || slot.original::<Next>(1)(cq), |error| (error == 0).into()) }
}

unsafe extern "C" fn end(cq: *mut Cq) {
    let Some(slot) = objects::find(cq) else { return };
    join_session(slot);
    slot.in_session.store(false, Relaxed);
    // SAFETY: as for `poll_cq`.
    unsafe { slot.original::<End>(2)(cq) }
}
