// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Letting the device see a send buffer as it was posted. Left alone, it would look some microseconds
//! later, by when a program that reuses the buffer too early has done so.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Release};

use efa_sim_kernel::protocol::Call;

use crate::objects::{self, Slot};
use crate::sampling::Sampler;
use crate::verbs::{Context, POST_SEND, Qp};

type PostSend = unsafe extern "C" fn(*mut Qp, *mut c_void, *mut c_void) -> c_int;
type Complete = unsafe extern "C" fn(*mut Qp) -> c_int;

/// The place of `post_send` among a context's originals.
const POST_SEND_ORIGINAL: usize = 1;

static SAMPLER: Sampler = Sampler::new();
/// Changes whenever a post has had its answer, which tells the device that the program runs again.
static ANSWERS: AtomicU64 = AtomicU64::new(0);

/// Wraps a context's `ibv_post_send`.
pub fn watch_context(context: &Context, slot: &Slot) {
    SAMPLER.prepare();
    slot.wrap(POST_SEND_ORIGINAL, &context.operations[POST_SEND], post_send as PostSend as *mut c_void);
}

/// Wraps a QP's `ibv_wr_complete`.
///
/// # Safety
/// `qp` must point to a live `ibv_qp`.
pub unsafe fn watch_qp(qp: *mut Qp) {
    if let Some(slot) = objects::find(qp).or_else(|| objects::insert(qp)) {
        // SAFETY: passed on from the caller.
        slot.wrap(0, unsafe { &(*qp).wr_complete }, complete as Complete as *mut c_void);
    }
}

/// # Safety
/// `qp` must point to a live `ibv_qp`.
unsafe fn posted(qp: *mut Qp, result: c_int) -> c_int {
    if result == 0 {
        SAMPLER.sample(|| {
            // SAFETY: passed on from the caller.
            unsafe { (*(*qp).context).tell(Call::Posted, [(*qp).number.into(), ANSWERS.as_ptr() as u64]) };
            ANSWERS.fetch_add(1, Release);
        });
    }
    result
}

unsafe extern "C" fn post_send(qp: *mut Qp, requests: *mut c_void, bad: *mut c_void) -> c_int {
    // SAFETY: the caller passes a live QP, and the arguments go to the function that it meant.
    unsafe {
        let Some(slot) = objects::find((*qp).context) else { return libc::EINVAL };
        posted(qp, slot.original::<PostSend>(POST_SEND_ORIGINAL)(qp, requests, bad))
    }
}

unsafe extern "C" fn complete(qp: *mut Qp) -> c_int {
    // SAFETY: as for `post_send`.
    objects::find(qp).map_or(libc::EINVAL, |slot| unsafe { posted(qp, slot.original::<Complete>(0)(qp)) })
}
