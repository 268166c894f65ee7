// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What both ways do before the device hears of a request: check it, and take over its memory.

#![forbid(unsafe_code)]

use efa_core::wire::wqe::Operation;
use efa_core::{rarely, wire};

use super::slots::Slots;
use crate::domain::DomainId;
use crate::error::Error;
use crate::region::Part;
use crate::request::{Head, Memory, Message, Refused, Request};

/// The longest data of some kind, or [`NEVER`].
pub type Limit = i64;
/// The limit of something that the endpoint cannot do, which even a length of 0 is above.
pub const NEVER: Limit = -1;

/// The device would take such a receive, and then fail the message that it was used for.
const FOREIGN_MEMORY: Error = Error::Invalid("the memory is of another domain than the endpoint");

/// What an endpoint's requests may ask for.
pub struct Rules {
    pub domain: DomainId,
    pub inline: Limit,
    pub message: Limit,
    pub with_header: Limit,
    pub read: Limit,
    pub write: Limit,
}

/// The data of a request, as the device is told of it.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    One(wire::Buffer),
    Two([wire::Buffer; 2]),
    Inline(&'a [u8], &'a [u8]),
}

/// One request, or [`Many`]. Each has its own way to be visited, because only then does the optimiser keep a request in
/// registers: a `for` loop over many, or `try_for_each` over one, builds it in memory and takes up to three times as long.
pub trait Requests<'a>: Sized {
    /// Calls `visit` with the index of each request, and the request, until it fails.
    fn try_each(self, visit: impl FnMut(usize, Request<'a>) -> Result<(), Refused>) -> Result<(), Refused>;

    /// Gives the same requests, for a function that is not inlined.
    #[inline(always)]
    fn for_call(self) -> Self {
        self
    }
}

impl<'a> Requests<'a> for Request<'a> {
    /// Such a function takes the request's address. Unless it gets a copy, the direct way too builds the request in memory,
    /// which is 11 more stores.
    #[inline(always)]
    fn for_call(self) -> Self {
        let Self { id, head, data } = self;
        Self { id, head, data }
    }

    #[inline(always)]
    fn try_each(self, mut visit: impl FnMut(usize, Self) -> Result<(), Refused>) -> Result<(), Refused> {
        visit(0, self)
    }
}

/// The requests of an iterator.
pub struct Many<I>(pub I);

impl<'a, I: Iterator<Item = Request<'a>>> Requests<'a> for Many<I> {
    #[inline(always)]
    fn try_each(self, mut visit: impl FnMut(usize, Request<'a>) -> Result<(), Refused>) -> Result<(), Refused> {
        self.0.enumerate().try_for_each(
            #[inline(always)]
            |(index, request)| visit(index, request),
        )
    }
}

/// Where admitted requests go.
pub trait SendSink {
    fn send(&mut self, slot: u16, head: Head, data: Data);
}

/// Where admitted receives go.
pub trait ReceiveSink {
    fn receive(&mut self, slot: u16, buffer: wire::Buffer);
}

#[inline(always)]
fn describe(part: &Part, length: u32) -> wire::Buffer {
    wire::Buffer { addr: part.address, length, lkey: part.hold.lkey }
}

#[inline(always)]
fn broken<T>(rule: Error) -> Result<T, Error> {
    rarely();
    Err(rule)
}

impl Rules {
    /// Gives the data of a request that keeps the rules.
    #[inline(always)]
    fn check<'a>(&self, head: Head, message: &Message<'a>) -> Result<Data<'a>, Error> {
        let registered = match head.operation {
            Operation::Send => (self.message, "the length of a message", ""),
            Operation::RdmaRead => (
                self.read,
                "the length of a read",
                "an RDMA read needs a device that has it, SRD, and extended posting",
            ),
            Operation::RdmaWrite => (
                self.write,
                "the length of a write",
                "an RDMA write needs a device that has it, SRD, and extended posting",
            ),
        };
        let (data, length, (limit, what, lacking)) = match *message {
            Message::Registered(Memory::Buffer(ref buffer)) => (Data::One(buffer.used()), buffer.len(), registered),
            Message::Registered(Memory::Part(part)) => {
                (Data::One(describe(&part, part.length as u32)), part.length, registered)
            }
            Message::WithHeader(ref header, ref body) => (
                Data::Two([header.used(), body.used()]),
                header.len() + body.len(),
                (self.with_header, "the length of a message", "the device cannot send two buffers as one message"),
            ),
            Message::Inline(first, second) => (
                Data::Inline(first, second),
                first.len() + second.len(),
                (self.inline, "the length of an inline message", ""),
            ),
        };
        if length as Limit > limit {
            let above = |limit| Error::AboveLimit { what, value: length as u64, limit };
            return broken(u64::try_from(limit).map_or(Error::Unsupported(lacking), above));
        }
        if head.peer.domain != self.domain {
            return broken(Error::Invalid("the peer is of another domain than the endpoint"));
        }
        if !message.is_of(self.domain) {
            return broken(FOREIGN_MEMORY);
        }
        if head.operation == Operation::RdmaRead && head.immediate.is_some() {
            return broken(Error::Invalid("an RDMA read cannot have immediate data"));
        }
        Ok(data)
    }

    /// Hands requests to `sink` until one is refused. A slot holds the memory of each before the sink sees it.
    #[inline(always)]
    pub fn admit<'a>(
        &self,
        slots: &mut Slots,
        requests: impl Requests<'a>,
        sink: &mut impl SendSink,
    ) -> Result<(), Refused> {
        requests.try_each(
            #[inline(always)]
            |posted, Request { id, head, data: message }| {
                let data = match self.check(head, &message) {
                    Ok(data) => data,
                    Err(error) => return Err(Refused::new(error, posted, message)),
                };
                let Some(vacancy) = slots.vacancy() else { return Err(Refused::new(Error::Full, posted, message)) };
                sink.send(vacancy.fill(id, message), head, data);
                Ok(())
            },
        )
    }

    /// As [`Self::admit`], for receives.
    #[inline(always)]
    pub fn admit_receives<'a>(
        &self,
        slots: &mut Slots,
        receives: impl Iterator<Item = (u64, Memory<'a>)>,
        sink: &mut impl ReceiveSink,
    ) -> Result<(), Refused> {
        // A descriptor has 16 bits for the length, and no message is longer.
        let clamped = |length: usize| length.min(u16::MAX.into()) as u32;
        for (posted, (id, memory)) in receives.enumerate() {
            let buffer = match &memory {
                Memory::Buffer(buffer) => wire::Buffer { length: clamped(buffer.capacity()), ..buffer.used() },
                Memory::Part(part) => describe(part, clamped(part.length)),
            };
            let memory = Message::Registered(memory);
            if !memory.is_of(self.domain) {
                return Err(Refused::new(FOREIGN_MEMORY, posted, memory));
            }
            let Some(vacancy) = slots.vacancy() else { return Err(Refused::new(Error::Full, posted, memory)) };
            sink.receive(vacancy.fill(id, memory), buffer);
        }
        Ok(())
    }
}
