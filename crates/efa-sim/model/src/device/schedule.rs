// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Which queues a pass looks at.
//!
//! A store to a polled doorbell wakes nobody, so the device has to look. While there are few
//! doorbells, each pass looks at them all. With many, that would make every pass slow. Then a pass
//! takes the QPs that are busy, and the others get their turns at a fixed rate. Most turns are only
//! a glance at the send doorbell, since even touching each QP would miss the cache many times.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Shared;
use super::cq::Cq;
use super::qp::Qp;
use crate::fabric::NicId;
use crate::memory::Window;

/// Up to this many polled queues are all looked at in every pass.
const FEW: usize = 256;
/// With more, one of them gets its turn each time that this much time has passed.
const TURN: Duration = Duration::from_micros(10);
/// One turn in this many is a full look at a QP, which finds what it has posted to its receive queue.
const TURNS_PER_FULL_LOOK: u8 = 16;
/// How long a QP counts as busy after it last had work.
const LINGER: Duration = Duration::from_millis(50);

/// A queue for a pass to look at.
#[derive(Clone)]
pub enum Watched {
    Cq(Shared<Cq>),
    Qp(Shared<Qp>),
}

/// A queue's NIC, whether it is a QP, and its number.
type Key = (NicId, bool, u16);

impl Watched {
    fn key(&self) -> Key {
        match self {
            Self::Cq(cq) => (cq.borrow().nic, false, cq.borrow().number),
            Self::Qp(qp) => (qp.borrow().nic, true, qp.borrow().number),
        }
    }
}

struct Polled {
    queue: Watched,
    /// Absent for a CQ, each of whose turns is a full look.
    send_doorbell: Option<Window>,
    /// The send doorbell's value at the last turn.
    seen: Cell<u32>,
    turns: Cell<u8>,
    /// Whether the QP has requests that wait for a peer or a timer.
    waits: Cell<bool>,
}

impl Polled {
    /// Takes a turn, and returns whether the queue needs a full look.
    fn glance(&self) -> bool {
        let Some(word) = self.send_doorbell.as_ref().and_then(|window| window.word(0)) else { return true };
        let value = word.load(Relaxed);
        self.turns.set((self.turns.get() + 1) % TURNS_PER_FULL_LOOK);
        self.waits.take() | (self.seen.replace(value) != value) || self.turns.get() == 0
    }
}

/// The queues that passes must look at, and whose turn is next.
#[derive(Default)]
pub struct Schedule {
    /// The queues whose doorbells are polled.
    polled: BTreeMap<Key, Polled>,
    /// The last of them to get a turn, and when the turns were last counted.
    cursor: Option<(Key, Instant)>,
    /// The QPs whose `busy_until` is set.
    busy: Vec<Weak<RefCell<Qp>>>,
}

impl Schedule {
    /// Starts polling a queue's doorbells.
    pub fn watch(&mut self, queue: Watched) {
        let send_doorbell = if let Watched::Qp(qp) = &queue { qp.borrow().sq.doorbell.window().cloned() } else { None };
        // The full looks are spread evenly over the laps.
        let turns = Cell::new(self.polled.len() as u8 % TURNS_PER_FULL_LOOK);
        self.polled
            .insert(queue.key(), Polled { queue, send_doorbell, seen: Cell::new(0), turns, waits: Cell::new(false) });
    }

    /// Stops polling a queue's doorbells.
    pub fn forget(&mut self, queue: &Watched) {
        self.polled.remove(&queue.key());
    }

    /// Stops polling the doorbells of every queue on a NIC.
    pub fn forget_nic(&mut self, nic: NicId) {
        self.polled.retain(|key, _| key.0 != nic);
    }

    /// Whether work can appear without the front end's knowledge.
    pub fn is_watching(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Gives a QP a turn in the next pass. `qp` is `shared`, borrowed.
    pub fn wake(&mut self, shared: &Shared<Qp>, qp: &mut Qp) {
        if qp.busy_until.is_none() {
            self.keep_busy_until(shared, qp, Instant::now());
        }
    }

    /// Has a QP whose requests only wait looked at again. Among many queues that is at its next turn,
    /// so that a pass costs no more for each QP that waits.
    pub fn revisit(&mut self, shared: &Shared<Qp>, qp: &mut Qp) {
        match self.polled.get(&(qp.nic, true, qp.number)) {
            Some(polled) => polled.waits.set(true),
            None => self.wake(shared, qp),
        }
    }

    /// Gives a QP that has work a turn in every pass for a while, since more is likely to follow.
    pub fn keep_busy(&mut self, shared: &Shared<Qp>, qp: &mut Qp, now: Instant) {
        self.keep_busy_until(shared, qp, now + LINGER);
    }

    fn keep_busy_until(&mut self, shared: &Shared<Qp>, qp: &mut Qp, end: Instant) {
        if qp.busy_until.replace(end).is_none() {
            self.busy.push(Rc::downgrade(shared));
        }
    }

    /// The queues for this pass. A QP may be listed twice.
    pub fn take_due(&mut self, now: Instant) -> Vec<Watched> {
        let mut due = if self.polled.len() <= FEW {
            self.polled.values().map(|polled| polled.queue.clone()).collect()
        } else {
            self.turns(now)
        };
        self.busy.retain(|qp| {
            let Some(shared) = qp.upgrade() else { return false };
            let mut qp = shared.borrow_mut();
            qp.busy_until.take_if(|end| *end <= now);
            due.push(Watched::Qp(Rc::clone(&shared)));
            qp.busy_until.is_some()
        });
        due
    }

    /// The polled queues whose turns have come since the last pass, and that need a full look.
    fn turns(&mut self, now: Instant) -> Vec<Watched> {
        let (last, since) = *self.cursor.get_or_insert(((NicId(0), false, 0), now));
        let count = ((now - since).as_nanos() / TURN.as_nanos()).min(self.polled.len() as u128) as usize;
        let in_turn = self.polled.range((Excluded(last), Unbounded)).chain(&self.polled).take(count);
        let take = |(&key, polled): (&Key, &Polled)| {
            self.cursor = Some((key, now));
            polled.glance().then(|| polled.queue.clone())
        };
        in_turn.filter_map(take).collect()
    }
}
