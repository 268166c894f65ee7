// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! C declarations and their layouts, and nothing else.

#![allow(non_camel_case_types)]

pub mod driver;
pub mod kernel;

pub use efa_abi::{attr, efadv, verbs};
