// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The real lock, mailbox, directory and id ring under the loom model checker.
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

use crate::mem::sync::WEAKEN;
use crate::mem::{Lock, Mailbox, Shared};
use crate::queue::directory::{Cache, Directory, Key};
use crate::queue::ledger::Claim;
use crate::queue::{Ledger, Side};
use crate::wire::cqe::{Head, Signature};

const QP: u16 = 1;

fn ledger(depth: u16, id64: bool, generation: u16) -> Shared<Ledger> {
    let mut ledger = Ledger::try_new(depth, id64, generation, 0).unwrap();
    Shared::get_mut(&mut ledger).unwrap().assign(QP, Side::Send, std::iter::empty());
    ledger
}

fn claim<const ID64: bool>(ledger: &Ledger, id: u64) -> Option<Claim> {
    ledger.claim_fast::<ID64>(Head(Signature::of_success(QP, true, id as u16).0), Side::Send, || id)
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
            let count = race(Lock::new(0), |count| *count.lock() += 1, |count| *count.lock() += 1);
            assert_eq!(*count.lock(), 2);
        });
    }

    #[test]
    fn trying_the_lock_excludes() {
        loom::model(|| {
            let mut added = 1;
            let count = race(
                Lock::new(0),
                |count| *count.lock() += 1,
                |count| {
                    if let Some(mut count) = count.try_lock() {
                        (*count, added) = (*count + 1, 2);
                    }
                },
            );
            assert_eq!(*count.lock(), added);
        });
    }

    #[test]
    fn the_mailbox_hands_over_a_whole_value() {
        loom::model(|| {
            let send = |mailbox: &Mailbox<Cell<u64>>| {
                let value = Shared::try_new(Cell::new(0)).unwrap();
                value.set(7);
                mailbox.replace(Some(value));
            };
            race(Mailbox::empty(), send, |mailbox| {
                assert!(mailbox.is_empty() || mailbox.replace(None).unwrap().get() == 7);
            });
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
            let mut ours = Shared::try_new(ReadOnDrop(Cell::new(0))).unwrap();
            let theirs = ours.clone();
            let thread = thread::spawn(move || theirs.0.set(7));
            assert!(Shared::get_mut(&mut ours).is_none_or(|value| value.0.get() == 7));
            drop(ours);
            thread.join().unwrap();
        });
    }

    /// A poster sends two requests through a queue of depth 1, so that the second reuses the first one's id and buffer.
    /// The device orders nothing here: a thread sanitiser does not see it, and one that lies need not wait.
    fn requests_and_credit_carry_their_buffers<const ID64: bool>() {
        struct Queue {
            ledger: Shared<Ledger>,
            buffer: Cell<u64>,
            /// One more than the id of the request that the device has completed.
            entry: AtomicU64,
        }
        fn post<const ID64: bool>(queue: &Queue, number: u64) -> u64 {
            let (ledger, wr_id) = (&queue.ledger, 10 + number);
            wait_for(|| ledger.has_credit(number, &mut 0).then_some(()));
            queue.buffer.set(wr_id);
            let id = if ID64 { wr_id } else { ledger.ids().take(number, wr_id).into() };
            ledger.set_posted(number + 1);
            id
        }
        loom::model(|| {
            let queue = Queue { ledger: ledger(1, ID64, 1), buffer: Cell::new(0), entry: AtomicU64::new(0) };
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

    /// A QP is destroyed, and another is created with the same number and posts, while the poller has the old ledger.
    /// The old one may be removed before or after that, since the kernel frees the number first. The new request's credit
    /// must reach the new ledger. Here the device orders memory as its barriers make it.
    #[test]
    fn a_new_queues_entry_finds_the_new_ledger() {
        for removed_first in [false, true] {
            loom::model(move || {
                let key = Key::new(QP, Side::Send);
                let (directory, mut cache) = (Directory::try_new(1).unwrap(), Cache::try_new(1).unwrap());
                let (old, new) = (ledger(1, true, 1), ledger(1, true, 2));
                directory.insert(key, old.clone());
                assert!(cache.get_current(key, &directory).is_some());

                race(
                    (directory, AtomicU64::new(0), old, new, removed_first),
                    |(directory, completed, old, new, removed_first)| {
                        let key = Key::new(QP, Side::Send);
                        if *removed_first {
                            directory.remove(key, old);
                        }
                        directory.insert(key, new.clone());
                        new.set_posted(1);
                        completed.store(1, Release);
                        directory.remove(key, old);
                    },
                    |(directory, completed, _, new, _)| {
                        if completed.load(Acquire) == 1 {
                            assert!(cache.get(key).and_then(|cached| claim::<true>(cached, 5)).is_none());
                            let current = cache.get_current(key, directory).unwrap();
                            assert!(
                                std::ptr::eq(current, &**new) && claim::<true>(current, 5) == Some(Claim::Counted(5))
                            );
                        } else {
                            cache.get_current(key, directory);
                        }
                    },
                );
            });
        }
    }
}

/// Each ordering above `Relaxed` in the shared code is weakened in turn, and some model must then fail.
#[test]
fn the_models_notice_each_weakened_ordering() {
    let files = ["mem/id_ring", "mem/lock", "mem/mailbox", "mem/shared", "queue/directory", "queue/ledger"];
    let mut lines = Vec::new();
    for file in files.map(|file| format!("src/{file}.rs")) {
        let orders = |line: &str| ["Acquire)", "Release)", "AcqRel)"].iter().any(|ordering| line.contains(ordering));
        let text = std::fs::read_to_string(&file).unwrap();
        lines.extend((1..).zip(text.lines()).filter(|(_, line)| orders(line)).map(|(at, _)| format!("{file}:{at}")));
    }
    assert!(lines.len() >= 10, "{lines:?}");
    let models_pass = |line: &str| {
        let mut models = Command::new(std::env::current_exe().unwrap());
        models
            .arg("interleavings::models")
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
