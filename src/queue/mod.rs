//! The data path. It knows nothing of libibverbs, and allocates only for a session of more than half the queue.
//!
//! A work queue has a poster, under the queue's lock, and a poller, under the CQ's. They meet only in the queue's
//! [`Ledger`], so neither ever takes the other's lock.
//!
//! `ID64` says that the device echoes a send's whole `wr_id`; `ONE_RING` that a CQ has a single sub-CQ. Both are
//! the same for every queue of a device, and choose between instances of a function once.
//!
//! Each operation has a quick form for the plain case, which gives up before it has changed anything, and a general
//! form. Only the quick one is specialised. It is small enough to need little or no stack.

mod completion;
mod ledger;
mod receive;
mod send;
#[cfg(test)]
mod tests;

pub use completion::{Completion, CompletionQueue, Enrolment, Halt, Miss, Poller};
pub use ledger::{Ledger, SharedLedger};
pub use receive::{ReceiveQueue, Receiver};
pub use send::{Request, SendQueue, Sender};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Send,
    Receive,
}
