// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One attempt at a request: the sender's checks, the way to the peer, the peer's checks, and the
//! bytes.

use std::ops::Range;
use std::rc::Rc;

use super::Shared;
use super::domain::access;
use super::pass::{Activity, CHUNK, Pass, Work};
use super::qp::{Qp, QpShape, Receive, Request, Transport};
use super::wire::{Arrival, Completion, Operation, UNKNOWN_AH, Wqe};
use crate::fabric::Gid;
use crate::memory::{MemoryError, Window};
use crate::status::Status;

/// What comes of one attempt.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    /// The request never left.
    Local(Status),
    /// The peer has dealt with it.
    Remote(Status),
    /// A slow link has yet to bring it to the peer.
    InTransit,
    /// Part of the payload has moved.
    Moving,
    /// The peer has no receive posted.
    NotReady,
    /// Nothing comes back.
    Silence,
}

/// What travels with a request about its origin.
pub struct Sender {
    gid: Gid,
    qp: u16,
    shape: QpShape,
    /// The WQE's own buffers.
    pub local: Vec<Window>,
}

/// Calls `copy` for each piece of the range `offset..offset + length` of a list of windows.
fn for_pieces(
    windows: &[Window],
    mut offset: u64,
    length: usize,
    mut copy: impl FnMut(&Window, u64, Range<usize>) -> Result<(), MemoryError>,
) -> Result<(), MemoryError> {
    let mut done = 0;
    for window in windows {
        let piece = window.length().saturating_sub(offset).min((length - done) as u64) as usize;
        match copy(window, offset.min(window.length()), done..done + piece) {
            Ok(()) | Err(MemoryError::Unmapped) => done += piece,
            Err(error) => return Err(error),
        }
        offset = offset.saturating_sub(window.length());
    }
    Ok(())
}

fn gather(windows: &[Window], offset: u32, bytes: &mut [u8]) -> Result<(), MemoryError> {
    for_pieces(windows, offset.into(), bytes.len(), |window, at, piece| {
        window.read(at, &mut bytes[piece.clone()]).inspect_err(|_| bytes[piece].fill(0))
    })
}

fn scatter(windows: &[Window], offset: u32, bytes: &[u8]) -> Result<(), MemoryError> {
    for_pieces(windows, offset.into(), bytes.len(), |window, at, piece| window.write(at, &bytes[piece]))
}

impl Pass<'_> {
    /// Makes one attempt to carry a request to its peer.
    pub(super) fn transmit(&mut self, shared: &Shared<Qp>, request: &mut Request) -> Answer {
        let (origin, checked) = (shared.borrow().nic, self.check_locally(&shared.borrow(), request));
        let (sender, operation) = match checked {
            Ok(checked) => checked,
            Err(status) => return Answer::Local(status),
        };
        let Some(target) = request.target else { return Answer::Silence };
        let (nic, link, number) = (self.nic(target), self.fabric.link(origin, target), request.wqe.destination());
        if self.now < request.due + link.delay {
            return Answer::InTransit;
        }
        if link.cut || request.lost || nic.is_silent(number) {
            return Answer::Silence;
        }
        let answer = nic.qp(number).map_or(Ok(refusal(request)), |shared| {
            let mut peer = shared.borrow_mut();
            // A QP that hears from a peer is likely to reply.
            self.engine.schedule.keep_busy(shared, &mut peer, self.now);
            self.respond(&mut peer, &sender, operation, request)
        });
        let mut qp = shared.borrow_mut();
        match answer {
            Ok(answer) => {
                qp.answered_by.insert(target);
                request.answered = Some(self.now);
                answer
            }
            Err(MemoryError::Denied) => {
                let reason = "the device is no longer allowed to reach this program's memory, or its peer's";
                self.violation(&mut qp, &reason.into());
                Answer::Local(Status::QP_ERROR)
            }
            // One of the two owners has just died, and the front end has yet to say so.
            Err(_) => Answer::Silence,
        }
    }

    /// The checks that the sending NIC makes before a request leaves.
    pub(super) fn check_locally(&self, qp: &Qp, request: &Request) -> Result<(Sender, Operation), Status> {
        request.verdict.map_or(Ok(()), Err)?;
        let (profile, wqe) = (&self.config.profile, &request.wqe);
        let reliable = qp.shape.transport == Transport::Srd;
        let (operation, limit, rights) = match wqe.operation() {
            Some(Operation::Send) => (Operation::Send, profile.max_message_size, access::LOCAL_READ),
            Some(Operation::Read) if reliable && profile.rdma_read && wqe.immediate().is_none() => {
                (Operation::Read, profile.max_rdma_size, access::LOCAL_WRITE)
            }
            Some(Operation::Write) if reliable && profile.rdma_write => {
                (Operation::Write, profile.max_rdma_size, access::LOCAL_READ)
            }
            _ => return Err(Status::UNSUPPORTED_OPERATION),
        };
        request.route.as_ref().ok_or(Status::BAD_AH)?.upgrade().ok_or(Status::FLUSHED)?;
        if wqe.length() > limit.into() {
            return Err(Status::TOO_LONG);
        }
        let local = self.nic(qp.nic).domains.translate(qp.pd, wqe.buffers(), rights).ok_or(Status::BAD_LKEY)?;
        Ok((Sender { gid: qp.gid, qp: qp.number, shape: qp.shape, local }, operation))
    }

    fn respond(
        &mut self,
        peer: &mut Qp,
        sender: &Sender,
        operation: Operation,
        request: &mut Request,
    ) -> Result<Answer, MemoryError> {
        let wqe = &request.wqe;
        if !accepts(peer, sender, request) {
            return Ok(refusal(request));
        }
        request.peer_incarnation = Some(Rc::downgrade(&peer.incarnation));
        let arrival = Arrival {
            length: wqe.length() as u32,
            ah: self.nic(peer.nic).domains.route_number(peer.pd, sender.gid).unwrap_or(UNKNOWN_AH),
            source_qp: sender.qp,
            source_gid: sender.gid,
            immediate: wqe.immediate(),
            unsolicited: false,
        };
        match operation {
            Operation::Send => self.receive_message(peer, sender, request, arrival),
            Operation::Read | Operation::Write => self.serve_rdma(peer, sender, operation, request, arrival),
        }
    }

    /// Copies part of a WQE's outgoing payload to `target`, which it enters at `skip`.
    fn deliver(
        &mut self,
        sender: &Sender,
        wqe: &Wqe,
        (offset, length): (u32, usize),
        target: &[Window],
        skip: u32,
    ) -> Result<(), MemoryError> {
        if let Some(inline) = wqe.inline() {
            return scatter(target, skip, inline);
        }
        let staging = self.engine.staging(length);
        gather(&sender.local, offset, staging)?;
        scatter(target, skip + offset, staging)
    }

    fn receive_message(
        &mut self,
        peer: &mut Qp,
        sender: &Sender,
        request: &Request,
        mut arrival: Arrival,
    ) -> Result<Answer, MemoryError> {
        let Some(receive) = self.next_receive(peer) else {
            return Ok(Answer::NotReady);
        };
        let prefix = peer.shape.transport.prefix();
        let room: u32 = receive.buffers.iter().map(|buffer| buffer.length).sum();
        let target =
            self.nic(peer.nic).domains.translate(peer.pd, receive.buffers.iter().copied(), access::LOCAL_WRITE);
        let (here, there) = match target {
            None => (Status::BAD_LKEY, Status::BAD_RESPONSE),
            Some(_) if room < prefix + arrival.length => (Status::TOO_LONG, Status::RECEIVE_TOO_SHORT),
            Some(_) if request.delivered => (Status::OK, Status::OK),
            Some(target) => {
                self.deliver(sender, &request.wqe, (0, arrival.length as usize), &target, prefix)?;
                (Status::OK, Status::OK)
            }
        };
        peer.consume(&receive);
        self.account(peer, Work::Recv, here, arrival.length);
        arrival.length += prefix;
        self.report_arrival(peer, receive.id, Operation::Send, here, arrival);
        Ok(Answer::Remote(there))
    }

    fn serve_rdma(
        &mut self,
        peer: &mut Qp,
        sender: &Sender,
        operation: Operation,
        request: &mut Request,
        mut arrival: Arrival,
    ) -> Result<Answer, MemoryError> {
        let (wqe, reading) = (&request.wqe, operation == Operation::Read);
        if arrival.ah == UNKNOWN_AH {
            return Ok(Answer::Remote(Status::UNKNOWN_PEER));
        }
        let notifies = arrival.immediate.is_some();
        if notifies && sender.shape.unsolicited_writes != peer.shape.unsolicited_writes {
            return Ok(Answer::Remote(Status::FEATURE_MISMATCH));
        }
        let rights = if reading { access::REMOTE_READ } else { access::REMOTE_WRITE };
        let Some(remote) = self.nic(peer.nic).domains.translate(peer.pd, std::iter::once(wqe.remote()), rights) else {
            return Ok(Answer::Remote(Status::BAD_RKEY));
        };
        arrival.unsolicited = peer.shape.unsolicited_writes;
        let mut receive = None;
        if notifies && !arrival.unsolicited {
            receive = self.next_receive(peer);
            if receive.is_none() {
                return Ok(Answer::NotReady);
            }
        }

        let (offset, length) = (request.progress, CHUNK.min((arrival.length - request.progress) as usize));
        if reading {
            let staging = self.engine.staging(length);
            gather(&remote, offset, staging)?;
            scatter(&sender.local, offset, staging)?;
        } else {
            self.deliver(sender, wqe, (offset, length), &remote, 0)?;
        }
        request.progress += length as u32;
        self.note(Activity::Worked);
        if request.progress < arrival.length {
            return Ok(Answer::Moving);
        }
        self.account(peer, if reading { Work::RemoteRead } else { Work::RemoteWrite }, Status::OK, arrival.length);
        if notifies {
            self.complete_receive(peer, receive.as_ref(), operation, Status::OK, arrival);
        }
        Ok(Answer::Remote(Status::OK))
    }

    pub(super) fn next_receive(&mut self, qp: &mut Qp) -> Option<Receive> {
        qp.peek_receive(0, self.config.profile.max_rq_sge).unwrap_or_else(|rule| {
            qp.rq.halted = true;
            self.violation(qp, &rule);
            None
        })
    }

    /// Completes a receive whose buffers took no bytes or, with none, reports an unsolicited write.
    pub(super) fn complete_receive(
        &mut self,
        qp: &mut Qp,
        receive: Option<&Receive>,
        operation: Operation,
        status: Status,
        arrival: Arrival,
    ) {
        if let Some(receive) = receive {
            qp.consume(receive);
            self.account(qp, Work::Recv, status, 0);
        }
        self.report_arrival(qp, receive.map_or(0, |receive| receive.id), operation, status, arrival);
    }

    fn report_arrival(&mut self, qp: &Qp, id: u16, operation: Operation, status: Status, arrival: Arrival) {
        self.write_completion(
            qp,
            &Completion { id: id.into(), qp: qp.number, status, operation, arrival: Some(arrival) },
        );
    }
}

/// Whether a QP can take a request at all.
pub fn accepts(peer: &Qp, sender: &Sender, request: &Request) -> bool {
    request.peer_incarnation.as_ref().is_none_or(|incarnation| incarnation.strong_count() > 0)
        && peer.state.receives()
        && peer.shape.transport == sender.shape.transport
        && peer.qkey == request.wqe.qkey()
}

/// The answer for a QP that cannot take the request: it never could, or it went away midway.
fn refusal(request: &Request) -> Answer {
    Answer::Remote(if request.peer_incarnation.is_some() { Status::ABORTED } else { Status::BAD_DESTINATION })
}
