// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Moves blocks from one host to another by RDMA write. The target posts and polls nothing: it waits on a counter.
//!
//! `blocks HOST` starts this same file there through ssh, and the two swap their addresses over that. Without an EFA:
//! `efa-sim run --instance p5.48xlarge --profile full --devices 1 --hosts a,b -- cargo run --example blocks b`.

use std::error::Error;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{array, env};

use efa_rs::{Access, Address, Counted, Counter, Device, Domain, Endpoint, Options, Peer, Region, Remote, Request};

const BLOCKS: usize = 512;
const BLOCK_BYTES: usize = 4096;
/// How many writes go to the device with one doorbell.
const BATCH: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(60);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [flag] if flag == "--target" => target(),
        [host] if !host.starts_with('-') => writer(host),
        _ => Err("usage: blocks HOST".into()),
    }
}

fn block(index: usize) -> [u8; BLOCK_BYTES] {
    array::from_fn(|offset| ((index * 31 + offset) % 251) as u8)
}

fn take<const N: usize>(input: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map_err(|error| format!("the other host has ended: {error}"))?;
    Ok(bytes)
}

fn writer(host: &str) -> Result<()> {
    let domain = Domain::new(&Device::first()?)?;
    let mut endpoint = Endpoint::new(&domain, &Options::default())?;
    let blocks = Region::new(&domain, BLOCKS * BLOCK_BYTES, Access::Local)?;
    (0..BLOCKS).for_each(|index| blocks.write(index * BLOCK_BYTES, &block(index)));

    let program = env::current_exe()?.to_str().ok_or("the program's path is not text")?.replace('\'', r"'\''");
    let mut ssh = Command::new("ssh");
    let mut ssh =
        ssh.args([host, &format!("'{program}' --target")]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut to_target, mut from_target) = ssh.stdin.take().zip(ssh.stdout.take()).ok_or("no pipes")?;
    to_target.write_all(&endpoint.address().to_bytes())?;
    let peer = Peer::new(&domain, Address::from_bytes(take(&mut from_target)?))?;
    let remote = Remote::from_bytes(take(&mut from_target)?);

    for first in (0..BLOCKS).step_by(BATCH) {
        let offsets = (first..first + BATCH).map(|index| index * BLOCK_BYTES);
        endpoint.post_all(offsets.map(|at| Request::write(&peer, blocks.part(at..at + BLOCK_BYTES), remote.at(at))))?;
        (0..BATCH).try_for_each(|_| endpoint.wait(TIMEOUT)?.result())?;
    }
    drop(to_target);
    if !ssh.wait()?.success() {
        return Err("the target has failed".into());
    }
    println!("{host} has checked {BLOCKS} blocks of {BLOCK_BYTES} bytes");
    Ok(())
}

fn target() -> Result<()> {
    let domain = Domain::new(&Device::first()?)?;
    let mut landed = Counter::new(domain.device())?;
    let counters = &[(&landed, Counted::RemoteWrite)];
    let endpoint = Endpoint::new(&domain, &Options { counters, ..Options::default() })?;
    let blocks = Region::new(&domain, BLOCKS * BLOCK_BYTES, Access::RemoteWrite)?;

    // A device refuses RDMA from one that its domain does not know.
    Peer::new(&domain, Address::from_bytes(take(&mut io::stdin())?))?;
    io::stdout().write_all(&[&endpoint.address().to_bytes()[..], &blocks.remote().to_bytes()].concat())?;
    io::stdout().flush()?;

    // The blocks land in any order, so none is known to be whole until all are.
    landed.wait(BLOCKS as u64, TIMEOUT)?;
    let mut found = [0; BLOCK_BYTES];
    for index in 0..BLOCKS {
        blocks.read(index * BLOCK_BYTES, &mut found);
        assert!(found == block(index), "block {index} is wrong");
    }
    // The endpoint stays until the writer has had its acknowledgements.
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}
