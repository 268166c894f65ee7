mod model;
mod rig;

use rig::*;

use super::*;
use crate::mem::OneThread;

const STALE: Result<u64, Miss> = Err(Miss::Stale { qp_number: QP });

/// A QP whose send queue is full, and the ids of its requests 1 to 4.
fn full(kind: Kind) -> (Rig, Vec<u64>) {
    let mut rig = Rig::new(kind);
    assert_eq!(rig.post_list(&[1, 2, 3, 4, 5]), 4);
    let ids = rig.read_wqes().into_iter().map(|(id, _)| id).collect();
    (rig, ids)
}

#[test]
fn a_full_batch_is_published_before_the_next_wqe() {
    let rig = Rig::new(Kind { send_depth: 8, max_batch: 2, ..PLAIN });
    let (mut queue, mut unpublished) = (rig.send.open(), 0);
    let doorbells = [(); 5].map(|()| {
        queue.post(&[0; 64], &mut unpublished);
        rig.send_doorbell()
    });
    assert_eq!((doorbells, queue.id64()), ([0, 0, 2, 2, 4], false));
}

#[test]
fn an_id_completes_once() {
    let (mut rig, ids) = full(PLAIN);
    rig.complete(0, Side::Send, ids[2], 0);
    rig.complete(0, Side::Send, ids[2], 0);
    assert_eq!([rig.poll(), rig.poll(), rig.poll()], [Ok(3), STALE, Err(Miss::Empty)]);
}

#[test]
fn an_entry_written_after_a_reset_is_known_by_its_generation() {
    let (mut rig, old) = full(PLAIN);
    rig.reset();
    assert_eq!(rig.post_list(&[11, 12, 13, 14]), 4);
    rig.complete(0, Side::Send, old[0], 0);
    assert_eq!(rig.poll(), STALE);
}

#[test]
fn a_qp_number_must_match_in_all_its_bits() {
    let (mut rig, ids) = full(PLAIN);
    let mut other = entry(Side::Send, ids[0], 0);
    other[5] += 1;
    rig.write_entry(0, other);
    assert_eq!(rig.poll(), Err(Miss::Stale { qp_number: QP + 0x100 }));
}

#[test]
fn a_withdrawn_queue_gets_nothing_even_if_it_was_reset_and_never_posted_again() {
    for reset in [false, true] {
        let mut rig = Rig::new(PLAIN);
        if reset {
            rig.reset();
        }
        rig.send.withdraw(&rig.cq);
        rig.receive.withdraw(&rig.cq);
        let reader = rig.cq.ledgers().lock();
        assert!(reader.get(QP, true).is_none() && reader.get(QP, false).is_none());
    }
}

#[test]
fn entries_go_back_to_the_quick_path_once_the_old_ones_are_passed() {
    let (mut rig, old) = full(Kind { id64: true, ..PLAIN });
    rig.complete(0, Side::Send, old[0], 0);
    rig.reset();
    rig.post_list(&[11]);
    rig.complete(0, Side::Send, 11, 0);
    assert_eq!(rig.poll(), STALE);
    assert!(rig.cq.lock().take_plain::<true, true>(|completion| completion.wr_id != 11).is_ok());
}

#[test]
fn in_a_session_a_place_is_freed_when_the_application_moves_on() {
    let (mut rig, ids) = full(PLAIN);
    rig.complete(0, Side::Send, ids[0], 0);
    rig.complete(0, Side::Send, ids[1], 10);

    let poller = rig.cq.lock();
    assert!(!poller.release_current());
    assert!(poller.step_plain::<true, false>(|completion| assert_eq!(completion.wr_id, 1)).is_ok());
    assert_eq!(rig.post_list(&[5]), 0);
    assert!(poller.release_current());
    assert_eq!(rig.post_list(&[5, 6]), 1);

    assert!(matches!(poller.step_plain::<true, false>(|_| ()), Err(Halt::NotPlain)));
    assert!(matches!(poller.step(), Ok(Completion { wr_id: 2, .. })));
    assert_eq!(rig.post_list(&[6]), 0);
    poller.end::<true>();
    assert_eq!(rig.post_list(&[6, 7]), 1);
}

#[test]
fn a_poll_inside_an_unlocked_session_frees_its_place_and_leaves_it_open() {
    let (mut rig, ids) = full(Kind { one_thread: Some(OneThread::FOR_A_TEST), ..PLAIN });
    assert_eq!((rig.poll(), rig.cq.in_session()), (Err(Miss::Empty), false));
    rig.complete(0, Side::Send, ids[0], 0);
    assert!(rig.cq.lock().step_plain::<true, false>(|_| ()).is_ok());
    assert_eq!((rig.poll(), rig.cq.in_session(), rig.post_list(&[5, 6])), (Err(Miss::Empty), true, 1));
    rig.cq.lock().end::<true>();
    assert_eq!((rig.cq_doorbell(), rig.cq.in_session()), (1, false));
}

#[test]
fn ending_no_session_leaves_the_lock_to_its_holder() {
    let rig = Rig::new(PLAIN);
    rig.cq.lock().end::<true>();
    assert!(rig.cq.ledgers().is_locked());
}

#[test]
fn any_64_bit_id_is_plain() {
    let (mut rig, _) = full(Kind { id64: true, ..PLAIN });
    // The first life's generation, whose bits must not matter, is 4.
    for wr_id in [0, !4, u64::MAX] {
        rig.complete(0, Side::Send, wr_id, 0);
        assert!(rig.cq.lock().take_plain::<true, true>(|completion| completion.wr_id != wr_id).is_ok());
    }
}

#[test]
fn a_batch_takes_turns_between_sub_cqs_and_stops_when_asked() {
    for sub_cqs in [1, 2] {
        let (mut rig, ids) = full(Kind { sub_cqs, ..PLAIN });
        for (index, id) in ids.into_iter().enumerate() {
            rig.complete(index / 2 % usize::from(sub_cqs), Side::Send, id, 0);
        }
        let mut taken = Vec::new();
        let three = |completion: &Completion| {
            taken.push(completion.wr_id);
            taken.len() < 3
        };
        let poller = rig.cq.lock();
        let outcome = if sub_cqs == 1 {
            poller.take_plain::<true, false>(three)
        } else {
            poller.take_plain::<false, false>(three)
        };
        assert!(outcome.is_ok());
        assert_eq!(taken, if sub_cqs == 1 { [1, 2, 3] } else { [1, 3, 2] });
    }
}

#[test]
fn a_session_takes_turns_between_sub_cqs() {
    let (mut rig, ids) = full(Kind { sub_cqs: 2, ..PLAIN });
    (0..3).for_each(|index| rig.complete(index / 2, Side::Send, ids[index], 0));
    let poller = rig.cq.lock();
    for expected in [1, 3, 2] {
        poller.release_current();
        assert!(poller.step_plain::<false, false>(|completion| assert_eq!(completion.wr_id, expected)).is_ok());
    }
}

#[test]
fn a_reset_with_nothing_waiting_leaves_no_doubt() {
    let mut rig = Rig::new(Kind { id64: true, ..PLAIN });
    rig.reset();
    rig.post_list(&[11]);
    rig.complete(0, Side::Send, 11, 0);
    assert!(rig.cq.lock().take_plain::<true, true>(|completion| completion.wr_id != 11).is_ok());
}

#[test]
fn the_cq_doorbell_counts_all_sub_cqs_and_events() {
    let (mut rig, ids) = full(Kind { sub_cqs: 2, ..PLAIN });
    for (sub_cq, id) in [0, 1, 1].into_iter().zip(ids) {
        rig.complete(sub_cq, Side::Send, id, 0);
        assert!(rig.poll().is_ok());
    }
    rig.cq.lock().acknowledge::<false>();
    assert_eq!(rig.cq_doorbell(), 3);
    rig.cq.count_event();
    assert!(rig.cq.arm());
    assert_eq!(rig.cq_doorbell(), 0xa000_0003);
}

#[test]
fn only_the_first_error_of_a_session_counts() {
    let rig = Rig::new(PLAIN);
    let mut queue = rig.session();
    assert_eq!([queue.fail(libc::ENOMEM), queue.fail(libc::EINVAL)], [true, false]);
    assert_eq!(queue.discard(), libc::ENOMEM);
    assert!(!rig.session().has_failed());
}

#[test]
fn sessions_take_the_quick_paths_where_they_fit() {
    // The batch limit, the requests in the session, and whether `commit_one` and `commit_run` take them.
    for (max_batch, count, one, run) in [
        (2, 0, false, false),
        (2, 1, true, false),
        (2, 2, false, true),
        (2, 3, false, false),
        (9, 4, false, true),
        // More than half the queue has borrowed memory, which only the general path gives back.
        (9, 5, false, false),
    ] {
        let rig = Rig::new(Kind { max_batch, send_depth: 8, ..PLAIN });
        let mut queue = rig.session();
        (0..count).for_each(|_| assert!(queue.stage().unwrap().is_some()));
        assert_eq!((queue.commit_one::<false, 1, true>(), queue.commit_run::<false, 1>()), (one, run));
    }
}

#[test]
fn a_run_may_end_a_lap_but_not_cross_it() {
    for (before, quick) in [(2, true), (3, false)] {
        let (mut rig, ids) = full(PLAIN);
        for id in ids {
            rig.complete(0, Side::Send, id, 0);
            assert!(rig.poll().is_ok());
        }
        assert_eq!(rig.post_list(&[0; 3][..before]), before);
        let (id, _) = rig.read_wqes()[0];
        rig.complete(0, Side::Send, id, 0);
        assert!(rig.poll().is_ok());
        let mut queue = rig.session();
        (0..2).for_each(|_| assert!(queue.stage().unwrap().is_some()));
        assert_eq!(queue.commit_run::<false, 1>(), quick);
    }
}

/// With a CQ no deeper than the queue, the next request's completion lands on the entry.
#[test]
fn a_place_is_not_freed_while_its_entry_is_being_read() {
    let (mut rig, ids) = full(PLAIN);
    rig.complete(0, Side::Send, ids[0], 0);
    rig.complete(0, Side::Send, ids[1], 10);
    let poller = rig.cq.lock();
    assert!(poller.take_plain::<true, false>(|_| rig.post_list(&[5]) != 0).is_ok());
    assert_eq!(rig.post_list(&[5]), 1);
    assert_eq!(poller.take(|_| assert_eq!(rig.post_list(&[6]), 0)), Ok(()));
    assert_eq!(rig.post_list(&[6]), 1);
}

#[test]
fn a_look_ahead_stops_at_the_first_old_entry_and_at_the_end_of_the_lap() {
    let mut rig = Rig::new(Kind { send_depth: 64, id64: true, ..PLAIN });
    for count in (1..20).chain([64, 63, 64]) {
        assert_eq!(rig.post_list(&vec![0; 64]), if count == 1 { 64 } else { 0 });
        (0..count).for_each(|wr_id| rig.complete(0, Side::Send, wr_id, 0));
        let polled: Vec<_> = std::iter::from_fn(|| rig.poll().ok()).collect();
        assert_eq!((polled, rig.poll()), ((0..count).collect(), Err(Miss::Empty)));
        assert_eq!(rig.post_list(&vec![0; 64]) as u64, count);
    }
}
