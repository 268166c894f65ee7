// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The data path over a fake device.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the tests play the application, and keep its promises")]

#[cfg(loom)]
mod interleavings;
mod model;
mod rig;

use rig::*;

use super::*;
use crate::mem::Shared;

const EMPTY: Polled = Err(Nothing::Empty);
const STALE: Polled = Err(Nothing::Stale { qp_number: QP });
const SINGLE_THREADED: Kind = Kind { elided: true, ..SMALL };

/// A QP whose send queue is full, and the ids of its requests 1 to 4.
fn full(kind: Kind) -> (Rig, Vec<u64>) {
    fill(Rig::new(kind))
}

fn fill(mut rig: Rig) -> (Rig, Vec<u64>) {
    assert_eq!(rig.post_list(&[1, 2, 3, 4, 5]), 4);
    let ids = rig.read_wqes().into_iter().map(|(id, _)| id).collect();
    (rig, ids)
}

/// Posts, completes and polls one send, after which the poller has met the send queue's ledger.
fn warm_up(rig: &mut Rig) {
    assert_eq!(rig.post_list(&[99]), 1);
    let (id, _) = rig.read_wqes()[0];
    rig.complete(0, Side::Send, id, 0);
    assert_eq!(rig.poll(), Ok(99));
}

/// As [`full`], with a poller that has met the queue.
fn warm_and_full(kind: Kind) -> (Rig, Vec<u64>) {
    let mut rig = Rig::new(kind);
    warm_up(&mut rig);
    fill(rig)
}

fn poll_fast(rig: &Rig) -> Result<u64, Halt> {
    rig.take_fast(&mut rig.poller(), Credit::AtOnce)
}

#[test]
fn a_full_batch_is_published_before_the_next_wqe() {
    let rig = Rig::new(Kind { send_depth: 8, max_batch: 2, ..SMALL });
    let mut queue = rig.sender();
    let mut batch = rig.qp().send().batch(&mut queue);
    let doorbells = [(); 5].map(|()| {
        batch.publish_if_full();
        assert!(batch.has_credit());
        batch.post::<false, 1>(0, |_| 0);
        rig.send_doorbell()
    });
    assert_eq!(doorbells, [0, 0, 2, 2, 4]);
}

#[test]
fn an_id_completes_once() {
    let (mut rig, ids) = full(SMALL);
    rig.complete(0, Side::Send, ids[2], 0);
    rig.complete(0, Side::Send, ids[2], 0);
    assert_eq!([rig.poll(), rig.poll(), rig.poll()], [Ok(3), STALE, EMPTY]);
}

#[test]
fn an_entry_written_after_a_reset_is_known_by_its_generation() {
    let (mut rig, old) = full(SMALL);
    rig.reset();
    assert_eq!(rig.post_list(&[11, 12, 13, 14]), 4);
    rig.complete(0, Side::Send, old[0], 0);
    assert_eq!(rig.poll(), STALE);
}

#[test]
fn a_late_64_bit_entry_is_delivered_and_costs_no_completion() {
    let (mut rig, old) = full(Kind { id64: true, ..SMALL });
    rig.reset();
    assert_eq!(rig.post_list(&[11, 12]), 2);
    [old[0], 11, 12].into_iter().for_each(|id| rig.complete(0, Side::Send, id, 0));
    assert_eq!([rig.poll(), rig.poll(), rig.poll()], [Ok(1), Ok(11), Ok(12)]);
    assert_eq!(rig.post_list(&[0; 5]), 4);
}

#[test]
fn a_qp_number_must_match_in_all_its_bits() {
    let (mut rig, ids) = warm_and_full(SMALL);
    let mut other = entry(Side::Send, ids[0], 0);
    other[5] += 1;
    rig.write_entry(0, other);
    assert_eq!(rig.poll(), Err(Nothing::Stale { qp_number: QP + 0x100 }));
}

#[test]
fn a_destroyed_queue_gets_nothing_even_if_it_was_reset_and_never_posted_again() {
    for (reset, kind) in [(false, SMALL), (true, SMALL), (false, SINGLE_THREADED), (true, SINGLE_THREADED)] {
        let mut rig = Rig::new(Kind { id64: true, ..kind });
        warm_up(&mut rig);
        if reset {
            rig.reset();
        }
        rig.qp = None;
        rig.complete(0, Side::Send, 1, 0);
        rig.write_entry(0, unsolicited_entry());
        assert_eq!([rig.poll(), rig.poll()], [STALE; 2]);
    }
}

#[test]
fn destroying_a_qp_whose_number_is_taken_spares_its_successor() {
    let mut rig = Rig::new(Kind { id64: true, ..SMALL });
    warm_up(&mut rig);
    let old = rig.replace_qp();
    warm_up(&mut rig);
    drop(old);
    warm_up(&mut rig);
    assert_eq!(rig.post_list(&[0; 5]), 4);
}

#[test]
fn a_ledger_is_freed_at_once_unless_a_poller_may_be_using_it() {
    for kind in [SMALL, SINGLE_THREADED] {
        for (met, entry_waits, in_session) in (0..8).map(|bits| (bits & 1 != 0, bits & 2 != 0, bits & 4 != 0)) {
            let mut rig = Rig::new(kind);
            if met {
                warm_up(&mut rig);
            }
            if in_session {
                assert_eq!(rig.step(), EMPTY);
            }
            if entry_waits {
                rig.write_entry(0, unsolicited_entry());
            }
            let ledger = rig.send_ledger();
            rig.qp = None;
            assert_eq!(Shared::is_unique(&ledger), !(met && (in_session || (entry_waits && kind.elided))));
            while rig.step() != EMPTY {}
            rig.end_session();
            rig.replace_qp();
            assert!(Shared::is_unique(&ledger));
        }
    }
}

#[test]
fn a_session_that_never_ends_keeps_only_the_last_ledger() {
    let mut rig = Rig::new(Kind { id64: true, ..SMALL });
    let mut ledgers = Vec::new();
    for wr_id in 0..10 {
        rig.post_list(&[wr_id]);
        rig.complete(0, Side::Send, wr_id, 0);
        assert_eq!(rig.step(), Ok(wr_id));
        ledgers.push(rig.send_ledger());
        rig.qp = None;
        rig.replace_qp();
        assert_eq!(ledgers.iter().filter(|ledger| !Shared::is_unique(ledger)).count(), 1);
    }
    rig.end_session();
}

#[test]
fn a_reset_takes_a_second_ledger_only_while_the_poller_may_have_the_first() {
    let (mut rig, _) = warm_and_full(Kind { id64: true, ..SMALL });
    let first = rig.qp().send().count_addresses();
    let mut is_first_after_reset = |polls: bool| {
        if polls {
            rig.post_list(&[7]);
            rig.complete(0, Side::Send, 7, 0);
            assert_eq!(rig.step(), Ok(7));
        }
        rig.reset();
        assert!(!rig.post_session(&[0; 5], true));
        rig.qp().send().count_addresses() == first
    };
    assert_eq!([false, true, false, true, true].map(&mut is_first_after_reset), [true, false, false, true, false]);
    // The credit that the session owes goes to the old ledger.
    rig.end_session();
    assert_eq!(rig.post_list(&[0; 5]), 4);
}

#[test]
fn a_refused_reset_changes_nothing() {
    let (mut rig, ids) = full(SMALL);
    assert_eq!(rig.qp().reset(|| Err(crate::Error::OutOfMemory)), Err(crate::Error::OutOfMemory));
    rig.complete(0, Side::Send, ids[1], 0);
    assert_eq!((rig.poll(), rig.post_list(&[5, 6])), (Ok(2), 1));
}

#[test]
fn drafts_from_before_a_reset_get_ids_of_their_own() {
    let mut rig = Rig::new(Kind { send_depth: 256, max_batch: 256, ..SMALL });
    for wr_id in 0..200 {
        rig.qp().send().stage_slow::<1>(&mut rig.sender()).unwrap().begin(
            crate::wire::wqe::Operation::Send,
            wr_id,
            None,
        );
    }
    rig.reset();
    rig.qp().send().commit_session::<false, 1>(&mut rig.sender(), true);
    assert_eq!(rig.post_list(&[0; 100]), 56);
    let ids: std::collections::HashSet<_> = rig.read_wqes().into_iter().map(|(id, _)| id).collect();
    assert_eq!(ids.len(), 256);
}

#[test]
fn a_deep_queue_under_a_light_load_uses_few_ids() {
    let mut rig = Rig::new(Kind { send_depth: 256, ..SMALL });
    for wr_id in 0..600 {
        rig.post_list(&[wr_id]);
        let (id, _) = rig.read_wqes()[0];
        rig.complete(0, Side::Send, id, 0);
        assert_eq!((id % 256 < 64, rig.poll()), (true, Ok(wr_id)));
    }
}

#[test]
fn orphans_are_dropped_only_on_request_and_from_an_unused_sub_cq() {
    for (drops_orphans, expected) in [(true, EMPTY), (false, STALE)] {
        let (mut rig, ids) = full(Kind { drops_orphans, ..SMALL });
        ids.into_iter().for_each(|id| rig.complete(0, Side::Send, id, 1));
        let other = rig.another_qp(QP + 1);
        rig.qp = None;
        assert_eq!(rig.poll(), STALE);
        drop(other);
        assert_eq!(rig.poll(), expected);
    }
}

#[test]
fn ending_no_session_leaves_the_lock_to_its_holder() {
    let rig = Rig::new(SMALL);
    let _held = rig.poller();
    rig.end_session();
    assert!(unsafe { Poller::resume(&rig.cq).is_none() && Poller::try_lock(&rig.cq).is_none() });
}

#[test]
fn entries_go_back_to_the_fast_form_once_the_old_ones_are_passed() {
    let (mut rig, old) = full(Kind { id64: true, ..SMALL });
    rig.complete(0, Side::Send, old[0], 0);
    rig.reset();
    rig.post_list(&[11, 12]);
    [11, 12].into_iter().for_each(|id| rig.complete(0, Side::Send, id, 0));
    assert_eq!((rig.poll(), poll_fast(&rig), rig.poll(), poll_fast(&rig)), (STALE, Err(Halt::Unusual), Ok(11), Ok(12)));
}

#[test]
fn an_old_entry_in_one_sub_cq_casts_no_doubt_on_another() {
    let (mut rig, old) = full(Kind { id64: true, sub_cqs: 2, ..SMALL });
    [0, 1].into_iter().for_each(|index| rig.complete(1, Side::Send, old[index], 0));
    rig.reset();
    rig.post_list(&[11, 12]);
    [11, 12].into_iter().for_each(|id| rig.complete(0, Side::Send, id, 0));
    assert_eq!([(); 4].map(|()| rig.poll()), [Ok(11), STALE, Ok(12), STALE]);
}

#[test]
fn in_a_session_credit_is_granted_when_the_application_moves_on() {
    let (mut rig, ids) = warm_and_full(SMALL);
    rig.complete(0, Side::Send, ids[0], 0);
    rig.complete(0, Side::Send, ids[1], 10);
    assert_eq!((rig.step(), rig.post_list(&[5])), (Ok(1), 0));
    assert_eq!((rig.step(), rig.post_list(&[5, 6])), (Ok(2), 1));
    assert!(unsafe { rig.cq.is_empty::<true>() && !rig.cq.is_idle::<true>() });
    rig.end_session();
    assert!(unsafe { rig.cq.is_idle::<true>() });
    assert_eq!(rig.post_list(&[6, 7]), 1);
}

#[test]
fn a_poll_inside_an_unlocked_session_grants_its_credit_and_leaves_it_open() {
    let (mut rig, ids) = full(SINGLE_THREADED);
    rig.complete(0, Side::Send, ids[0], 0);
    assert_eq!((rig.step(), rig.poll(), rig.poll(), rig.post_list(&[5, 6])), (Ok(1), EMPTY, EMPTY, 1));
    rig.end_session();
    assert_eq!((rig.cq_doorbell(), rig.post_list(&[6])), (1, 0));
}

#[test]
fn an_unlocked_session_may_start_inside_another() {
    let (mut rig, ids) = full(SINGLE_THREADED);
    rig.complete(0, Side::Send, ids[0], 0);
    assert_eq!(rig.step(), Ok(1));
    drop(rig.poller());
    rig.end_session();
    assert_eq!(rig.post_list(&[5, 6]), 1);
}

#[test]
fn any_64_bit_id_takes_the_fast_form() {
    let (mut rig, _) = warm_and_full(Kind { id64: true, ..SMALL });
    // The first incarnation's generation bits, which must not matter, are 4.
    for wr_id in [0, !4, u64::MAX] {
        rig.complete(0, Side::Send, wr_id, 0);
        assert_eq!(poll_fast(&rig), Ok(wr_id));
    }
}

#[test]
fn an_unsolicited_entry_takes_the_fast_form_and_earns_no_credit() {
    let mut rig = Rig::new(SMALL);
    assert_eq!([1, 2, 3, 4].map(|wr_id| rig.post_receive(wr_id, 1)), [true, true, true, false]);
    for id in [0, 4, 0xff] {
        let mut entry = unsolicited_entry();
        entry[..2].fill(id);
        rig.write_entry(0, entry);
    }
    assert_eq!((rig.poll(), poll_fast(&rig), poll_fast(&rig)), (Ok(0), Ok(0), Ok(0)));
    assert!(!rig.post_receive(4, 1));
}

#[test]
fn the_sub_cqs_take_turns() {
    for (sub_cqs, expected) in [(1, [1, 2, 3]), (2, [3, 1, 4])] {
        let (mut rig, ids) = warm_and_full(Kind { sub_cqs, ..SMALL });
        for (index, id) in ids.into_iter().enumerate() {
            rig.complete(index / 2 % usize::from(sub_cqs), Side::Send, id, 0);
        }
        assert_eq!([(); 3].map(|()| poll_fast(&rig)), expected.map(Ok));
    }
}

#[test]
fn a_reset_with_nothing_waiting_leaves_no_doubt() {
    let mut rig = Rig::new(Kind { id64: true, ..SMALL });
    rig.reset();
    rig.post_list(&[11, 12]);
    [11, 12].into_iter().for_each(|id| rig.complete(0, Side::Send, id, 0));
    assert_eq!((rig.poll(), poll_fast(&rig)), (Ok(11), Ok(12)));
}

#[test]
fn the_cq_doorbell_counts_all_sub_cqs_and_events() {
    let (mut rig, ids) = full(Kind { sub_cqs: 2, ..SMALL });
    for (sub_cq, id) in [0, 1, 1].into_iter().zip(ids) {
        rig.complete(sub_cq, Side::Send, id, 0);
        assert!(rig.poll().is_ok());
    }
    rig.poller().acknowledge::<false>();
    assert_eq!(rig.cq_doorbell(), 3);
    rig.cq.count_event();
    assert!(rig.cq.arm());
    assert_eq!(rig.cq_doorbell(), 0xa000_0003);
}

#[test]
fn only_the_first_error_of_a_session_counts() {
    let rig = Rig::new(SMALL);
    let mut queue = rig.sender();
    assert_eq!([queue.fail_session(12), queue.fail_session(22)], [true, false]);
    assert!(rig.qp().send().stage_slow::<1>(&mut queue).is_none() && queue.draft::<1>().is_none());
    assert_eq!([queue.discard_session(), queue.discard_session()], [12, 0]);
}

#[test]
fn a_session_may_fill_the_ring_from_any_place_in_a_lap() {
    for (before, max_batch) in [(0, 100), (2, 100), (3, 100), (1, 2), (3, 3)] {
        let mut rig = Rig::new(Kind { max_batch, ..SMALL });
        (0..before).for_each(|_| warm_up(&mut rig));
        assert!(rig.post_session(&[1, 2, 3, 4], true));
        assert_eq!(rig.read_wqes().into_iter().map(|(_, mark)| mark).collect::<Vec<_>>(), [1, 2, 3, 4]);
    }
}

/// With a CQ no deeper than the queue, the next request's completion lands on the entry.
#[test]
fn credit_is_not_granted_while_its_entry_is_being_read() {
    let (mut rig, ids) = warm_and_full(SMALL);
    rig.complete(0, Side::Send, ids[0], 0);
    rig.complete(0, Side::Send, ids[1], 10);
    let mut poller = rig.poller();
    assert_eq!(poller.take_fast::<true, false>(Credit::AtOnce, |_| assert_eq!(rig.post_list(&[5]), 0)), Ok(()));
    assert_eq!(rig.post_list(&[5]), 1);
    assert_eq!(poller.take_slow(Credit::AtOnce, |_| assert_eq!(rig.post_list(&[6]), 0)), Ok(()));
    assert_eq!(rig.post_list(&[6]), 1);
}

#[test]
fn a_poll_stops_at_the_first_old_entry_in_any_lap() {
    let mut rig = Rig::new(Kind { send_depth: 64, id64: true, ..SMALL });
    for count in (1..20).chain([64, 63, 64]) {
        assert_eq!(rig.post_list(&vec![0; 64]), if count == 1 { 64 } else { 0 });
        (0..count).for_each(|wr_id| rig.complete(0, Side::Send, wr_id, 0));
        let polled: Vec<_> = std::iter::from_fn(|| rig.poll().ok()).collect();
        assert_eq!((polled, rig.poll()), ((0..count).collect(), EMPTY));
        assert_eq!(rig.post_list(&vec![0; 64]) as u64, count);
    }
}
