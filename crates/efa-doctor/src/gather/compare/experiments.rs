// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Asks a device what `efa-sim` can only guess. Each experiment makes a few small requests between two new QPs.

use std::thread::sleep;
use std::time::Duration;

use efa_rs::study::{Leftovers, Stop, region_with_bad_keys};
use efa_rs::{Access, Address, Buffer, Capability, Completion, Counted, Counter, CounterLimits, Domain, Endpoint};
use efa_rs::{Options, Part, Peer, Region, Request, Status, Transport, UD_PREFIX, wait_for};

use super::link;
use super::trouble::{Kind, Result, Trouble};

/// How long to wait for something that may rightly never come.
const PATIENCE: Duration = Duration::from_millis(100);
const LENGTH: usize = 64;
/// How many writes are watched for the order of their effects.
const WATCHED_WRITES: u8 = 32;

/// One of the model's guesses, with a way to check it or the reason why there is none.
pub struct Guess {
    /// The row of the table in `docs/efa-sim.md`.
    pub topic: &'static str,
    pub question: &'static str,
    pub model: &'static str,
    experiment: std::result::Result<fn(&Lab) -> Result<String>, &'static str>,
}

const fn tried(
    topic: &'static str,
    question: &'static str,
    model: &'static str,
    run: fn(&Lab) -> Result<String>,
) -> Guess {
    Guess { topic, question, model, experiment: Ok(run) }
}

const fn untried(topic: &'static str, question: &'static str, model: &'static str, why: &'static str) -> Guess {
    Guess { topic, question, model, experiment: Err(why) }
}

const ERROR: &str = "Does an error change the QP's state?";
const BAD_RECEIVE: &str = "A receive that is too short or has a bad lkey";
const NO_BYTES: &str = "A buffer of no bytes";
const NO_VERB: &str = "no valid verb shows it";

/// Every guess, in the order of the table.
#[rustfmt::skip]
pub const GUESSES: [Guess; 24] = [
    tried(ERROR, "A send after one with a bad lkey", "success", |lab| lab.after_error(false)),
    tried(ERROR, "A send after one that was too long", "success", |lab| lab.after_error(true)),
    tried("A wrong qkey", "A send with a wrong qkey", "status 9", Lab::wrong_qkey),
    tried(BAD_RECEIVE, "A receive that is too short", "status 6", |lab| lab.receive(lab.own.part(..1), LENGTH)),
    tried(BAD_RECEIVE, "A receive with a bad lkey", "status 5", |lab| lab.receive(lab.stranger.part(..LENGTH), LENGTH)),
    tried(NO_BYTES, "An empty send with a bad lkey", "success", Lab::empty_send),
    tried(NO_BYTES, "An empty receive with a bad lkey", "success", |lab| lab.receive(lab.stranger.part(..0), 0)),
    tried(NO_BYTES, "An empty read with a bad lkey", "status 5", |lab| lab.empty_read(false)),
    tried(NO_BYTES, "An empty read with a bad rkey", "success", |lab| lab.empty_read(true)),
    tried("Destroying a QP", "What destroying a QP flushes", "sends", |lab| lab.flushed(Stop::Destroy)),
    tried("Resetting a QP", "What resetting a QP flushes", "nothing", |lab| lab.flushed(Stop::Reset)),
    untried("Retransmission", "Tries to reach a silent peer", "4", "it would take a silent host"),
    tried("The 40 bytes before a datagram", "The 40 bytes before a datagram", "counted, untouched", Lab::prefix),
    tried("Keys", "The lkey and the rkey are equal", "yes", |lab| Ok(yes(lab.own.local_key() == lab.own.remote().key))),
    tried("Arming", "One arming gives one event", "yes", Lab::one_shot),
    tried("Arming", "Arming fires for an unpolled entry", "yes", Lab::late_arming),
    untried("Arming", "Arming's sequence number matters", "no", NO_VERB),
    tried("Order of writes", "Payload, then counter, then CQE", "yes", Lab::order),
    tried("Counters", "A new counter's value", "0", |lab| Ok(lab.counter(&[])?.value()?.to_string())),
    tried("Counters", "A counter's maximum plus 2", "1", Lab::wrap),
    untried("Counters", "Setting a counter past its maximum", "EINVAL", NO_VERB),
    tried("Counters", "Errors counted at a destroy, a reset", "1, 0", Lab::counted_flushes),
    tried("Counters", "A write with immediate counts as", "remote write, receive", Lab::counted_write),
    tried("Counters", "A datagram is counted", "yes", Lab::counted_datagram),
];

/// Gives the device's answer to one of the [`GUESSES`], or why there is none.
pub fn run(index: usize, domain: &Domain, timeout: Duration) -> Result<String> {
    let experiment = GUESSES.get(index).map_or(Err("there is no such experiment"), |guess| guess.experiment);
    let experiment = experiment.map_err(obstacle)?;
    let device = domain.device();
    let access = if device.has(Capability::RdmaRead) { Access::RemoteRead } else { Access::Local };
    let own = Region::new(domain, UD_PREFIX + 2 * LENGTH, access)?;
    let stranger = region_with_bad_keys(domain, LENGTH, access)?;
    experiment(&Lab { domain: domain.clone(), own, stranger, timeout })
}

fn obstacle(why: &str) -> Trouble {
    Trouble::new(Kind::Fault, why)
}

fn yes(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.to_owned()
}

fn ending(done: Option<Completion>) -> String {
    match done.map(|done| done.failure()) {
        None => "no completion".to_owned(),
        Some(None) => "success".to_owned(),
        Some(Some(Status(status))) => format!("status {status}"),
    }
}

/// The names of those that hold.
fn those<const N: usize>(facts: [(bool, &str); N]) -> String {
    let names: Vec<_> = facts.into_iter().filter(|&(holds, _)| holds).map(|(_, name)| name).collect();
    if names.is_empty() { "nothing".to_owned() } else { names.join(", ") }
}

struct Lab {
    domain: Domain,
    own: Region,
    /// Memory of this process in another domain, so that its keys are bad for our QPs and name nobody else's.
    stranger: Region,
    timeout: Duration,
}

/// A QP that sends to another.
struct Pair {
    sender: Endpoint,
    receiver: Endpoint,
    peer: Peer,
    timeout: Duration,
}

impl Pair {
    /// Posts a request, and waits for its completion if it has one.
    fn make<'a>(&'a mut self, request: impl FnOnce(&'a Peer) -> Request<'a>) -> Result<Option<Completion>> {
        self.sender.post(request(&self.peer))?;
        Ok(wait_for(self.timeout, || self.sender.poll_one())?)
    }

    /// Has a message arrive, and leaves the completion of its receive unpolled.
    fn deliver(&mut self, lab: &Lab) -> Result<()> {
        self.receiver.receive(0, lab.own.part(LENGTH..))?;
        let done = self.make(|peer| Request::send(peer, lab.own.part(..8)))?;
        Ok(done.ok_or(efa_rs::Error::TimedOut(self.timeout))?.result()?)
    }

    fn arrival(&mut self) -> Result<Option<Completion>> {
        Ok(wait_for(self.timeout, || self.receiver.poll_one())?)
    }
}

impl Lab {
    fn pair(&self) -> Result<Pair> {
        self.pair_of(link::options(4), link::options(4))
    }

    fn pair_of(&self, sender: Options, receiver: Options) -> Result<Pair> {
        let (sender, receiver) = (Endpoint::new(&self.domain, &sender)?, Endpoint::new(&self.domain, &receiver)?);
        Ok(Pair { peer: Peer::new(&self.domain, receiver.address())?, sender, receiver, timeout: self.timeout })
    }

    fn needs(&self, capability: Capability, name: &str) -> Result<()> {
        if self.domain.device().has(capability) { Ok(()) } else { Err(obstacle(&format!("there is no {name}"))) }
    }

    fn counter(&self, kinds: &[Counted]) -> Result<Counter> {
        match CounterLimits::of(self.domain.device())? {
            Some(limits) if kinds.iter().all(|kind| limits.operations.contains(kind)) => {
                Ok(Counter::new(self.domain.device())?)
            }
            _ => Err(obstacle("there is no such counter")),
        }
    }

    fn after_error(&self, is_too_long: bool) -> Result<String> {
        let mut pair = self.pair()?;
        pair.receiver.receive(0, self.own.part(LENGTH..LENGTH + 1))?;
        let source = if is_too_long { &self.own } else { &self.stranger };
        let first = pair.make(|peer| Request::send(peer, source.part(..8)))?;
        first.and_then(|done| done.failure()).ok_or(obstacle("the first send did not fail"))?;
        // The sender's state is the question, so the second send goes to a QP that has had no error.
        let mut pair = Pair { sender: pair.sender, ..self.pair()? };
        pair.receiver.receive(0, self.own.part(LENGTH..))?;
        pair.make(|peer| Request::send(peer, self.own.part(..8))).map(ending)
    }

    fn wrong_qkey(&self) -> Result<String> {
        let mut pair = self.pair()?;
        let address = pair.receiver.address();
        pair.peer = Peer::new(&self.domain, Address { qkey: address.qkey ^ 1, ..address })?;
        pair.receiver.receive(0, self.own.part(LENGTH..))?;
        pair.make(|peer| Request::send(peer, self.own.part(..8))).map(ending)
    }

    fn receive(&self, memory: Part, length: usize) -> Result<String> {
        let mut pair = self.pair()?;
        pair.receiver.receive(0, memory)?;
        pair.make(|peer| Request::send(peer, self.own.part(LENGTH..LENGTH + length)))?;
        pair.arrival().map(ending)
    }

    fn empty_send(&self) -> Result<String> {
        let mut pair = self.pair()?;
        pair.receiver.receive(0, self.own.part(..))?;
        pair.make(|peer| Request::send(peer, self.stranger.part(..0))).map(ending)
    }

    fn empty_read(&self, is_remote_key_bad: bool) -> Result<String> {
        self.needs(Capability::RdmaRead, "RDMA read")?;
        let (from, to) = if is_remote_key_bad { (&self.stranger, &self.own) } else { (&self.own, &self.stranger) };
        self.pair()?.make(|peer| Request::read(peer, from.remote(), to.part(..0))).map(ending)
    }

    /// Stops a QP that has a receive posted, and a send in flight because its peer has none.
    fn stop_busy_qp(&self, how: Stop, options: Options) -> Result<Leftovers> {
        let Pair { mut sender, receiver: _receiver, peer, .. } = self.pair_of(options, link::options(4))?;
        sender.receive(0, self.own.part(LENGTH..))?;
        sender.post(Request::send(&peer, self.own.part(..8)))?;
        if wait_for(PATIENCE, || sender.poll_one())?.is_some() {
            return Err(obstacle("a send did not wait for its receive"));
        }
        Ok(sender.stop(how, PATIENCE)?)
    }

    fn flushed(&self, how: Stop) -> Result<String> {
        let left = self.stop_busy_qp(how, link::options(4))?;
        Ok(those([(left.sends != 0, "sends"), (left.receives != 0, "receives")]))
    }

    fn prefix(&self) -> Result<String> {
        let options = Options { transport: Transport::Ud, ..link::options(4) };
        let (mut pair, mut buffer) = (self.pair_of(options, options)?, Buffer::new(&self.domain, 4 * LENGTH)?);
        buffer.fill(0xa5);
        pair.receiver.receive(0, buffer)?;
        pair.make(|peer| Request::send(peer, self.own.part(..LENGTH)))?;
        let done = pair.arrival()?.ok_or(obstacle("the datagram was lost"))?;
        done.result()?;
        let counted = if done.length() == LENGTH { "counted" } else { "not counted" };
        let is_untouched = done.buffer.is_some_and(|buffer| buffer[..UD_PREFIX] == [0xa5; UD_PREFIX]);
        Ok(format!("{counted}, {}", if is_untouched { "untouched" } else { "written" }))
    }

    fn pair_with_events(&self) -> Result<Pair> {
        if !self.domain.device().has_events()? {
            return Err(obstacle("there are no events"));
        }
        self.pair_of(link::options(4), Options { events: true, ..link::options(4) })
    }

    fn one_shot(&self) -> Result<String> {
        let mut pair = self.pair_with_events()?;
        pair.receiver.arm()?;
        pair.deliver(self)?;
        let first = pair.receiver.take_event(self.timeout)?;
        pair.deliver(self)?;
        Ok(yes(first && !pair.receiver.take_event(PATIENCE)?))
    }

    fn late_arming(&self) -> Result<String> {
        let mut pair = self.pair_with_events()?;
        pair.deliver(self)?;
        // The entry of the receive may be written after that of the send.
        sleep(PATIENCE);
        pair.receiver.arm()?;
        Ok(yes(pair.receiver.take_event(self.timeout)?))
    }

    /// A pair whose receiver has these counters, and memory that the sender may write.
    fn pair_for_writes(&self, counters: &[(&Counter, Counted)]) -> Result<(Pair, Region)> {
        self.needs(Capability::RdmaWrite, "RDMA write")?;
        let pair = self.pair_of(link::options(4), Options { counters, ..link::options(4) })?;
        Ok((pair, Region::new(&self.domain, LENGTH, Access::RemoteWrite)?))
    }

    /// Looks at the three in the reverse order, so seeing a later one without an earlier one proves the model wrong.
    fn order(&self) -> Result<String> {
        let mut counter = self.counter(&[Counted::RemoteWrite])?;
        let (mut pair, target) = self.pair_for_writes(&[(&counter, Counted::RemoteWrite)])?;
        for round in 1..=WATCHED_WRITES {
            let before = counter.total()?;
            self.own.write(0, &[round; LENGTH]);
            pair.receiver.receive(0, self.own.part(LENGTH..))?;
            pair.sender.post(Request::write(&pair.peer, self.own.part(..LENGTH), target.remote()).immediate(0))?;
            let fault = wait_for(self.timeout, || {
                let is_complete = pair.receiver.poll_one()?.map(|done| done.result()).transpose()?.is_some();
                let (is_counted, mut bytes) = (counter.total()? != before, [0; LENGTH]);
                target.read(0, &mut bytes);
                Result::Ok(match (is_complete, is_counted, bytes == [round; LENGTH]) {
                    (true, _, false) | (_, true, false) => Some(Some("no: the payload is late")),
                    (true, false, _) => Some(Some("no: the counter is late")),
                    _ => is_complete.then_some(None),
                })
            });
            let fault = fault?.ok_or(efa_rs::Error::TimedOut(self.timeout))?;
            pair.sender.wait(self.timeout)?.result()?;
            if let Some(fault) = fault {
                return Ok(fault.to_owned());
            }
        }
        Ok(yes(true))
    }

    fn wrap(&self) -> Result<String> {
        let mut counter = self.counter(&[])?;
        let most = CounterLimits::of(self.domain.device())?.map_or(0, |limits| limits.max_value);
        counter.set(most, self.timeout)?;
        counter.add(2)?;
        let changed = wait_for(self.timeout, || counter.value().map(|value| (value != most).then_some(value)))?;
        Ok(changed.map_or("the maximum".to_owned(), |value| value.to_string()))
    }

    fn counted_flushes(&self) -> Result<String> {
        let errors = |how| {
            let counter = self.counter(&[Counted::Send])?;
            self.stop_busy_qp(how, Options { counters: &[(&counter, Counted::Send)], ..link::options(4) })?;
            Result::Ok(counter.errors()?)
        };
        Ok(format!("{}, {}", errors(Stop::Destroy)?, errors(Stop::Reset)?))
    }

    fn counted_write(&self) -> Result<String> {
        let (writes, receives) = (self.counter(&[Counted::RemoteWrite])?, self.counter(&[Counted::Receive])?);
        let before = [writes.value()?, receives.value()?];
        let (mut pair, target) =
            self.pair_for_writes(&[(&writes, Counted::RemoteWrite), (&receives, Counted::Receive)])?;
        pair.receiver.receive(0, self.own.part(LENGTH..))?;
        pair.make(|peer| Request::write(peer, self.own.part(..LENGTH), target.remote()).immediate(0))?;
        pair.arrival()?.ok_or(efa_rs::Error::TimedOut(self.timeout))?.result()?;
        sleep(PATIENCE);
        Ok(those([(writes.value()? != before[0], "remote write"), (receives.value()? != before[1], "receive")]))
    }

    fn counted_datagram(&self) -> Result<String> {
        let (counter, options) =
            (self.counter(&[Counted::Send])?, Options { transport: Transport::Ud, ..link::options(4) });
        let before = counter.value()?;
        let mut pair = self.pair_of(Options { counters: &[(&counter, Counted::Send)], ..options }, options)?;
        pair.deliver(self)?;
        Ok(yes(wait_for(self.timeout, || counter.value().map(|value| (value != before).then_some(())))?.is_some()))
    }
}
