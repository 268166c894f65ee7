// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The one thread that is the kernels and the NICs of a cluster.
//!
//! `state` holds it all. `event_loop` alternates between passes of the NICs and waiting, and hands
//! what arrives to `requests`, which answers programs, or to `orders`, which answers `ctl` and
//! `run --join`.

mod connection;
mod descriptors;
mod event_loop;
mod orders;
mod poller;
mod requests;
mod state;
mod user;

pub use event_loop::STOPPED;
pub use poller::tune_this_process;
pub use state::Server;
