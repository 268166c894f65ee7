// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A queue pair: its state, its two rings, and the requests that it has in flight.

use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;
use std::time::Instant;

use fastrand::Rng;

use super::Shared;
use super::counter::Counter;
use super::flight::Flight;
use super::ring::Ring;
use super::wire::{Buffer, ReceiveDescriptor, Violation};
use crate::fabric::{Fabric, Gid, NicId};
use crate::hazard::Subject;
use crate::owner::Owner;
use crate::report::QpStats;

pub const RETRY_FOR_EVER: u8 = 7;

/// The state of a QP. The admin queue and the verbs give each the same code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// Empty, as when it was made.
    Reset,
    /// Receives may be posted.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// The send queue is draining: no new WQE is taken.
    Sqd,
    /// The send queue has failed: no new WQE is taken.
    Sqe,
    /// All work is flushed.
    Error,
}

impl QpState {
    /// The state with this code.
    pub fn from_code(code: u8) -> Option<Self> {
        use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(usize::from(code)).copied()
    }

    pub(crate) fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

/// How a QP's requests travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Unreliable datagrams.
    Ud,
    /// Scalable reliable datagrams, with RDMA.
    Srd,
}

impl Transport {
    /// How far into the receive buffer a payload starts.
    pub(crate) fn prefix(self) -> u32 {
        if self == Self::Ud { 40 } else { 0 }
    }
}

/// The transport and features that a QP keeps for life.
#[derive(Clone, Copy)]
pub struct QpShape {
    pub transport: Transport,
    pub wqe_size: u32,
    pub unsolicited_writes: bool,
    pub id64: bool,
}

/// A receive work request.
pub struct Receive {
    pub id: u16,
    pub buffers: Vec<Buffer>,
}

/// The device's side of a queue pair.
pub struct Qp {
    pub nic: NicId,
    pub number: u16,
    pub owner: Owner,
    /// Its NIC's address.
    pub gid: Gid,
    nic_name: String,
    pub pd: u16,
    pub shape: QpShape,
    pub state: QpState,
    /// Whether its owner has died. It does nothing more, and to its peers it is already destroyed.
    pub abandoned: bool,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: u8,
    pub sq: Ring,
    pub rq: Ring,
    pub flight: Flight,
    /// How many WQEs have been taken and not completed.
    pub in_flight: u32,
    /// How many of those have a sample.
    pub sampled: u32,
    /// Replaced at each reset, so that a peer in the middle of a request can tell.
    pub incarnation: Rc<()>,
    /// The NICs that have ever answered this QP.
    pub answered_by: BTreeSet<NicId>,
    /// The counters of successes, then those of failures, each by operation bit.
    pub counters: [[Option<Shared<Counter>>; 6]; 2],
    /// Until when the schedule gives it a turn in every pass.
    pub busy_until: Option<Instant>,
    /// The pass in which it last had a turn.
    pub last_pass: u64,
    /// Draws the faults that hit its requests.
    pub rng: Rng,
    /// Shuffles its requests. It ignores the QP's number, which depends on how processes race to start.
    pub order_rng: Rng,
    pub stats: QpStats,
}

impl Qp {
    /// Makes a QP in RESET. Its random choices depend only on `seed`, its NIC and its number.
    pub fn new(
        fabric: &Fabric,
        (nic, number): (NicId, u16),
        owner: Owner,
        pd: u16,
        shape: QpShape,
        [sq, rq]: [Ring; 2],
        seed: u64,
    ) -> Self {
        let stats = QpStats {
            pid: owner.id,
            host: fabric.host_name(fabric.host_of(nic)).into(),
            device: fabric.name(nic),
            qp: number,
            transport: if shape.transport == Transport::Ud { "ud" } else { "srd" },
            ..QpStats::default()
        };
        let stream = Rng::with_seed(((nic.0 as u64) << 16) | u64::from(number)).u64(..);
        Self {
            nic,
            number,
            owner,
            gid: fabric.gid(nic),
            nic_name: fabric.full_name(nic),
            pd,
            shape,
            state: QpState::Reset,
            abandoned: false,
            qkey: 0,
            sq_psn: 0,
            rnr_retry: RETRY_FOR_EVER,
            sq,
            rq,
            flight: Flight::default(),
            in_flight: 0,
            sampled: 0,
            incarnation: Rc::default(),
            answered_by: BTreeSet::new(),
            counters: Default::default(),
            busy_until: None,
            last_pass: 0,
            rng: Rng::with_seed(seed ^ stream),
            order_rng: Rng::with_seed(seed),
            stats,
        }
    }

    /// Moves to `state`. RESET also forgets the QP's requests and attributes.
    pub fn enter(&mut self, state: QpState) {
        self.state = state;
        if matches!(state, QpState::Reset | QpState::Error) {
            self.end_loans();
        }
        if state == QpState::Reset {
            self.sq.reset();
            self.rq.reset();
            (self.flight, self.in_flight, self.sampled, self.incarnation) = (Flight::default(), 0, 0, Rc::default());
            (self.qkey, self.sq_psn, self.rnr_retry) = (0, 0, RETRY_FOR_EVER);
        }
    }

    /// Gives the buffers of unpolled completions back to the program, which has stopped the QP.
    pub fn end_loans(&self) {
        self.sq.cq.borrow_mut().reader.forget(self.number);
    }

    /// One of its requests, for a hazard to name.
    pub(crate) fn subject(&self, noun: &'static str, id: u64) -> Subject {
        Subject { owner: self.owner, nic: self.nic, qp: self.number, noun, id }
    }

    /// Takes one store to the send doorbell. `max_batch` is in units of 64 bytes, and 0 is no limit.
    pub fn deliver_send_doorbell(&mut self, value: u32, max_batch: u16) -> Result<(), Violation> {
        let added = self.sq.deliver(value);
        // A WQE cannot be split, so one at a time is always allowed. A ring overrun has its own report.
        let most = (u32::from(max_batch) * 64 / self.shape.wqe_size).max(1);
        if max_batch == 0 || added <= most || added > self.sq.depth || self.sq.halted {
            return Ok(());
        }
        self.sq.halted = true;
        Err(format!("one doorbell announces {added} WQEs, and max_tx_batch allows {most}"))
    }

    /// Reads the receive that starts `skip` descriptors ahead, if a whole one is posted. It stays
    /// posted until `consume`.
    pub fn peek_receive(&self, skip: u32, max_buffers: u16) -> Result<Option<Receive>, Violation> {
        let mut receive = Receive { id: 0, buffers: Vec::new() };
        for ahead in skip..self.rq.announced("receive", 0)? {
            let mut words = [0; 4];
            self.rq.copy(ahead, &mut words);
            let descriptor = ReceiveDescriptor::decode(words)?;
            if ahead == skip {
                if !descriptor.first {
                    return Err("a receive starts with a descriptor whose first bit is clear".into());
                }
                receive.id = descriptor.id;
            }
            receive.buffers.push(descriptor.buffer);
            if descriptor.last {
                return Ok(Some(receive));
            }
            if receive.buffers.len() == usize::from(max_buffers) {
                return Err(format!("a receive has no last bit in {max_buffers} descriptors"));
            }
        }
        Ok(None)
    }

    /// Takes a receive that `peek_receive` has shown off the ring.
    pub fn consume(&mut self, receive: &Receive) {
        self.rq.taken = self.rq.taken.wrapping_add(receive.buffers.len() as u16);
    }
}

impl fmt::Display for Qp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} QP {}", self.owner, self.nic_name, self.number)
    }
}
