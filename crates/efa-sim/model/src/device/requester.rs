// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The sending side of a QP: taking WQEs, ordering and retrying them, and completing them.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Shared;
use super::flight::{Flight, Request};
use super::nic::Health;
use super::pass::{Activity, Hurry, Pass, Work};
use super::qp::{Qp, QpState, RETRY_FOR_EVER, Transport};
use super::responder::Answer;
use super::wire::{Arrival, Completion, Operation, Violation, Wqe, WqeLimits};
use crate::fabric::NicId;
use crate::status::Status;

/// How much one QP may move in a pass before the others get a turn. A request costs one unit, and
/// another for each `BYTES_PER_UNIT` of RDMA.
const UNITS_PER_PASS: u32 = 256;
const BYTES_PER_UNIT: u32 = 8192;
/// How many requests of a QP are shuffled together at most.
const MOST_HELD: u32 = 32;
/// How long RDMA stays away once it has been overtaken, by what may be its flag. The device must not
/// sleep meanwhile, since the poll that would mislead the program may wait for its answer.
const LAG: Duration = Duration::from_millis(1);
/// How often a request goes to a silent peer, at even intervals, before the response timeout ends it.
const ATTEMPTS: u32 = 4;

/// What became of a request's turn.
#[derive(PartialEq)]
enum Step {
    Completed,
    /// More of its payload is still to move.
    Moving,
    /// It waits for its peer.
    Stalled,
    /// The peer has dealt with it, but the sender has not heard.
    Unacknowledged,
}

impl Pass<'_> {
    /// Gives a QP its turn in this pass.
    pub fn serve(&mut self, shared: &Shared<Qp>) {
        let mut qp = shared.borrow_mut();
        let had_its_turn = std::mem::replace(&mut qp.last_pass, self.engine.passes) == self.engine.passes;
        if had_its_turn || qp.abandoned || self.nic(qp.nic).health != Health::Up {
            return;
        }
        self.take_wqes(&mut qp);
        if let Err(rule) = qp.rq.announced("receive", 0) {
            qp.rq.halted = true;
            self.violation(&mut qp, &rule);
        }
        if qp.state == QpState::Error {
            return self.flush(&mut qp);
        }
        if qp.in_flight == 0 {
            return;
        }
        self.note(Activity::Idle);
        let is_hurried = self.hurry == Hurry::Everybody || self.hurry == Hurry::Owner(qp.owner);
        if !qp.flight.held.is_empty() && (is_hurried || qp.flight.has_paused(self.now, self.config.reorder)) {
            self.release(&mut qp);
        }
        // A NIC that this pass has doomed must stop before the request that doomed it moves.
        if !self.injector.failing.is_empty() {
            return self.engine.schedule.wake(shared, &mut qp);
        }
        // A QP may be its own peer, so it must not stay borrowed while its requests travel.
        let mut flight = std::mem::take(&mut qp.flight);
        drop(qp);
        let has_worked = self.advance(shared, &mut flight, is_hurried);
        let mut qp = shared.borrow_mut();
        if has_worked {
            self.engine.schedule.keep_busy(shared, &mut qp, self.now);
        } else if !flight.held.is_empty() {
            self.engine.schedule.wake(shared, &mut qp);
        }
        qp.flight = flight;
        if qp.in_flight != 0 {
            self.engine.schedule.revisit(shared, &mut qp);
        }
    }

    fn release(&mut self, qp: &mut Qp) {
        self.engine.has_shuffled |= qp.flight.release(self.now, &mut qp.order_rng);
    }

    /// Takes the WQEs that the send doorbell announces.
    pub fn take_wqes(&mut self, qp: &mut Qp) {
        let announced = match qp.sq.announced("send", qp.in_flight) {
            Ok(0) => return,
            Ok(announced) if matches!(qp.state, QpState::Rts | QpState::Error) => Ok(announced),
            Ok(_) if matches!(qp.state, QpState::Sqd | QpState::Sqe) => return,
            Ok(_) => Err(format!("the send doorbell rang in state {:?}", qp.state)),
            Err(rule) => Err(rule),
        };
        self.note(Activity::Worked);
        // The pass may have begun long before the doorbell rang, and timers must not run early.
        self.now = Instant::now();
        let taken = announced.and_then(|announced| (0..announced).try_for_each(|_| self.take_wqe(qp)));
        if let Err(rule) = taken {
            qp.sq.halted = true;
            self.violation(qp, &rule);
        }
    }

    fn take_wqe(&mut self, qp: &mut Qp) -> Result<(), Violation> {
        let profile = &self.config.profile;
        let limits = WqeLimits {
            wqe_size: qp.shape.wqe_size,
            id64: qp.shape.id64,
            inline: profile.max_inline(),
            send_buffers: profile.max_sq_sge,
            rdma_buffers: profile.max_rdma_sge,
        };
        let mut wqe = Wqe([0; 32]);
        qp.sq.copy(0, &mut wqe.0[..limits.wqe_size as usize / 4]);
        let index = qp.sq.taken;
        self.log.trace(format_args!("{qp} wqe {index} {wqe}"));
        let checked = wqe.check(qp.sq.phase(), &limits);
        qp.sq.taken = index.wrapping_add(1);
        qp.in_flight += 1;

        let datagram = qp.shape.transport == Transport::Ud;
        let fate = self.injector.on_request(qp.nic, datagram, &mut qp.rng);
        let route = self.nic(qp.nic).domains.route(qp.pd, wqe.ah());
        let mut request = Request {
            route: route.map(Rc::downgrade),
            target: route.and_then(|route| route.target),
            due: self.now + fate.delay,
            verdict: if checked.is_ok() { fate.status } else { Some(Status::QP_ERROR) },
            lost: fate.lost,
            loses_ack: fate.loses_ack,
            outcome: None,
            lags: false,
            unmoved: 0..wqe.length() as u32,
            sample: None,
            peer_incarnation: None,
            met_rnr: false,
            answered: None,
            retransmissions: 0,
            delivered: false,
            wqe,
        };
        if checked.is_ok() {
            self.watch_request(qp, &mut request);
        }
        if datagram || self.config.reorder.is_zero() {
            qp.flight.queue.push_back(request);
        } else {
            qp.flight.held.push(request);
            qp.flight.last_post = Some(self.now);
            if qp.flight.held.len() as u32 == MOST_HELD.min(qp.sq.depth) {
                self.release(qp);
            }
        }
        checked.map_err(|rule| format!("WQE {index}: {rule}"))
    }

    /// Gives the requests their turns. Returns whether any of them got further.
    fn advance(&mut self, qp: &Shared<Qp>, flight: &mut Flight, is_hurried: bool) -> bool {
        let mut budget = UNITS_PER_PASS;
        let Flight { queue, resumes_at, stalled, unacknowledged, .. } = flight;
        unacknowledged.retain_mut(|request| self.step(qp, request) != Step::Completed);
        stalled.retain(|_, waiting| {
            while self.step_first(qp, waiting, unacknowledged, &mut budget).is_some_and(|step| step != Step::Stalled) {}
            !waiting.is_empty()
        });
        resumes_at.take_if(|time| is_hurried || *time <= self.now);
        while let Some(request) = queue.front_mut().filter(|request| resumes_at.is_none() && request.due <= self.now) {
            if std::mem::take(&mut request.lags) && !is_hurried && self.engine.lags.remains() {
                self.engine.lags.charge(LAG);
                *resumes_at = Some(Instant::now() + LAG);
                break;
            }
            let flow = request.wqe.flow();
            // Messages to one peer wait for receives in turn, but plain RDMA needs none.
            let is_message = request.wqe.operation() == Some(Operation::Send) || request.wqe.immediate().is_some();
            let step = if is_message && stalled.contains_key(&flow) {
                Some(Step::Stalled)
            } else {
                self.step_first(qp, queue, unacknowledged, &mut budget)
            };
            match step {
                Some(Step::Stalled) => stalled.entry(flow).or_default().extend(queue.pop_front()),
                Some(_) => {}
                None => break,
            }
        }
        budget < UNITS_PER_PASS
    }

    /// Gives the first request a turn if the budget allows, and removes it once the peer has dealt with it.
    fn step_first(
        &mut self,
        qp: &Shared<Qp>,
        requests: &mut VecDeque<Request>,
        unacknowledged: &mut Vec<Request>,
        budget: &mut u32,
    ) -> Option<Step> {
        self.deliver_ahead(qp, requests, *budget);
        let request = requests.front_mut()?;
        if *budget == 0 {
            self.note(Activity::Backlog);
            return None;
        }
        let before = request.unmoved.len();
        let step = self.step(qp, request);
        if step != Step::Stalled {
            *budget = budget.saturating_sub(1 + (before - request.unmoved.len()) as u32 / BYTES_PER_UNIT);
        }
        if matches!(step, Step::Completed | Step::Unacknowledged) {
            let (flow, answered) = (request.wqe.flow(), request.answered);
            unacknowledged.extend(requests.pop_front().filter(|_| step == Step::Unacknowledged));
            // A request that waited behind this one times a silence from the same last answer.
            if let Some(next) = requests.front_mut().filter(|next| next.wqe.flow() == flow) {
                next.answered = answered;
            }
        }
        Some(step)
    }

    /// Makes one attempt at a request, and completes it if that settles it.
    fn step(&mut self, shared: &Shared<Qp>, request: &mut Request) -> Step {
        let answer = self.transmit(shared, request);
        let mut qp = shared.borrow_mut();
        let status = match answer {
            Answer::InTransit => return Step::Stalled,
            Answer::Moving => return Step::Moving,
            Answer::Local(status) => Some(status),
            Answer::Remote(Status::OK) => {
                self.count_payload(qp.nic, request.target, &request.wqe);
                Some(Status::OK)
            }
            _ if qp.shape.transport == Transport::Ud => {
                qp.stats.dropped += 1;
                self.count_payload(qp.nic, None, &request.wqe);
                if let Some(target) = request.target.filter(|_| answer != Answer::Silence) {
                    self.port(target).rx_drops += 1;
                }
                Some(Status::OK)
            }
            Answer::Remote(status) => Some(status),
            Answer::NotReady => self.wait_for_receive(&mut qp, request),
            Answer::Silence => self.wait_for_answer(&qp, request),
        };
        let Some(status) = status else {
            return if request.outcome.is_some() { Step::Unacknowledged } else { Step::Stalled };
        };
        self.complete(&mut qp, request, status);
        Step::Completed
    }

    /// Counts a request's payload at the port that it left, and at the one that it reached, if any.
    fn count_payload(&self, requester: NicId, responder: Option<NicId>, wqe: &Wqe) {
        let (bytes, packets) = (wqe.length(), self.packets(wqe.length() as u32));
        let reading = wqe.operation() == Some(Operation::Read);
        let (from, to) = if reading { (responder, Some(requester)) } else { (Some(requester), responder) };
        if let Some(mut port) = from.map(|nic| self.port(nic)) {
            port.tx_bytes += bytes;
            port.tx_pkts += packets;
        }
        if let Some(mut port) = to.map(|nic| self.port(nic)) {
            port.rx_bytes += bytes;
            port.rx_pkts += packets;
        }
    }

    /// When a request first reaches its peer, or would. Its timers run from then.
    fn arrival_time(&self, qp: &Qp, request: &Request) -> Instant {
        request.due + request.target.map_or(Duration::ZERO, |target| self.fabric.link(qp.nic, target).delay)
    }

    /// The status of a request that has found no receive, once its retries are used up.
    fn wait_for_receive(&self, qp: &mut Qp, request: &mut Request) -> Option<Status> {
        qp.stats.rnr_waits += u64::from(!std::mem::replace(&mut request.met_rnr, true));
        let patience = Duration::from_micros(self.config.profile.rnr_timer_us.into()) * qp.rnr_retry.into();
        (qp.rnr_retry != RETRY_FOR_EVER && self.now >= self.arrival_time(qp, request) + patience).then_some(Status::RNR)
    }

    /// The status of a request that has met silence, once the response timeout has passed.
    fn wait_for_answer(&self, qp: &Qp, request: &mut Request) -> Option<Status> {
        let profile = &self.config.profile;
        let since = self.arrival_time(qp, request).max(request.answered.unwrap_or(request.due));
        let waited = self.now.saturating_duration_since(since).as_micros() * u128::from(ATTEMPTS);
        let expiries = waited.checked_div(profile.response_timeout_us.into()).unwrap_or(u128::MAX);
        let expiries = expiries.min(ATTEMPTS.into()) as u32;

        let retransmissions = expiries.min(ATTEMPTS - 1);
        let added = u64::from(retransmissions.saturating_sub(request.retransmissions));
        request.retransmissions = retransmissions;
        let payload = if request.wqe.operation() == Some(Operation::Read) { 0 } else { request.wqe.length() };
        let mut port = self.port(qp.nic);
        port.retrans_timeout_events += added;
        port.retrans_pkts += added;
        port.retrans_bytes += added * payload.min(profile.max_message_size.into());
        if expiries < ATTEMPTS {
            return None;
        }
        port.unresponsive_remote_events += 1;
        let has_answered = request.target.is_some_and(|target| qp.answered_by.contains(&target));
        Some(if has_answered { Status::UNRESPONSIVE } else { Status::UNREACHABLE })
    }

    fn complete(&mut self, qp: &mut Qp, request: &mut Request, status: Status) {
        let operation = request.wqe.operation().unwrap_or(Operation::Send);
        let work = match operation {
            Operation::Send => Work::Send,
            Operation::Read => Work::Read,
            Operation::Write => Work::Write,
        };
        qp.in_flight -= 1;
        // A counter tells the program of the completion as well as a poll does.
        let is_counted = qp.counters.iter().any(|counters| counters[work as usize].is_some());
        self.watch_completion(qp, request, status == Status::OK && request.wqe.is_signalled() && !is_counted);
        let wqe = &request.wqe;
        self.account(qp, work, status, wqe.length() as u32);
        if wqe.is_signalled() || status != Status::OK {
            self.write_completion(qp, &Completion { id: wqe.id(), qp: qp.number, status, operation, arrival: None });
        }
    }

    /// Flushes the sends of a QP that is being destroyed, those that are only announced included.
    pub fn flush_last_sends(&mut self, qp: &mut Qp) {
        self.take_wqes(qp);
        qp.enter(QpState::Error);
        self.flush_sends(qp);
    }

    fn flush_sends(&mut self, qp: &mut Qp) {
        for request in std::mem::take(&mut qp.flight).iter_mut() {
            let status = request.verdict.filter(|&status| status == Status::QP_ERROR).unwrap_or(Status::FLUSHED);
            self.complete(qp, request, status);
        }
    }

    fn flush(&mut self, qp: &mut Qp) {
        self.flush_sends(qp);
        // The loop is bounded, since software may go on ringing the doorbell.
        for _ in 0..qp.rq.depth {
            let Some(receive) = self.next_receive(qp) else {
                break;
            };
            self.complete_receive(qp, Some(&receive), Operation::Send, Status::FLUSHED, Arrival::default());
        }
    }
}
