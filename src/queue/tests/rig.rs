// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One QP and its CQ over a fake device, driven as the layers above drive them.

use core::num::NonZeroU16;

use crate::hw::fake::FakeDevice;
use crate::hw::{CompletionMemory, Doorbell, Polling, ReceiveRing, SendRing};
use crate::mem::{Guard, Shared, Staging};
use crate::queue::*;
use crate::sys::verbs::ibv_sge;
use crate::wire::wqe::{Draft, NO_REQUEST, Operation, Wqe};

pub const QP: u16 = 0x105;
pub const CQ_DEPTH: u64 = 64;
const DESCRIPTORS: u16 = 64;

const fn key(region: u64) -> u64 {
    region * FakeDevice::REGION
}
const SEND_RING: u64 = key(0);
const SEND_DOORBELL: u64 = key(1);
const RECEIVE_RING: u64 = key(2);
const RECEIVE_DOORBELL: u64 = key(3);
const CQ_RING: u64 = key(4);
const CQ_DOORBELL: u64 = key(5);

const POLLING: Polling = Polling::FOR_A_TEST;

#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub send_depth: u16,
    pub receive_depth: u16,
    pub max_batch: u16,
    pub sub_cqs: u16,
    pub wqe128: bool,
    pub id64: bool,
    pub elided: bool,
}

pub const SMALL: Kind =
    Kind { send_depth: 4, receive_depth: 3, max_batch: 100, sub_cqs: 1, wqe128: false, id64: false, elided: false };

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
    device: FakeDevice,
    pub cq: CompletionQueue,
    pub send: SendQueue,
    pub receive: ReceiveQueue,
    generation: u16,
    /// The device's own counts: entries written to each sub-CQ, WQEs read and descriptors read.
    written: Vec<u64>,
    wqes_read: u16,
    descriptors_read: u16,
}

/// The ledgers of the send queue and the receive queue.
fn ledgers(kind: Kind, generation: u16) -> [Shared<Ledger>; 2] {
    [(kind.send_depth, kind.id64), (kind.receive_depth, false)]
        .map(|(depth, id64)| Ledger::try_new(depth, id64, generation, kind.sub_cqs.into()).unwrap())
}

impl Rig {
    pub fn new(kind: Kind) -> Self {
        let device = FakeDevice::new();
        let (file, nonzero) = (device.file(), |number| NonZeroU16::new(number).unwrap());
        let doorbell = |key| Doorbell::map(file, key, 0).unwrap();
        let memory = CompletionMemory::map(file, CQ_RING, u64::from(kind.sub_cqs) * CQ_DEPTH * 32).unwrap();
        let rings = memory.into_rings(kind.sub_cqs, CQ_DEPTH as u32).unwrap();
        let mut cq = CompletionQueue::try_new(rings, Some(doorbell(CQ_DOORBELL)), 0xff).unwrap();
        cq.state_mut().set_elided_for_a_test(kind.elided);

        let [send, receive] = ledgers(kind, 1);
        let send_ledger = cq.enrol(Side::Send, QP, false, send);
        let receive_ledger = cq.enrol(Side::Receive, QP, false, receive);
        let ring = SendRing::map(file, (SEND_RING, 0), doorbell(SEND_DOORBELL), nonzero(kind.send_depth), kind.wqe128);
        let staging = Staging::try_new(u32::from(kind.send_depth) << u32::from(kind.wqe128), NO_REQUEST).unwrap();
        let send = SendQueue::new(SendState::new(ring.unwrap(), nonzero(kind.max_batch), staging, send_ledger));
        let ring = ReceiveRing::map(file, (RECEIVE_RING, 4096), doorbell(RECEIVE_DOORBELL), nonzero(DESCRIPTORS));
        let receive = ReceiveQueue::new(ReceiveState::new(ring.unwrap(), receive_ledger));
        let written = vec![0; kind.sub_cqs.into()];
        Self { kind, device, cq, send, receive, generation: 1, written, wqes_read: 0, descriptors_read: 0 }
    }

    pub fn reset(&mut self) {
        self.generation += 1;
        let [send, receive] = ledgers(self.kind, self.generation);
        self.send.reset(&self.cq, QP, send);
        self.receive.reset(&self.cq, QP, receive);
        (self.wqes_read, self.descriptors_read) = (0, 0);
        self.device.write(SEND_DOORBELL, &[0; 4]);
        self.device.write(RECEIVE_DOORBELL, &[0; 4]);
    }

    // The application's side.

    pub fn sender(&self) -> Guard<'_, SendState> {
        let mut queue = self.send.state().lock_for_a_test();
        self.send.catch_up(&mut queue);
        queue
    }

    /// Returns how many fitted.
    pub fn post_list(&self, wr_ids: &[u64]) -> usize {
        instance!(self.post_list_of(wr_ids), self.kind.id64, self.kind.wqe128 => 2 or 1)
    }

    fn post_list_of<const ID64: bool, const BLOCKS: usize>(&self, wr_ids: &[u64]) -> usize {
        let mut queue = self.sender();
        let (mut batch, mut posted) = (queue.batch(), 0);
        while posted < wr_ids.len() && batch.has_credit() {
            let mut wqe = Wqe::<BLOCKS>::ZEROED;
            mark(&mut wqe.draft(), wr_ids[posted]);
            batch.publish_if_full();
            batch.post::<ID64, BLOCKS, false>(wqe.wr_id(), |index| wqe.word(index));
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
            if queue.stage_fast::<BLOCKS>().is_some() || queue.stage_slow::<BLOCKS>().is_some() {
                mark(&mut queue.draft::<BLOCKS>(), wr_id);
            } else {
                queue.fail_session(libc::ENOMEM);
            }
        }
        if commit && queue.has_drafts() {
            queue.commit_session::<ID64, BLOCKS, false>(true);
            return true;
        }
        queue.discard_session() == 0
    }

    pub fn post_receive(&self, wr_id: u64, buffers: usize) -> bool {
        let mut queue = self.receive.state().lock_for_a_test();
        self.receive.catch_up(&mut queue);
        let mut batch = queue.batch();
        let fits = batch.has_credit();
        if fits {
            batch.post::<false>(wr_id, &vec![ibv_sge { addr: wr_id, length: 1, lkey: 1 }; buffers]);
        }
        assert_eq!(batch.is_empty(), !fits);
        batch.publish();
        fits
    }

    pub fn poller(&self) -> Poller<'_> {
        Poller::new(&self.cq, self.cq.state().lock_for_a_test(), POLLING)
    }

    /// Tries only the fast form.
    pub fn take_fast(&self, poller: &mut Poller, credit: Credit) -> Result<u64, Halt> {
        let mut wr_id = 0;
        let note = |completion: &Completion| wr_id = completion.wr_id;
        instance!(poller.take_fast(credit, note), self.kind.sub_cqs == 1, self.kind.id64 => true or false)
            .map(|()| wr_id)
    }

    /// Tries the fast form, and then the slow one.
    pub fn take(&self, poller: &mut Poller, credit: Credit) -> Result<u64, Miss> {
        let is_empty =
            if self.kind.sub_cqs == 1 { self.cq.is_empty::<true>(POLLING) } else { self.cq.is_empty::<false>(POLLING) };
        let fast = self.take_fast(poller, credit);
        assert_eq!(is_empty, fast == Err(Halt::Empty));
        let mut wr_id = 0;
        fast.or_else(|_| poller.take_slow(credit, |completion| wr_id = completion.wr_id).map(|()| wr_id))
    }

    pub fn poll(&self) -> Result<u64, Miss> {
        let mut poller = self.poller();
        poller.interrupt_session();
        self.take(&mut poller, Credit::AtOnce)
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
        self.device.write(CQ_RING + (sub_cq as u64 * CQ_DEPTH + *count % CQ_DEPTH) * 32, &entry);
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
