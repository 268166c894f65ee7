// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Attempts to get two guards of one lock, to follow a pointer that a request did not vouch for, and to move a ring's
//! cursor with an old entry.

use super::cq::Cq;
use super::qp::Qp;
use crate::hw::{CompletionRing, Cursor, DeviceFile, Polling};
use crate::ibverbs::{InlineData, SendWr, Uverbs};
use crate::queue::{Credit, Poller};

fn take_an_elided_lock(qp: &Qp, cq: &Cq) {
    qp.send.state().lock(); // error E0133
    qp.receive.state().lock_unelided(); // error E0133
    qp.send.state().resume(); // error E0133
    cq.queue.state().lock(); // error E0133
    cq.queue.state().resume(); // error E0133
    qp.send.state().try_lock();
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

fn rewind_a_ring(ring: &CompletionRing, cursor: &mut Cursor, polling: Polling) {
    let old = ring.front(cursor, polling);
    ring.front(cursor, polling).map(|newer| newer.consume()); // error E0499
    old.map(|old| old.consume());
}

fn read_a_lent_ring_outside_a_poll(ring: &CompletionRing, from_entry: Polling) {
    ring.is_empty(); // error E0061
    ring.is_empty(Polling::now()); // error E0133
    let _: Polling<'static> = from_entry; // error
    ring.is_empty(from_entry);
}

fn poll_without_the_lock(cq: &Cq) {
    Cursor::default(); // error E0599
    cq.queue.rings().first().map(|ring| ring.cursor()); // error E0596
}

fn keep_an_entry_after_its_credit(poller: &mut Poller) {
    let mut kept = None;
    poller.take_slow(Credit::AtOnce, |completion| kept = Some(completion.entry)); // error E0521
    poller.take_slow(Credit::AtOnce, |completion| assert!(completion.entry.copy().status() == 0));
    let _: Option<crate::hw::Entry> = kept;
}

fn map_after_the_device_is_closed(kernel: &Uverbs) {
    let _: DeviceFile<'static> = kernel.file(); // error
    kernel.file();
}
