// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor` under `efa-sim`: healthy hosts, and each fault that it diagnoses.

mod cases;
mod cluster;
mod command_line;
mod compare;
mod device_faults;
mod fleet;
mod healthy;
mod host;
mod host_faults;
mod inspect;
mod interruptions;
mod job;
mod library_faults;
mod mpi;
mod peer;
mod report;
mod verdicts;
