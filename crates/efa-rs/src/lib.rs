// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A safe API for AWS's Elastic Fabric Adapter.
//!
//! **Nothing arrives in order.** Messages and RDMA writes overtake each other, so do their completions, and the bytes of
//! one write land in any order. Only a completion or a [`Counter`] says that data is there. A request that failed may
//! have been delivered all the same.
//!
//! ```no_run
//! use efa_rs::{Buffer, Device, Domain, Endpoint, Options, Peer, Request};
//! # let timeout = std::time::Duration::from_secs(1);
//!
//! let domain = Domain::new(&Device::first()?)?;
//! let mut sender = Endpoint::new(&domain, &Options::default())?;
//! let mut receiver = Endpoint::new(&domain, &Options::default())?;
//! let peer = Peer::new(&domain, receiver.address())?;
//!
//! receiver.receive(1, Buffer::new(&domain, 4096)?)?;
//! sender.post(Request::send(&peer, b"hello"))?;
//! sender.wait(timeout)?.result()?;
//! assert_eq!(receiver.wait(timeout)?.message(), Some(&b"hello"[..]));
//! # Ok::<(), efa_rs::Error>(())
//! ```
//!
//! # Memory
//!
//! | Type | Who reaches it | While a request uses it |
//! |---|---|---|
//! | [`Buffer`] | Its owner alone, as a `[u8]` | The endpoint owns it, and the [`Completion`] gives it back |
//! | [`Region`] | Any thread and, if allowed, any peer. It is only ever copied | The endpoint keeps it alive |
//! | [`Region<Foreign>`] | A GPU, say. Registering it is the one `unsafe` call | The same |
//!
//! Each object keeps alive what it depends on, so they can be dropped in any order. No guarantee rests on a destructor:
//! forgetting an object only leaks it. [`misuse`] shows what does not compile.
//!
//! # The two ways to the device
//!
//! libibverbs is loaded at run time, with either EFA provider. An [`Endpoint`] drives the device's rings itself where the
//! provider hands them out, and otherwise calls the verbs: see [`Way`]. Neither way allocates to post or to poll.

mod completion;
mod context;
mod counter;
mod device;
mod domain;
mod endpoint;
mod error;
pub mod library;
mod listing;
mod memory;
pub mod misuse;
mod options;
mod region;
mod request;
mod sys;
mod wait;

pub use completion::{Completion, Kind};
pub use counter::{Counted, Counter, CounterLimits};
pub use device::{Capability, Device, Limits};
pub use domain::{Address, Domain, Peer, PeerId};
pub use endpoint::{Endpoint, study};
pub use error::{Error, Result, Status};
pub use memory::{Access, Buffer};
pub use options::{Calls, Options, Transport, UD_PREFIX, Verbs, Way};
pub use region::{Dmabuf, Foreign, Host, Part, Region, Remote};
pub use request::{Memory, Message, Refused, Request};
pub use wait::wait_for;
