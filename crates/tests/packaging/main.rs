// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What users install: the header, the manual pages, the CMake build and the packages.

mod cmake;
mod compare;
mod debian;
mod header;
mod later_host;
mod man;
mod names;
mod portable;
mod rpm;
mod stand_in;
mod system;
mod wheel;
