// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The admin commands, by which a driver makes and destroys a NIC's objects.
//!
//! They follow the real admin queue's, with windows in place of bus addresses. As there, the device
//! checks what it needs to stay sound, and leaves the rules of the verbs to the driver.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use crate::cluster::Cluster;
use crate::device::Shared;
use crate::device::counter::Counter;
use crate::device::cq::Cq;
use crate::device::nic::{Health, Nic};
use crate::device::qp::{Qp, QpShape};
use crate::device::refusal::{Result, require};
use crate::device::ring::Ring;
use crate::device::schedule::Watched;
use crate::fabric::{Gid, NicId};
use crate::memory::Window;
use crate::owner::Owner;
use crate::profile::Profile;
use crate::report::PortCounters;

pub use crate::device::counter::Change;
pub use crate::device::cq::{CqShape, CreateCq};
pub use crate::device::domain::{RegMr, access};
pub use crate::device::doorbell::DoorbellSource;
pub use crate::device::qp::{QpState, Transport};
pub use crate::device::refusal::Refusal;
pub use crate::device::wire::RECEIVE_DESCRIPTOR_SIZE;

/// The send or receive queue of a new QP.
pub struct WorkQueue {
    /// The CQ that gets its completions.
    pub cq: u16,
    /// How many work requests it holds. For a send queue, the ring's size over this is the WQE's size.
    pub depth: u32,
    /// The whole ring, which may be empty.
    pub ring: Window,
    /// How the device learns of stores to its doorbell.
    pub doorbell: DoorbellSource,
}

/// The arguments of [`Admin::create_qp`].
pub struct CreateQp {
    /// Who is named in the QP's trace lines and statistics.
    pub owner: Owner,
    /// The PD whose keys and AHs the QP may use.
    pub pd: u16,
    /// UD or SRD.
    pub transport: Transport,
    /// Whether a write with immediate data arrives without taking a receive.
    pub unsolicited_writes: bool,
    /// Whether its WQEs carry 64-bit request ids.
    pub id64: bool,
    /// The send queue.
    pub send: WorkQueue,
    /// The receive queue.
    pub receive: WorkQueue,
}

/// The result of [`Admin::create_qp`].
#[derive(Clone, Copy, Debug)]
pub struct CreatedQp {
    /// The QP's number, which is also its handle in later commands.
    pub number: u16,
    /// The sub-CQ that gets the send queue's completions.
    pub send_sub_cq: u16,
    /// The sub-CQ that gets the receive queue's completions.
    pub receive_sub_cq: u16,
}

/// The attributes that [`Admin::modify_qp`] is to change.
#[derive(Clone, Copy, Debug, Default)]
pub struct ModifyQp {
    /// The new state.
    pub state: Option<QpState>,
    /// The key that requests for this QP must carry.
    pub qkey: Option<u32>,
    /// The send queue's sequence number, which is only kept.
    pub sq_psn: Option<u32>,
    /// How often a request that finds no receive is tried again. 7 means for ever.
    pub rnr_retry: Option<u8>,
}

/// The result of [`Admin::query_qp`]. [`ModifyQp`] describes the fields.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct QpAttributes {
    pub state: QpState,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: u8,
}

/// The PCIe interconnects by which the device reaches a region, for each use that it supports.
#[derive(Clone, Copy, Debug)]
pub struct Interconnects {
    /// For received messages.
    pub recv: Option<u16>,
    /// For peers' RDMA reads.
    pub rdma_read: Option<u16>,
    /// For data that arrives by RDMA.
    pub rdma_recv: Option<u16>,
}

/// What a counter counts on a QP. Bits 0 to 5 of each mask stand for sends, receives, reads, peers'
/// reads, writes and peers' writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct CounterEvents {
    /// The operations whose successes are counted.
    pub completions: u32,
    /// The operations whose failures are counted.
    pub errors: u32,
}

impl CounterEvents {
    /// The chosen places in `Qp::counters`.
    fn places(self) -> impl Iterator<Item = (usize, usize)> {
        let chosen = |(outcome, mask): (usize, u32)| {
            (0..6).filter(move |bit| mask & (1 << bit) != 0).map(move |bit| (outcome, bit))
        };
        [self.completions, self.errors].into_iter().enumerate().flat_map(chosen)
    }
}

/// The admin queue of one NIC. A command that is refused changes nothing.
pub struct Admin<'a> {
    cluster: &'a mut Cluster,
    id: NicId,
}

impl Cluster {
    /// The admin queue of a NIC.
    pub fn admin(&mut self, nic: NicId) -> Admin<'_> {
        Admin { cluster: self, id: nic }
    }
}

impl Admin<'_> {
    /// The NIC, if it answers commands, and its profile.
    fn nic(&mut self) -> Result<(&mut Nic, &Profile)> {
        let nic = &mut self.cluster.nics[self.id.0];
        require(nic.health == Health::Up, Refusal::NoAnswer)?;
        Ok((nic, &self.cluster.config.profile))
    }

    fn qp(&mut self, number: u16) -> Result<Shared<Qp>> {
        self.nic()?.0.qp(number).cloned().ok_or(Refusal::IllegalParameter)
    }

    fn counter(&mut self, number: u32) -> Result<Shared<Counter>> {
        self.nic()?.0.counters.get(number).cloned().ok_or(Refusal::IllegalParameter)
    }

    /// Takes a user access region, of which each open context needs one. Returns its number.
    pub fn alloc_uar(&mut self) -> Result<u16> {
        Ok(self.nic()?.0.uars.insert(|_| ()).ok_or(Refusal::OutOfResources)? as u16)
    }

    /// Gives a user access region back.
    pub fn dealloc_uar(&mut self, uar: u16) -> Result {
        self.nic()?.0.uars.remove(uar.into()).ok_or(Refusal::IllegalParameter)
    }

    /// Makes a protection domain, and returns its number.
    pub fn alloc_pd(&mut self) -> Result<u16> {
        self.nic()?.0.domains.alloc_pd()
    }

    /// Destroys a protection domain that has no region, AH or QP.
    pub fn dealloc_pd(&mut self, pd: u16) -> Result {
        self.nic()?.0.domains.dealloc_pd(pd)
    }

    /// Registers a memory region. Returns one key, which is both its lkey and its rkey.
    pub fn reg_mr(&mut self, region: RegMr) -> Result<u32> {
        let (nic, profile) = self.nic()?;
        nic.domains.register(region, profile)
    }

    /// Ends a registration.
    pub fn dereg_mr(&mut self, key: u32) -> Result {
        self.nic()?.0.domains.deregister(key)?;
        self.cluster.pass(Instant::now()).watch_deregistration(self.id, key);
        Ok(())
    }

    /// A region's interconnects. The ids are made up, and differ so that a mix-up shows.
    /// A driver has them from the registration, so this answers even if the NIC has stopped.
    pub fn query_mr(&mut self, key: u32) -> Result<Interconnects> {
        let (nic, profile) = (&self.cluster.nics[self.id.0], &self.cluster.config.profile);
        require(nic.domains.has_region(key), Refusal::IllegalParameter)?;
        let (reads, writes) = (profile.rdma_read, profile.rdma_write);
        Ok(Interconnects { recv: Some(1), rdma_read: reads.then_some(2), rdma_recv: (reads || writes).then_some(3) })
    }

    /// Makes an address handle, and returns its number. Handles for one address in one PD share a
    /// number, which is how a receiver can name the sender. An address that no NIC in this zone has is
    /// refused, except that a passive cluster, in which nothing travels, takes any.
    pub fn create_ah(&mut self, pd: u16, gid: Gid) -> Result<u16> {
        let Cluster { fabric, config, .. } = &*self.cluster;
        let target = fabric.nic_at(&gid);
        let is_known = target.map_or(config.passive, |target| fabric.share_a_zone(self.id, target));
        let nic = self.nic()?.0;
        require(is_known, Refusal::IllegalParameter)?;
        nic.domains.create_ah(pd, gid, target)
    }

    /// Undoes one `create_ah`. With the last, the requests that use the number are flushed.
    pub fn destroy_ah(&mut self, pd: u16, ah: u16) -> Result {
        self.nic()?.0.domains.destroy_ah(pd, ah)
    }

    /// Makes a completion queue, and returns its number.
    pub fn create_cq(&mut self, request: CreateCq) -> Result<u16> {
        let (id, name) = (self.id, self.cluster.fabric.full_name(self.id));
        let (nic, profile) = self.nic()?;
        request.check(profile)?;
        let watched = request.interrupts && matches!(request.doorbell, Some(DoorbellSource::Polled(_)));
        let make = |number| Rc::new(RefCell::new(Cq::new((id, name), number as u16, request)));
        let number = nic.cqs.insert(make).ok_or(Refusal::OutOfResources)?;
        if let Some(cq) = nic.cqs.get(number).filter(|_| watched).cloned() {
            self.cluster.engine.schedule.watch(Watched::Cq(cq));
        }
        Ok(number as u16)
    }

    /// Destroys a completion queue that no QP uses.
    pub fn destroy_cq(&mut self, number: u16) -> Result {
        let cqs = &mut self.nic()?.0.cqs;
        let cq = cqs.get(number.into()).cloned().ok_or(Refusal::IllegalParameter)?;
        require(cq.borrow().work_queues == 0, Refusal::Busy)?;
        cqs.remove(number.into());
        self.cluster.engine.schedule.forget(&Watched::Cq(cq));
        Ok(())
    }

    /// Makes a queue pair, in the reset state.
    pub fn create_qp(&mut self, request: CreateQp) -> Result<CreatedQp> {
        let (nic, profile) = self.nic()?;
        let shape = qp_shape(profile, &request)?;
        let CreateQp { owner, pd, send, receive, .. } = request;
        let cq = |queue: &WorkQueue| nic.cqs.get(queue.cq.into()).cloned().ok_or(Refusal::IllegalParameter);
        let (send_cq, receive_cq) = (cq(&send)?, cq(&receive)?);
        require(!shape.id64 || send_cq.borrow().shape.id64, Refusal::IllegalParameter)?;
        require(nic.domains.has_pd(pd), Refusal::IllegalParameter)?;
        let number = nic.take_qp_number(profile)?;
        nic.domains.hold_pd(pd);

        let polled = [&send, &receive].iter().any(|queue| matches!(queue.doorbell, DoorbellSource::Polled(_)));
        let sq = Ring::new(send.ring, shape.wqe_size, send.doorbell, send_cq);
        let rq = Ring::new(receive.ring, RECEIVE_DESCRIPTOR_SIZE, receive.doorbell, receive_cq);
        let created = CreatedQp { number, send_sub_cq: sq.sub_cq, receive_sub_cq: rq.sub_cq };
        let cluster = &mut *self.cluster;
        let qp = Qp::new(&cluster.fabric, (self.id, number), owner, pd, shape, [sq, rq], cluster.config.seed);
        let qp = Rc::new(RefCell::new(qp));
        cluster.nics[self.id.0].place_qp(Rc::clone(&qp));
        if polled {
            cluster.engine.schedule.watch(Watched::Qp(qp));
        }
        Ok(created)
    }

    /// Changes a QP's state and attributes. Whether the verbs allow the transition is not checked.
    pub fn modify_qp(&mut self, number: u16, change: ModifyQp) -> Result {
        let shared = self.qp(number)?;
        let valid_retry = |count| self.cluster.config.profile.rnr_retry && count <= 7;
        require(change.rnr_retry.is_none_or(valid_retry), Refusal::IllegalParameter)?;
        {
            let mut qp = shared.borrow_mut();
            change.state.into_iter().for_each(|state| qp.enter(state));
            qp.qkey = change.qkey.unwrap_or(qp.qkey);
            qp.sq_psn = change.sq_psn.map_or(qp.sq_psn, |number| number & 0xff_ffff);
            qp.rnr_retry = change.rnr_retry.unwrap_or(qp.rnr_retry);
        }
        // The new state may have work to flush, or to resume.
        self.cluster.attend(self.id, number);
        Ok(())
    }

    /// A QP's state and attributes.
    pub fn query_qp(&mut self, number: u16) -> Result<QpAttributes> {
        let qp = self.qp(number)?;
        let qp = qp.borrow();
        Ok(QpAttributes { state: qp.state, qkey: qp.qkey, sq_psn: qp.sq_psn, rnr_retry: qp.rnr_retry })
    }

    /// Destroys a queue pair. Each send that is still in flight gets a flush entry.
    pub fn destroy_qp(&mut self, number: u16) -> Result {
        let qp = self.qp(number)?;
        if !self.cluster.config.passive && !qp.borrow().abandoned {
            self.cluster.pass(Instant::now()).flush_last_sends(&mut qp.borrow_mut());
        }
        qp.borrow().end_loans();
        self.nic()?.0.remove_qp(&qp.borrow());
        self.cluster.remember(&qp.borrow());
        self.cluster.engine.schedule.forget(&Watched::Qp(qp));
        Ok(())
    }

    /// Makes a counter that the device keeps in the first 8 bytes of `word`, and zeroes them.
    /// Returns its number. A completion counter of the verbs is two of these.
    pub fn create_counter(&mut self, word: Window) -> Result<u32> {
        let (nic, profile) = self.nic()?;
        require(profile.counters, Refusal::Unsupported)?;
        require(!nic.counters.is_full(), Refusal::OutOfResources)?;
        let counter = Counter::new(word, profile.max_counter_value)?;
        nic.counters.insert(|_| Rc::new(RefCell::new(counter))).ok_or(Refusal::OutOfResources)
    }

    /// Destroys a counter that is attached to no QP.
    pub fn destroy_counter(&mut self, number: u32) -> Result {
        let counters = &mut self.nic()?.0.counters;
        let counter = counters.get(number).ok_or(Refusal::IllegalParameter)?;
        require(Rc::strong_count(counter) == 1, Refusal::Busy)?;
        counters.remove(number);
        Ok(())
    }

    /// Sets a counter, or adds to it. Adding wraps at the profile's maximum, and setting above it is refused.
    pub fn modify_counter(&mut self, number: u32, change: Change) -> Result {
        let counter = self.counter(number)?;
        let too_large = matches!(change, Change::Set(value) if value > self.cluster.config.profile.max_counter_value);
        require(!too_large, Refusal::IllegalParameter)?;
        self.cluster.engine.publisher.change(&counter, change, self.cluster.injector.counter_lag(self.id));
        Ok(())
    }

    /// Makes a counter count events of a QP that is in the reset or init state. An event has one counter.
    pub fn attach_counter(&mut self, qp: u16, counter: u32, events: CounterEvents) -> Result {
        let (qp, counter) = (self.qp(qp)?, self.counter(counter)?);
        let (mut qp, operations) = (qp.borrow_mut(), events.completions | events.errors);
        require(operations < 1 << 6, Refusal::IllegalParameter)?;
        require(events.places().all(|(outcome, bit)| qp.counters[outcome][bit].is_none()), Refusal::Busy)?;
        require(operations & !self.cluster.config.profile.counter_ops == 0, Refusal::Unsupported)?;
        require(matches!(qp.state, QpState::Reset | QpState::Init), Refusal::IllegalParameter)?;
        events.places().for_each(|(outcome, bit)| qp.counters[outcome][bit] = Some(Rc::clone(&counter)));
        Ok(())
    }

    /// Undoes `attach_counter`, for events that all have this counter.
    pub fn detach_counter(&mut self, qp: u16, counter: u32, events: CounterEvents) -> Result {
        let (qp, counter) = (self.qp(qp)?, self.counter(counter)?);
        let counters = &mut qp.borrow_mut().counters;
        let is_this = |place: &Option<_>| place.as_ref().is_some_and(|attached| Rc::ptr_eq(attached, &counter));
        require(events.places().all(|(outcome, bit)| is_this(&counters[outcome][bit])), Refusal::IllegalParameter)?;
        events.places().for_each(|(outcome, bit)| counters[outcome][bit] = None);
        Ok(())
    }

    /// The port's counters.
    pub fn get_stats(&mut self) -> Result<PortCounters> {
        Ok(*self.nic()?.0.port.borrow())
    }
}

/// Checks a new QP's features and the geometry of its rings.
fn qp_shape(profile: &Profile, request: &CreateQp) -> Result<QpShape> {
    let CreateQp { transport, unsolicited_writes, id64, ref send, ref receive, .. } = *request;
    let supported = (profile.unsolicited_write_recv || !unsolicited_writes) && (profile.request_id_64 || !id64);
    require(supported, Refusal::Unsupported)?;

    let (depth, bytes) = (u64::from(send.depth), send.ring.length());
    let wqe_size = bytes.checked_div(depth).unwrap_or(64);
    let depths = profile.min_sq_wr.into()..=profile.max_sq_depth;
    let send_fits = (depth == 0 || (depth.is_power_of_two() && depths.contains(&send.depth)))
        && bytes == depth * wqe_size
        && bytes <= profile.max_llq_size.into()
        && (wqe_size == 64 || (wqe_size == 128 && profile.max_inline() > 32));

    let descriptors = receive.ring.length() / u64::from(RECEIVE_DESCRIPTOR_SIZE);
    let receive_fits = (descriptors == 0 || descriptors.is_power_of_two())
        && receive.ring.length() % u64::from(RECEIVE_DESCRIPTOR_SIZE) == 0
        && (receive.depth.into()..=profile.max_rq_depth.into()).contains(&descriptors);
    require(send_fits && receive_fits, Refusal::IllegalParameter)?;
    Ok(QpShape { transport, wqe_size: wqe_size as u32, unsolicited_writes, id64 })
}
