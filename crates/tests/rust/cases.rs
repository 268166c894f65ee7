// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a program can rely on, whichever way it takes to the device.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, iter, mem, ptr, thread};

use anyhow::{Context, Result};
use efa_abi::verbs::{IBV_WC_WR_FLUSH_ERR, ibv_cq, ibv_qp, ibv_wc};
use efa_rs::Capability::{RdmaRead, RdmaWrite, UnsolicitedWriteReceive};
use efa_rs::*;

use crate::fixture::{Case, HEAP_CALLS, PATIENCE, Rig, depth, ids, pattern, success};

macro_rules! cases {
    ($($name:ident $(if $needs:expr)?,)*) => {
        &[$((stringify!($name), |_rig| true $(&& ($needs as fn(&Rig) -> bool)(_rig))?, $name),)*]
    };
}

pub const ALL: &[Case] = cases![
    messages_of_each_form_arrive_whole,
    datagrams_arrive_after_their_prefix,
    writes_land_and_announce_themselves if |rig| rig.can(RdmaWrite),
    reads_fill_buffers_and_regions if |rig| rig.can(RdmaRead),
    unsolicited_writes_take_no_receive if |rig| rig.can(RdmaWrite) && rig.can(UnsolicitedWriteReceive),
    queues_are_full_at_their_depth_and_nothing_allocates,
    a_refusal_says_why_and_returns_the_buffer,
    a_failure_says_why_and_returns_the_buffer,
    a_panic_loses_nothing,
    memory_outlives_its_requests,
    a_child_shares_no_registered_page,
    a_dmabuf_is_sent_from if |_| env::var("EFA_TEST_dmabuf").is_ok_and(|has| has == "true" || has == "1"),
    a_wait_sleeps_until_an_event if |rig| rig.device().has_events().unwrap(),
    a_counter_goes_on_past_its_wrap if |rig| rig.can(RdmaWrite) && CounterLimits::of(rig.device()).unwrap().is_some(),
    a_repeated_completion_ends_no_other_request,
    a_failed_unsolicited_write_is_a_completion,
];

const _: fn() = || {
    fn is_send_and_sync<T: Send + Sync>() {}
    is_send_and_sync::<(Device, Domain, Peer, Endpoint, Counter, Buffer, Region, Region<Foreign>, Completion, Refused)>(
    );
};

fn messages_of_each_form_arrive_whole(rig: &Rig) -> Result<()> {
    let limits = rig.device().limits();
    let (longest, region) = (limits.message_bytes as usize, Region::new(&rig.domain, 200, Access::Local)?);
    for inline in [limits.inline_bytes, limits.wide_inline_bytes] {
        let (mut sender, mut receiver, peer) = rig.pair(Options { inline_bytes: Some(inline), ..depth(2) })?;
        let source = Peer::new(&rig.domain, sender.address())?.id();
        // It is longer than a receive descriptor can say.
        let mut inbox = Buffer::new(&rig.domain, 0x1_0001)?;
        for round in 0..14 {
            let length = [0, 1, inline as usize, inline as usize, longest, 1000, 100][round % 7];
            let bytes = pattern(length, round);
            let message = match round % 7 {
                0..=2 => bytes[..].into(),
                3 => Message::Inline(&bytes[..7], &bytes[7..]),
                4 => rig.filled(length, round)?.into(),
                5 => {
                    let (mut header, mut body) = (rig.filled(length, round)?, Buffer::new(&rig.domain, length - 10)?);
                    header.set_len(10);
                    body.copy_from_slice(&bytes[10..]);
                    Message::WithHeader(header, body)
                }
                _ => {
                    region.write(50, &bytes);
                    region.part(50..150).into()
                }
            };
            let (id, immediate) = (u64::MAX - round as u64, (round % 2 == 1).then_some(0x0102_0304));
            receiver.receive(!id, inbox)?;
            let request = Request::send(&peer, message).id(id);
            sender.post(immediate.into_iter().fold(request, Request::immediate))?;
            let (sent, received) = (success(&mut sender)?, success(&mut receiver)?);
            assert_eq!((sent.id, sent.kind(), sent.source(), sent.message()), (id, Kind::Request, None, None));
            assert_eq!((sent.buffer.is_some(), sent.header.is_some()), (matches!(round % 7, 4 | 5), round % 7 == 5));
            assert_eq!((received.id, received.kind(), received.length()), (!id, Kind::Receive, length));
            assert_eq!((received.message(), received.immediate()), (Some(&bytes[..]), immediate));
            assert_eq!(received.source(), Some(source));
            inbox = received.buffer.context("no buffer")?;
        }
    }
    Ok(())
}

fn datagrams_arrive_after_their_prefix(rig: &Rig) -> Result<()> {
    let (mut sender, mut receiver, peer) = rig.pair(Options { transport: Transport::Ud, ..depth(4) })?;
    let length = rig.device().limits().mtu_bytes as usize;
    receiver.receive(0, Buffer::new(&rig.domain, UD_PREFIX + length)?)?;
    sender.post(Request::send(&peer, rig.filled(length, 1)?).immediate(9))?;
    let (_, received) = (success(&mut sender)?, success(&mut receiver)?);
    assert_eq!(
        (received.message(), received.length(), received.immediate()),
        (Some(&pattern(length, 1)[..]), length, Some(9))
    );
    let refused = sender.post(Request::write(&peer, rig.filled(1, 0)?, Remote { address: 0, key: 0 })).unwrap_err();
    assert!(matches!(refused.error, Error::Unsupported(_)), "{refused}");
    Ok(())
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes);
    bytes
}

fn writes_land_and_announce_themselves(rig: &Rig) -> Result<()> {
    const LONG: usize = 70_000;
    let (mut writer, mut target, peer) = rig.pair(depth(4))?;
    let region = Region::new(&rig.domain, LONG + 10, Access::RemoteWrite)?;
    target.receive(7, Buffer::new(&rig.domain, 0)?)?;
    writer.post_all([
        Request::write(&peer, rig.filled(9, 1)?, region.remote()).id(1),
        Request::write(&peer, rig.filled(LONG, 2)?, region.remote().at(10)).id(2).immediate(3),
    ])?;
    assert_eq!(ids(&mut writer, 2)?, [1, 2]);
    let notice = success(&mut target)?;
    assert_eq!((notice.id, notice.kind(), notice.length(), notice.immediate()), (7, Kind::RemoteWrite, LONG, Some(3)));
    assert!(notice.message().is_none() && notice.buffer.is_some());
    assert_eq!(contents(&region), [pattern(9, 1), vec![0], pattern(LONG, 2)].concat());

    let private = Region::new(&rig.domain, 9, Access::Local)?;
    writer.post(Request::write(&peer, rig.filled(9, 1)?, private.remote()))?;
    assert_eq!((writer.wait(PATIENCE)?.failure(), contents(&private)), (Some(Status::BAD_REMOTE_ADDRESS), vec![0; 9]));
    Ok(())
}

fn reads_fill_buffers_and_regions(rig: &Rig) -> Result<()> {
    let (mut reader, _target, peer) = rig.pair(depth(4))?;
    let (source, copy) =
        (Region::new(&rig.domain, 30_000, Access::RemoteRead)?, Region::new(&rig.domain, 102, Access::Local)?);
    let bytes = pattern(source.len(), 3);
    source.write(0, &bytes);
    reader.post(Request::read(&peer, source.remote(), Buffer::new(&rig.domain, bytes.len())?))?;
    assert_eq!(success(&mut reader)?.buffer.as_deref(), Some(&bytes[..]));
    reader.post(Request::read(&peer, source.remote().at(5), copy.part(1..=100)))?;
    assert_eq!(success(&mut reader)?.kind(), Kind::Request);
    assert_eq!(contents(&copy), [&[0], &bytes[5..105], &[0]].concat());
    let refused = reader.post(Request::read(&peer, source.remote(), copy.part(..)).immediate(1)).unwrap_err();
    assert_eq!(refused.to_string(), "an RDMA read cannot have immediate data");
    Ok(())
}

fn unsolicited_writes_take_no_receive(rig: &Rig) -> Result<()> {
    let (mut writer, mut target, peer) = rig.pair(Options { unsolicited_writes: 4, receive_depth: 0, ..depth(1) })?;
    let region = Region::new(&rig.domain, 16, Access::RemoteWrite)?;
    for round in 0..3 {
        writer.post(Request::write(&peer, rig.filled(16, round)?, region.remote()).immediate(round as u32))?;
        let (_, notice) = (success(&mut writer)?, success(&mut target)?);
        assert_eq!((notice.id, notice.kind(), notice.immediate()), (0, Kind::RemoteWrite, Some(round as u32)));
        assert_eq!(contents(&region), pattern(16, round));
    }
    Ok(())
}

/// The depth is no power of two, and above each device's limit on a batch.
fn queues_are_full_at_their_depth_and_nothing_allocates(rig: &Rig) -> Result<()> {
    const DEPTH: usize = 100;
    let (mut sender, mut receiver, peer) = rig.pair(depth(DEPTH as u32))?;
    let (mut outbox, mut inbox) = (Buffer::many(&rig.domain, DEPTH + 2, 8)?, Buffer::many(&rig.domain, DEPTH + 2, 8)?);
    let heap_calls = HEAP_CALLS.get();
    for _ in 0..4 {
        let refused = receiver.receive_all((0..).zip(iter::from_fn(|| inbox.pop()))).unwrap_err();
        assert_eq!((refused.error, refused.posted, inbox.len()), (Error::Full, DEPTH, 1));
        inbox.extend(refused.buffer);
        let request = |(id, mut buffer): (u64, Buffer)| {
            buffer.copy_from_slice(&id.to_le_bytes());
            Request::send(&peer, buffer).id(id).immediate(id as u32)
        };
        let refused = sender.post_all((0..).zip(iter::from_fn(|| outbox.pop())).map(request)).unwrap_err();
        assert_eq!((refused.error, refused.posted, outbox.len()), (Error::Full, DEPTH, 1));
        outbox.extend(refused.buffer);

        let mut seen = [[0; DEPTH]; 3];
        let drain = || {
            let count = sender.poll(20, |sent| {
                assert_eq!((sent.result(), sent.buffer.as_deref()), (Ok(()), Some(&sent.id.to_le_bytes()[..])));
                seen[0][sent.id as usize] += 1;
                outbox.extend(sent.buffer);
            })?;
            assert!(count <= 20);
            receiver.poll(usize::MAX, |received| {
                let id = u64::from(received.immediate().unwrap());
                assert_eq!(received.message(), Some(&id.to_le_bytes()[..]));
                seen[1][received.id as usize] += 1;
                seen[2][id as usize] += 1;
                inbox.extend(received.buffer);
            })?;
            Ok::<_, Error>((outbox.len() + inbox.len() == 2 * (DEPTH + 2)).then_some(()))
        };
        assert_eq!((wait_for(PATIENCE, drain)?, seen), (Some(()), [[1; DEPTH]; 3]));
    }
    assert_eq!(HEAP_CALLS.get(), heap_calls);
    Ok(())
}

fn a_refusal_says_why_and_returns_the_buffer(rig: &Rig) -> Result<()> {
    let (mut sender, _receiver, peer) = rig.pair(Options { inline_bytes: Some(8), ..depth(1) })?;
    let limit = rig.device().limits().message_bytes as usize;
    let refused = sender.post(Request::send(&peer, rig.filled(limit + 1, 1)?)).unwrap_err();
    assert_eq!(refused.to_string(), format!("the length of a message is {}, above the limit of {limit}", limit + 1));
    assert_eq!(refused.buffer.as_deref(), Some(&pattern(limit + 1, 1)[..]));
    let refused = sender.post(Request::send(&peer, &[0; 9])).unwrap_err();
    assert_eq!(refused.to_string(), "the length of an inline message is 9, above the limit of 8");
    let stranger = Peer::new(&Domain::new(rig.device())?, peer.address())?;
    let refused = sender.post(Request::send(&stranger, b"")).unwrap_err();
    assert_eq!(refused.to_string(), "the peer is of another domain than the endpoint");
    let elsewhere = Domain::new(rig.device())?;
    let (buffer, region) = (|| Buffer::new(&elsewhere, 8), Region::new(&elsewhere, 8, Access::Local)?);
    for refused in [
        sender.receive(0, buffer()?),
        sender.receive(0, region.part(..)),
        sender.post(Request::send(&peer, buffer()?)),
        sender.post(Request::send(&peer, Message::WithHeader(rig.filled(8, 1)?, buffer()?))),
    ] {
        assert_eq!(refused.unwrap_err().to_string(), "the memory is of another domain than the endpoint");
    }
    assert!(sender.poll_one()?.is_none() && sender.arm().is_err());
    assert_eq!(sender.wait(Duration::ZERO).unwrap_err(), Error::TimedOut(Duration::ZERO));

    let above = |error: Option<Error>| matches!(error, Some(Error::AboveLimit { .. }));
    assert!(above(Endpoint::new(&rig.domain, &depth(u32::MAX)).err()));
    let &Limits { send_depth, inline_bytes, wide_inline_bytes, .. } = rig.device().limits();
    let deep_and_wide = Options { send_depth, inline_bytes: Some(wide_inline_bytes), ..depth(1) };
    assert!(wide_inline_bytes == inline_bytes || above(Endpoint::new(&rig.domain, &deep_and_wide).err()));
    assert!(above(Buffer::many(&rig.domain, usize::MAX, 64).err()));
    assert!(above(Region::new(&rig.domain, usize::MAX, Access::Local).err()));
    assert!(rig.device().clone().close().is_err());
    Ok(())
}

fn a_failure_says_why_and_returns_the_buffer(rig: &Rig) -> Result<()> {
    let (mut sender, receiver, peer) = rig.pair(depth(1))?;
    drop(receiver);
    // It may well have the dead one's number, but not its key.
    let mut successor = rig.endpoint(depth(1))?;
    successor.receive(0, Buffer::new(&rig.domain, 8)?)?;
    sender.post(Request::send(&peer, rig.filled(8, 4)?).id(5))?;
    let failed = sender.wait(PATIENCE)?;
    assert_eq!((failed.id, failed.failure()), (5, Some(Status::BAD_DESTINATION)));
    assert!(failed.result().unwrap_err().to_string().contains("the destination QP does not exist"));

    let peer = Peer::new(&rig.domain, successor.address())?;
    sender.post(Request::send(&peer, failed.buffer.context("no buffer")?))?;
    let (_, received) = (success(&mut sender)?, success(&mut successor)?);
    assert_eq!(received.message(), Some(&pattern(8, 4)[..]));
    Ok(())
}

fn a_panic_loses_nothing(rig: &Rig) -> Result<()> {
    let unwinds = |work: &mut dyn FnMut()| assert!(panic::catch_unwind(AssertUnwindSafe(work)).is_err());
    let three = || {
        (0..).inspect(|&id| {
            if id == 3 {
                panic::resume_unwind(Box::new(()))
            }
        })
    };
    let (mut sender, mut receiver, peer) = rig.pair(depth(4))?;
    let region = Region::new(&rig.domain, 64, Access::Local)?;
    for _ in 0..3 {
        unwinds(&mut || drop(receiver.receive_all(three().map(|id| (id, region.part(id as usize..=id as usize))))));
        unwinds(&mut || drop(sender.post_all(three().map(|id| Request::send(&peer, b"x").id(id)))));
        assert_eq!(ids(&mut sender, 3)?, [0, 1, 2]);
        let mut seen = Vec::new();
        let mut note_and_panic = |completion: Completion| {
            seen.push(completion.id);
            panic::resume_unwind(Box::new(()))
        };
        unwinds(&mut || drop(wait_for(PATIENCE, || receiver.poll(4, &mut note_and_panic).map(|_| None::<()>))));
        seen.extend(ids(&mut receiver, 2)?);
        seen.sort();
        assert_eq!(seen, [0, 1, 2]);
    }
    Ok(())
}

fn memory_outlives_its_requests(rig: &Rig) -> Result<()> {
    // An owner's count of references shows whether the region still has the memory.
    let foreign = |domain: &Domain| {
        let owner = Arc::new(Mutex::new(vec![0_u8; 64]));
        let start = owner.lock().unwrap().as_mut_ptr();
        // SAFETY: the owner keeps the vector, which is read only when no request uses it.
        unsafe { Region::foreign(domain, start, 64, None, Access::Local, owner.clone()) }.map(|region| (region, owner))
    };
    let (mut sender, mut receiver, peer) = rig.pair(depth(2))?;
    let (region, owner) = foreign(&rig.domain)?;
    receiver.receive(0, region.clone().part(..))?;
    drop(region);
    sender.post(Request::send(&peer, b"kept"))?;
    drop(peer);
    assert_eq!((success(&mut sender)?.id, Arc::strong_count(&owner)), (0, 2));
    assert_eq!((success(&mut receiver)?.length(), Arc::strong_count(&owner)), (4, 1));
    assert!(owner.lock().unwrap().starts_with(b"kept"));

    // The domain's other handles go first here, and then an endpoint that has a receive in flight.
    for is_forgotten in [false, true] {
        let domain = Domain::new(&Device::first()?)?;
        let (mut endpoint, (region, owner)) =
            (Endpoint::new(&domain, &Options { way: rig.way, ..depth(2) })?, foreign(&domain)?);
        endpoint.receive(0, region.part(..))?;
        drop((domain, region));
        assert_eq!(Arc::strong_count(&owner), 2);
        if is_forgotten {
            mem::forget(endpoint)
        } else {
            drop(endpoint)
        }
        assert_eq!(Arc::strong_count(&owner), 1 + usize::from(is_forgotten));
    }
    Ok(())
}

fn a_child_shares_no_registered_page(rig: &Rig) -> Result<()> {
    let (buffer, region) = (rig.filled(8, 0)?, Region::new(&rig.domain, 8, Access::Local)?);
    let pages = [buffer.as_ptr().addr(), region.remote().address as usize];
    // SAFETY: the call only asks whether the page is mapped.
    let is_mapped = |page| unsafe { libc::mincore(ptr::without_provenance_mut(page), 1, &mut 0) } == 0;
    assert!(pages.into_iter().all(is_mapped));
    // SAFETY: the child makes only system calls, and the status goes to a local variable.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::_exit(pages.into_iter().any(is_mapped).into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    };
    assert_eq!(status, 0);
    Ok(())
}

/// `efa-sim` takes a memfd for a dmabuf.
fn a_dmabuf_is_sent_from(rig: &Rig) -> Result<()> {
    let file = File::from(rustix::fs::memfd_create("dmabuf", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all_at(&pattern(1 << 16, 6), 1 << 16)?;
    let (dmabuf, gpu_address) = (Dmabuf { fd: file.as_fd(), offset: 1 << 16 }, ptr::without_provenance_mut(1 << 60));
    // SAFETY: the kernel keeps the file's pages, nothing has such an address, and no reference points to them.
    let region = unsafe { Region::foreign(&rig.domain, gpu_address, 1 << 16, Some(dmabuf), Access::Local, ()) }?;
    let (mut sender, mut receiver, peer) = rig.pair(depth(1))?;
    receiver.receive(0, Buffer::new(&rig.domain, 100)?)?;
    sender.post(Request::send(&peer, region.part(20..120)))?;
    let (_, received) = (success(&mut sender)?, success(&mut receiver)?);
    assert_eq!(received.message(), Some(&pattern(120, 6)[20..]));
    Ok(())
}

fn a_wait_sleeps_until_an_event(rig: &Rig) -> Result<()> {
    let (mut near, mut far, peer) = rig.pair(Options { events: true, ..depth(1) })?;
    // There are more than 4, so that the 2-bit count of events in the CQ's doorbell wraps.
    for id in 0..6 {
        far.receive(id, Buffer::new(&rig.domain, 8)?)?;
        far.arm()?;
        assert!(!far.take_event(Duration::ZERO)?);
        near.post(Request::send(&peer, b"wake"))?;
        assert!(far.take_event(PATIENCE)?);
        assert_eq!((far.poll_one()?.map(|it| it.id), ids(&mut near, 1)?), (Some(id), vec![0]));
    }
    let short = Duration::from_millis(2);
    assert_eq!(far.wait(short).unwrap_err(), Error::TimedOut(short));
    far.receive(9, Buffer::new(&rig.domain, 8)?)?;
    let sleeper = thread::spawn(move || (ids(&mut far, 1), far));
    near.post(Request::send(&peer, b"wake"))?;
    assert_eq!((ids(&mut near, 1)?, sleeper.join().unwrap().0?), (vec![0], vec![9]));
    Ok(())
}

fn a_counter_goes_on_past_its_wrap(rig: &Rig) -> Result<()> {
    let max_value = CounterLimits::of(rig.device())?.context("no counters")?.max_value;
    let (mut landed, mut written) = (Counter::new(rig.device())?, Counter::new(rig.device())?);
    let mut writer = rig.endpoint(Options { counters: &[(&written, Counted::Write)], ..depth(8) })?;
    let target = rig.endpoint(Options { counters: &[(&landed, Counted::RemoteWrite)], ..depth(1) })?;
    let (peer, region) =
        (Peer::new(&rig.domain, target.address())?, Region::new(&rig.domain, 16, Access::RemoteWrite)?);
    let start = max_value.min(1 << 40) - 2;
    landed.set(start, PATIENCE)?;
    // A target that is more than half a lap away must not pass for one that is behind.
    assert_eq!(written.wait(start, Duration::ZERO), Err(Error::TimedOut(Duration::ZERO)));
    region.write(0, &pattern(8, 1));
    writer.post_all((0..8).map(|at| Request::write(&peer, region.part(at..=at), region.remote().at(8 + at))))?;
    assert_eq!(landed.wait(start + 8, PATIENCE)?, start + 8);
    assert_eq!(contents(&region), pattern(8, 1).repeat(2));
    assert_eq!((written.wait(8, PATIENCE)?, ids(&mut writer, 8)?.len()), (8, 8));
    assert!(max_value > 1 << 40 || landed.value()? == 5);

    writer.post(Request::write(&peer, region.part(..1), region.remote().at(16)))?;
    assert_eq!(written.wait(9, PATIENCE), Err(Error::CountedFailures(1)));
    written.add(1)?;
    assert_eq!(written.wait(9, PATIENCE), Ok(9));
    Ok(())
}

type Poll = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;

/// Makes an endpoint whose `ibv_poll_cq` is `poll`, and gives the provider's too.
fn endpoint_polled_by(rig: &Rig, poll: Poll) -> Result<(Endpoint, Poll)> {
    let way = Way::Verbs(Verbs { poll: Calls::Plain, ..Verbs::default() });
    let endpoint = Endpoint::new(&rig.domain, &Options { way, ..depth(1) })?;
    // SAFETY: the QP and its context are live, no other thread uses them, and the member is such a function.
    let providers = unsafe {
        let place = &raw mut (*(*endpoint.as_raw().cast::<ibv_qp>()).context).poll_cq;
        mem::transmute::<*const c_void, Poll>(place.replace(poll as *const c_void))
    };
    Ok((endpoint, providers))
}

fn a_failed_unsolicited_write_is_a_completion(rig: &Rig) -> Result<()> {
    unsafe extern "C" fn flush(_: *mut ibv_cq, _: c_int, wc: *mut ibv_wc) -> c_int {
        // SAFETY: `ibv_poll_cq` has room for a completion.
        unsafe { ((*wc).wr_id, (*wc).status, (*wc).vendor_err) = (0, IBV_WC_WR_FLUSH_ERR, 1) };
        1
    }

    let done = endpoint_polled_by(rig, flush)?.0.poll_one()?.context("no completion")?;
    assert_eq!((done.id, done.failure()), (0, Some(Status(1))));
    Ok(())
}

/// The provider's `ibv_poll_cq` is replaced by one that always reports its first completion again.
fn a_repeated_completion_ends_no_other_request(rig: &Rig) -> Result<()> {
    static STATE: Mutex<(Option<Poll>, Option<u64>)> = Mutex::new((None, None));

    unsafe extern "C" fn stutter(cq: *mut ibv_cq, _: c_int, wc: *mut ibv_wc) -> c_int {
        let (real, first) = &mut *STATE.lock().unwrap();
        // SAFETY: the caller has room for one completion at least.
        unsafe {
            let found = if first.is_some() { 1 } else { real.unwrap()(cq, 1, wc) };
            if found == 1 {
                (*wc).wr_id = *first.get_or_insert((*wc).wr_id);
            }
            found
        }
    }

    let (mut sender, providers) = endpoint_polled_by(rig, stutter)?;
    STATE.lock().unwrap().0 = Some(providers);
    let mut receiver = rig.endpoint(depth(1))?;
    let peer = Peer::new(&rig.domain, receiver.address())?;
    receiver.receive(0, Buffer::new(&rig.domain, 8)?)?;
    sender.post(Request::send(&peer, rig.filled(8, 0)?))?;
    let buffer = success(&mut sender)?.buffer.context("no buffer")?;
    assert!(matches!(sender.poll_one(), Err(Error::UnknownCompletion(_))));
    // This one finds no receive, and so stays in flight, in the same slot.
    sender.post(Request::send(&peer, buffer))?;
    assert!(matches!(sender.poll_one(), Err(Error::UnknownCompletion(_))));
    Ok(())
}
