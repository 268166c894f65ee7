// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Real programs, unmodified, on both providers. docs/applications.md has the same recipes.

mod instances;
mod libfabric;
mod mpi;
mod perftest;
mod pyverbs;
mod ucx;

use testbed::job;

const MIB: u64 = 1 << 20;
