// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One attempt at a request: the sender's checks, the way to the peer, the peer's checks, and the
//! bytes.

use std::rc::Rc;

use super::Shared;
use super::domain::access;
use super::flight::Request;
use super::landing::{Miss, Source, Transfer};
use super::nic::Health;
use super::pass::{Activity, Pass, Work};
use super::qp::{Qp, QpShape, Receive, Transport};
use super::watch::subject_of;
use super::wire::{Arrival, Buffer, Completion, Operation, UNKNOWN_AH, Wqe};
use crate::fabric::{Gid, NicId};
use crate::hazard::{Kind, Subject};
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
    subject: Subject,
    gid: Gid,
    shape: QpShape,
    /// The WQE's own buffers.
    pub local: Vec<Window>,
}

impl Sender {
    /// Where the payload of a send or a write comes from.
    fn source<'a>(&'a self, wqe: &'a Wqe) -> Source<'a> {
        wqe.inline().map_or(Source::Buffers(&self.local), Source::Inline)
    }
}

impl Pass<'_> {
    /// Makes one attempt to carry a request to its peer.
    pub(super) fn transmit(&mut self, shared: &Shared<Qp>, request: &mut Request) -> Answer {
        let origin = shared.borrow().nic;
        if let (Some(status), Some(target)) = (request.outcome, request.target) {
            let is_heard = self.reaches(origin, target) && self.reaches(target, origin) && !request.loses_ack;
            return if is_heard { Answer::Remote(status) } else { Answer::Silence };
        }
        let (sender, operation) = match self.check_locally(&shared.borrow(), request) {
            Ok(checked) => checked,
            Err(status) => return Answer::Local(status),
        };
        let Some(target) = request.target else { return Answer::Silence };
        if self.now < request.due + self.fabric.link(origin, target).delay {
            return Answer::InTransit;
        }
        let has_way_back = sender.shape.transport == Transport::Ud || self.reaches(target, origin);
        if !self.reaches(origin, target) || request.lost || (operation == Operation::Read && !has_way_back) {
            return Answer::Silence;
        }
        let peer = self.nic(target).qp(request.wqe.destination()).filter(|peer| !peer.borrow().abandoned);
        let answer = peer.map_or(Ok(no_such_qp(request)), |shared| {
            let mut peer = shared.borrow_mut();
            let answer = self.respond(&mut peer, &sender, operation, request);
            if answer != Ok(Answer::NotReady) {
                // A QP that hears from a peer is likely to reply.
                self.engine.schedule.keep_busy(shared, &mut peer, self.now);
            }
            answer
        });
        let mut qp = shared.borrow_mut();
        match answer {
            Ok(Answer::Remote(status)) if !has_way_back || request.loses_ack => {
                if has_way_back {
                    qp.answered_by.insert(target);
                }
                request.outcome = Some(status);
                Answer::Silence
            }
            Ok(Answer::NotReady) if !has_way_back => Answer::Silence,
            Ok(answer) if !has_way_back => answer,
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

    /// Whether a packet gets from one NIC to another.
    fn reaches(&self, from: NicId, to: NicId) -> bool {
        self.nic(to).health == Health::Up && !self.fabric.link(from, to).cut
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
        let domains = &self.nic(qp.nic).domains;
        let local = if wqe.is_rdma() && wqe.inline().is_none() {
            // Even RDMA of no bytes needs one buffer with a valid key.
            wqe.buffers().next().and_then(|buffer| domains.window(qp.pd, buffer, rights)).map(|window| vec![window])
        } else {
            domains.translate(qp.pd, wqe.buffers(), rights)
        };
        let local = local.ok_or(Status::BAD_LKEY)?;
        Ok((Sender { subject: subject_of(qp, wqe), gid: qp.gid, shape: qp.shape, local }, operation))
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
            source_qp: sender.subject.qp,
            source_gid: sender.gid,
            immediate: wqe.immediate(),
            unsolicited: false,
        };
        match operation {
            Operation::Send => self.receive_message(peer, sender, request, arrival),
            Operation::Read | Operation::Write => self.serve_rdma(peer, sender, operation, request, arrival),
        }
    }

    /// Reports memory that is no longer what was registered. Any other miss is passed on.
    fn report_miss(
        &mut self,
        miss: Miss,
        subject: Subject,
        buffers: impl Iterator<Item = Buffer>,
    ) -> Result<(), MemoryError> {
        if miss.error != MemoryError::Unmapped {
            return Err(miss.error);
        }
        let mut offset = miss.offset;
        for Buffer { address, length, key } in buffers {
            if offset < length.into() {
                let address = address + offset;
                let deed = format!(
                    "uses key {key:#x} at {address:#x}, whose pages have been unmapped or replaced since registration"
                );
                self.hazard(Kind::StaleRegistration, subject, address, &deed);
                break;
            }
            offset -= u64::from(length);
        }
        Ok(())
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
        let (wqe, prefix) = (&request.wqe, peer.shape.transport.prefix());
        let subject = peer.subject("receive", receive.id.into());
        self.watch_empty_buffers(peer, subject, receive.buffers.iter().copied());
        let room: u32 = receive.buffers.iter().map(|buffer| buffer.length).sum();
        let target =
            self.nic(peer.nic).domains.translate(peer.pd, receive.buffers.iter().copied(), access::LOCAL_WRITE);
        let (here, there) = match target {
            None => (Status::BAD_LKEY, Status::BAD_RESPONSE),
            Some(_) if room < prefix + arrival.length => (Status::TOO_LONG, Status::RECEIVE_TOO_SHORT),
            Some(_) if request.delivered => (Status::OK, Status::OK),
            Some(target) => {
                let length = arrival.length;
                let transfer = Transfer { source: sender.source(wqe), target: &target, skip: prefix, length };
                match self.land(&transfer, &mut (0..length)) {
                    Ok(()) => (Status::OK, Status::OK),
                    Err(miss) if miss.in_target => {
                        self.report_miss(miss, subject, receive.buffers.iter().copied())?;
                        (Status::BAD_LKEY, Status::BAD_RESPONSE)
                    }
                    Err(miss) => {
                        self.report_miss(miss, sender.subject, wqe.buffers())?;
                        return Ok(Answer::Local(Status::BAD_LKEY));
                    }
                }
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

        let subject = peer.subject(if reading { "a peer's read" } else { "a peer's write" }, wqe.id());
        self.watch_empty_buffers(peer, subject, std::iter::once(wqe.remote()));
        let (source, target) =
            if reading { (Source::Buffers(&remote), &sender.local) } else { (sender.source(wqe), &remote) };
        match self.land(&Transfer { source, target, skip: 0, length: arrival.length }, &mut request.unmoved) {
            Ok(()) => {}
            Err(miss) if miss.in_target == reading => {
                self.report_miss(miss, sender.subject, wqe.buffers())?;
                return Ok(Answer::Local(Status::BAD_LKEY));
            }
            Err(miss) => {
                self.report_miss(miss, subject, std::iter::once(wqe.remote()))?;
                return Ok(Answer::Remote(Status::BAD_RKEY));
            }
        }
        self.note(Activity::Worked);
        if !request.unmoved.is_empty() {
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

    fn report_arrival(&mut self, qp: &mut Qp, id: u16, operation: Operation, status: Status, arrival: Arrival) {
        self.write_completion(
            qp,
            &Completion { id: id.into(), qp: qp.number, status, operation, arrival: Some(arrival) },
        );
    }
}

/// Whether a QP can take a request at all.
pub fn accepts(peer: &Qp, sender: &Sender, request: &Request) -> bool {
    request.peer_incarnation.as_ref().is_none_or(|incarnation| incarnation.strong_count() > 0)
        && !peer.abandoned
        && peer.state.receives()
        && peer.shape.transport == sender.shape.transport
        && peer.qkey == request.wqe.qkey()
}

/// The answer for a QP that does not exist, or no longer does.
fn no_such_qp(request: &Request) -> Answer {
    let is_partly_done = (request.unmoved.len() as u64) < request.wqe.length();
    Answer::Remote(if is_partly_done { Status::ABORTED } else { Status::BAD_DESTINATION })
}

/// The answer for a QP that cannot take the request: it never could, or it went away midway.
fn refusal(request: &Request) -> Answer {
    Answer::Remote(if request.peer_incarnation.is_some() { Status::ABORTED } else { Status::BAD_DESTINATION })
}
