// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One QP and its CQ over ordinary memory, driven as a provider drives them.

use core::ptr::NonNull;

use crate::hw::{CompletionRings, DeviceMemory, Doorbell, ReceiveRing, SendRing};
use crate::mem::Shared;
use crate::queue::ledger::Ledger;
use crate::queue::*;
use crate::wire::Buffer;
use crate::wire::wqe::{Draft, Operation, Wqe};

pub const QP: u16 = 0x105;
pub const CQ_DEPTH: u64 = 64;
const DESCRIPTORS: u16 = 64;

// Where each ring and doorbell lies in the device's memory.
const SEND_DOORBELL: u64 = 0;
const RECEIVE_DOORBELL: u64 = 4;
const CQ_DOORBELL: u64 = 8;
const RECEIVE_RING: u64 = 64;
const CQ_RING: u64 = 4096;
const SEND_RING: u64 = 16384;
const DEVICE_BYTES: usize = 49152;

/// The memory that a device would share. The test reads and writes it as the device would.
struct Device(NonNull<[u64]>);

impl Device {
    fn memory<Access>(&self, at: u64) -> DeviceMemory<Access> {
        let len = if at < RECEIVE_RING { 4 } else { DEVICE_BYTES - at as usize };
        unsafe { DeviceMemory::new(self.0.cast().add(at as usize), len, None) }
    }

    fn read<const N: usize>(&self, at: u64) -> [u8; N] {
        unsafe { self.0.byte_add(at as usize).cast().read() }
    }

    fn write<const N: usize>(&self, at: u64, bytes: [u8; N]) {
        unsafe { self.0.byte_add(at as usize).cast().write(bytes) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub type Qp = QueuePair<Shared<CompletionQueue>>;

/// What a poll gave: the `wr_id`, or why there is none.
pub type Polled = Result<u64, Nothing>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nothing {
    Empty,
    Stale { qp_number: u16 },
}

#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub send_depth: u16,
    pub receive_depth: u16,
    pub max_batch: u16,
    pub sub_cqs: u16,
    pub wqe128: bool,
    pub id64: bool,
    pub elided: bool,
    pub drops_orphans: bool,
}

pub const SMALL: Kind = Kind {
    send_depth: 4,
    receive_depth: 3,
    max_batch: 100,
    sub_cqs: 1,
    wqe128: false,
    id64: false,
    elided: false,
    drops_orphans: false,
};

/// A request that carries the low half of its `wr_id`, for the device to recognise it by.
fn mark(draft: &mut Draft, wr_id: u64) {
    draft.begin(Operation::Send, wr_id, Some(wr_id as u32));
}

/// Calls the instance of a method that has these two constants.
macro_rules! instance {
    ($rig:ident.$method:ident($($argument:expr),*), $first:expr, $second:expr => $yes:literal or $no:literal) => {
        match ($first, $second) {
            (true, true) => $rig.$method::<true, $yes>($($argument),*),
            (true, false) => $rig.$method::<true, $no>($($argument),*),
            (false, true) => $rig.$method::<false, $yes>($($argument),*),
            (false, false) => $rig.$method::<false, $no>($($argument),*),
        }
    };
}

pub struct Rig {
    pub kind: Kind,
    pub qp: Option<Qp>,
    pub cq: Shared<CompletionQueue>,
    directory: Shared<Directory>,
    device: Device,
    /// The device's own counts: entries written to each sub-CQ, WQEs read and descriptors read.
    written: Vec<u64>,
    wqes_read: u16,
    descriptors_read: u16,
}

impl Rig {
    pub fn new(kind: Kind) -> Self {
        let device = Device(Box::leak(vec![0; DEVICE_BYTES / 8].into_boxed_slice()).into());
        let directory = Directory::try_new(3).unwrap();
        let rings = CompletionRings::new(device.memory(CQ_RING), kind.sub_cqs, CQ_DEPTH as u32).unwrap();
        let mut cq = CompletionQueue::new(rings, Doorbell::new(device.memory(CQ_DOORBELL)).ok(), &directory);
        unsafe { cq.set_elided(kind.elided) };
        let cq = Shared::try_new(cq.dropping_orphans(kind.drops_orphans)).unwrap();
        let written = vec![0; kind.sub_cqs.into()];
        let mut rig = Self { kind, qp: None, cq, directory, device, written, wqes_read: 0, descriptors_read: 0 };
        rig.replace_qp();
        rig
    }

    /// Makes a QP on the same CQ. It shares the rings of the first, so only one of them should post.
    pub fn another_qp(&self, number: u16) -> Qp {
        let (kind, doorbell) = (self.kind, |at| Doorbell::new(self.device.memory(at)).unwrap());
        let send = SendRing::new(self.device.memory(SEND_RING), doorbell(SEND_DOORBELL), kind.send_depth, kind.wqe128);
        let parts = QpParts {
            number,
            cqs: [(self.cq.clone(), 0), (self.cq.clone(), 0)],
            send: SendState::try_new(send.unwrap(), kind.max_batch.try_into().unwrap(), true).unwrap(),
            receive: ReceiveRing::new(self.device.memory(RECEIVE_RING), doorbell(RECEIVE_DOORBELL), DESCRIPTORS)
                .unwrap(),
            receive_depth: kind.receive_depth,
            id64: kind.id64,
        };
        QueuePair::try_new(&self.directory, parts).unwrap()
    }

    /// Gives the QP's number to a new one, and returns the old one.
    pub fn replace_qp(&mut self) -> Option<Qp> {
        self.restart_device();
        self.qp.replace(self.another_qp(QP))
    }

    pub fn reset(&mut self) {
        self.qp().reset(|| crate::Result::Ok(())).unwrap();
        self.restart_device();
    }

    fn restart_device(&mut self) {
        (self.wqes_read, self.descriptors_read) = (0, 0);
        self.device.write(SEND_DOORBELL, [0; 4]);
        self.device.write(RECEIVE_DOORBELL, [0; 4]);
    }

    // The application's side.

    pub fn qp(&self) -> &Qp {
        self.qp.as_ref().unwrap()
    }

    pub fn sender(&self) -> SendGuard<'_> {
        unsafe { self.qp().send().state().lock_unless_elided() }
    }

    /// Returns how many fitted.
    pub fn post_list(&self, wr_ids: &[u64]) -> usize {
        instance!(self.post_list_of(wr_ids), self.kind.id64, self.kind.wqe128 => 2 or 1)
    }

    fn post_list_of<const ID64: bool, const BLOCKS: usize>(&self, wr_ids: &[u64]) -> usize {
        let mut queue = self.sender();
        let (mut batch, mut posted) = (self.qp().send().batch(&mut queue), 0);
        while posted < wr_ids.len() && batch.has_credit() {
            let mut wqe = Wqe::<BLOCKS>::ZEROED;
            mark(&mut wqe.draft(), wr_ids[posted]);
            batch.publish_if_full();
            batch.post::<ID64, BLOCKS>(wqe.wr_id(), |index| wqe.word(index));
            posted += 1;
        }
        assert_eq!(batch.is_empty(), posted == 0);
        batch.publish();
        posted
    }

    /// Returns whether they all fitted. If not, or without `commit`, none is posted.
    pub fn post_session(&self, wr_ids: &[u64], commit: bool) -> bool {
        instance!(self.post_session_of(wr_ids, commit), self.kind.id64, self.kind.wqe128 => 2 or 1)
    }

    fn post_session_of<const ID64: bool, const BLOCKS: usize>(&self, wr_ids: &[u64], commit: bool) -> bool {
        let mut queue = self.sender();
        for &wr_id in wr_ids {
            if queue.stage_fast::<BLOCKS>().is_some() || self.qp().send().stage_slow::<BLOCKS>(&mut queue).is_some() {
                mark(&mut queue.draft::<BLOCKS>().unwrap(), wr_id);
            } else {
                queue.fail_session(1);
            }
        }
        if commit && queue.has_drafts() {
            self.qp().send().commit_session::<ID64, BLOCKS>(&mut queue, true);
            return true;
        }
        queue.discard_session() == 0
    }

    pub fn post_receive(&self, wr_id: u64, buffers: usize) -> bool {
        let mut ring = unsafe { self.qp().receive().state().lock_unless_elided() };
        let mut batch = self.qp().receive().batch(&mut ring);
        let fits = batch.has_credit();
        if fits {
            batch.post(wr_id, &vec![Buffer { addr: wr_id, length: 1, lkey: 1 }; buffers]);
        }
        assert_eq!(batch.is_empty(), !fits);
        batch.publish();
        fits
    }

    pub fn poller(&self) -> Poller<'_> {
        unsafe { Poller::start(&self.cq) }
    }

    /// Tries only the fast form.
    pub fn take_fast(&self, poller: &mut Poller, credit: Credit) -> Result<u64, Halt> {
        let mut wr_id = 0;
        let note = |completion: &Completion| wr_id = completion.wr_id;
        instance!(poller.take_fast(credit, note), self.kind.sub_cqs == 1, self.kind.id64 => true or false)
            .map(|()| wr_id)
    }

    /// Tries the fast form, and then the slow one.
    pub fn take(&self, poller: &mut Poller, credit: Credit) -> Polled {
        let is_empty =
            unsafe { if self.kind.sub_cqs == 1 { self.cq.is_empty::<true>() } else { self.cq.is_empty::<false>() } };
        let fast = self.take_fast(poller, credit);
        assert_eq!(is_empty, fast == Err(Halt::Empty));
        let mut wr_id = 0;
        fast.or_else(|_| match poller.take_slow(credit, |completion| wr_id = completion.wr_id) {
            Ok(()) => Ok(wr_id),
            Err(Miss::Stale(cqe)) => Err(Nothing::Stale { qp_number: cqe.qp_number() }),
            Err(Miss::Empty) => Err(Nothing::Empty),
            Err(Miss::Unmapped) => unreachable!(),
        })
    }

    /// Polls as `ibv_poll_cq` does.
    pub fn poll(&self) -> Polled {
        unsafe { Poller::with_lock(&self.cq, |poller| self.take(poller, Credit::AtOnce)) }
    }

    /// Starts a session or takes its next step, and leaves it open.
    pub fn step(&self) -> Polled {
        let mut poller = unsafe { Poller::resume(&self.cq) }.unwrap_or_else(|| self.poller());
        let polled = self.take(&mut poller, Credit::OnResuming);
        match polled {
            Ok(_) => poller.pause(),
            Err(nothing) => poller.pause_after(nothing == Nothing::Empty),
        }
        polled
    }

    pub fn end_session(&self) {
        unsafe { Poller::end::<false>(&self.cq) }
    }

    /// Gives a reference to the send queue's ledger, by which a test can tell when the others are gone.
    pub fn send_ledger(&self) -> Shared<Ledger> {
        let current = core::ptr::from_ref(self.qp().send().poster.ledger()).cast_mut();
        Shared::clone(&core::mem::ManuallyDrop::new(unsafe { Shared::from_raw(current) }))
    }

    // The device's side.

    fn doorbell(&self, key: u64) -> u32 {
        u32::from_le_bytes(self.device.read(key))
    }

    pub fn send_doorbell(&self) -> u32 {
        self.doorbell(SEND_DOORBELL)
    }

    pub fn cq_doorbell(&self) -> u32 {
        self.doorbell(CQ_DOORBELL)
    }

    /// The id and the mark of each new WQE.
    pub fn read_wqes(&mut self) -> Vec<(u64, u32)> {
        let mut found = Vec::new();
        while u32::from(self.wqes_read) != self.doorbell(SEND_DOORBELL) {
            let (lap, index) = (self.wqes_read / self.kind.send_depth, self.wqes_read % self.kind.send_depth);
            let wqe: [u8; 32] =
                self.device.read(SEND_RING + u64::from(index) * if self.kind.wqe128 { 128 } else { 64 });
            assert_eq!(u16::from(wqe[3] % 2), lap % 2, "phase");
            let id = [&wqe[..2], &wqe[26..]].concat().try_into().unwrap();
            found.push((u64::from_le_bytes(id), u32::from_le_bytes(wqe[8..12].try_into().unwrap())));
            self.wqes_read = self.wqes_read.wrapping_add(1);
        }
        found
    }

    /// The id and the number of descriptors of the one new receive.
    pub fn read_receive(&mut self) -> (u64, usize) {
        let mut descriptors = Vec::new();
        while u32::from(self.descriptors_read) != self.doorbell(RECEIVE_DOORBELL) {
            descriptors
                .push(self.device.read::<16>(RECEIVE_RING + u64::from(self.descriptors_read % DESCRIPTORS) * 16));
            self.descriptors_read = self.descriptors_read.wrapping_add(1);
        }
        for (index, descriptor) in descriptors.iter().enumerate() {
            assert_eq!(descriptor[15] / 64, u8::from(index == 0) + 2 * u8::from(index + 1 == descriptors.len()));
        }
        (u16::from_le_bytes([descriptors[0][8], descriptors[0][9]]).into(), descriptors.len())
    }

    pub fn write_entry(&mut self, sub_cq: usize, mut entry: [u8; 32]) {
        let count = &mut self.written[sub_cq];
        entry[3] = (entry[3] & !1) | u8::from(*count / CQ_DEPTH % 2 == 0);
        self.device.write(CQ_RING + (sub_cq as u64 * CQ_DEPTH + *count % CQ_DEPTH) * 32, entry);
        *count += 1;
    }

    pub fn complete(&mut self, sub_cq: usize, side: Side, id: u64, status: u8) {
        self.write_entry(sub_cq, entry(side, id, status));
    }
}

pub fn entry(side: Side, id: u64, status: u8) -> [u8; 32] {
    let (id, flags) = (id.to_le_bytes(), if side == Side::Send { 2 } else { 4 });
    [&id[..2], &[status, flags], &QP.to_le_bytes(), &id[2..], &[0x77; 20]].concat().try_into().unwrap()
}

pub fn unsolicited_entry() -> [u8; 32] {
    let mut entry = entry(Side::Receive, 0, 0);
    entry[3] |= 0x80;
    entry
}
