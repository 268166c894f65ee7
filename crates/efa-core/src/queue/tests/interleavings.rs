// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The real lock, directory, ledger and id ring under the loom model checker.
//!
//! loom tries every interleaving, and every old value that the memory model lets a load return. No emulator on x86-64
//! reorders memory as Arm does, so this is the only check of these orderings that runs without an Arm machine.
//! A [`Cell`] stands for ordinary memory: loom fails a model in which two threads race to use one.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::cell::Cell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use super::rig::{Kind, QP, Rig, SMALL};
use crate::mem::sync::WEAKEN;
use crate::mem::{Elidable, Lock, Shared};
use crate::queue::directory::{Directory, Listing, Reader};
use crate::queue::ledger::{Claim, Ledger};
use crate::queue::poster::Poster;
use crate::queue::{Credit, Poller, Side};
use crate::wire::cqe::{Head, Signature};

const TINY: Kind = Kind { send_depth: 2, receive_depth: 1, id64: true, ..SMALL };

fn ledger(id64: bool) -> Shared<Ledger> {
    let ledger = Ledger::try_new(1, id64, 0, 0).unwrap();
    ledger.restart(std::iter::empty());
    ledger
}

fn signature(id: u16) -> Signature {
    Signature::of_success(QP, true, id)
}

fn claim<const ID64: bool>(ledger: &Ledger, id: u64) -> Option<Claim> {
    ledger.claim_fast::<ID64>((Head(signature(id as u16).0), signature(0)), Side::Send, || id)
}

/// One lane, which has been listed with `ledgers[0]`.
struct OneLane {
    reader: Reader,
    listing: Listing,
    ledgers: [Shared<Ledger>; 2],
    /// It stands for the memory of an earlier ledger.
    memory: Cell<u64>,
}

impl OneLane {
    fn new() -> Self {
        let directory = Directory::try_new(0).unwrap();
        let (reader, listing) = (Reader::new(&directory), Listing::try_new(&directory, QP).unwrap());
        let this = Self { reader, listing, ledgers: [ledger(true), ledger(true)], memory: Cell::new(0) };
        this.list(0);
        this
    }

    fn list(&self, index: u16) {
        unsafe { self.listing.lane(Side::Send).list(&self.reader, &self.ledgers[usize::from(index)], signature(index)) }
    }

    fn meet(&self) -> bool {
        unsafe { self.reader.meet(QP, Side::Send, |_| true) }.is_some()
    }
}

/// A rig whose poller has met the send queue, and has one more of its entries to take.
fn rig_with_an_entry(kind: Kind) -> Rig {
    let mut rig = Rig::new(kind);
    rig.post_list(&[1, 2]);
    [1, 2].into_iter().for_each(|wr_id| rig.complete(0, Side::Send, wr_id, 0));
    assert_eq!(rig.poll(), Ok(1));
    rig
}

/// Runs `other` in a second thread while `this` runs in the first.
fn race<T: 'static>(shared: T, other: fn(&T), this: impl FnOnce(&T)) -> Arc<T> {
    let shared = Arc::new(shared);
    let thread = thread::spawn({
        let shared = shared.clone();
        move || other(&shared)
    });
    this(&shared);
    thread.join().unwrap();
    shared
}

fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(found) => return found,
            None => thread::yield_now(),
        }
    }
}

mod models {
    use super::*;

    #[test]
    fn the_lock_excludes() {
        loom::model(|| {
            let count = race(Lock::<u32>::new(0), |count| *count.lock() += 1, |count| *count.lock() += 1);
            assert_eq!(*count.lock(), 2);
        });
    }

    #[test]
    fn trying_the_lock_excludes() {
        loom::model(|| {
            let mut added = 1;
            let count = race(
                Lock::<u32, Elidable>::new(0),
                |count| *unsafe { count.lock_unless_elided() } += 1,
                |count| {
                    if let Some(mut count) = unsafe { count.try_lock() } {
                        (*count, added) = (*count + 1, 2);
                    }
                },
            );
            assert_eq!(*unsafe { count.lock_unless_elided() }, added);
        });
    }

    #[test]
    fn the_last_reference_sees_all_that_the_others_did() {
        struct ReadOnDrop(Cell<u64>);
        impl Drop for ReadOnDrop {
            fn drop(&mut self) {
                assert_eq!(self.0.get(), 7);
            }
        }
        loom::model(|| {
            let ours = Shared::try_new(ReadOnDrop(Cell::new(0))).unwrap();
            let theirs = ours.clone();
            let thread = thread::spawn(move || theirs.0.set(7));
            drop(ours);
            thread.join().unwrap();
        });
    }

    /// A poster sends two requests through a queue of depth 1, so that the second reuses the first one's id and buffer.
    /// The device orders nothing here: a thread sanitiser does not see it, and one that lies need not wait.
    fn requests_and_credit_carry_their_buffers<const ID64: bool>() {
        struct Queue {
            poster: Poster,
            ledger: Shared<Ledger>,
            buffer: Cell<u64>,
            /// One more than the id of the request that the device has completed.
            entry: AtomicU64,
        }
        fn post<const ID64: bool>(queue: &Queue, number: u64) -> u64 {
            let (mut tally, wr_id) = (queue.poster.tally(), 10 + number);
            wait_for(|| tally.has_credit().then_some(()));
            queue.buffer.set(wr_id);
            let mut id = wr_id;
            if !ID64 {
                tally.take_id(wr_id, |taken| id = taken);
            }
            tally.count += 1;
            tally.announce(ID64);
            id
        }
        loom::model(|| {
            let ledger = ledger(ID64);
            let poster = unsafe { Poster::new(&ledger) };
            let queue = Queue { poster, ledger, buffer: Cell::new(0), entry: AtomicU64::new(0) };
            let poster = |queue: &Queue| {
                let first = post::<ID64>(queue, 0);
                queue.entry.store(first + 1, Relaxed);
                assert!(post::<ID64>(queue, 1) == first || ID64);
            };
            race(queue, poster, |queue| {
                let id = wait_for(|| queue.entry.load(Relaxed).checked_sub(1));
                wait_for(|| claim::<ID64>(&queue.ledger, id).filter(|&claim| claim == Claim::Counted(10)));
                assert_eq!(queue.buffer.get(), 10);
                queue.ledger.grant();
            });
        });
    }

    #[test]
    fn with_16_bit_ids_requests_and_credit_carry_their_buffers() {
        requests_and_credit_carry_their_buffers::<false>();
    }

    #[test]
    fn with_64_bit_ids_requests_and_credit_carry_their_buffers() {
        requests_and_credit_carry_their_buffers::<true>();
    }

    #[test]
    fn a_lane_gives_no_mixture_of_two_listings() {
        loom::model(|| {
            let lane = OneLane::new();
            assert!(lane.meet());
            let replace = |lane: &OneLane| {
                lane.listing.lane(Side::Send).close();
                lane.list(1);
            };
            race(lane, replace, |lane| {
                if let Some((ledger, found)) = unsafe { lane.reader.find(QP, Side::Send) } {
                    assert!(std::ptr::eq(ledger, &*lane.ledgers[0]) && found.0 == signature(0).0);
                }
            });
        });
    }

    #[test]
    fn an_entry_may_name_a_qp_that_is_being_created() {
        loom::model(|| {
            let directory = Directory::try_new(0).unwrap();
            let shared = (Reader::new(&directory), directory, ledger(true));
            let create = |(reader, directory, ledger): &(Reader, _, Shared<Ledger>)| {
                let listing = Listing::try_new(directory, QP).unwrap();
                unsafe { listing.lane(Side::Send).list(reader, ledger, signature(7)) };
            };
            race(shared, create, |(reader, _, _)| {
                assert!(
                    unsafe { reader.meet(QP, Side::Send, |_| true) }.is_none_or(|(_, found)| found.0 == signature(7).0)
                );
            });
        });
    }

    /// A reset goes back to a queue's first ledger once the poller has met the second.
    #[test]
    fn meeting_a_ledger_lets_go_of_the_one_before() {
        loom::model(|| {
            let poll = |lane: &OneLane| _ = (lane.memory.get(), lane.meet());
            race(OneLane::new(), poll, |lane| {
                if lane.listing.lane(Side::Send).close() {
                    lane.memory.set(1);
                }
            });
        });
    }

    #[test]
    fn meeting_a_ledger_lets_go_of_the_retired_ones() {
        loom::model(|| {
            let lane = OneLane::new();
            lane.reader.retire(Some(lane.ledgers[1].clone()), || false);
            let poll = |lane: &OneLane| _ = (lane.memory.get(), lane.meet());
            race(lane, poll, |lane| {
                lane.reader.retire(None, || false);
                if Shared::is_unique(&lane.ledgers[1]) {
                    lane.memory.set(1);
                }
            });
        });
    }

    #[test]
    fn a_ledger_is_not_freed_under_a_poller() {
        for (elided, credit) in
            [false, true].into_iter().flat_map(|it| [(it, Credit::AtOnce), (it, Credit::OnResuming)])
        {
            loom::model(move || {
                let mut rig = rig_with_an_entry(Kind { elided, ..TINY });
                let (ledger, qp) = (rig.send_ledger(), rig.qp.take());
                let poll = |(rig, memory, credit): &(Rig, Cell<u64>, Credit)| {
                    let mut poller = unsafe { Poller::start(&rig.cq) };
                    let _may_be_stale = poller.take::<true, true>(*credit, |_| _ = memory.get());
                };
                race((rig, Cell::new(0), credit), poll, |(_, memory, _)| {
                    drop(qp);
                    if Shared::is_unique(&ledger) {
                        memory.set(1);
                    }
                });
            });
        }
    }

    /// The poller may have the old ledger, and takes a new request's entry only after the device's barriers.
    #[test]
    fn a_new_incarnations_credit_reaches_its_own_ledger() {
        // The whole of a reset and a poll has too many schedules to try them all.
        let mut bounded = loom::model::Builder::new();
        bounded.preemption_bound = Some(1);
        bounded.check(|| {
            let reset = |(rig, posted): &(Rig, AtomicU64)| {
                rig.qp().reset(|| crate::Result::Ok(())).unwrap();
                assert_eq!(rig.post_list(&[3, 4]), 2);
                posted.store(1, Release);
            };
            let shared = race((rig_with_an_entry(TINY), AtomicU64::new(0)), reset, |(rig, posted)| {
                let was_reset = posted.load(Acquire) == 1;
                assert!(rig.poll().is_err() || !was_reset);
            });
            let mut rig = Arc::into_inner(shared).unwrap().0;
            assert_eq!(rig.post_list(&[5]), 0);
            rig.complete(0, Side::Send, 3, 0);
            assert_eq!((rig.poll(), rig.post_list(&[5, 6])), (Ok(3), 1));
        });
    }

    #[test]
    fn a_post_may_overlap_a_change_of_ids() {
        loom::model(|| {
            let first = ledger(false);
            let poster = unsafe { Poster::new(&first) };
            let change = |(poster, second): &(Poster, Lock<Option<Shared<Ledger>>>)| {
                unsafe { poster.restart(second.lock().insert(ledger(false)), 0) };
            };
            race((poster, Lock::new(None)), change, |(poster, _)| poster.tally().take_id(7, |id| assert_eq!(id, 0)));
        });
    }

    #[test]
    fn a_post_may_overlap_a_change_of_ledger() {
        loom::model(|| {
            let rig = rig_with_an_entry(TINY);
            assert_eq!(rig.step(), Ok(2));
            let reset = |rig: &Rig| rig.qp().reset(|| crate::Result::Ok(())).unwrap();
            let first = rig.send_ledger();
            race(rig, reset, |rig| {
                let second =
                    wait_for(|| Some(rig.qp().send().poster.ledger()).filter(|&it| !std::ptr::eq(it, &*first)));
                assert_eq!(second.granted(), 2);
            });
        });
    }
}

/// Each ordering above `Relaxed` in the shared code is weakened in turn, and some model must then fail.
#[test]
fn the_models_notice_each_weakened_ordering() {
    let files = ["mem/id_ring", "mem/lock", "mem/shared", "queue/directory", "queue/ledger", "queue/poster"];
    let mut lines = Vec::new();
    for file in files.map(|file| format!("src/{file}.rs")) {
        let orders = |line: &str| {
            !line.starts_with("use ") && ["Acquire", "Release", "AcqRel"].iter().any(|it| line.contains(it))
        };
        let text = std::fs::read_to_string(&file).unwrap();
        lines.extend((1..).zip(text.lines()).filter(|(_, line)| orders(line)).map(|(at, _)| format!("{file}:{at}")));
    }
    assert!(lines.len() >= 20, "{lines:?}");
    let models_pass = |line: &str| {
        let mut models = Command::new(std::env::current_exe().unwrap());
        models
            .args(["interleavings::models", "--skip=a_new_incarnations"])
            .env(WEAKEN, line)
            .env("RUST_BACKTRACE", "0")
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(models_pass("no line"));
    lines.retain(|line| models_pass(line));
    assert!(lines.is_empty(), "no model needs the ordering at {lines:?}");
}
