// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The declarations that the EFA provider shares with its tools: C layouts, the device's statuses, and the
//! records that describe a running provider.

#![cfg_attr(not(test), no_std)]
#![allow(missing_docs, reason = "fields and constants have the names and meanings of their C headers")]
#![deny(unsafe_code)]
#![allow(non_camel_case_types)]

pub mod attr;
pub mod efadv;
pub mod private_abi;
pub mod records;
#[allow(unsafe_code)]
pub mod registry;
pub mod status;
pub mod verbs;
