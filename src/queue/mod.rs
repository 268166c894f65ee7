// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The data path. It knows nothing of libibverbs. Creating or resetting a queue allocates, and posting and polling
//! never do, although they may free the ledger of a queue that has been destroyed or reset.
//!
//! A work queue has a poster, under the queue's lock, and a poller, under the CQ's. They meet only in the queue's
//! [`Ledger`], so neither ever takes the other's lock. `docs/design.md` has a diagram.
//!
//! Three constants choose between instances of a function, once, when an object is created:
//!
//! | Constant | Says |
//! |---|---|
//! | `ID64` | The device echoes a send's whole `wr_id` |
//! | `BLOCKS` | The QP's WQEs have this many blocks of 64 bytes |
//! | `ONE_RING` | A CQ has a single sub-CQ |

mod completion;
mod directory;
mod ledger;
mod poller;
mod receive;
mod send;
mod sub_cqs;
#[cfg(test)]
mod tests;
mod work_queue;

pub use completion::{CompletionQueue, PollSession};
pub use ledger::Ledger;
pub use poller::{Completion, Credit, Halt, Miss, Poller};
pub use receive::{ReceiveBatch, ReceiveQueue, ReceiveState};
pub use send::{SendBatch, SendQueue, SendState};

/// One of the two work queues of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Receive,
    Send,
}
