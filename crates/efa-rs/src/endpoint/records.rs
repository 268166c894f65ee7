// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The records that show `efa-doctor inspect` an endpoint on the direct way. They cost a completion one addition.

use std::ptr;
use std::sync::Arc;

use efa_abi::records::{Cq, Qp, WorkQueue};
use efa_abi::registry::{Registry, next_serial};
use efa_core::mem::Shared;
use efa_core::queue::{CompletionQueue, QueuePair};

use super::objects::Objects;
use crate::context::Context;
use crate::listing::Listing;

/// Sets these serial numbers apart from those of the provider, which has a count of its own.
const OURS: u32 = 1 << 31;

/// The queues of the direct way, which hold all that the records point to.
pub struct Queues {
    pub pair: QueuePair<Shared<CompletionQueue>>,
    /// For the sends and for the receives, the depth plus the number that have completed. Only a reader looks at these.
    pub granted: [u64; 2],
}

/// The records of a QP and its CQ, which are listed while this lives.
pub struct Records {
    listed: Arc<(Qp, Cq)>,
    context: Arc<Context>,
}

fn registry(context: &Context) -> &Registry {
    // SAFETY: the context is open, and so its device is live. Only the address of the name is taken.
    let name = unsafe { &raw const (*(*context.raw()).device).name };
    &context.listing.get_or_init(|| Listing::new(name.addr())).0
}

impl Records {
    /// Lists queues of these `depths`. They and the objects should stay where they are until the result is dropped, or a
    /// reader finds nonsense.
    pub fn new(objects: &Objects, queues: &Queues, depths: [u32; 2]) -> Self {
        let (qp, cq) = (objects.qp.raw(), objects.cq.raw());
        // SAFETY: both are live, and these members never change.
        let (qp_type, state, handle, depth) =
            unsafe { ((*qp).qp_type as u16, (&raw const (*qp).state).addr() as u64, (*cq).handle, (*cq).cqe as u32) };
        let queue = |side: usize, [posted, _]: [usize; 2]| WorkQueue {
            posted: posted as u64,
            granted: ptr::from_ref(&queues.granted[side]).expose_provenance() as u64,
            depth: depths[side],
            cq: handle,
        };
        let (send, receive) =
            (queue(0, queues.pair.send().count_addresses()), queue(1, queues.pair.receive().count_addresses()));
        let listed = Arc::new((
            Qp {
                number: objects.qp_number().into(),
                qp_type,
                state,
                send,
                receive,
                serial: OURS | next_serial(),
                ..Qp::default()
            },
            Cq {
                handle,
                depth,
                sub_cqs: queues.pair.cqs()[0].rings().states_address() as u64,
                sub_cq_count: 1,
                serial: OURS | next_serial(),
                ..Cq::default()
            },
        ));
        let registry = registry(objects.context());
        // SAFETY: the records are new, never move, and are removed by `drop` before they are freed.
        unsafe {
            registry.insert(&registry.record.cqs, &listed.1.link);
            registry.insert(&registry.record.qps, &listed.0.link);
        }
        Self { listed, context: objects.qp.context.clone() }
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        let registry = registry(&self.context);
        // SAFETY: `new` put the records on these lists.
        unsafe {
            registry.remove(&registry.record.qps, &self.listed.0.link);
            registry.remove(&registry.record.cqs, &self.listed.1.link);
        }
    }
}
