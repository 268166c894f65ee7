// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Copying a run of small messages at once. A system call costs more than all the rest of a small
//! message, so their payloads go ahead in two calls, and each request then takes its usual turn.

use std::collections::VecDeque;

use super::Shared;
use super::domain::access;
use super::flight::Request;
use super::nic::Health;
use super::pass::Pass;
use super::qp::Qp;
use super::responder::accepts;
use super::wire::Operation;
use crate::fabric::Link;
use crate::memory::Window;

const MOST_MESSAGES: usize = 64;
const LARGEST_MESSAGE: u64 = 2048;

/// The copies for a run of messages, in order.
#[derive(Default)]
struct Plan {
    messages: usize,
    sources: Vec<Window>,
    targets: Vec<Window>,
    /// The payloads, if the messages are inline.
    inline: Vec<u8>,
    /// How many receive descriptors the messages will take.
    descriptors: u32,
}

impl Pass<'_> {
    /// Delivers the payloads of the first requests, up to `most` of them, as far as each is sure to
    /// succeed. Anything unusual, a failed copy included, is left to the request's own turn.
    pub(super) fn deliver_ahead(&mut self, qp: &Shared<Qp>, requests: &mut VecDeque<Request>, most: u32) {
        if requests.len() < 2 || requests[0].delivered || self.would_tear(requests[0].wqe.length()) {
            return;
        }
        let (qp, first, mut plan) = (qp.borrow(), &requests[0].wqe, Plan::default());
        for request in requests.iter().take(MOST_MESSAGES.min(most as usize)) {
            let wqe = &request.wqe;
            let alike = wqe.flow() == first.flow() && wqe.inline().is_some() == first.inline().is_some();
            if !alike || self.plan(&qp, request, &mut plan).is_none() {
                break;
            }
        }
        let length = plan.targets.iter().map(Window::length).sum::<u64>() as usize;
        let staging = self.engine.staging(length);
        let payloads = match first.inline() {
            _ if plan.messages < 2 => return,
            Some(_) => &plan.inline[..],
            None if Window::read_all(&plan.sources, staging).is_ok() => staging,
            None => return,
        };
        if Window::write_all(&plan.targets, payloads).is_ok() {
            requests.iter_mut().take(plan.messages).for_each(|request| request.delivered = true);
        }
    }

    fn plan(&self, qp: &Qp, request: &Request, plan: &mut Plan) -> Option<()> {
        let wqe = &request.wqe;
        let plain = wqe.operation() == Some(Operation::Send) && wqe.length() <= LARGEST_MESSAGE;
        (plain && request.due <= self.now && !request.lost).then_some(())?;
        let (sender, _) = self.check_locally(qp, request).ok()?;
        let nic = self.nic(request.target.filter(|&target| self.fabric.link(qp.nic, target) == Link::default())?);
        let peer = nic.qp(wqe.destination()).filter(|_| nic.health == Health::Up)?.borrow();
        accepts(&peer, &sender, request).then_some(())?;
        let receive = peer.peek_receive(plan.descriptors, self.config.profile.max_rq_sge).ok()??;
        let buffers = nic.domains.translate(peer.pd, receive.buffers.iter().copied(), access::LOCAL_WRITE)?;
        let target = buffers.first()?.part(peer.shape.transport.prefix().into(), wqe.length())?;

        plan.messages += 1;
        plan.descriptors += receive.buffers.len() as u32;
        plan.sources.extend(sender.local);
        plan.inline.extend_from_slice(wqe.inline().unwrap_or_default());
        plan.targets.push(target);
        Some(())
    }
}
