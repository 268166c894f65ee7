// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The end of a request or of a receive.

use crate::domain::PeerId;
use crate::error::{Error, Result, Status};
use crate::memory::Buffer;

/// What a [`Completion`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A send, a read or a write of this endpoint has ended.
    Request,
    /// A receive has ended, normally with a message.
    Receive,
    /// A peer's write with immediate data has landed. It took a receive, whose memory is unchanged, unless the endpoint
    /// has [`Options::unsolicited_writes`](crate::Options::unsolicited_writes).
    RemoteWrite,
}

/// The end of a request or of a receive, which may have failed: see [`Self::result`].
#[derive(Debug)]
#[must_use = "the request may have failed"]
pub struct Completion {
    /// The id that it was posted with, or 0 for an unsolicited write.
    pub id: u64,
    /// Its buffer, if it had one. It comes back after a failure too.
    pub buffer: Option<Buffer>,
    /// The first buffer of a [`Message::WithHeader`](crate::Message::WithHeader).
    pub header: Option<Buffer>,
    pub(crate) outcome: Outcome,
}

/// What the device has reported.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outcome {
    pub kind: Kind,
    pub status: u8,
    /// How far into the buffer a message starts. `length` includes it.
    pub prefix: u8,
    pub length: u32,
    pub immediate: Option<u32>,
    pub source: PeerId,
}

impl Outcome {
    /// The outcome of a request, or of a receive that has failed. Neither has more than its status.
    #[inline(always)]
    pub fn bare(kind: Kind, status: u8) -> Self {
        let source = PeerId { device: PeerId::UNKNOWN_DEVICE, qp: 0 };
        Self { kind, status, prefix: 0, length: 0, immediate: None, source }
    }
}

impl Completion {
    #[inline(always)]
    pub(crate) fn unsolicited(outcome: Outcome) -> Self {
        Self { id: 0, buffer: None, header: None, outcome }
    }

    /// Says what has completed.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.outcome.kind
    }

    /// Gives the device's status if it failed. A failed request may have been delivered all the same.
    #[inline]
    pub fn failure(&self) -> Option<Status> {
        (self.outcome.status != 0).then_some(Status(self.outcome.status))
    }

    /// Gives the same as an [`Error::Failed`].
    #[inline]
    pub fn result(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |status| Err(Error::Failed(status)))
    }

    /// Gives the message, if one has been received into [`Self::buffer`].
    #[inline]
    pub fn message(&self) -> Option<&[u8]> {
        let Outcome { kind: Kind::Receive, status: 0, prefix, length, .. } = self.outcome else { return None };
        self.buffer.as_ref()?.whole().get(prefix.into()..length as usize)
    }

    /// Gives the length of the message or of the peer's write, and otherwise 0.
    #[inline]
    pub fn length(&self) -> usize {
        self.outcome.length.saturating_sub(self.outcome.prefix.into()) as usize
    }

    /// Gives the immediate data of the message or of the peer's write.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.outcome.immediate
    }

    /// Says who sent the message or the write.
    #[inline]
    pub fn source(&self) -> Option<PeerId> {
        (self.outcome.kind != Kind::Request && self.outcome.status == 0).then_some(self.outcome.source)
    }
}
