// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What an endpoint is created with.

use crate::counter::{Counted, Counter};

/// The bytes that a UD receive leaves undefined at the start of its memory, before the message.
pub const UD_PREFIX: usize = 40;

/// What an [`Endpoint`](crate::Endpoint) is created with. Start from the default, as in
/// `Options { events: true, ..Options::default() }`.
#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    /// SRD by default.
    pub transport: Transport,
    /// The most requests in flight. 128 by default.
    pub send_depth: u32,
    /// The most receives in flight. 128 by default.
    pub receive_depth: u32,
    /// The longest inline message. By default it is [`Limits::inline_bytes`](crate::Limits::inline_bytes).
    pub inline_bytes: Option<u32>,
    /// If not 0, peers' writes with immediate data take no receive, and the endpoint has room for this many of their
    /// completions. The device loses any more than that, so the program must hold its peers back. Both ends must agree
    /// on whether it is 0.
    pub unsolicited_writes: u32,
    /// Whether the endpoint can sleep until a completion comes.
    pub events: bool,
    /// Which counter counts what. Each kind may come once.
    pub counters: &'a [(&'a Counter, Counted)],
    /// The key in the endpoint's address, below 2³¹. By default it is random, so that requests for a dead endpoint fail
    /// instead of reaching the next one with its number.
    pub qkey: Option<u32>,
    /// The way that is wanted. [`Endpoint::way`](crate::Endpoint::way) says which was taken.
    pub way: Way,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self {
            transport: Transport::Srd,
            send_depth: 128,
            receive_depth: 128,
            inline_bytes: None,
            unsolicited_writes: 0,
            events: false,
            counters: &[],
            qkey: None,
            way: Way::Direct,
        }
    }
}

/// The protocol of an endpoint. It can talk only to others of the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Scalable Reliable Datagram: each request is delivered at most once, and succeeds when that is acknowledged. A
    /// message waits for as long as the peer has no receive posted.
    Srd,
    /// Unreliable Datagram: messages only, which may be lost, and which arrive after [`UD_PREFIX`] bytes.
    Ud,
}

/// How an endpoint posts and polls. The results are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// On the device's rings, by code that is inlined into the program. That needs a provider that hands them out whole,
    /// a device with one ring to a completion queue, which the first generation lacks, and `/proc`. Elsewhere the
    /// endpoint takes the default [`Verbs`].
    Direct,
    /// Through the provider.
    Verbs(Verbs),
}

/// Which verbs an endpoint calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verbs {
    /// `ibv_wr_*`, or `ibv_post_send`, which has no RDMA.
    pub post: Calls,
    /// `ibv_start_poll`, or `ibv_poll_cq`.
    pub poll: Calls,
    /// Whether the queues are in a thread domain, and so take no locks. Older stock providers have none.
    pub thread_domain: bool,
}

/// A generation of the verbs API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Calls {
    /// The newer one.
    #[default]
    Extended,
    /// The older one.
    Plain,
}
