// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting and polling.
//!
//! A work queue has a *poster*, under the queue's lock, and a *poller*, under the CQ's. They share only the queue's
//! ledger, so neither takes the other's lock. Creating, resetting and dropping a [`QueuePair`] takes neither.
//!
//! ```
//! # use efa_core::{hw::*, queue::*, wire::Buffer};
//! # fn memory<Access>(len: usize) -> DeviceMemory<Access> {
//! #     let page = std::ptr::NonNull::from(Box::leak(Box::new([0_u64; 512])));
//! #     unsafe { DeviceMemory::new(page.cast(), len, None) }
//! # }
//! // Here `memory` gives ordinary bytes in place of the device's.
//! let (directory, cq_memory) = (Directory::try_new(0xff)?, memory(4096));
//! let first_entry = cq_memory.address().cast::<[u8; 8]>();
//! let cq = CompletionQueue::new(CompletionRings::new(cq_memory, 1, 64)?, None, &directory);
//! let qp = QueuePair::try_new(&directory, QpParts {
//!     number: 17,
//!     cqs: [(&cq, 0), (&cq, 0)],
//!     send: SendState::try_new(SendRing::new(memory(4096), Doorbell::new(memory(4))?, 8, false)?, 8.try_into()?, false)?,
//!     receive: ReceiveRing::new(memory(4096), Doorbell::new(memory(4))?, 8)?,
//!     receive_depth: 8,
//!     id64: false,
//! })?;
//!
//! // SAFETY: this thread has no other guard of the queue.
//! let mut ring = unsafe { qp.receive().state().lock_unless_elided() };
//! let mut batch = qp.receive().batch(&mut ring);
//! assert!(batch.has_credit());
//! batch.post(42, &[Buffer { addr: 0x1000, length: 100, lkey: 5 }]);
//! batch.publish();
//!
//! // SAFETY: the test plays the device, which reports that request 8 of QP 17 has received 100 bytes.
//! unsafe { first_entry.write([8, 0, 0, 0b101, 17, 0, 100, 0]) };
//! // SAFETY: this thread has no other poller of the CQ.
//! let mut poller = unsafe { Poller::start(&cq) };
//! poller.take::<true, false>(Credit::AtOnce, |done| assert_eq!(done.wr_id, 42)).unwrap();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Three constants choose between instances of a function, once, when an object is created. A wrong one gives wrong
//! results, but is safe.
//!
//! | Constant | Says |
//! |---|---|
//! | `ID64` | The device echoes a send's whole `wr_id` |
//! | `BLOCKS` | The QP's WQEs have this many blocks of 64 bytes |
//! | `ONE_RING` | The CQ [`is_one_ring`](crate::hw::CompletionRings::is_one_ring) |

#[forbid(unsafe_code)]
mod completion;
mod directory;
#[forbid(unsafe_code)]
mod ledger;
mod pair;
mod poller;
mod poster;
#[forbid(unsafe_code)]
mod receive;
#[forbid(unsafe_code)]
mod send;
#[cfg(test)]
mod tests;
mod work_queue;

pub use completion::CompletionQueue;
pub use directory::Directory;
pub use ledger::Side;
pub use pair::{CqRef, QpParts, QueuePair};
pub use poller::{Completion, Credit, Halt, Miss, Poller};
pub use receive::{ReceiveBatch, ReceiveGuard, ReceiveQueue};
pub use send::{SendBatch, SendGuard, SendQueue, SendState};
pub use work_queue::WorkQueue;
