// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The side of the suite that runs on a device: how it starts, and what its cases share.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::CString;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use efa_rs::*;

pub const PATIENCE: Duration = Duration::from_secs(60);

const fn verbs(calls: Calls, thread_domain: bool) -> Way {
    Way::Verbs(Verbs { post: calls, poll: calls, thread_domain })
}

/// The values of `$EFA_TEST_WAY`.
pub const WAYS: [(&str, Way); 4] = [
    ("direct", Way::Direct),
    ("extended", verbs(Calls::Extended, false)),
    ("plain", verbs(Calls::Plain, false)),
    ("thread-domain", verbs(Calls::Extended, true)),
];

/// A case's name, whether a rig has what it needs, and its body.
pub type Case = (&'static str, fn(&Rig) -> bool, fn(&Rig) -> Result<()>);

pub struct Rig {
    pub domain: Domain,
    pub way: Way,
    /// The way that endpoints must turn out to have.
    expected_way: Way,
}

/// Two endpoints, and the second as a peer.
pub type Pair = (Endpoint, Endpoint, Peer);

impl Rig {
    pub fn device(&self) -> &Device {
        self.domain.device()
    }

    pub fn can(&self, capability: Capability) -> bool {
        self.device().has(capability) && self.way != verbs(Calls::Plain, false)
    }

    pub fn endpoint(&self, options: Options) -> Result<Endpoint> {
        let endpoint = Endpoint::new(&self.domain, &Options { way: self.way, ..options })?;
        assert_eq!(endpoint.way(), self.expected_way);
        Ok(endpoint)
    }

    pub fn pair(&self, options: Options) -> Result<Pair> {
        let (sender, receiver) = (self.endpoint(options)?, self.endpoint(options)?);
        let peer = Peer::new(&self.domain, receiver.address())?;
        Ok((sender, receiver, peer))
    }

    pub fn filled(&self, length: usize, seed: usize) -> Result<Buffer> {
        let mut buffer = Buffer::new(&self.domain, length)?;
        buffer.copy_from_slice(&pattern(length, seed));
        Ok(buffer)
    }
}

pub fn depth(depth: u32) -> Options<'static> {
    Options { send_depth: depth, receive_depth: depth, ..Options::default() }
}

/// Bytes that are never 0.
pub fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|offset| ((offset * 7 + seed * 13) % 255 + 1) as u8).collect()
}

pub fn success(endpoint: &mut Endpoint) -> Result<Completion> {
    let completion = endpoint.wait(PATIENCE)?;
    completion.result()?;
    Ok(completion)
}

/// Waits for `count` successes, and gives their ids in ascending order.
pub fn ids(endpoint: &mut Endpoint, count: usize) -> Result<Vec<u64>> {
    let mut ids = iter::repeat_with(|| Ok(success(endpoint)?.id)).take(count).collect::<Result<Vec<_>>>()?;
    ids.sort();
    Ok(ids)
}

thread_local! {
    /// How often this thread has allocated or freed.
    pub static HEAP_CALLS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller makes the same promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller makes the same promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Tells whether this process was started in order to run the cases.
pub fn is_requested() -> bool {
    env::var_os("EFA_TEST_WAY").is_some()
}

/// Runs each case on a newly opened device, which must close cleanly afterwards, and prints a line for it.
pub fn run(cases: &[Case]) -> Result<()> {
    let (name, provider) = (env::var("EFA_TEST_WAY")?, env::var("EFA_TEST_PROVIDER")?);
    let (_, way) = WAYS.into_iter().find(|&(known, _)| known == name).context("no such way")?;
    let falls_back = way == Way::Direct && !env::var("EFA_TEST_DIRECT")?.parse::<bool>()?;
    let expected_way = if falls_back { Way::Verbs(Verbs::default()) } else { way };
    let has_peer = env::var_os("EFA_TEST_ECHO").is_some();
    let cases: &[Case] = match (has_peer, env::var_os("EFA_TEST_DOCTOR")) {
        (true, _) => &[("a_peer_in_c", |_| true, a_peer_in_c)],
        (_, Some(_)) => &[("inspected", |_| true, inspected)],
        _ => cases,
    };
    if has_peer {
        // SAFETY: this is the library that `Device` would otherwise look for by its SONAME.
        let library = unsafe { libc::dlopen(CString::new(&*provider)?.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        ensure!(!library.is_null());
    }
    for &(name, is_possible, case) in cases {
        let device = Device::first()?;
        let server = library::server(&[device.name().to_owned()]).context("no provider")?;
        assert_eq!(server.file, PathBuf::from(&provider));
        let rig = Rig { domain: Domain::new(&device)?, way, expected_way };
        if is_possible(&rig) {
            case(&rig).context(name)?;
            println!("{name}");
        } else {
            println!("{name}: the device lacks it");
        }
        drop(rig);
        device.close().context(name)?;
    }
    Ok(())
}

/// Has `efa-doctor inspect` look at this process, while three of its five messages find no receive.
fn inspected(rig: &Rig) -> Result<()> {
    let (mut sender, mut receiver, peer) = rig.pair(depth(16))?;
    receiver.receive_all((0..).zip(Buffer::many(&rig.domain, 2, 8)?))?;
    sender.post_all((0..5).map(|_| Request::send(&peer, b"12345678")))?;
    ensure!(ids(&mut sender, 2)?.len() == ids(&mut receiver, 2)?.len());
    rustix::process::set_ptracer(rustix::process::PTracer::Any).ok();
    let mut doctor = Command::new(env::var("EFA_TEST_DOCTOR")?);
    let output = doctor.args(["inspect", "--json", "--interval=0.2", &std::process::id().to_string()]).output()?;
    let report: serde_json::Value =
        serde_json::from_slice(&output.stdout).with_context(|| testbed::describe(&output))?;
    let expected = serde_json::json!({
        "/qps/0/number": sender.address().qp, "/qps/0/send/posted": 5, "/qps/0/send/in_device": 3, "/qps/0/state": "RTS",
        "/qps/1/receive/posted": 2, "/qps/1/receive/outstanding": 0, "/cqs/1/polled": 2, "/cqs/1/recent/0/length": 8,
        "/findings/0/id": "sends-stuck", "/findings/1/id": "no-receives", "/partial": false,
    });
    for (pointer, expected) in expected.as_object().into_iter().flatten() {
        ensure!(report.pointer(pointer) == Some(expected), "{pointer} is not {expected} in {report:#}");
    }
    ensure!(report.pointer("/qps/2").or(report.pointer("/cqs/2")).is_none(), "something is listed twice in {report:#}");
    Ok(())
}

fn a_peer_in_c(rig: &Rig) -> Result<()> {
    const TEST_QKEY: u32 = 0x1122_3344;
    let mut endpoint = rig.endpoint(Options { qkey: Some(TEST_QKEY), ..depth(4) })?;
    let mut echo = Command::new(env::var("EFA_TEST_ECHO")?);
    echo.env("EFA_TEST_PROVIDER", env::var("EFA_TEST_STOCK")?).env("EFA_TEST_PROVIDER_KIND", "stock");
    let mut echo = echo.arg(endpoint.address().qp.to_string()).stdout(Stdio::piped()).spawn()?;
    let number = BufReader::new(echo.stdout.take().context("no pipe")?).lines().next().context("no number")??;
    let peer = Peer::new(&rig.domain, Address { qp: number.parse()?, ..endpoint.address() })?;
    endpoint.receive(1, Buffer::new(&rig.domain, 4096)?)?;
    endpoint.post(Request::send(&peer, rig.filled(3000, 5)?).immediate(0x0102_03ff))?;
    let reply =
        [success(&mut endpoint)?, success(&mut endpoint)?].into_iter().find(|it| it.id == 1).context("no reply")?;
    assert_eq!((reply.message(), reply.immediate()), (Some(&pattern(3000, 5)[..]), Some(0x0102_0400)));
    assert_eq!(reply.source(), Some(peer.id()));
    ensure!(echo.wait()?.success());
    Ok(())
}
