// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The benchmark's client cases, as a program on `efa-rs` would write them.
//!
//! Each request takes a buffer of its own from a pool, and each poll puts the buffers back, on the clock. Cases that differ
//! only in the verbs that they call share a loop.

use std::hint::black_box;
use std::time::Instant;

use efa_rs::{Buffer, Completion, Domain, Endpoint, Message, Options, Peer, PeerId, Remote, Request};

use crate::nic::{IMMEDIATE, MESSAGE_BYTES, Nic, Traffic};

/// The operations in a round, and the depth of each queue.
pub const ROUND: usize = 256;
const WARM_UP_ROUNDS: usize = 4;
const REMOTE: Remote = Remote { address: 0x7f12_3456_7000, key: 0x0077_8899 };
/// Every 16-bit part is in use, so a truncated id shows.
const FIRST_ID: u64 = 0x1122_3344_5566_0000;

/// What a client reads of a completion.
#[derive(Clone, Copy, Default)]
struct Seen {
    id: u64,
    has_failed: bool,
    length: usize,
    immediate: Option<u32>,
    source: Option<PeerId>,
}

pub struct Bed {
    pub endpoint: Endpoint,
    pub nic: Nic,
    pub peer: Peer,
    pub pool: Vec<Buffer>,
    seen: Vec<Seen>,
}

impl Bed {
    pub fn new(domain: &Domain, options: &Options) -> Self {
        let endpoint = Endpoint::new(domain, options).unwrap();
        let (nic, peer) = (Nic::new(&endpoint), Peer::new(domain, endpoint.address()).unwrap());
        let pool = Buffer::many(domain, 2 * ROUND, MESSAGE_BYTES).unwrap();
        Self { endpoint, nic, peer, pool, seen: Vec::with_capacity(ROUND) }
    }

    #[inline(always)]
    pub fn poll(&mut self, most: usize) -> usize {
        let Self { endpoint, pool, seen, .. } = self;
        let found = endpoint.poll(
            most,
            #[inline(always)]
            |done: Completion| {
                let (has_failed, length) = (done.failure().is_some(), done.length());
                seen.push(Seen { id: done.id, has_failed, length, immediate: done.immediate(), source: done.source() });
                let Completion { buffer, header, .. } = done;
                if let Some(buffer) = buffer {
                    pool.push(buffer);
                }
                if let Some(header) = header {
                    pool.push(header);
                }
            },
        );
        found.unwrap()
    }

    #[inline(never)]
    fn post<const BATCH: u64>(&mut self, request: impl for<'a> Fn(&'a Peer, &mut Vec<Buffer>) -> Request<'a>) {
        let Self { endpoint, peer, pool, .. } = self;
        for batch in 0..ROUND as u64 / BATCH {
            let first = FIRST_ID + batch * BATCH;
            match BATCH {
                1 => endpoint.post(request(peer, pool).id(first)).unwrap(),
                _ => endpoint.post_all((0..BATCH).map(|index| request(peer, pool).id(first + index))).unwrap(),
            }
        }
    }

    #[inline(never)]
    fn receive<const BATCH: u64>(&mut self) {
        let Self { endpoint, pool, .. } = self;
        for batch in 0..ROUND as u64 / BATCH {
            let first = FIRST_ID + batch * BATCH;
            match BATCH {
                1 => endpoint.receive(first, take(pool)).unwrap(),
                _ => endpoint.receive_all((0..BATCH).map(|index| (first + index, take(pool)))).unwrap(),
            }
        }
    }

    /// Posts what the completion needs, and writes it. Gives the byte that has its phase bit.
    fn deliver(&mut self, traffic: Traffic, index: usize) -> *mut u8 {
        let id = FIRST_ID + index as u64;
        match traffic {
            Traffic::Send => self.endpoint.post(Request::send(&self.peer, take(&mut self.pool)).id(id)).unwrap(),
            Traffic::Receive => self.endpoint.receive(id, take(&mut self.pool)).unwrap(),
            Traffic::Unsolicited => {}
        }
        self.nic.complete(traffic)
    }

    /// Checks that a round's completions, and all its buffers, have come.
    fn check(&mut self, count: usize, traffic: impl Fn(usize) -> Traffic) {
        assert_eq!((self.seen.len(), self.pool.len()), (count, 2 * ROUND));
        for (index, seen) in self.seen.drain(..).enumerate() {
            let (id, source) = (FIRST_ID + index as u64, Some(PeerId { device: 0x45, qp: 0x123 }));
            let expected = match traffic(index) {
                Traffic::Send => (id, 0, None, None),
                Traffic::Receive => (id, MESSAGE_BYTES, None, source),
                Traffic::Unsolicited => (0, MESSAGE_BYTES, Some(IMMEDIATE), source),
            };
            assert!(!seen.has_failed && (seen.id, seen.length, seen.immediate, seen.source) == expected);
        }
    }
}

#[inline(always)]
fn take(pool: &mut Vec<Buffer>) -> Buffer {
    pool.pop().expect("a round leaves buffers over")
}

fn timed(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64
}

fn posts(bed: &mut Bed, traffic: Traffic, post: impl FnOnce(&mut Bed)) -> f64 {
    let time = timed(|| post(bed));
    for _ in 0..ROUND {
        bed.nic.complete(traffic);
    }
    drain(bed);
    bed.check(ROUND, |_| traffic);
    time
}

#[inline(never)]
fn drain(bed: &mut Bed) {
    (0..ROUND / 16).for_each(|_| assert!(bed.poll(16) == 16));
}

fn polls(bed: &mut Bed, traffic: fn(usize) -> Traffic) -> f64 {
    for index in 0..ROUND {
        bed.deliver(traffic(index), index);
    }
    let time = timed(|| drain(bed));
    bed.check(ROUND, traffic);
    time
}

/// Polls two endpoints in turn. Each visit first reveals the one completion that the next will find.
fn lone_polls(beds: &mut [Bed; 2], traffic: Traffic) -> f64 {
    let mut unused = 0_u8;
    let mut reveals: Vec<_> = (0..ROUND).map(|visit| beds[visit % 2].deliver(traffic, visit / 2)).skip(1).collect();
    // SAFETY: each byte is in a ring that the `Nic` may write, or is `unused`.
    let flip = |byte: *mut u8| unsafe { byte.write_volatile(byte.read_volatile() ^ 1) };
    reveals.iter().copied().for_each(flip);
    reveals.push(&raw mut unused);
    let time = timed(|| {
        for (visit, &byte) in reveals.iter().enumerate() {
            flip(byte);
            assert!(beds[visit % 2].poll(16) == 1);
        }
    });
    beds.iter_mut().for_each(|bed| bed.check(ROUND / 2, |_| traffic));
    time
}

fn round(beds: &mut [Bed; 2], name: &str) -> f64 {
    static BYTES: [u8; 2048] = [7; 2048];
    let bed = &mut beds[0];
    macro_rules! sends {
        ($batch:literal, |$peer:ident, $pool:pat_param| $request:expr) => {
            posts(bed, Traffic::Send, |bed| {
                bed.post::<$batch>(
                    #[inline(always)]
                    |$peer, $pool| $request,
                )
            })
        };
    }
    // The compiler must not know the inline bytes, though it knows their lengths, as it does for a struct.
    let bytes: &'static [u8; 2048] = black_box(&BYTES);
    let two_pieces = move || Message::Inline(&bytes[..8], &bytes[1024..1040]);
    match name {
        "wr_send_list/1" | "wr_send_list_wide/1" | "post_send/1" => sends!(1, |to, pool| Request::send(to, take(pool))),
        "wr_send_list/16" => sends!(16, |to, pool| Request::send(to, take(pool))),
        "wr_send_list2/1" | "post_send_sge2/1" => {
            sends!(1, |to, pool| Request::send(to, Message::WithHeader(take(pool), take(pool))))
        }
        "wr_send_list2/16" => sends!(16, |to, pool| Request::send(to, Message::WithHeader(take(pool), take(pool)))),
        "wr_inline_list/1" | "post_send_inline/1" => sends!(1, |to, _| Request::send(to, &bytes[..16])),
        "wr_inline_list2/1" | "post_send_inline2/1" => sends!(1, |to, _| Request::send(to, two_pieces())),
        "wr_inline_list2_imm/1" => sends!(1, |to, _| Request::send(to, two_pieces()).immediate(IMMEDIATE)),
        "wr_write_list/1" => sends!(1, |to, pool| Request::write(to, take(pool), REMOTE)),
        "wr_write_imm_list/1" => sends!(1, |to, pool| Request::write(to, take(pool), REMOTE).immediate(IMMEDIATE)),
        "wr_write_imm_list/16" => sends!(16, |to, pool| Request::write(to, take(pool), REMOTE).immediate(IMMEDIATE)),
        "wr_read_list/1" => sends!(1, |to, pool| Request::read(to, REMOTE, take(pool))),
        "post_recv/1" => posts(bed, Traffic::Receive, Bed::receive::<1>),
        "post_recv/16" => posts(bed, Traffic::Receive, Bed::receive::<16>),
        "poll_cq_send/16" => polls(bed, |_| Traffic::Send),
        "poll_cq_recv/16" => polls(bed, |_| Traffic::Receive),
        "poll_ex_mixed/16" | "poll_cq_mixed/16" | "poll_ex_efa_mixed/16" => {
            polls(bed, |index| [Traffic::Send, Traffic::Receive][index % 2])
        }
        "poll_ex_unsolicited/16" | "poll_cq_unsolicited/16" => polls(bed, |_| Traffic::Unsolicited),
        "poll_ex_lone" | "poll_cq_lone" | "poll_ex_efa_lone" | "poll_ex_direct_lone" => {
            lone_polls(beds, Traffic::Receive)
        }
        "poll_cq_send_lone" => lone_polls(beds, Traffic::Send),
        "poll_cq_empty" | "poll_ex_empty" => {
            timed(|| (0..ROUND).for_each(|_| assert!(black_box(&mut *bed).poll(16) == 0)))
        }
        _ => panic!("no loop is named {name}"),
    }
}

/// The mean of the middle half of the times.
fn middle_mean(times: impl Iterator<Item = f64>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort_by(f64::total_cmp);
    let middle = &times[times.len() / 4..times.len() - times.len() / 4];
    middle.iter().sum::<f64>() / middle.len() as f64
}

/// Gives the nanoseconds that an operation takes, less the cost of the clock.
pub fn time(domain: &Domain, name: &str, rounds: usize) -> f64 {
    let is_unsolicited = name.contains("unsolicited");
    let options = Options {
        send_depth: ROUND as u32,
        receive_depth: if is_unsolicited { 0 } else { ROUND as u32 },
        unsolicited_writes: if is_unsolicited { ROUND as u32 } else { 0 },
        inline_bytes: name.contains("wide").then_some(80),
        ..Options::default()
    };
    let mut beds = [(); 2].map(|()| Bed::new(domain, &options));
    let times: Vec<_> = (0..WARM_UP_ROUNDS + rounds).map(|_| round(&mut beds, name)).collect();
    (middle_mean(times.into_iter().skip(WARM_UP_ROUNDS)) - middle_mean((0..64).map(|_| timed(|| ())))) / ROUND as f64
}
