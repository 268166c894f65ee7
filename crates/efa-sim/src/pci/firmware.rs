// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Carries out admin commands: decodes each, calls the model, and keeps what only a PCI device has.

use std::collections::BTreeMap;
use std::rc::Rc;

use efa_sim_model::admin::{self, Change, CqShape, DoorbellSource, QpState, Refusal, Transport, WorkQueue};
use efa_sim_model::fabric::NicId;
use efa_sim_model::memory::Window;
use efa_sim_model::profile::Profile;
use efa_sim_model::{Cluster, Doorbell, Health, Owner};
use zerocopy::FromBytes;

use super::bars::{self, DOORBELL_BAR, Doorbells, SEND_RING_BAR, SendRings};
use super::commands::{self, Opcode, packed};
use super::guest_memory::GuestMemory;
use super::queues::{EventQueue, Interrupts, OutputRing};
use super::{features, page_list};

/// Page lists are copied, so this keeps a guest from using up our memory. It is 128 GiB of small pages.
const MAX_LISTED_PAGES: u64 = 1 << 25;

/// What follows the header of a command's completion.
type Answer = Result<Vec<u8>, Refusal>;

/// The state behind one function's admin queue.
pub struct Firmware {
    pub nic: NicId,
    pub memory: Rc<GuestMemory>,
    pub doorbells: Doorbells,
    pub send_rings: SendRings,
    pub event_queues: BTreeMap<u16, EventQueue>,
    /// The groups of asynchronous events that the driver has asked for.
    pub enabled_groups: u32,
    /// The event queue of each CQ that has one.
    event_queue_of: BTreeMap<u16, u16>,
    /// The length of each region's page list, by its key, and the sum of them.
    pages_of: BTreeMap<u32, u64>,
    listed_pages: u64,
}

fn require(holds: bool) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::IllegalParameter) }
}

fn decode<T: FromBytes>(payload: &[u8]) -> Result<T, Refusal> {
    T::read_from_prefix(payload).map(|(value, _)| value).map_err(|_| Refusal::IllegalParameter)
}

/// Some commands give 32 bits to a number that has fewer.
fn narrow<T: TryFrom<u32>>(number: u32) -> Result<T, Refusal> {
    number.try_into().map_err(|_| Refusal::IllegalParameter)
}

/// The answer to a command that has nothing to return.
fn empty((): ()) -> Vec<u8> {
    Vec::new()
}

impl Firmware {
    /// The firmware of one NIC, with no objects.
    pub fn new(nic: NicId, profile: &Profile, trap_send_rings: bool) -> rustix::io::Result<Self> {
        let sizes = bars::sizes(profile);
        Ok(Self {
            nic,
            memory: Rc::default(),
            doorbells: Doorbells::new(sizes[DOORBELL_BAR as usize]),
            send_rings: SendRings::new(sizes[SEND_RING_BAR as usize], trap_send_rings)?,
            event_queues: BTreeMap::new(),
            enabled_groups: 0,
            event_queue_of: BTreeMap::new(),
            pages_of: BTreeMap::new(),
            listed_pages: 0,
        })
    }

    /// How the trace and the statistics name whoever uses this device.
    pub fn owner(&self) -> Owner {
        Owner { kind: "guest", id: self.nic.0 as i32 }
    }

    /// The guest and the device, for the start of a message.
    pub fn label(&self, cluster: &Cluster) -> String {
        format!("{} {}", self.owner(), cluster.fabric().name(self.nic))
    }

    /// Whether it works, and no fault has stopped it.
    pub fn is_answering(&self, cluster: &Cluster) -> bool {
        cluster.health(self.nic) == Health::Up
    }

    /// Destroys every object.
    pub fn reset(&mut self, cluster: &mut Cluster) {
        cluster.reset(self.nic);
        self.doorbells.clear();
        self.send_rings.clear();
        self.event_queues.clear();
        self.event_queue_of.clear();
        self.pages_of.clear();
        (self.enabled_groups, self.listed_pages) = (0, 0);
    }

    /// Tells the driver that the armed CQ `cq` has a new entry.
    pub fn post_completion_event(&mut self, cq: u16, interrupts: &Interrupts) {
        if let Some(queue) = self.event_queue_of.get(&cq).and_then(|number| self.event_queues.get_mut(number)) {
            queue.post(cq, &*self.memory, interrupts);
        }
    }

    /// Carries out one command, given the flags of its header and what follows the header.
    pub fn execute(&mut self, cluster: &mut Cluster, opcode: Opcode, flags: u8, payload: &[u8]) -> Answer {
        let nic = self.nic;
        match opcode {
            Opcode::GetFeature => {
                features::feature(cluster, nic, decode::<commands::Feature>(payload)?.id, self.enabled_groups)
            }
            Opcode::SetFeature => self.set_feature(decode(payload)?),
            Opcode::GetStats => {
                const WHOLE_DEVICE: u8 = 0;
                let commands::GetStats { kind, scope, .. } = decode(payload)?;
                require(scope == WHOLE_DEVICE)?;
                features::statistics(&cluster.admin(nic).get_stats()?, kind)
            }
            Opcode::CreateEq => self.create_event_queue(cluster.profile(), decode(payload)?),
            Opcode::DestroyEq => require(self.event_queues.remove(&decode(payload)?).is_some()).map(empty),
            Opcode::AllocUar => {
                // This is how a program's opening of the device reaches it.
                cluster.start_clock();
                Ok(packed![cluster.admin(nic).alloc_uar()?])
            }
            Opcode::DeallocUar => cluster.admin(nic).dealloc_uar(decode(payload)?).map(empty),
            Opcode::AllocPd => Ok(packed![cluster.admin(nic).alloc_pd()?]),
            Opcode::DeallocPd => cluster.admin(nic).dealloc_pd(decode(payload)?).map(empty),
            Opcode::CreateAh => {
                let commands::CreateAh { gid, pd } = decode(payload)?;
                Ok(packed![cluster.admin(nic).create_ah(pd, gid)?])
            }
            Opcode::DestroyAh => {
                let commands::DestroyAh { ah, pd } = decode(payload)?;
                cluster.admin(nic).destroy_ah(pd, ah).map(empty)
            }
            Opcode::RegMr => self.register(cluster, flags, decode(payload)?),
            Opcode::DeregMr => {
                let key = decode(payload)?;
                cluster.admin(nic).dereg_mr(key)?;
                self.listed_pages -= self.pages_of.remove(&key).unwrap_or(0);
                Ok(Vec::new())
            }
            Opcode::CreateCq => self.create_cq(cluster, decode(payload)?),
            Opcode::DestroyCq => self.destroy_cq(cluster, decode(payload)?),
            Opcode::CreateQp => self.create_qp(cluster, decode(payload)?),
            Opcode::ModifyQp => self.modify_qp(cluster, decode(payload)?),
            Opcode::QueryQp => {
                let qp = cluster.admin(nic).query_qp(narrow(decode(payload)?)?)?;
                let is_draining = 0_u8;
                Ok(packed![qp.state as u32, qp.qkey, qp.sq_psn, is_draining, qp.rnr_retry])
            }
            Opcode::DestroyQp => self.destroy_qp(cluster, narrow(decode(payload)?)?),
            Opcode::CreateCounter => {
                let commands::CreateCounter { address, .. } = decode(payload)?;
                require(address % 8 == 0)?;
                Ok(packed![cluster.admin(nic).create_counter(self.window(address, 8)?)?])
            }
            Opcode::DestroyCounter => cluster.admin(nic).destroy_counter(decode(payload)?).map(empty),
            Opcode::ModifyCounter => {
                let commands::ModifyCounter { counter, operation, value, .. } = decode(payload)?;
                require(operation <= 1)?;
                let change = if operation == 0 { Change::Set(value) } else { Change::Add(value) };
                cluster.admin(nic).modify_counter(counter, change).map(empty)
            }
            Opcode::AttachCounter | Opcode::DetachCounter => {
                const TO_A_QP: u8 = 0;
                let commands::AttachCounter { counter, kind, qp, events, .. } = decode(payload)?;
                require(kind == TO_A_QP)?;
                let (qp, events) = (narrow(qp)?, features::counter_events(events)?);
                match opcode {
                    Opcode::AttachCounter => cluster.admin(nic).attach_counter(qp, counter, events).map(empty),
                    _ => cluster.admin(nic).detach_counter(qp, counter, events).map(empty),
                }
            }
        }
    }

    /// A contiguous range of the guest's memory.
    fn window(&self, address: u64, length: u64) -> Result<Window, Refusal> {
        require(address.checked_add(length).is_some())?;
        Ok(Window::new(self.memory.clone(), address, length))
    }

    fn set_feature(&mut self, command: commands::Feature) -> Answer {
        match command.id {
            features::ASYNC_EVENTS => {
                require(command.enabled_groups & !features::ASYNC_GROUPS == 0)?;
                self.enabled_groups = command.enabled_groups;
            }
            // The driver's description of its kernel is of no use here.
            features::HOST_INFO => {}
            _ => return Err(Refusal::Unsupported),
        }
        Ok(Vec::new())
    }

    fn create_event_queue(&mut self, profile: &Profile, command: commands::CreateEq) -> Answer {
        let commands::CreateEq { depth, vector, entry_words, address, .. } = command;
        let ring = OutputRing { base: address, depth, vector, written: 0 };
        require(ring.is_usable() && usize::from(entry_words) * 4 == EventQueue::ENTRY_SIZE)?;
        require(u16::from(vector) < features::vectors(profile))?;
        let free = (0..features::event_queues(profile)).find(|number| !self.event_queues.contains_key(number));
        let number = free.ok_or(Refusal::OutOfResources)?;
        self.event_queues.insert(number, EventQueue::new(ring));
        Ok(packed![number])
    }

    fn register(&mut self, cluster: &mut Cluster, flags: u8, command: commands::RegMr) -> Answer {
        let commands::RegMr { pd, pages, length, page_shift, access, iova, .. } = command;
        // The shift shares its byte with the flag for a region without pages, which this refuses too.
        let page_size = 1_u64.checked_shl(page_shift.into()).unwrap_or(0);
        require(page_size & features::PAGE_SIZES != 0)?;
        let offset = iova % page_size;
        let count = offset.checked_add(length).ok_or(Refusal::IllegalParameter)?.div_ceil(page_size);
        // One more than the limit, for a region of the largest size that starts inside a page.
        require(count <= u64::from(features::max_mr_pages(cluster.profile())) + 1)?;
        if self.listed_pages + count > MAX_LISTED_PAGES {
            return Err(Refusal::OutOfResources);
        }
        let pages = page_list::read(&*self.memory, flags, &pages, count as usize).ok_or(Refusal::IllegalParameter)?;
        require(pages.iter().all(|page| page % page_size == 0))?;
        let window = Window::paged(self.memory.clone(), page_size, pages, offset, length);
        let window = window.ok_or(Refusal::IllegalParameter)?;

        let key =
            cluster.admin(self.nic).reg_mr(admin::RegMr { pd, window, iova, access: access.into(), pages: count })?;
        self.pages_of.insert(key, count);
        self.listed_pages += count;
        let found = cluster.admin(self.nic).query_mr(key)?;
        let interconnects = [found.recv, found.rdma_read, found.rdma_recv];
        let valid: u8 = interconnects.iter().enumerate().map(|(bit, id)| u8::from(id.is_some()) << bit).sum();
        Ok(packed![key, key, valid, interconnects.map(|id| id.unwrap_or(0) as u8)])
    }

    fn create_cq(&mut self, cluster: &mut Cluster, command: commands::CreateCq) -> Answer {
        const INTERRUPTS: u8 = 1 << 5;
        const ENTRY_WORDS: u8 = 0x1f;
        const WITH_SGID: u8 = 1 << 5;
        const WITH_64_BIT_IDS: u8 = 1 << 6;
        let commands::CreateCq { flags, entry_format, depth, eq, address, sub_cqs, .. } = command;
        let interrupts = flags & INTERRUPTS != 0;
        require(flags & !INTERRUPTS == 0 && (!interrupts || self.event_queues.contains_key(&eq)))?;
        let shape = CqShape {
            depth: depth.into(),
            entry_size: u32::from(entry_format & ENTRY_WORDS) * 4,
            sub_cqs,
            with_sgid: entry_format & WITH_SGID != 0,
            id64: entry_format & WITH_64_BIT_IDS != 0,
        };
        let ring = self.window(address, u64::from(depth) * u64::from(shape.entry_size) * u64::from(sub_cqs))?;
        let (has_doorbell, place) = (interrupts || cluster.profile().cq_doorbell, cluster.profile().cq_doorbell_offset);
        let doorbell = has_doorbell.then_some(DoorbellSource::Delivered);
        let request = admin::CreateCq { owner: self.owner(), shape, ring, doorbell, interrupts };
        let cq = cluster.admin(self.nic).create_cq(request)?;

        let placed = if has_doorbell { self.doorbells.add(Doorbell::Completion(cq), place) } else { Ok(0) };
        let doorbell_offset = placed.inspect_err(|_| drop(self.destroy_cq(cluster, cq)))?;
        self.event_queue_of.extend(interrupts.then_some((cq, eq)));
        Ok(packed![cq, depth, doorbell_offset, u32::from(has_doorbell)])
    }

    fn destroy_cq(&mut self, cluster: &mut Cluster, cq: u16) -> Answer {
        cluster.admin(self.nic).destroy_cq(cq)?;
        self.doorbells.remove(Doorbell::Completion(cq));
        self.event_queue_of.remove(&cq);
        Ok(Vec::new())
    }

    fn create_qp(&mut self, cluster: &mut Cluster, command: commands::CreateQp) -> Answer {
        const UNSOLICITED_WRITES: u8 = 1 << 2;
        const WITH_64_BIT_IDS: u8 = 1 << 3;
        let Profile { max_llq_size, llq_offset, sq_doorbell_offset, rq_doorbell_offset, .. } = *cluster.profile();
        let transport = match command.transport {
            1 => Transport::Ud,
            2 => Transport::Srd,
            _ => return Err(Refusal::IllegalParameter),
        };
        require(command.flags & !(UNSOLICITED_WRITES | WITH_64_BIT_IDS) == 0 && command.sq_bytes <= max_llq_size)?;
        let (send_ring, send_window) = self.send_rings.find_room(llq_offset, command.sq_bytes, command.sq_depth)?;
        let receive_window = self.window(command.rq_address, command.rq_bytes.into())?;
        let queue =
            |cq, depth, ring| Ok(WorkQueue { cq: narrow(cq)?, depth, ring, doorbell: DoorbellSource::Delivered });
        let request = admin::CreateQp {
            owner: self.owner(),
            pd: command.pd,
            transport,
            unsolicited_writes: command.flags & UNSOLICITED_WRITES != 0,
            id64: command.flags & WITH_64_BIT_IDS != 0,
            send: queue(command.send_cq, command.sq_depth, send_window)?,
            receive: queue(command.receive_cq, command.rq_depth, receive_window)?,
        };
        let admin::CreatedQp { number, send_sub_cq, receive_sub_cq } = cluster.admin(self.nic).create_qp(request)?;

        self.send_rings.add(number, send_ring);
        let placed = self
            .doorbells
            .add(Doorbell::Send(number), sq_doorbell_offset)
            .and_then(|send| Ok([send, self.doorbells.add(Doorbell::Receive(number), rq_doorbell_offset)?]));
        let doorbell_offsets = placed.inspect_err(|_| drop(self.destroy_qp(cluster, number)))?;
        // The QP's handle in later commands is its number.
        let handle = u32::from(number);
        Ok(packed![handle, [number, 0, send_sub_cq, receive_sub_cq], doorbell_offsets, send_ring.start as u32])
    }

    fn modify_qp(&mut self, cluster: &mut Cluster, command: commands::ModifyQp) -> Answer {
        // The others are the state that the driver believes in, and a request for an event that EFA never sends.
        let [state, _, qkey, sq_psn, _, rnr_retry] = std::array::from_fn(|bit| (command.mask >> bit) & 1 != 0);
        require(command.mask >> 6 == 0)?;
        let new_state = || QpState::from_code(narrow(command.state)?).ok_or(Refusal::IllegalParameter);
        let (qp, state) = (narrow(command.qp)?, state.then(new_state).transpose()?);
        let change = admin::ModifyQp {
            state,
            qkey: qkey.then_some(command.qkey),
            sq_psn: sq_psn.then_some(command.sq_psn),
            rnr_retry: rnr_retry.then_some(command.rnr_retry),
        };
        cluster.admin(self.nic).modify_qp(qp, change)?;
        if state == Some(QpState::Reset) {
            self.send_rings.rewind(qp);
        }
        Ok(Vec::new())
    }

    fn destroy_qp(&mut self, cluster: &mut Cluster, qp: u16) -> Answer {
        cluster.admin(self.nic).destroy_qp(qp)?;
        self.send_rings.remove(qp);
        self.doorbells.remove(Doorbell::Send(qp));
        self.doorbells.remove(Doorbell::Receive(qp));
        Ok(Vec::new())
    }
}
