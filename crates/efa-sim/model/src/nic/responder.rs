//! One attempt at a request: the sender's checks, the way to the peer, the peer's checks, and the
//! bytes.

use std::ops::Range;
use std::rc::Rc;

use super::qp::{Receive, Request};
use super::wire::{Arrival, Buffer, Completion, Operation, UNKNOWN_AH, Wqe};
use super::{Activity, CHUNK, Pass, Qp, QpShape, Status, Transport, Work};
use crate::Errno;
use crate::device::{Device, Pd, Shared, access};
use crate::identity::{DeviceId, Gid};
use crate::memory::Window;

pub enum Answer {
    /// The request never left.
    Local(Status),
    Remote(Status),
    /// Part of the payload has moved.
    Moving,
    /// The peer has no receive posted.
    NotReady,
    /// Nothing comes back from this device, or there is no such device.
    Silence(Option<DeviceId>),
}

/// One of the two processes has just died, and the machine has yet to hear of it.
struct Died;

/// What travels with a request about its origin.
pub struct Sender {
    gid: Gid,
    qp: u16,
    shape: QpShape,
    /// The WQE's own buffers.
    pub local: Vec<Window>,
}

/// A buffer of no bytes touches no memory, so its key is not looked at.
pub fn translate(pd: &Pd, buffers: impl Iterator<Item = Buffer>, rights: u32) -> Option<Vec<Window>> {
    buffers
        .filter(|buffer| buffer.length != 0)
        .map(|buffer| pd.translate(buffer.key, buffer.address, buffer.length, rights))
        .collect()
}

/// Calls `copy` for each piece of the range `offset..offset + length` of a list of windows.
fn for_pieces(
    windows: &[Window],
    mut offset: u64,
    length: usize,
    mut copy: impl FnMut(&Window, u64, Range<usize>) -> crate::Result<()>,
) -> Result<(), Died> {
    let mut done = 0;
    for window in windows {
        let piece = window.length().saturating_sub(offset).min((length - done) as u64) as usize;
        match copy(window, offset.min(window.length()), done..done + piece) {
            Err(Errno::SRCH) => return Err(Died),
            // Hardware still holds the pages of a range that was unmapped, and sees no error.
            _ => done += piece,
        }
        offset = offset.saturating_sub(window.length());
    }
    Ok(())
}

fn gather(windows: &[Window], offset: u32, bytes: &mut [u8]) -> Result<(), Died> {
    for_pieces(windows, offset.into(), bytes.len(), |window, at, piece| {
        window.read(at, &mut bytes[piece.clone()]).inspect_err(|_| bytes[piece].fill(0))
    })
}

fn scatter(windows: &[Window], offset: u32, bytes: &[u8]) -> Result<(), Died> {
    for_pieces(windows, offset.into(), bytes.len(), |window, at, piece| window.write(at, &bytes[piece]))
}

impl<'a> Pass<'a> {
    pub(super) fn transmit(&mut self, shared: &Shared<Qp>, request: &mut Request) -> Answer {
        let checked = self.check_locally(&shared.borrow(), request);
        let (sender, operation, gid) = match checked {
            Ok(checked) => checked,
            Err(status) => return Answer::Local(status),
        };
        let Some(device) = self.device_at(&gid) else {
            return Answer::Silence(None);
        };
        let number = request.wqe.destination();
        let peer = device.qps.get(&number);
        let dead = peer.map_or_else(
            || device.abandoned.iter().any(|(dead, _)| *dead == number),
            |peer| !peer.borrow().owner.alive.get(),
        );
        if device.vanished || dead || request.lost {
            return Answer::Silence(Some(device.id));
        }
        let answer = match peer {
            Some(peer) => self.respond(&mut peer.borrow_mut(), &sender, operation, request),
            None => Ok(refusal(request)),
        };
        let Ok(answer) = answer else {
            return Answer::Silence(Some(device.id));
        };
        shared.borrow_mut().answered_by.insert(device.id);
        answer
    }

    pub(super) fn device_at(&self, gid: &Gid) -> Option<&'a Device> {
        self.devices.iter().find(|device| device.id.gid() == *gid)
    }

    pub(super) fn check_locally(&self, qp: &Qp, request: &Request) -> Result<(Sender, Operation, Gid), Status> {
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
        let route = request.route.as_ref().ok_or(Status::BAD_AH)?.upgrade().ok_or(Status::FLUSHED)?;
        if wqe.length() > limit.into() {
            return Err(Status::TOO_LONG);
        }
        let local = translate(&qp.pd, wqe.buffers(), rights).ok_or(Status::BAD_LKEY)?;
        Ok((Sender { gid: qp.device.gid(), qp: qp.number, shape: qp.shape, local }, operation, route.gid))
    }

    fn respond(
        &mut self,
        peer: &mut Qp,
        sender: &Sender,
        operation: Operation,
        request: &mut Request,
    ) -> Result<Answer, Died> {
        let wqe = &request.wqe;
        if !accepts(peer, sender, request) {
            return Ok(refusal(request));
        }
        request.peer_life = Some(Rc::downgrade(&peer.life));
        let arrival = Arrival {
            length: wqe.length() as u32,
            ah: peer.pd.route_to(&sender.gid).map_or(UNKNOWN_AH, |route| route.number()),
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
    ) -> Result<(), Died> {
        if let Some(inline) = wqe.inline() {
            return scatter(target, skip, inline);
        }
        let staging = self.nic.staging(length);
        gather(&sender.local, offset, staging)?;
        scatter(target, skip + offset, staging)
    }

    fn receive_message(
        &mut self,
        peer: &mut Qp,
        sender: &Sender,
        request: &Request,
        mut arrival: Arrival,
    ) -> Result<Answer, Died> {
        let Some(receive) = self.next_receive(peer) else {
            return Ok(Answer::NotReady);
        };
        let prefix = peer.shape.transport.prefix();
        let room: u32 = receive.buffers.iter().map(|buffer| buffer.length).sum();
        let (here, there) = match translate(&peer.pd, receive.buffers.iter().copied(), access::LOCAL_WRITE) {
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
    ) -> Result<Answer, Died> {
        let (wqe, reading) = (&request.wqe, operation == Operation::Read);
        if arrival.ah == UNKNOWN_AH {
            return Ok(Answer::Remote(Status::UNKNOWN_PEER));
        }
        let notifies = arrival.immediate.is_some();
        if notifies && sender.shape.unsolicited_writes != peer.shape.unsolicited_writes {
            return Ok(Answer::Remote(Status::FEATURE_MISMATCH));
        }
        let rights = if reading { access::REMOTE_READ } else { access::REMOTE_WRITE };
        let Some(remote) = translate(&peer.pd, std::iter::once(wqe.remote()), rights) else {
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
            let staging = self.nic.staging(length);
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

pub fn accepts(peer: &Qp, sender: &Sender, request: &Request) -> bool {
    request.peer_life.as_ref().is_none_or(|life| life.strong_count() > 0)
        && peer.state.receives()
        && peer.shape.transport == sender.shape.transport
        && peer.qkey == request.wqe.qkey()
}

/// The answer for a QP that cannot take the request: it never could, or it went away midway.
fn refusal(request: &Request) -> Answer {
    Answer::Remote(if request.peer_life.is_some() { Status::ABORTED } else { Status::BAD_DESTINATION })
}
