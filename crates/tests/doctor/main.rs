// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor` under `efa-sim`: healthy hosts, and each fault that it diagnoses.

mod command_line;
mod device_faults;
mod fleet;
mod healthy;
mod host;
mod host_faults;
mod inspect;
mod interruptions;
mod library_faults;
mod peer;
mod report;
