// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! An endpoint: posting, polling and waiting, on either way to the device.

mod admit;
mod direct;
mod objects;
mod records;
mod slots;
pub mod study;
mod verbs;

use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{fmt, iter, mem};

use efa_abi::efadv::efadv_sq_depth_attr;
use efa_abi::verbs::ibv_qp_cap;
use efa_core::rarely;
use efa_core::wire::wqe::{SEND_BUFFERS, WQE128_INLINE_BYTES};

use self::admit::{Many, NEVER, Requests, Rules};
use self::direct::Rings;
use self::objects::Objects;
use self::slots::{InFlight, Slots};
use self::verbs::Provider;
use crate::completion::Completion;
use crate::device::{Capability, Device};
use crate::domain::{Address, Domain};
use crate::error::{Error, Result, at_most};
use crate::library::DepthQuery;
use crate::options::{Calls, Options, Transport, UD_PREFIX, Verbs, Way};
use crate::request::{Memory, Refused, Request};
use crate::wait::wait_for;

/// The kernel keeps the keys above this for privileged processes.
const MAX_QKEY: u32 = u32::MAX >> 1;

/// A queue pair with a completion queue of its own. It can talk to any number of peers.
///
/// It has no lock: give each thread its own. Dropping it cancels what is in flight, delivered or not, and only then frees
/// the memory.
pub struct Endpoint {
    // The fields are dropped in this order: the users of the rings, then the queues, and last the memory.
    path: Path,
    objects: Objects,
    in_flight: InFlight,
    rules: Rules,
    address: Address,
}

enum Path {
    Direct(Rings),
    Verbs(Box<Provider>),
}

impl Endpoint {
    /// Creates an endpoint that is ready for traffic.
    pub fn new(domain: &Domain, options: &Options) -> Result<Self> {
        let device = domain.device();
        let (cap, cq_depth) = size(device, options)?;
        let qkey = options.qkey.unwrap_or_else(|| RandomState::new().hash_one(()) as u32 & MAX_QKEY);
        at_most("qkey", qkey.into(), MAX_QKEY)?;
        let (verbs, is_direct) = match options.way {
            Way::Direct => (Verbs::default(), direct::is_offered(device)?),
            Way::Verbs(verbs) => (verbs, false),
        };
        let objects = Objects::new(domain, options, verbs, cap, cq_depth, qkey, 0)?;
        let depths @ [send_depth, receive_depth] = [options.send_depth as u16, options.receive_depth as u16];
        // SAFETY: the objects are new, only the path will post and poll, and it is dropped first.
        let path = unsafe {
            match is_direct.then(|| Rings::new(&objects, depths)) {
                Some(Ok(rings)) => Path::Direct(rings),
                _ => Path::Verbs(Provider::new(&objects, verbs, depths)),
            }
        };
        let prefix = if options.transport == Transport::Ud { UD_PREFIX as u8 } else { 0 };
        Ok(Self {
            path,
            in_flight: InFlight { sends: Slots::new(send_depth), receives: Slots::new(receive_depth), prefix },
            rules: rules(domain, options.transport, verbs.post, &cap),
            address: Address { gid: device.gid(), qp: objects.qp_number(), qkey },
            objects,
        })
    }

    /// Gives the address at which peers reach it.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Gives its domain.
    pub fn domain(&self) -> &Domain {
        &self.objects.domain
    }

    /// Says which way to the device it has taken.
    pub fn way(&self) -> Way {
        match &self.path {
            Path::Direct(_) => Way::Direct,
            Path::Verbs(provider) => Way::Verbs(provider.verbs),
        }
    }

    /// Gives its `ibv_qp`, for queries that this crate lacks. Nothing else may post to it, poll it or change its state.
    pub fn as_raw(&self) -> *mut c_void {
        self.objects.qp.raw().cast()
    }

    /// Posts a request. Each one has a completion, which must be polled.
    #[inline(always)]
    pub fn post(&mut self, request: Request) -> Result<(), Refused> {
        self.post_requests(request)
    }

    /// Posts requests with one doorbell, or as few as the device allows. That is much faster than one at a time.
    ///
    /// It stops at the first that is refused, and takes no more from the iterator. Those before it are posted.
    #[inline(always)]
    pub fn post_all<'a>(&mut self, requests: impl IntoIterator<Item = Request<'a>>) -> Result<(), Refused> {
        self.post_requests(Many(requests.into_iter()))
    }

    #[inline(always)]
    fn post_requests<'a>(&mut self, requests: impl Requests<'a>) -> Result<(), Refused> {
        let (rules, slots) = (&self.rules, &mut self.in_flight.sends);
        match &mut self.path {
            Path::Direct(rings) => rings.post(rules, slots, requests),
            Path::Verbs(provider) => aside(provider.post(rules, slots, requests.for_call())),
        }
    }

    /// Posts a receive, which any peer's message may take. Its completion will have this `id`.
    #[inline(always)]
    pub fn receive<'a>(&mut self, id: u64, memory: impl Into<Memory<'a>>) -> Result<(), Refused> {
        self.receive_all(iter::once((id, memory)))
    }

    /// Posts receives, each with its id, as [`Self::post_all`] posts requests.
    #[inline(always)]
    pub fn receive_all<'a>(
        &mut self,
        receives: impl IntoIterator<Item = (u64, impl Into<Memory<'a>>)>,
    ) -> Result<(), Refused> {
        let (slots, receives) =
            (&mut self.in_flight.receives, receives.into_iter().map(|(id, memory)| (id, memory.into())));
        match &mut self.path {
            Path::Direct(rings) => rings.receive(&self.rules, slots, receives),
            Path::Verbs(provider) => aside(provider.receive(&self.rules, slots, receives)),
        }
    }

    /// Gives `each` the completions that are ready, up to `most`, and counts them. It does not wait.
    ///
    /// A request that has failed is a completion like any other. This fails only if the device or the provider misbehaves.
    #[inline(always)]
    pub fn poll(&mut self, most: usize, each: impl FnMut(Completion)) -> Result<usize> {
        match &mut self.path {
            Path::Direct(rings) => rings.poll(&mut self.in_flight, most, each),
            Path::Verbs(provider) => aside(provider.poll(&mut self.in_flight, most, each)),
        }
    }

    /// Takes one completion, if one is ready.
    #[inline]
    pub fn poll_one(&mut self) -> Result<Option<Completion>> {
        let mut taken = None;
        self.poll(1, |completion| taken = Some(completion))?;
        Ok(taken)
    }

    /// Waits for one completion. With [`Options::events`] it sleeps, and otherwise it polls as [`wait_for`] does.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        if self.event_fd().is_none() {
            return wait_for(timeout, || self.poll_one())?.ok_or(Error::TimedOut(timeout));
        }
        let (start, mut is_armed) = (Instant::now(), false);
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            match self.poll_one()? {
                Some(completion) => return Ok(completion),
                None if left.is_zero() => return Err(Error::TimedOut(timeout)),
                None if is_armed => is_armed = !self.take_event(left)?,
                None => is_armed = self.arm().map(|()| true)?,
            }
        }
    }

    /// Gives the descriptor that is readable while an event waits, if the endpoint has [`Options::events`].
    ///
    /// To sleep in an event loop, [`Self::arm`] the endpoint and then poll until it is empty. When the descriptor becomes
    /// readable, call [`Self::take_event`] and start again.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.objects.event_fd()
    }

    /// Asks for one event, at the next completion.
    pub fn arm(&mut self) -> Result<()> {
        self.objects.channel()?;
        match &mut self.path {
            Path::Direct(rings) => rings.cq.arm().then_some(()).ok_or(Error::Unsupported("the CQ has no doorbell")),
            Path::Verbs(provider) => provider.arm(),
        }
    }

    /// Waits for an event, and tells whether one came. A signal ends the wait. An event may be for a completion that has
    /// already been polled.
    pub fn take_event(&mut self, timeout: Duration) -> Result<bool> {
        let came = self.objects.take_event(timeout)?;
        if let (true, Path::Direct(rings)) = (came, &self.path) {
            rings.cq.count_event();
        }
        Ok(came)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("address", &self.address).field("way", &self.way()).finish_non_exhaustive()
    }
}

/// Passes on a result of the way through the verbs. That way is a call in any case, so this moves it out of the direct
/// way's straight line, and gives it a result of its own in memory.
#[inline(always)]
fn aside<T, E>(result: Result<T, E>) -> Result<T, E> {
    rarely();
    let value = result?;
    Ok(value)
}

/// Checks the options against the device, and gives the capacities of the QP and the depth of the CQ.
fn size(device: &Device, options: &Options) -> Result<(ibv_qp_cap, u32)> {
    let (limits, &Options { send_depth, receive_depth, unsolicited_writes, .. }) = (device.limits(), options);
    let inline_bytes = options.inline_bytes.unwrap_or(limits.inline_bytes);
    let completions: u64 = [send_depth, receive_depth, unsolicited_writes].into_iter().map(u64::from).sum();
    at_most("send_depth", send_depth.into(), limits.send_depth.min(u16::MAX.into()))?;
    at_most("receive_depth", receive_depth.into(), limits.receive_depth.min(u16::MAX.into()))?;
    at_most("send_depth + receive_depth + unsolicited_writes", completions, limits.cq_depth)?;
    at_most("inline_bytes", inline_bytes.into(), limits.wide_inline_bytes.min(WQE128_INLINE_BYTES))?;
    if let Some(limit) = send_ring_requests(device, inline_bytes) {
        at_most("send_depth, with this inline_bytes,", send_depth.into(), limit)?;
    }
    if unsolicited_writes != 0
        && !(options.transport == Transport::Srd && device.has(Capability::UnsolicitedWriteReceive))
    {
        return Err(Error::Unsupported("unsolicited writes need SRD, and a device that has them"));
    }
    // The stock provider crashes on some empty queues.
    let cap = ibv_qp_cap {
        max_send_wr: send_depth.max(1),
        max_recv_wr: receive_depth.max(1),
        max_send_sge: limits.send_sges.min(SEND_BUFFERS),
        max_recv_sge: 1,
        max_inline_data: inline_bytes,
    };
    Ok((cap, completions.max(1) as u32))
}

/// How many requests fit the device's memory for one send queue. Every provider that has wide requests can say.
fn send_ring_requests(device: &Device, inline_bytes: u32) -> Option<u32> {
    let query = DepthQuery::find().ok()?.efadv_get_max_sq_depth;
    // SAFETY: the context is open, zeroes are valid attributes, and their size is passed.
    let depth = unsafe {
        let mut attr = efadv_sq_depth_attr { max_inline_data: inline_bytes, ..mem::zeroed() };
        query(device.context.raw(), &mut attr, size_of_val(&attr) as u32)
    };
    depth.try_into().ok()
}

fn rules(domain: &Domain, transport: Transport, post: Calls, cap: &ibv_qp_cap) -> Rules {
    let (device, limits) = (domain.device(), domain.device().limits());
    let only_if = |is_possible, limit: u32| if is_possible { limit.into() } else { NEVER };
    let has_rdma = transport == Transport::Srd && post == Calls::Extended && limits.rdma_sges != 0;
    let message =
        if transport == Transport::Ud { limits.mtu_bytes.min(limits.message_bytes) } else { limits.message_bytes };
    Rules {
        domain: domain.id(),
        inline: cap.max_inline_data.into(),
        message: message.into(),
        with_header: only_if(cap.max_send_sge >= 2, message),
        read: only_if(has_rdma && device.has(Capability::RdmaRead), limits.rdma_bytes),
        write: only_if(has_rdma && device.has(Capability::RdmaWrite), limits.rdma_bytes),
    }
}
