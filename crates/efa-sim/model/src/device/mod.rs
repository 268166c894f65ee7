// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The NIC: its objects, and the passes in which it works.
//!
//! A pass looks at the doorbells that `schedule` says are due. For each QP, `requester` takes the new
//! WQEs and gives the requests their turns, and `responder` carries one request to its peer, where
//! `landing` moves its bytes. `watch` looks for the hazards in a request and its buffers.

use std::cell::RefCell;
use std::rc::Rc;

mod batch;
pub mod counter;
pub mod cq;
pub mod domain;
pub mod doorbell;
pub mod flight;
mod landing;
mod loan;
pub mod nic;
pub mod pass;
pub mod qp;
pub mod reader;
pub mod refusal;
mod requester;
mod responder;
pub mod ring;
pub mod schedule;
mod watch;
pub mod wire;

/// An object that several others refer to.
pub type Shared<T> = Rc<RefCell<T>>;
