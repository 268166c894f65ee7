// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Following the objects that a program's commands make and destroy.

use std::sync::Once;

use efa_sim_kernel::protocol::{Outcome, news};

use crate::verbs::{Cq, Qp};
use crate::{arming, objects, polling, posting, unmapping};

extern "C" fn forked() {
    polling::forked();
    unmapping::forked();
}

/// Acts on the news that came with the outcome of an ioctl.
///
/// # Safety
/// `outcome` must be the kernel's, which has checked the addresses in it.
pub unsafe fn follow(outcome: &Outcome) {
    static WATCH_FORKS: Once = Once::new();
    let [first, second, third] = outcome.details;
    if outcome.news != 0 {
        // SAFETY: the handler only stores to atomics.
        WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
    }
    match outcome.news {
        news::CQ_CREATED => {
            let (cq, is_first, has_channel) = (first as *mut Cq, second != 0, third != 0);
            // SAFETY: the kernel has found the context of this device there.
            let context = unsafe { &*(*cq).context };
            if let Some(slot) = is_first.then(|| objects::insert(context)).flatten() {
                polling::watch_context(context, slot);
                posting::watch_context(context, slot);
            }
            polling::start_counting(context, cq);
            if has_channel {
                arming::watch(context);
            }
        }
        // SAFETY: the kernel has found a QP of this device there, which keeps its CQs alive.
        news::QP_STARTED => unsafe {
            let qp = first as *mut Qp;
            posting::watch_qp(qp);
            (*qp).cqs.into_iter().for_each(|cq| polling::watch_cq(cq));
        },
        news::OBJECT_GONE => objects::remove(first as *const u8),
        news::REGISTERED => unmapping::registered(first as usize..second as usize, third),
        _ => {}
    }
}
