// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The requests that a QP has taken and not completed, and the order in which they leave.
//!
//! To reorder them, the device holds a QP's requests until the program pauses or a batch is full, and
//! then shuffles them. So the order depends on the seed and on where the pauses are, and not on timing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Weak;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::domain::Route;
use super::loan::Sample;
use super::wire::Wqe;
use crate::fabric::NicId;
use crate::memory::Window;
use crate::status::Status;

/// How long requests wait for a program that does not come back from telling of a post, as a stopped one will not.
const LONGEST_ABSENCE: Duration = Duration::from_millis(100);

/// A WQE that the device has taken and not yet completed.
pub struct Request {
    pub wqe: Wqe,
    /// Absent if the WQE names no AH; dead if the AH has been destroyed since.
    pub route: Option<Weak<Route>>,
    /// The NIC that the AH stood for when the WQE was taken, if there is one.
    pub target: Option<NicId>,
    /// When it leaves.
    pub due: Instant,
    /// A status that it has been given in advance.
    pub verdict: Option<Status>,
    /// Whether it is a datagram that a fault makes disappear.
    pub lost: bool,
    /// Whether a fault keeps its acknowledgement from arriving.
    pub loses_ack: bool,
    /// The peer's answer, while that cannot get back.
    pub outcome: Option<Status>,
    /// Whether it is the first of a batch's RDMA requests that later ones have gone ahead of.
    pub lags: bool,
    /// The part of its payload that has yet to move.
    pub unmoved: Range<u32>,
    /// What its source held after the post, if it is one of the requests that are watched.
    pub sample: Option<Sample>,
    /// The incarnation of the peer QP that has answered it, once one has.
    pub peer_incarnation: Option<Weak<()>>,
    /// Whether it has found the peer without a receive.
    pub met_rnr: bool,
    /// When the peer last answered it, or the request before it.
    pub answered: Option<Instant>,
    /// How often it has been sent again to a silent peer.
    pub retransmissions: u32,
    /// Whether its payload has gone ahead, in a batch.
    pub delivered: bool,
}

/// A program that waits for the front end's answer after a post. That wait is no pause of its own.
pub struct Poster {
    /// A word of its memory that changes once it runs again, and the value until then.
    word: Window,
    value: [u8; 8],
    since: Instant,
}

impl Poster {
    /// The program whose `word` will change, unless that cannot be read.
    pub fn new(word: Window) -> Option<Self> {
        let mut value = [0; 8];
        word.read(0, &mut value).ok().map(|()| Self { word, value, since: Instant::now() })
    }

    fn is_absent(&self) -> bool {
        let mut value = [0; 8];
        self.since.elapsed() < LONGEST_ABSENCE && self.word.read(0, &mut value).is_ok() && value == self.value
    }
}

/// The requests of a QP that are in flight.
#[derive(Default)]
pub struct Flight {
    /// Those that wait to be shuffled, in the order of their posts.
    pub held: Vec<Request>,
    /// When the program last showed that it may post more.
    pub last_post: Option<Instant>,
    pub poster: Option<Poster>,
    /// In the order in which they will arrive.
    pub queue: VecDeque<Request>,
    /// Until when `queue` stands still, because its first request lags.
    pub resumes_at: Option<Instant>,
    /// By AH and destination QP: those that wait for the peer, so that they hold up nobody else.
    pub stalled: BTreeMap<(u16, u16), VecDeque<Request>>,
    /// Those that the peer has dealt with, and whose acknowledgements have not come.
    pub unacknowledged: Vec<Request>,
}

impl Flight {
    /// Every request, roughly from the oldest to the newest.
    pub fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Request> {
        let waiting = self.unacknowledged.iter_mut().chain(self.stalled.values_mut().flatten());
        waiting.chain(&mut self.queue).chain(&mut self.held)
    }

    /// Whether the program has posted nothing for as long as `pause`.
    pub fn has_paused(&mut self, now: Instant, pause: Duration) -> bool {
        if self.poster.is_some() {
            self.poster.take_if(|poster| !poster.is_absent());
            self.last_post = Some(Instant::now());
        }
        self.last_post.is_none_or(|last| now >= last + pause)
    }

    /// Lets the held requests go, in any order but that of their posts. Returns whether there were several.
    pub fn release(&mut self, now: Instant, rng: &mut Rng) -> bool {
        let mut held: Vec<_> = self.held.drain(..).enumerate().collect();
        let is_shuffled = held.len() > 1;
        while is_shuffled && held.is_sorted_by_key(|&(place, _)| place) {
            rng.shuffle(&mut held);
        }
        // RDMA that has been overtaken goes last, so that one lag shows the program all that is missing.
        let mut latest = 0;
        let (mut behind, ahead): (Vec<_>, Vec<_>) = held.into_iter().partition(|(place, request)| {
            latest = latest.max(*place);
            *place < latest && request.wqe.is_rdma()
        });
        if let Some((_, first)) = behind.first_mut() {
            first.lags = true;
        }
        for (_, mut request) in ahead.into_iter().chain(behind) {
            request.due = request.due.max(now);
            self.queue.insert(self.queue.partition_point(|earlier| earlier.due <= request.due), request);
        }
        self.poster = None;
        is_shuffled
    }
}
