// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Requests, and the memory that they take.

use std::fmt;

use efa_core::wire::wqe::Operation;

use crate::domain::{DomainId, Peer};
use crate::error::Error;
use crate::memory::Buffer;
use crate::region::{Part, Remote};

/// Registered memory for a request or a receive.
pub enum Memory<'a> {
    /// A buffer, which the completion gives back.
    Buffer(Buffer),
    /// Part of a region.
    Part(Part<'a>),
}

impl From<Buffer> for Memory<'_> {
    #[inline(always)]
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl<'a> From<Part<'a>> for Memory<'a> {
    #[inline(always)]
    fn from(part: Part<'a>) -> Self {
        Self::Part(part)
    }
}

/// The bytes of a send.
pub enum Message<'a> {
    /// Those of registered memory.
    Registered(Memory<'a>),
    /// A header and then a body. The completion gives both back.
    WithHeader(Buffer, Buffer),
    /// A few bytes in two pieces, which are copied into the request. [`Options::inline_bytes`] is their limit.
    ///
    /// [`Options::inline_bytes`]: crate::Options::inline_bytes
    Inline(&'a [u8], &'a [u8]),
}

impl Message<'_> {
    /// Tells whether all its registered memory belongs to `domain`.
    #[inline(always)]
    pub(crate) fn is_of(&self, domain: DomainId) -> bool {
        match self {
            Self::Registered(Memory::Buffer(buffer)) => buffer.domain() == domain,
            Self::Registered(Memory::Part(part)) => part.domain == domain,
            Self::WithHeader(header, body) => header.domain() == domain && body.domain() == domain,
            Self::Inline(..) => true,
        }
    }
}

impl<'a, T: Into<Memory<'a>>> From<T> for Message<'a> {
    #[inline(always)]
    fn from(memory: T) -> Self {
        Self::Registered(memory.into())
    }
}

impl<'a> From<&'a [u8]> for Message<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self::Inline(bytes, &[])
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Message<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self::Inline(bytes, &[])
    }
}

/// A send, an RDMA read or an RDMA write, for [`Endpoint::post`](crate::Endpoint::post).
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    pub(crate) id: u64,
    pub(crate) head: Head<'a>,
    /// Only a send has anything but [`Message::Registered`].
    pub(crate) data: Message<'a>,
}

/// What the device is told of a request, apart from its data.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    pub operation: Operation,
    pub peer: &'a Peer,
    pub remote: Remote,
    pub immediate: Option<u32>,
}

impl<'a> Request<'a> {
    /// Sends a message, which takes one of the peer's receives.
    #[inline(always)]
    pub fn send(peer: &'a Peer, message: impl Into<Message<'a>>) -> Self {
        Self::new(Operation::Send, peer, message.into(), Remote { address: 0, key: 0 })
    }

    /// Copies local memory to the peer's region.
    #[inline(always)]
    pub fn write(peer: &'a Peer, from: impl Into<Memory<'a>>, to: Remote) -> Self {
        Self::new(Operation::RdmaWrite, peer, Message::Registered(from.into()), to)
    }

    /// Fills local memory from the peer's region.
    #[inline(always)]
    pub fn read(peer: &'a Peer, from: Remote, to: impl Into<Memory<'a>>) -> Self {
        Self::new(Operation::RdmaRead, peer, Message::Registered(to.into()), from)
    }

    /// Gives the request the id that its completion will have. It is 0 otherwise, and need not be unique.
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// Adds immediate data, which the peer finds in its completion. A write then has one at the peer, and takes a receive
    /// there. A read cannot have any.
    #[inline(always)]
    pub fn immediate(mut self, value: u32) -> Self {
        self.head.immediate = Some(value);
        self
    }

    #[inline(always)]
    fn new(operation: Operation, peer: &'a Peer, data: Message<'a>, remote: Remote) -> Self {
        Self { id: 0, head: Head { operation, peer, remote, immediate: None }, data }
    }
}

/// Why posting stopped, and the buffers of the request that was not posted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// The reason, which is most often [`Error::Full`].
    pub error: Error,
    /// How many requests of the batch were posted before this one.
    pub posted: usize,
    /// Its buffer, if it had one. If the provider refuses a batch, the endpoint keeps the buffers until it is dropped.
    pub buffer: Option<Buffer>,
    /// The first buffer of a [`Message::WithHeader`].
    pub header: Option<Buffer>,
}

impl Refused {
    #[inline(always)]
    pub(crate) fn new(error: Error, posted: usize, data: Message) -> Self {
        efa_core::rarely();
        let (header, buffer) = match data {
            Message::Registered(Memory::Buffer(buffer)) => (None, Some(buffer)),
            Message::WithHeader(header, buffer) => (Some(header), Some(buffer)),
            Message::Registered(Memory::Part(_)) | Message::Inline(..) => (None, None),
        };
        Self { error, posted, buffer, header }
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refused {}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}
