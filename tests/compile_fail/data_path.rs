// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Attempts to get two guards of one lock, to poll outside a poll, and to follow a pointer that a request did not vouch
//! for. `efa-core` has more as doctests.

use efa_core::queue::Poller;

use super::cq::Cq;
use super::qp::Qp;
use crate::ibverbs::{InlineData, SendWr, Uverbs};
use crate::os::DeviceFile;

fn take_an_elided_lock(qp: &Qp) {
    qp.queues.send().state().lock(); // error E0599
    qp.queues.receive().state().lock_unless_elided(); // error E0133
    qp.queues.send().state().resume(); // error E0133
    qp.queues.send().state().is_elided();
}

fn read_a_ring_outside_a_poll(cq: &Cq) {
    Poller::start(&cq.queue); // error E0133
    Poller::try_lock(&cq.queue); // error E0133
    Poller::resume(&cq.queue); // error E0133
    cq.queue.is_empty::<false>(); // error E0133
    cq.queue.rings().all::<false>(); // error E0624
    cq.queue.rings().is_one_ring();
}

fn copy_from_a_buffer_that_is_not_inline(wr: SendWr) {
    wr.buffers().gather::<false>(32, |_, _| ()); // error E0599
    let _ = InlineData(wr.buffers()); // error E0423
    wr.as_message().and_then(|message| message.inline_data());
}

fn follow_the_address_handle_of_any_opcode(wr: SendWr) {
    wr.address_number(); // error E0599
    wr.as_message().and_then(|message| message.address_number());
}

fn map_after_the_device_is_closed(kernel: &Uverbs) {
    let _: DeviceFile<'static> = kernel.file(); // error
    kernel.file();
}
