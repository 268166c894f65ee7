// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Moves data between two endpoints of the first device, in each way that it has, and checks every byte.
//!
//! Without an EFA: `efa-sim run -- cargo run --example loopback`.

use std::time::Duration;

use efa_rs::{Access, Buffer, Capability, Device, Domain, Endpoint, Options, Peer, Region, Request};

const LENGTH: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> efa_rs::Result<()> {
    let device = Device::first()?;
    let domain = Domain::new(&device)?;
    let mut near = Endpoint::new(&domain, &Options::default())?;
    let mut far = Endpoint::new(&domain, &Options::default())?;
    let peer = Peer::new(&domain, far.address())?;
    println!("{}: {:?}", device.name(), near.way());

    let data: Vec<u8> = (0..LENGTH).map(|index| (index % 251) as u8).collect();
    let mut buffer = Buffer::new(&domain, LENGTH)?;
    buffer.copy_from_slice(&data);

    far.receive(0, Buffer::new(&domain, LENGTH)?)?;
    let mut buffer = complete(&mut near, Request::send(&peer, buffer))?;
    assert_eq!(far.wait(TIMEOUT)?.message(), Some(&data[..]));
    println!("send: {LENGTH} bytes checked");

    if device.has(Capability::RdmaRead) {
        let source = Region::new(&domain, LENGTH, Access::RemoteRead)?;
        source.write(0, &data);
        buffer.fill(0);
        buffer = complete(&mut near, Request::read(&peer, source.remote(), buffer))?;
        assert_eq!(buffer[..], data);
        println!("RDMA read: {LENGTH} bytes checked");
    }

    if device.has(Capability::RdmaWrite) {
        let target = Region::new(&domain, LENGTH, Access::RemoteWrite)?;
        complete(&mut near, Request::write(&peer, buffer, target.remote()))?;
        let mut written = vec![0; LENGTH];
        target.read(0, &mut written);
        assert_eq!(written, data);
        println!("RDMA write: {LENGTH} bytes checked");
    }
    Ok(())
}

/// Posts a request, waits for its success, and takes its buffer back.
fn complete(endpoint: &mut Endpoint, request: Request) -> efa_rs::Result<Buffer> {
    endpoint.post(request)?;
    let completion = endpoint.wait(TIMEOUT)?;
    completion.result()?;
    Ok(completion.buffer.expect("the request had one"))
}
