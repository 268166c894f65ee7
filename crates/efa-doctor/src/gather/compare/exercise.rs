// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! One end's part in a [`Case`]: the self-test's checked batches, with the two ends taking turns to start them.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{RwLock, mpsc};
use std::thread;
use std::time::Duration;

use efa_abi::verbs::IBV_WC_GENERAL_ERR;
use efa_rs::study::{Entry, region_with_bad_keys};
use efa_rs::{Access, Buffer, Counted, Counter, CounterLimits, Options, Region, Way, wait_for};

use super::cases::{Case, Twist};
use super::facts::GENERAL_ERROR;
use super::link::{self, Link};
use super::sharing;
use super::trouble::{Kind, Result, Trouble};
use crate::failure::Failure;
use crate::gather::transfer::{BATCH, Destination, Endpoint, Form, Operation, Plan, Transport, describe};

/// So shallow that each ring wraps every few turns.
const DEPTH: u32 = 16;
/// The turns that QPs last where there is churn.
const SHORT_LIFE: usize = 4;
/// How long a receive's failure may lag behind that of its send.
const LAG: Duration = Duration::from_secs(1);

/// Keeps creations away from a destruction. The stock provider loses a new QP that gets the number of one which it is
/// still destroying, and that would end its part of the comparison.
static DESTRUCTION: RwLock<()> = RwLock::new(());

/// Does the turns on as many of the links as the case uses. It gives what the other provider must see too.
///
/// It returns at the first failure, and leaves the other threads running, since they may hang.
pub fn run(links: &mut Vec<Link>, case: Case, plan: Plan, turns: Range<usize>) -> Result<String> {
    let (sender, results) = mpsc::channel();
    let (others, mut finished) = (links.split_off(case.links().min(links.len())), Vec::new());
    for (index, mut link) in links.drain(..).enumerate() {
        let (sender, turns) = (sender.clone(), turns.clone());
        thread::spawn(move || {
            let result = run_thread(&mut link, case, plan, turns, index).inspect_err(|_| link.give_up());
            let _nobody_waits_after_a_failure = sender.send((index, ManuallyDrop::new(link), result));
        });
    }
    drop(sender);
    let mut seen = String::new();
    for (index, link, result) in results {
        seen = result?;
        finished.push((index, ManuallyDrop::into_inner(link)));
    }
    finished.sort_by_key(|&(index, _)| index);
    links.extend(finished.into_iter().map(|(_, link)| link).chain(others));
    Ok(seen)
}

fn run_thread(link: &mut Link, case: Case, plan: Plan, turns: Range<usize>, index: usize) -> Result<String> {
    if case.twist == Some(Twist::Errors) {
        return errors(link, case, plan);
    }
    if case.is_shared() {
        return sharing::run(link, case, plan, turns);
    }
    let has_churn = case.twist == Some(Twist::Churn) || index % 2 == 1;
    let life = if has_churn { SHORT_LIFE } else { turns.len().max(1) };
    for first in turns.clone().step_by(life) {
        // Each thread moves bytes of its own, so that a mix-up between two of them shows.
        let shift = index * turns.len();
        transfers(link, case, plan, first + shift..turns.end.min(first + life) + shift)?;
    }
    Ok(String::new())
}

/// Runs `work` on a new QP that knows the other end's. It is destroyed only after a success, as in the self-test.
fn on_new_qp<T>(
    link: &mut Link,
    case: Case,
    plan: Plan,
    counters: &[(&Counter, Counted)],
    work: impl FnOnce(&mut Link, &mut Endpoint, &Destination) -> Result<T>,
) -> Result<T> {
    let limits = link.domain().device().limits();
    let options = Options {
        transport: if case.transport == Transport::Ud { efa_rs::Transport::Ud } else { efa_rs::Transport::Srd },
        inline_bytes: Some(plan.inline_bytes()),
        unsolicited_writes: if case.form == Form::Unsolicited { BATCH as u32 } else { 0 },
        events: case.twist == Some(Twist::Events),
        counters,
        way: Way::Verbs(case.verbs()),
        ..link::options(DEPTH.min(limits.send_depth).min(limits.receive_depth).min(limits.cq_depth / 4))
    };
    let queues = {
        let _guard = DESTRUCTION.read();
        efa_rs::Endpoint::new(link.domain(), &options)?
    };
    let buffer = Region::new(link.domain(), plan.buffer_bytes(), case.access())?;
    let mut endpoint = ManuallyDrop::new(Endpoint { queues, buffer, timeout: link.timeout });
    let (peer, buffer) = link.introduce(endpoint.queues.address(), endpoint.buffer.remote())?;
    let value = work(link, &mut endpoint, &Destination { peer, buffer })?;
    link.meet()?;
    let _guard = DESTRUCTION.write();
    drop(ManuallyDrop::into_inner(endpoint));
    Ok(value)
}

fn transfers(link: &mut Link, case: Case, plan: Plan, turns: Range<usize>) -> Result<()> {
    let device = link.domain().device().clone();
    let limits = if case.twist == Some(Twist::Counters) { CounterLimits::of(&device)? } else { None };
    let counter = limits.as_ref().map(|_| Counter::new(&device)).transpose()?;
    // What is counted in this end's turns, and in the other's. The target of a write is left to an experiment.
    let counted = match case.operation {
        Operation::Send => [Some(Counted::Send), Some(Counted::Receive)],
        Operation::Read => [Some(Counted::Read), Some(Counted::RemoteRead)],
        Operation::Write => [Some(Counted::Write), None],
    };
    let counted =
        counted.map(|kind| kind.filter(|kind| limits.as_ref().is_some_and(|it| it.operations.contains(kind))));
    let attached: Vec<_> = counted.iter().flatten().filter_map(|&kind| Some((counter.as_ref()?, kind))).collect();
    let mut count = counter.as_ref().map_or(Ok(0), Counter::value)?;

    on_new_qp(link, case, plan, &attached, |link, endpoint, target| {
        for turn in turns {
            let is_mine = (turn % 2 == 0) == link.leads;
            take_turn(link, endpoint, target, case, &plan, turn, is_mine)?;
            count += if counted[usize::from(!is_mine)].is_some() { BATCH as u64 } else { 0 };
        }
        let Some((counter, limits)) = counter.as_ref().zip(limits) else {
            return match endpoint.queues.poll_one()? {
                Some(_) => Err(Trouble::new(Kind::Fault, "a completion came after the last")),
                None => Ok(()),
            };
        };
        let expected = limits.max_value.checked_add(1).map_or(count, |modulus| count % modulus);
        match wait_for(link.timeout, || counter.value().map(|value| (value == expected).then_some(())))? {
            Some(()) => Ok(()),
            None => Err(Failure::Counter { what: "a counter".to_owned(), value: counter.value()?, expected }.into()),
        }
    })
}

fn take_turn(
    link: &mut Link,
    endpoint: &mut Endpoint,
    target: &Destination,
    case: Case,
    plan: &Plan,
    turn: usize,
    is_mine: bool,
) -> Result<()> {
    // Odd rounds send inline, and each end must have both kinds.
    let round = turn * 3 / 2;
    let (plan, has_events) = (plan.varied(round), case.twist == Some(Twist::Events));
    if !is_mine {
        endpoint.expect(&plan, round)?;
        has_events.then(|| endpoint.queues.arm()).transpose()?;
    }
    link.meet()?;
    if is_mine {
        endpoint.initiate(&plan, round, target)?;
    }
    if plan.is_bare_write() {
        link.meet()?;
    }
    if !is_mine {
        if has_events && !endpoint.queues.take_event(link.timeout)? {
            return Err(Failure::NoEvent { waited: link.timeout }.into());
        }
        endpoint.verify(&plan, round, target.peer.address().qp.into()).map_err(|failure| match failure {
            Failure::NoCompletion { .. } if case.transport == Transport::Ud => {
                Trouble::new(Kind::Loss, failure.to_string())
            }
            _ => failure.into(),
        })?;
    }
    Ok(())
}

/// Has the leading end make requests that must fail, each on a new QP, and lists the statuses that this end saw.
fn errors(link: &mut Link, case: Case, plan: Plan) -> Result<String> {
    let mut seen = Vec::new();
    let stranger = region_with_bad_keys(link.domain(), 64, Access::Local)?;
    for is_remote in [false, true] {
        let is_too_long = is_remote && case.operation == Operation::Send;
        let fault = match (is_remote, is_too_long) {
            (false, _) => "with the key of another domain",
            (true, true) => "longer than its receive",
            (true, false) => "beyond its region",
        };
        let what = format!("{} {fault}", describe(case.operation));
        let done = on_new_qp(link, case, plan, &[], |link, endpoint, target| {
            let Endpoint { queues, buffer, timeout } = endpoint;
            // A send that wrongly goes through must find a receive, or it would wait for ever.
            queues.receive(0, Buffer::new(link.domain(), if is_too_long { 1 } else { 64 })?)?;
            link.meet()?;
            let mut done = None;
            if link.leads {
                let (local, offset) =
                    if is_remote { (buffer.part(..8), buffer.len()) } else { (stranger.part(..8), 0) };
                queues.post(target.request(case.operation, local, offset))?;
                done = Some(wait_for(*timeout, || queues.poll_entry())?.ok_or(efa_rs::Error::TimedOut(*timeout))?);
            }
            link.meet()?;
            if !link.leads && is_too_long {
                done = wait_for(LAG, || queues.poll_entry())?;
            }
            match done {
                Some(done) if done.status == 0 => Err(Trouble::new(Kind::Fault, format!("{what} succeeded"))),
                Some(done) if done.qp != u32::from(queues.address().qp) => {
                    Err(Trouble::new(Kind::Fault, format!("the completion of {what} names another QP")))
                }
                done => Ok(done),
            }
        })?;
        let whose = if link.leads { &what } else { "that receive" };
        if let Some(Entry { status, vendor_err, .. }) = done {
            let status = if status == IBV_WC_GENERAL_ERR { GENERAL_ERROR.to_owned() } else { status.to_string() };
            seen.push(format!("{whose}: status {status} and vendor_err {vendor_err}"));
        }
    }
    Ok(seen.join("; "))
}
