// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Mistakes that do not compile. This module has no items.
//!
//! Touching a buffer that the device may be using:
//!
//! ```compile_fail,E0382
//! # use efa_rs::*;
//! fn touch(endpoint: &mut Endpoint, peer: &Peer, mut buffer: Buffer) {
//!     endpoint.post(Request::send(peer, buffer)).unwrap();
//!     buffer[0] = 1;
//! }
//! ```
//!
//! Keeping a view of a buffer while the device fills it:
//!
//! ```compile_fail,E0505
//! # use efa_rs::*;
//! fn watch(endpoint: &mut Endpoint, buffer: Buffer) -> u8 {
//!     let view = &buffer[..];
//!     endpoint.receive(0, buffer).unwrap();
//!     view[0]
//! }
//! ```
//!
//! Letting the device write to borrowed memory, which `mem::forget` could free under it:
//!
//! ```compile_fail,E0277
//! # use efa_rs::*;
//! fn lend(endpoint: &mut Endpoint, bytes: &mut [u8]) {
//!     endpoint.receive(0, bytes).unwrap();
//! }
//! ```
//!
//! Taking a reference to bytes that a peer may write:
//!
//! ```compile_fail,E0608
//! # use efa_rs::*;
//! fn peek(region: &Region) -> &u8 {
//!     &region[0]
//! }
//! ```
//!
//! Offering a peer a buffer, to which references can exist:
//!
//! ```compile_fail,E0599
//! # use efa_rs::*;
//! fn offer(buffer: &Buffer) -> Remote {
//!     buffer.remote()
//! }
//! ```
//!
//! Reading a GPU's memory with the CPU:
//!
//! ```compile_fail,E0599
//! # use efa_rs::*;
//! fn peek(region: &Region<Foreign>) {
//!     region.read(0, &mut [0]);
//! }
//! ```
//!
//! Registering foreign memory without vouching for it:
//!
//! ```compile_fail,E0133
//! # use efa_rs::*;
//! fn register(domain: &Domain, address: *mut u8) {
//!     Region::foreign(domain, address, 4096, None, Access::Local, ()).unwrap();
//! }
//! ```
//!
//! Using one endpoint, which has no lock, from two threads:
//!
//! ```compile_fail,E0499
//! # use efa_rs::*;
//! fn share(endpoint: &mut Endpoint) {
//!     std::thread::scope(|scope| {
//!         scope.spawn(|| endpoint.poll(1, drop));
//!         scope.spawn(|| endpoint.poll(1, drop));
//!     });
//! }
//! ```
//!
//! Posting from inside a poll of the same endpoint:
//!
//! ```compile_fail,E0500
//! # use efa_rs::*;
//! fn nest(endpoint: &mut Endpoint) {
//!     endpoint.poll(1, |done| endpoint.receive(0, done.buffer.unwrap()).unwrap()).unwrap();
//! }
//! ```
