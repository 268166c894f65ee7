//! One QP and its CQ over a fake device, driven as the layers above drive them.

use core::num::NonZeroU16;

use crate::hw::fake::FakeDevice;
use crate::hw::{CompletionMemory, Doorbell, ReceiveRing, SendRing};
use crate::mem::{OneThread, Staging};
use crate::queue::*;
use crate::sys::verbs::ibv_sge;
use crate::wire::wqe::{Draft, Operation};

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

#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub send_depth: u16,
    pub receive_depth: u16,
    pub max_batch: u16,
    pub sub_cqs: u16,
    pub wqe128: bool,
    pub id64: bool,
    pub one_thread: Option<OneThread>,
}

pub const PLAIN: Kind =
    Kind { send_depth: 4, receive_depth: 3, max_batch: 100, sub_cqs: 1, wqe128: false, id64: false, one_thread: None };

/// A request that carries the low half of its `wr_id`, for the device to recognise it by.
struct Marked(u64);

impl Request for Marked {
    fn wr_id(&self) -> u64 {
        self.0
    }

    fn build(&self, draft: &mut Draft) {
        draft.begin(Operation::Send, self.0, Some(self.0 as u32));
    }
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

fn enrol(cq: &CompletionQueue, kind: Kind, generation: u16) -> [Enrolment; 2] {
    [(Side::Send, kind.send_depth, kind.id64), (Side::Receive, kind.receive_depth, false)].map(|(side, depth, id64)| {
        cq.enrol(side, QP, generation != 1, Ledger::try_new(depth, id64, generation, cq.sub_cqs()).unwrap())
    })
}

impl Rig {
    pub fn new(kind: Kind) -> Self {
        let device = FakeDevice::new();
        let (file, nonzero) = (device.file(), |number| NonZeroU16::new(number).unwrap());
        let doorbell = |key| Doorbell::map(file, key, 0).unwrap();
        let memory = CompletionMemory::map(file, CQ_RING, u64::from(kind.sub_cqs) * CQ_DEPTH * 32).unwrap();
        let rings = memory.into_rings(kind.sub_cqs, CQ_DEPTH as u32).unwrap();
        let cq = CompletionQueue::try_new(rings, Some(doorbell(CQ_DOORBELL)), 0xff, kind.one_thread).unwrap();

        let [send_ledger, receive_ledger] = enrol(&cq, kind, 1).map(Enrolment::into_ledger);
        let ring = SendRing::map(file, (SEND_RING, 0), doorbell(SEND_DOORBELL), nonzero(kind.send_depth), kind.wqe128);
        let staging = Staging::try_new(u32::from(kind.send_depth).div_ceil(2) << u32::from(kind.wqe128)).unwrap();
        let send = SendQueue::new((ring.unwrap(), kind.wqe128), nonzero(kind.max_batch), staging, send_ledger, None);
        let ring = ReceiveRing::map(file, (RECEIVE_RING, 4096), doorbell(RECEIVE_DOORBELL), nonzero(DESCRIPTORS));
        let receive = ReceiveQueue::new(ring.unwrap(), receive_ledger, None);
        let written = vec![0; kind.sub_cqs.into()];
        Self { kind, device, cq, send, receive, generation: 1, written, wqes_read: 0, descriptors_read: 0 }
    }

    pub fn reset(&mut self) {
        self.generation += 1;
        let [send, receive] = enrol(&self.cq, self.kind, self.generation);
        self.send.reset(send);
        self.receive.reset(receive);
        (self.wqes_read, self.descriptors_read) = (0, 0);
        self.device.write(SEND_DOORBELL, &[0; 4]);
        self.device.write(RECEIVE_DOORBELL, &[0; 4]);
    }

    // The application's side.

    pub fn session(&self) -> Sender<'_> {
        Sender(self.send.state().lock())
    }

    /// Returns how many fitted.
    pub fn post_list(&self, wr_ids: &[u64]) -> usize {
        let mut queue = self.send.open();
        self.send.catch_up(&mut queue);
        let mut rest = wr_ids.iter().copied().map(Marked);
        let mut unpublished = match (self.kind.id64, wr_ids) {
            _ if self.kind.wqe128 => 0,
            (false, &[only]) => queue.post_one::<false>(&Marked(only)).into(),
            (true, &[only]) => queue.post_one::<true>(&Marked(only)).into(),
            (false, _) => queue.post_batch::<false, _>(|| rest.next()),
            (true, _) => queue.post_batch::<true, _>(|| rest.next()),
        };
        assert!(unpublished <= self.kind.max_batch);
        let mut posted = usize::from(unpublished);
        while posted < wr_ids.len() && queue.has_credit() {
            assert!(self.kind.wqe128 || posted >= self.kind.max_batch.into(), "the quick path gave up early");
            let mut block = [0; 64];
            Marked(wr_ids[posted]).build(&mut Draft(&mut block));
            queue.post(&block, &mut unpublished);
            posted += 1;
        }
        queue.publish(queue.id64());
        posted
    }

    /// Returns whether they all fitted. If not, or without `commit`, none is posted.
    pub fn post_session(&self, wr_ids: &[u64], commit: bool) -> bool {
        match (self.kind.id64, self.kind.wqe128) {
            (false, false) => self.post_session_of::<false, 1>(wr_ids, commit),
            (false, true) => self.post_session_of::<false, 2>(wr_ids, commit),
            (true, false) => self.post_session_of::<true, 1>(wr_ids, commit),
            (true, true) => self.post_session_of::<true, 2>(wr_ids, commit),
        }
    }

    fn post_session_of<const ID64: bool, const BLOCKS: usize>(&self, wr_ids: &[u64], commit: bool) -> bool {
        let mut queue = self.session();
        self.send.catch_up(&mut queue);
        for &wr_id in wr_ids {
            if queue.stage_quickly::<BLOCKS>().is_none() && queue.stage().unwrap().is_none() {
                queue.fail(libc::ENOMEM);
            }
            Marked(wr_id).build(&mut queue.draft_head());
        }
        if commit && (queue.commit_one::<ID64, BLOCKS, true>() || queue.commit_run::<ID64, BLOCKS>()) {
            return true;
        }
        if queue.has_failed() || !commit {
            return queue.discard() == 0;
        }
        queue.commit();
        true
    }

    pub fn post_receive(&self, wr_id: u64, buffers: usize) -> bool {
        let buffers = vec![ibv_sge { addr: wr_id, length: 1, lkey: 1 }; buffers];
        let mut queue = self.receive.lock();
        let mut plain = (buffers.len() == 1).then(|| (wr_id, &buffers[0]));
        let was_plain = plain.is_some();
        queue.post_plain(|| plain.take());
        let fitted = if was_plain { plain.is_none() } else { queue.post(wr_id, &buffers) };
        queue.publish();
        fitted
    }

    pub fn poll(&self) -> Result<u64, Miss> {
        let poller = self.cq.lock();
        let mut wr_id = 0;
        let one = |completion: &Completion| {
            wr_id = completion.wr_id;
            false
        };
        let (empty, quick) = match (self.kind.sub_cqs, self.kind.id64) {
            (1, true) => (self.cq.is_empty::<true>(), poller.take_plain::<true, true>(one)),
            (1, false) => (self.cq.is_empty::<true>(), poller.take_plain::<true, false>(one)),
            (_, true) => (self.cq.is_empty::<false>(), poller.take_plain::<false, true>(one)),
            (_, false) => (self.cq.is_empty::<false>(), poller.take_plain::<false, false>(one)),
        };
        assert_eq!(empty, matches!(quick, Err(Halt::Empty)));
        quick.or_else(|_| poller.take(|completion| wr_id = completion.wr_id)).map(|()| wr_id)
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
