// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The work that both providers must get right.

use efa_rs::{Access, Calls, Verbs};
use serde::{Deserialize, Serialize};

use super::facts::Provider;
use super::sharing;
use crate::gather::device::Capability;
use crate::gather::transfer::{BATCH, Form, Operation, Plan, Transport};
use crate::words;

/// The threads of a case that has several.
pub const THREADS: usize = 4;
/// Dozens of packets, yet little enough for a small limit on locked memory.
const LARGE_TRANSFER: u32 = 256 << 10;

/// Transfers of one kind, through one choice of verbs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Case {
    pub transport: Transport,
    pub operation: Operation,
    pub form: Form,
    plain_post: bool,
    plain_poll: bool,
    thread_domain: bool,
    pub twist: Option<Twist>,
}

/// What a case tests beside its transfers.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Twist {
    /// Inline data that needs requests of twice the size.
    WideInline,
    Large,
    Events,
    Counters,
    /// Requests that must fail, in place of the transfers.
    Errors,
    /// New QPs every few turns.
    Churn,
    /// Several threads on one device, of which every other one has churn.
    Threads,
    /// Several threads on one QP and one CQ.
    SharedQp,
    /// The same, with writes that may be inline.
    SharedQpInline,
}

impl Case {
    /// Every case, the most basic first.
    pub fn all() -> Vec<Self> {
        let send = Self {
            transport: Transport::Srd,
            operation: Operation::Send,
            form: Form::Immediate,
            plain_post: false,
            plain_poll: false,
            thread_domain: false,
            twist: None,
        };
        let [read, write] = [Operation::Read, Operation::Write].map(|operation| Self { operation, ..send });
        let with = |twist, case| Self { twist: Some(twist), ..case };
        let mut cases = Vec::new();
        for (thread_domain, plain_poll) in [(false, false), (false, true), (true, false), (true, true)] {
            let datagram = Self { transport: Transport::Ud, ..send };
            let plain = [send, datagram].map(|case| Self { plain_post: true, ..case });
            let kinds = [send, datagram, read, write].into_iter().chain(plain);
            cases.extend(kinds.map(|case| Self { thread_domain, plain_poll, ..case }));
        }
        for is_plain in [false, true] {
            let send = Self { plain_post: is_plain, plain_poll: is_plain, ..send };
            cases.extend([Form::Bare, Form::Gathered].map(|form| Self { form, ..send }));
            cases.extend([Twist::WideInline, Twist::Events, Twist::Errors].map(|twist| with(twist, send)));
        }
        cases.extend([Form::Bare, Form::Unsolicited].map(|form| Self { form, ..write }));
        cases.extend([read, write].map(|case| with(Twist::Large, case)));
        cases.extend([send, read, write].map(|case| with(Twist::Counters, case)));
        cases.extend([with(Twist::Errors, read), with(Twist::Errors, write), with(Twist::Churn, send)]);
        cases.extend([false, true].map(|thread_domain| with(Twist::Threads, Self { thread_domain, ..send })));
        let plain = Self { plain_post: true, plain_poll: true, ..send };
        cases.extend([send, plain, read, write].map(|case| with(Twist::SharedQp, case)));
        cases.push(with(Twist::SharedQpInline, write));
        cases
    }

    /// Its name in the report, such as `send-srd/plain-post/thread-domain`.
    pub fn name(&self) -> String {
        let kind = match (self.transport, self.operation) {
            (Transport::Ud, _) => "send-ud",
            (_, Operation::Send) => "send-srd",
            (_, Operation::Read) => "rdma-read",
            (_, Operation::Write) => "rdma-write",
        };
        let form = (self.form != Form::Immediate).then(|| words::name(self.form));
        let verbs =
            [(self.plain_post, "plain-post"), (self.plain_poll, "plain-poll"), (self.thread_domain, "thread-domain")];
        let verbs = verbs.into_iter().filter(|&(is_used, _)| is_used).map(|(_, name)| name.to_owned());
        let parts = [kind.to_owned()].into_iter().chain(form).chain(self.twist.map(words::name)).chain(verbs);
        parts.collect::<Vec<_>>().join("/")
    }

    /// The verbs that it calls.
    pub fn verbs(&self) -> Verbs {
        let calls = |is_plain| if is_plain { Calls::Plain } else { Calls::Extended };
        Verbs { post: calls(self.plain_post), poll: calls(self.plain_poll), thread_domain: self.thread_domain }
    }

    /// How many links it does its turns on, each in a thread of its own.
    pub fn links(&self) -> usize {
        if self.twist == Some(Twist::Threads) { THREADS } else { 1 }
    }

    /// Whether several threads use one QP.
    pub fn is_shared(&self) -> bool {
        matches!(self.twist, Some(Twist::SharedQp | Twist::SharedQpInline))
    }

    /// How many transfers one turn checks, at the two ends together.
    pub fn transfers(&self) -> usize {
        match self.twist {
            Some(Twist::Errors) => 0,
            _ if self.is_shared() => 2 * sharing::REQUESTS,
            _ => self.links() * BATCH,
        }
    }

    /// What the other end may do to the memory of this one.
    pub fn access(&self) -> Access {
        match self.operation {
            Operation::Send => Access::Local,
            Operation::Read => Access::RemoteRead,
            Operation::Write => Access::RemoteWrite,
        }
    }

    /// What it needs that this end lacks.
    pub fn lack(&self, end: &Provider) -> Option<&'static str> {
        let has = |capability| end.capabilities.contains(&capability);
        let is = |twist| self.twist == Some(twist);
        let needs = [
            (self.operation == Operation::Read, has(Capability::RdmaRead), "RDMA read"),
            (self.operation == Operation::Write, has(Capability::RdmaWrite), "RDMA write"),
            (self.thread_domain, end.thread_domains, "thread domains"),
            (self.form == Form::Gathered, end.limits.send_sges > 1, "sends of two buffers"),
            (self.form == Form::Unsolicited, has(Capability::UnsolicitedWriteReceive), "unsolicited writes"),
            (is(Twist::WideInline), end.limits.inline_bytes > end.narrow_inline_bytes, "wide requests"),
            (is(Twist::Events), has(Capability::Events), "events"),
            (is(Twist::Counters), end.counters.is_some(), "counters"),
            (is(Twist::SharedQpInline), end.inline_writes, "inline writes"),
            (self.is_shared(), sharing::fits(&end.limits), "queues with room for that"),
        ];
        needs.into_iter().find(|&(is_needed, is_offered, _)| is_needed && !is_offered).map(|(.., what)| what)
    }

    /// Plans its transfers within what all of these ends allow.
    pub fn plan(&self, ends: &[&Provider]) -> Plan {
        let is_wide = matches!(self.twist, Some(Twist::WideInline | Twist::SharedQpInline));
        let inline = ends.iter().map(|end| if is_wide { end.limits.inline_bytes } else { end.narrow_inline_bytes });
        let limits: Vec<_> = ends.iter().map(|end| &end.limits).collect();
        let plan = Plan::new(self.transport, self.operation, inline.min().unwrap_or(0), &limits).in_form(self.form);
        match self.twist {
            Some(Twist::Large) => plan.up_to(limits.iter().map(|it| it.rdma_bytes).fold(LARGE_TRANSFER, u32::min)),
            _ => plan,
        }
    }
}
