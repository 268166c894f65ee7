// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The server's end of a control connection. It never blocks, so a client that stalls holds up nobody.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::control::{self, MAX_DESCRIPTORS, Notice, Order};

/// No order is nearly this long.
const LONGEST_ORDER: usize = 1 << 20;

/// A client's socket, with the bytes that wait in each direction.
pub struct Connection {
    pub socket: OwnedFd,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Connection {
    /// Takes a socket that does not block.
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, incoming: Vec::new(), outgoing: Vec::new() }
    }

    /// Reads what has arrived. Returns whether the client is still there.
    pub fn fill(&mut self) -> bool {
        let mut chunk = [0; 4096];
        match net::recv(&self.socket, &mut chunk, RecvFlags::empty()) {
            Ok((length, _)) => {
                self.incoming.extend_from_slice(&chunk[..length]);
                length != 0 && self.incoming.len() <= LONGEST_ORDER
            }
            Err(errno) => errno == Errno::AGAIN,
        }
    }

    /// The next whole order that has been read.
    pub fn next_order(&mut self) -> Option<Result<Order, String>> {
        let end = self.incoming.iter().position(|&byte| byte == b'\n')?;
        let line: Vec<_> = self.incoming.drain(..=end).collect();
        Some(serde_json::from_slice(&line).map_err(|_| "the cluster runs another version of efa-sim".into()))
    }

    /// Sends a notice. What does not fit now waits for `flush`.
    pub fn send(&mut self, notice: &Notice) {
        self.outgoing.extend(control::encode(notice));
        self.flush();
    }

    /// Sends the connection's first notice, for which the socket has room, with descriptors.
    pub fn send_first(&mut self, notice: &Notice, descriptors: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        net::sendmsg(&self.socket, &[IoSlice::new(&control::encode(notice))], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }

    /// Sends what it can, and returns whether anything still waits.
    pub fn flush(&mut self) -> bool {
        match net::send(&self.socket, &self.outgoing, SendFlags::NOSIGNAL) {
            Ok(sent) => _ = self.outgoing.drain(..sent),
            Err(Errno::AGAIN) => {}
            Err(_) => self.outgoing.clear(),
        }
        self.has_outgoing()
    }

    /// Whether any notice has yet to be sent in full.
    pub fn has_outgoing(&self) -> bool {
        !self.outgoing.is_empty()
    }
}
