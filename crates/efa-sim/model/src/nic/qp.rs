//! A queue pair: its state, its two rings, and the requests that it has in flight.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use fastrand::Rng;

use super::wire::{Buffer, ReceiveDescriptor, Violation, Wqe};
use super::{Counter, Cq, Status};
use crate::arena::Region;
use crate::device::{Pd, Route, Shared};
use crate::identity::DeviceId;
use crate::memory::Process;
use crate::pool::Ticket;
use crate::report::QpStats;

pub const RETRY_FOR_EVER: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Error,
}

impl State {
    pub fn from_code(code: u8) -> Option<Self> {
        use State::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(usize::from(code)).copied()
    }

    pub fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Ud,
    Srd,
}

impl Transport {
    /// How far into the receive buffer a payload starts.
    pub fn prefix(self) -> u32 {
        if self == Self::Ud { 40 } else { 0 }
    }
}

#[derive(Clone, Copy)]
pub struct QpShape {
    pub transport: Transport,
    /// As the program asked for them, to be reported back.
    pub caps: [u32; 5],
    pub wqe_size: u32,
    pub unsolicited_writes: bool,
    pub wide_ids: bool,
}

pub struct Ring {
    pub entries: Region,
    pub doorbell: Region,
    pub depth: u32,
    pub cq: Shared<Cq>,
    pub sub_cq: u16,
    /// How many entries the device has taken.
    pub taken: u16,
    /// Once a ring has broken a rule, nothing more in it can be believed.
    pub halted: bool,
}

impl Ring {
    pub fn new(entries: Region, doorbell: Region, depth: u32, cq: Shared<Cq>) -> Self {
        let sub_cq = cq.borrow_mut().attach();
        Self { entries, doorbell, depth, cq, sub_cq, taken: 0, halted: false }
    }

    /// How many entries the doorbell announces, while `in_flight` earlier ones hold their slots.
    pub fn announced(&self, name: &str, in_flight: u32) -> Result<u32, Violation> {
        if self.halted {
            return Ok(0);
        }
        let rung = self.doorbell.words()[0].load(Acquire) as u16;
        let announced = u32::from(rung.wrapping_sub(self.taken));
        let (outstanding, depth) = (announced + in_flight, self.depth);
        if outstanding > depth {
            return Err(format!(
                "{name} ring overrun: doorbell {rung} puts {outstanding} entries in a ring of {depth}"
            ));
        }
        Ok(announced)
    }

    /// Copies the entry that lies `ahead` of the next one to take.
    pub fn copy(&self, ahead: u32, words: &mut [u32]) {
        let slot = ((u32::from(self.taken) + ahead) % self.depth) as usize;
        let entry = &self.entries.words()[slot * words.len()..];
        words.iter_mut().zip(entry).for_each(|(to, word)| *to = word.load(Relaxed));
    }

    /// The phase bit that the next entry must carry.
    pub fn phase(&self) -> bool {
        u32::from(self.taken) & self.depth != 0
    }

    fn reset(&mut self) {
        (self.taken, self.halted) = (0, false);
        if let Some(doorbell) = self.doorbell.words().first() {
            doorbell.store(0, Relaxed);
        }
    }
}

/// A WQE that the device has taken and not yet completed.
pub struct Request {
    pub wqe: Wqe,
    /// Absent if the WQE names no AH; dead if the AH has been destroyed since.
    pub route: Option<Weak<Route>>,
    /// When it first reaches the peer. Its timers run from here.
    pub due: Instant,
    /// A status that it has been given in advance.
    pub verdict: Option<Status>,
    pub lost: bool,
    /// Bytes moved so far.
    pub progress: u32,
    /// The life of the peer QP that has answered it, once one has.
    pub peer_life: Option<Weak<()>>,
    pub met_rnr: bool,
    /// Whether its payload has gone ahead, in a batch.
    pub delivered: bool,
}

/// A receive work request.
pub struct Receive {
    pub id: u16,
    pub buffers: Vec<Buffer>,
}

/// The requests of a QP that are in flight.
#[derive(Default)]
pub struct Flight {
    /// In the order in which they will arrive.
    pub queue: VecDeque<Request>,
    /// By AH and destination QP: those that wait for the peer, so that they hold up nobody else.
    pub stalled: BTreeMap<(u16, u16), VecDeque<Request>>,
}

pub struct Qp {
    pub device: DeviceId,
    pub owner: Rc<Process>,
    pub number: u16,
    pub slot: Option<Ticket>,
    pub pd: Rc<Pd>,
    pub shape: QpShape,
    pub state: State,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: u8,
    pub sq: Ring,
    pub rq: Ring,
    pub flight: Flight,
    pub in_flight: u32,
    /// Replaced at each reset, so that a peer in the middle of a request can tell.
    pub life: Rc<()>,
    /// The devices that have ever answered this QP.
    pub answered_by: BTreeSet<DeviceId>,
    /// By operation bit.
    pub counters: [Option<Shared<Counter>>; 6],
    pub rng: Rng,
    pub stats: QpStats,
}

impl Qp {
    pub fn new(
        (device, owner): (DeviceId, Rc<Process>),
        (number, slot): (u16, Ticket),
        pd: Rc<Pd>,
        shape: QpShape,
        [sq, rq]: [Ring; 2],
        seed: u64,
    ) -> Self {
        let transport = if shape.transport == Transport::Ud { "ud" } else { "srd" };
        let stream = Rng::with_seed(((device.0 as u64) << 16) | u64::from(number)).u64(..);
        Self {
            stats: QpStats { pid: owner.pid, device: device.name(), qp: number, transport, ..QpStats::default() },
            rng: Rng::with_seed(seed ^ stream),
            device,
            owner,
            number,
            slot: Some(slot),
            pd,
            shape,
            state: State::Reset,
            qkey: 0,
            sq_psn: 0,
            rnr_retry: RETRY_FOR_EVER,
            sq,
            rq,
            flight: Flight::default(),
            in_flight: 0,
            life: Rc::default(),
            answered_by: BTreeSet::new(),
            counters: Default::default(),
        }
    }

    pub fn enter(&mut self, state: State) {
        self.state = state;
        if state == State::Reset {
            self.sq.reset();
            self.rq.reset();
            (self.flight, self.in_flight, self.life) = (Flight::default(), 0, Rc::default());
            (self.qkey, self.sq_psn, self.rnr_retry) = (0, 0, RETRY_FOR_EVER);
        }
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

    pub fn consume(&mut self, receive: &Receive) {
        self.rq.taken = self.rq.taken.wrapping_add(receive.buffers.len() as u16);
    }
}

impl fmt::Display for Qp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} {} QP {}", self.owner.pid, self.stats.device, self.number)
    }
}
