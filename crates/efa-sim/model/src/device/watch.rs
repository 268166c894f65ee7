// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Looking for hazards in requests, and in what programs do to their buffers.

use fastrand::Rng;

use super::cq::Cq;
use super::domain::access;
use super::flight::Request;
use super::loan::{Loan, Sample};
use super::pass::Pass;
use super::qp::{Qp, QpState};
use super::wire::{Buffer, Operation, Wqe};
use crate::fabric::NicId;
use crate::hazard::{Kind, Subject};

/// How many of a QP's requests in flight are sampled as the device takes them, and how many once the
/// front end tells of a post. A sample costs two system calls.
const SAMPLED_UNASKED: u32 = 2;
const SAMPLED_AT_A_POST: u32 = 64;

const TOO_EARLY: &str = "before its completion was polled";

/// A send WQE of a QP, for a hazard to name.
pub fn subject_of(qp: &Qp, wqe: &Wqe) -> Subject {
    qp.subject(wqe.operation().map_or("request", Operation::name), wqe.id())
}

impl Pass<'_> {
    /// Samples the source of a request that has one and is not yet watched, unless `most` are.
    fn sample(&self, qp: &mut Qp, request: &mut Request, most: u32) {
        let has_source = request.wqe.operation() != Some(Operation::Read) && request.wqe.buffers().next().is_some();
        if qp.sampled < most && has_source && request.sample.is_none() {
            let sample = request.sample.insert(Sample::default());
            let mut rng = Rng::with_seed(self.config.seed ^ u64::from(qp.sq.taken));
            for buffer in request.wqe.buffers() {
                let window = self.nic(qp.nic).domains.window(qp.pd, buffer, access::LOCAL_READ);
                window.into_iter().for_each(|window| sample.add(buffer.address, &window, &mut rng));
            }
            qp.sampled += 1;
        }
    }

    /// Looks at a valid request that the device has just taken.
    pub(super) fn watch_request(&mut self, qp: &mut Qp, request: &mut Request) {
        self.sample(qp, request, SAMPLED_UNASKED);
        let (wqe, subject) = (&request.wqe, subject_of(qp, &request.wqe));
        if !wqe.is_signalled() {
            let address = wqe.buffers().next().map_or(0, |buffer| buffer.address);
            self.hazard(Kind::UnprovenRequest, subject, address, "asks for no completion");
        }
        if wqe.is_rdma() && wqe.inline().is_none() && wqe.buffers().next().is_none() {
            self.hazard(Kind::UnprovenRequest, subject, wqe.remote().address, "has no local buffer");
        }
        self.watch_empty_buffers(qp, subject, wqe.buffers());
    }

    /// Samples the latest requests while the program that posted them waits, and so cannot have changed them.
    pub fn watch_post(&self, qp: &mut Qp) {
        let mut flight = std::mem::take(&mut qp.flight);
        let latest = flight.iter_mut().rev().take(SAMPLED_AT_A_POST as usize);
        latest.for_each(|request| self.sample(qp, request, SAMPLED_AT_A_POST));
        qp.flight = flight;
    }

    /// Reports a buffer of no bytes that is in no region of the QP's PD.
    pub(super) fn watch_empty_buffers(&mut self, qp: &Qp, subject: Subject, buffers: impl Iterator<Item = Buffer>) {
        for buffer @ Buffer { address, key, .. } in buffers.filter(|buffer| buffer.length == 0) {
            if self.nic(qp.nic).domains.window(qp.pd, buffer, access::LOCAL_READ).is_none() {
                let deed = format!("has an empty buffer at {address:#x}, which key {key:#x} does not cover");
                self.hazard(Kind::UnprovenRequest, subject, address, &deed);
            }
        }
    }

    /// Checks the source of a request that is about to complete. If only a poll can tell the program
    /// of that, the CQ goes on watching it.
    pub(super) fn watch_completion(&mut self, qp: &mut Qp, request: &mut Request, ends_at_poll: bool) {
        qp.sampled -= u32::from(request.sample.is_some());
        let loan = Loan::of(subject_of(qp, &request.wqe), &request.wqe, request.sample.take());
        let Some(loan) = loan.filter(|_| qp.state != QpState::Error) else { return };
        if let Some(address) = loan.sample.as_ref().and_then(Sample::first_change) {
            self.source_changed(&loan, address);
        } else if ends_at_poll {
            let cq = &mut *qp.sq.cq.borrow_mut();
            cq.reader.lend(cq.written, loan);
        }
    }

    /// Checks the sources of a CQ's unpolled completions, while the program waits to be given some.
    pub fn watch_poll(&mut self, cq: &mut Cq) {
        cq.reader.refresh();
        for (loan, address) in cq.take_unpolled(|loan| loan.sample.as_ref()?.first_change()) {
            self.source_changed(&loan, address);
        }
    }

    fn source_changed(&mut self, loan: &Loan, address: u64) {
        let deed = format!("had its source changed at {address:#x} {TOO_EARLY}");
        self.hazard(Kind::SourceChanged, loan.subject, address, &deed);
    }

    /// Reports the requests that still need a region which is being deregistered.
    pub fn watch_deregistration(&mut self, nic: NicId, key: u32) {
        let (nic, mut needy) = (self.nic(nic), Vec::new());
        for (_, cq) in nic.cqs.iter() {
            needy.extend(cq.borrow_mut().take_unpolled(|loan| loan.address_in(key)));
        }
        for qp in nic.live_qps().filter(|qp| qp.borrow().in_flight != 0 && !qp.borrow().abandoned) {
            let qp = &mut *qp.borrow_mut();
            let uses_it = |request: &&mut Request| request.wqe.buffers().any(|buffer| buffer.key == key);
            let wqe = qp.flight.iter_mut().find(uses_it).map(|request| request.wqe.clone());
            let loan = wqe.and_then(|wqe| Loan::of(subject_of(qp, &wqe), &wqe, None));
            needy.extend(loan.and_then(|loan| loan.address_in(key).map(|address| (loan, address))));
        }
        for (loan, address) in needy {
            let deed = format!("had the region of its buffer at {address:#x} deregistered {TOO_EARLY}");
            self.hazard(Kind::DeregisteredEarly, loan.subject, address, &deed);
        }
    }
}
