// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! As much of libibverbs and libefa as the checks need, loaded at run time.
//!
//! Only public interfaces are used, which is why any release and either provider will do.

mod abi;
mod api;
mod call;
mod counter;
mod cq;
mod device;
mod domain;
mod qp;

pub use api::{Ibverbs, is_fork_safe, libefa_file, libibverbs_file, load_libefa};
pub use cq::{Channel, Completion, Cq};
pub use device::Device;
pub use domain::{Ah, Operation, Pd, Region, RemoteRegion};
pub use qp::{Qp, QpShape, Request, Transport};
