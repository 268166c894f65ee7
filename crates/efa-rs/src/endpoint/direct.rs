// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The direct way: the provider's own queue code, inlined, on the rings that the provider has handed out.

use std::fs;
use std::mem::{ManuallyDrop, zeroed};
use std::num::NonZeroU16;
use std::ptr::{self, NonNull};

use efa_abi::efadv::{efadv_cq_attr, efadv_wq_attr};
use efa_abi::verbs::ibv_cq;
use efa_core::hw::{CompletionRings, DeviceMemory, Doorbell, ReceiveRing, SendRing};
use efa_core::mem::Shared;
use efa_core::queue::{CompletionQueue, Directory, Poller, QpParts, QueuePair, ReceiveBatch, SendBatch, SendState};
use efa_core::rarely;
use efa_core::wire::cqe::{CQE_BYTES, Cqe};
use efa_core::wire::wqe::{BLOCK_BYTES, Operation, Wqe};
use efa_core::wire::{self, DESCRIPTOR_BYTES};

use super::admit::{Data, ReceiveSink, Requests, Rules, SendSink};
use super::objects::Objects;
use super::records::{Queues, Records};
use super::slots::{InFlight, Slots};
use crate::completion::{Completion, Kind, Outcome};
use crate::context::Owned;
use crate::device::Device;
use crate::domain::PeerId;
use crate::error::{Error, Result, check, offered};
use crate::request::{Head, Memory, Refused};

/// The rings of an endpoint.
///
/// A request's id is the number of its slot, and a free slot is its credit. So the queues' own tables of ids are not used,
/// and only the 16 bits of an id that every device echoes are read back.
///
/// # Invariants
/// Nothing else posts to or polls these rings, and every use of them borrows this exclusively. So no lock is taken.
pub struct Rings {
    /// This points into the queues, and so is dropped before them.
    _records: Records,
    queues: Box<Queues>,
    pub cq: Shared<CompletionQueue>,
    is_wide: bool,
}

/// Tells whether the provider hands out the rings of this device, and the whole of a CQ.
///
/// A CQ may have several rings, of which `efadv_query_cq` describes the first. No verb says how many, but the size of
/// their mapping does, once each takes whole pages.
pub fn is_offered(device: &Device) -> Result<bool> {
    let context = &device.context;
    if let Some(&known) = context.offers_rings.get() {
        return Ok(known);
    }
    // SAFETY: the call has no preconditions.
    let depth = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u32 / CQE_BYTES;
    let is_offered = context.ring_queries.is_some() && depth <= device.limits().cq_depth && {
        // SAFETY: the CQ has no channel and no QP.
        let cq = unsafe { device.create_plain_cq(depth, None) }?;
        query_cq(&cq)
            .is_ok_and(|ring| mapped_bytes(ring.buffer.addr()) == Some((ring.num_entries * CQE_BYTES) as usize))
    };
    Ok(*context.offers_rings.get_or_init(|| is_offered))
}

/// The length of the mapping that starts at `address`.
pub fn mapped_bytes(address: usize) -> Option<usize> {
    let (maps, start) = (fs::read("/proc/self/maps").ok()?, format!("{address:08x}-"));
    let maps = String::from_utf8_lossy(&maps);
    let (end, _) = maps.lines().find_map(|line| line.strip_prefix(&start))?.split_once(' ')?;
    usize::from_str_radix(end, 16).ok()?.checked_sub(address)
}

pub fn query_cq(cq: &Owned<ibv_cq>) -> Result<efadv_cq_attr> {
    const VERB: &str = "efadv_query_cq";
    let query = offered(VERB, cq.context.ring_queries.as_ref())?.efadv_query_cq;
    // The first providers that had the verb do not know of `doorbell`, and leave it as it is.
    let unreported = ptr::dangling_mut();
    let mut ring =
        efadv_cq_attr { comp_mask: 0, buffer: ptr::null_mut(), entry_size: 0, num_entries: 0, doorbell: unreported };
    // SAFETY: the CQ is live, and the struct's size is passed.
    check(VERB, unsafe { query(cq.raw(), &mut ring, size_of::<efadv_cq_attr>() as u32) })?;
    offered(VERB, (ring.doorbell != unreported && ring.entry_size == CQE_BYTES).then_some(ring))
}

impl Rings {
    /// Takes over the rings, unless they are of a shape that this code does not know.
    ///
    /// # Safety
    /// [`is_offered`] holds. Nothing has been posted, nothing else will post or poll, and the result is dropped first.
    pub unsafe fn new(objects: &Objects, [send_depth, receive_depth]: [u16; 2]) -> Result<Self> {
        const VERB: &str = "efadv_query_qp_wqs";
        const UNKNOWN: Error = Error::Unsupported("the provider's rings are of an unknown shape");
        let query = offered(VERB, objects.context().ring_queries.as_ref())?.efadv_query_qp_wqs;
        // SAFETY: zeroes are valid attributes, the QP is live, and the structs' size is passed.
        let [send, receive] = unsafe {
            let [mut send, mut receive]: [efadv_wq_attr; 2] = zeroed();
            check(VERB, query(objects.qp.raw(), &mut send, &mut receive, size_of::<efadv_wq_attr>() as u32))?;
            [send, receive]
        };
        let ring = query_cq(&objects.cq)?;
        let is_wide = send.entry_size as usize == 2 * BLOCK_BYTES;
        if (send.entry_size as usize != BLOCK_BYTES && !is_wide) || receive.entry_size != DESCRIPTOR_BYTES {
            return Err(UNKNOWN);
        }

        /// # Safety
        /// The provider has mapped `count` entries of `size` bytes at `start`, if that is not null.
        unsafe fn lent<Access>(start: *mut u8, count: u32, size: u32) -> Result<DeviceMemory<Access>> {
            // SAFETY: the provider keeps the mapping until the queue is destroyed, and leaves it alone unless it is called.
            Ok(unsafe { DeviceMemory::new(NonNull::new(start).ok_or(UNKNOWN)?, count as usize * size as usize, None) })
        }
        // SAFETY: each address is from the provider's answers, with its size.
        let (send_memory, receive_memory, cq_memory, doorbell) = unsafe {
            (
                lent(send.buffer, send.num_entries, send.entry_size)?,
                lent(receive.buffer, receive.num_entries, receive.entry_size)?,
                lent(ring.buffer, ring.num_entries, ring.entry_size)?,
                |register: *mut u32| Ok::<_, Error>(Doorbell::new(lent(register.cast(), 1, 4)?)?),
            )
        };
        let short = |count: u32| u16::try_from(count).map_err(|_| UNKNOWN);
        let max_batch = NonZeroU16::new(send.max_batch.try_into().unwrap_or(u16::MAX)).ok_or(UNKNOWN)?;
        let depths = [send_depth, receive_depth].map(u32::from);
        let send = SendRing::new(send_memory, doorbell(send.doorbell)?, short(send.num_entries)?, is_wide)?;
        let receive = ReceiveRing::new(receive_memory, doorbell(receive.doorbell)?, short(receive.num_entries)?)?;
        let cq_doorbell = (!ring.doorbell.is_null()).then(|| doorbell(ring.doorbell)).transpose()?;

        let directory = Directory::try_new(0)?;
        let rings = CompletionRings::new(cq_memory, 1, ring.num_entries)?;
        let cq = Shared::try_new(CompletionQueue::new(rings, cq_doorbell, &directory))?;
        let parts = QpParts {
            number: objects.qp_number(),
            cqs: [(cq.clone(), 0), (cq.clone(), 0)],
            send: SendState::try_new(send, max_batch, false)?,
            receive,
            receive_depth: 1,
            id64: true,
        };
        let mut queues =
            Box::new(Queues { pair: QueuePair::try_new(&directory, parts)?, granted: depths.map(u64::from) });
        // SAFETY: by the invariant, calls on the queues never overlap.
        unsafe { queues.pair.set_elided([true; 2]) };
        Ok(Self { _records: Records::new(objects, &queues, depths), queues, cq, is_wide })
    }

    #[inline(always)]
    pub fn post<'a>(&mut self, rules: &Rules, slots: &mut Slots, requests: impl Requests<'a>) -> Result<(), Refused> {
        let queue = self.queues.pair.send();
        // SAFETY: the lock is elided, and by the invariant there is no other guard.
        let mut state = ManuallyDrop::new(unsafe { queue.state().resume() });
        SendBatch::first_barrier(false);
        let batch = queue.batch(&mut state);
        if self.is_wide {
            rarely();
            return rules.admit(slots, requests, &mut Sends::<2> { batch, has_posted: false });
        }
        rules.admit(slots, requests, &mut Sends::<1> { batch, has_posted: false })
    }

    #[inline(always)]
    pub fn receive<'a>(
        &mut self,
        rules: &Rules,
        slots: &mut Slots,
        receives: impl Iterator<Item = (u64, Memory<'a>)>,
    ) -> Result<(), Refused> {
        let queue = self.queues.pair.receive();
        // SAFETY: as in `post`.
        let mut ring = ManuallyDrop::new(unsafe { queue.state().resume() });
        rules.admit_receives(slots, receives, &mut Receives { batch: queue.batch(&mut ring), has_posted: false })
    }

    #[inline(always)]
    pub fn poll(&mut self, in_flight: &mut InFlight, most: usize, mut each: impl FnMut(Completion)) -> Result<usize> {
        // SAFETY: this is a poll, and by the invariant there is no other poller.
        let mut poll = Poll { poller: ManuallyDrop::new(unsafe { Poller::exclusive(&self.cq) }), has_taken: false };
        for count in 0..most {
            // `each` runs only once the entry has been consumed, so its panic leaves nothing half done.
            let Some(cqe) = poll.poller.take_entry() else { return Ok(count) };
            poll.has_taken = true;
            let Some(completion) = complete(in_flight, &mut self.queues.granted, &cqe) else {
                return Err(Error::UnknownCompletion(cqe.id64() & 0xffff));
            };
            each(completion);
        }
        Ok(most)
    }
}

/// Ends the request that an entry names, if that is in flight.
#[inline(always)]
fn complete(in_flight: &mut InFlight, [sends, receives]: &mut [u64; 2], cqe: &Cqe) -> Option<Completion> {
    let (slot, flags, status) = (cqe.id64() as u16, cqe.flags(), cqe.status());
    if flags.is_send() {
        let completion = in_flight.sends.release(slot, Outcome::bare(Kind::Request, status))?;
        *sends += 1;
        return Some(completion);
    }
    let outcome = if status == 0 {
        Outcome {
            kind: if flags.is_rdma_write() { Kind::RemoteWrite } else { Kind::Receive },
            status,
            prefix: in_flight.prefix,
            length: cqe.length(),
            immediate: flags.has_immediate().then_some(cqe.immediate()),
            source: PeerId { device: cqe.source_ah(), qp: cqe.source_qp() },
        }
    } else {
        rarely();
        Outcome::bare(Kind::Receive, status)
    };
    if flags.is_unsolicited() {
        return Some(Completion::unsolicited(outcome));
    }
    let completion = in_flight.receives.release(slot, outcome)?;
    *receives += 1;
    Some(completion)
}

/// Each of these three rings its doorbell when it is dropped, and so also if the program's iterator or closure panics.
struct Sends<'a, const BLOCKS: usize> {
    batch: SendBatch<'a>,
    has_posted: bool,
}

struct Receives<'a> {
    batch: ReceiveBatch<'a>,
    has_posted: bool,
}

struct Poll<'a> {
    /// It has taken no lock, and so has none to release.
    poller: ManuallyDrop<Poller<'a>>,
    has_taken: bool,
}

impl<const BLOCKS: usize> SendSink for Sends<'_, BLOCKS> {
    #[inline(always)]
    fn send(&mut self, slot: u16, head: Head, data: Data) {
        let Head { operation, peer, remote, immediate } = head;
        let mut wqe = Wqe::<BLOCKS>::ZEROED;
        let mut draft = wqe.draft();
        draft.begin(operation, 0, immediate);
        draft.set_destination(peer.id.device, peer.id.qp.into(), peer.qkey);
        match data {
            Data::One(buffer) if operation != Operation::Send => {
                draft.set_remote(remote.key, remote.address);
                draft.set_rdma_buffer(Some(&buffer));
            }
            Data::One(buffer) => draft.set_send_buffers(&[buffer]),
            Data::Two(buffers) => draft.set_send_buffers(&buffers),
            Data::Inline(first, second) => {
                draft.copy_inline(false, 0, first);
                draft.copy_inline(false, first.len(), second);
                draft.set_inline_length(false, (first.len() + second.len()) as u8);
            }
        }
        self.batch.publish_if_full();
        self.batch.post_with_id::<BLOCKS>(
            slot,
            #[inline(always)]
            |index| wqe.word(index),
        );
        self.has_posted = true;
    }
}

impl<const BLOCKS: usize> Drop for Sends<'_, BLOCKS> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.has_posted {
            self.batch.publish();
        }
    }
}

impl ReceiveSink for Receives<'_> {
    #[inline(always)]
    fn receive(&mut self, slot: u16, buffer: wire::Buffer) {
        self.batch.post_with_id(slot, &buffer);
        self.has_posted = true;
    }
}

impl Drop for Receives<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.has_posted {
            self.batch.publish();
        }
    }
}

impl Drop for Poll<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.has_taken {
            self.poller.acknowledge::<true>();
        }
    }
}
