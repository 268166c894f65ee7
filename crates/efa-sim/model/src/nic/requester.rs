//! The sending side of a QP: taking WQEs, ordering and retrying them, and completing them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::qp::{Flight, RETRY_FOR_EVER, Request};
use super::responder::Answer;
use super::wire::{Arrival, Completion, Operation, Violation, Wqe, WqeLimits};
use super::{Activity, Pass, Qp, State, Status, Transport, Work};
use crate::device::Shared;

/// How much one QP may move in a pass before the others get a turn. A request costs one unit, and
/// another for each `BYTES_PER_UNIT` of RDMA.
const UNITS_PER_PASS: u32 = 256;
const BYTES_PER_UNIT: u32 = 8192;
/// With `--reorder`, each SRD request takes up to this much longer than the next.
const REORDER_WINDOW_NS: u64 = 200_000;

/// What became of a request's turn.
#[derive(PartialEq)]
enum Step {
    Completed,
    /// More of its payload is still to move.
    Moving,
    /// It waits for its peer.
    Stalled,
}

impl Pass<'_> {
    pub(super) fn serve(&mut self, shared: &Shared<Qp>) {
        let mut qp = shared.borrow_mut();
        if !qp.owner.alive.get() {
            return;
        }
        self.take_wqes(&mut qp);
        if let Err(rule) = qp.rq.announced("receive", 0) {
            qp.rq.halted = true;
            self.violation(&mut qp, &rule);
        }
        if qp.state == State::Error {
            return self.flush(&mut qp);
        }
        if qp.in_flight == 0 || !self.injector.vanishing.is_empty() {
            return;
        }
        // A QP may be its own peer, so it must not stay borrowed while its requests travel.
        let mut flight = std::mem::take(&mut qp.flight);
        drop(qp);
        self.advance(shared, &mut flight);
        shared.borrow_mut().flight = flight;
    }

    fn take_wqes(&mut self, qp: &mut Qp) {
        let announced = match qp.sq.announced("send", qp.in_flight) {
            Ok(0) => return,
            Ok(announced) if matches!(qp.state, State::Rts | State::Error) => Ok(announced),
            Ok(_) if matches!(qp.state, State::Sqd | State::Sqe) => return,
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
            wide_ids: qp.shape.wide_ids,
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
        let fate = self.injector.on_request(datagram, &mut qp.rng);
        let (queue, mut due) = (&mut qp.flight.queue, self.now + fate.delay);
        let mut place = queue.len();
        if self.config.reorder && !datagram {
            due += Duration::from_nanos(qp.rng.u64(..REORDER_WINDOW_NS));
            place = queue.partition_point(|earlier| earlier.due <= due);
        }
        let verdict = if checked.is_ok() { fate.status } else { Some(Status::QP_ERROR) };
        let route = qp.pd.route(wqe.ah());
        queue.insert(
            place,
            Request {
                wqe,
                route,
                due,
                verdict,
                lost: fate.lost,
                progress: 0,
                peer_life: None,
                met_rnr: false,
                delivered: false,
            },
        );
        checked.map_err(|rule| format!("WQE {index}: {rule}"))
    }

    fn advance(&mut self, qp: &Shared<Qp>, flight: &mut Flight) {
        let mut budget = UNITS_PER_PASS;
        flight.stalled.retain(|_, waiting| {
            while self.step_first(qp, waiting, &mut budget).is_some_and(|step| step != Step::Stalled) {}
            !waiting.is_empty()
        });
        while let Some(request) = flight.queue.front().filter(|request| request.due <= self.now) {
            let flow = request.wqe.flow();
            // Messages to one peer keep their order, but plain RDMA does not wait for receives.
            let is_message = request.wqe.operation() == Some(Operation::Send) || request.wqe.immediate().is_some();
            let step = if is_message && flight.stalled.contains_key(&flow) {
                Some(Step::Stalled)
            } else {
                self.step_first(qp, &mut flight.queue, &mut budget)
            };
            match step {
                Some(Step::Stalled) => flight.stalled.entry(flow).or_default().extend(flight.queue.pop_front()),
                Some(Step::Completed | Step::Moving) => {}
                None => break,
            }
        }
    }

    /// Gives the first request a turn if the budget allows, and removes it if it completes.
    fn step_first(&mut self, qp: &Shared<Qp>, requests: &mut VecDeque<Request>, budget: &mut u32) -> Option<Step> {
        self.deliver_ahead(qp, requests, *budget);
        let request = requests.front_mut()?;
        if *budget == 0 {
            self.note(Activity::Backlog);
            return None;
        }
        let before = request.progress;
        let step = self.step(qp, request);
        if step != Step::Stalled {
            *budget = budget.saturating_sub(1 + (request.progress - before) / BYTES_PER_UNIT);
        }
        if step == Step::Completed {
            requests.pop_front();
        }
        Some(step)
    }

    fn step(&mut self, shared: &Shared<Qp>, request: &mut Request) -> Step {
        let answer = self.transmit(shared, request);
        let mut qp = shared.borrow_mut();
        let profile = &self.config.profile;
        let waited = self.now.saturating_duration_since(request.due);
        let status = match answer {
            Answer::Local(status) => status,
            Answer::Remote(Status::OK) => Status::OK,
            Answer::Moving => return Step::Moving,
            _ if qp.shape.transport == Transport::Ud => {
                qp.stats.dropped += 1;
                Status::OK
            }
            Answer::Remote(status) => status,
            Answer::NotReady => {
                qp.stats.rnr_waits += u64::from(!std::mem::replace(&mut request.met_rnr, true));
                let patience = Duration::from_micros(u64::from(profile.rnr_timer_us) * u64::from(qp.rnr_retry));
                if qp.rnr_retry == RETRY_FOR_EVER || waited < patience {
                    return Step::Stalled;
                }
                Status::RNR
            }
            Answer::Silence(_) if waited.as_micros() < profile.response_timeout_us.into() => {
                return Step::Stalled;
            }
            Answer::Silence(Some(device)) if qp.answered_by.contains(&device) => Status::UNRESPONSIVE,
            Answer::Silence(_) => Status::UNREACHABLE,
        };
        self.complete(&mut qp, &request.wqe, status);
        Step::Completed
    }

    fn complete(&mut self, qp: &mut Qp, wqe: &Wqe, status: Status) {
        let operation = wqe.operation().unwrap_or(Operation::Send);
        let work = match operation {
            Operation::Send => Work::Send,
            Operation::Read => Work::Read,
            Operation::Write => Work::Write,
        };
        qp.in_flight -= 1;
        self.account(qp, work, status, wqe.length() as u32);
        if wqe.is_signalled() || status != Status::OK {
            self.write_completion(qp, &Completion { id: wqe.id(), qp: qp.number, status, operation, arrival: None });
        }
    }

    fn flush(&mut self, qp: &mut Qp) {
        let Flight { queue, stalled } = std::mem::take(&mut qp.flight);
        for request in stalled.into_values().flatten().chain(queue) {
            let status = request.verdict.filter(|&status| status == Status::QP_ERROR).unwrap_or(Status::FLUSHED);
            self.complete(qp, &request.wqe, status);
        }
        // Bounded, since the program may go on ringing the doorbell.
        for _ in 0..qp.rq.depth {
            let Some(receive) = self.next_receive(qp) else {
                break;
            };
            self.complete_receive(qp, Some(&receive), Operation::Send, Status::FLUSHED, Arrival::default());
        }
    }
}
