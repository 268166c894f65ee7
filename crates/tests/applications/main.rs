//! Real programs, unmodified, on both providers. docs/applications.md has the same recipes.

mod job;
mod libfabric;
mod mpi;
mod perftest;
mod pyverbs;
mod ucx;

const MIB: u64 = 1 << 20;
