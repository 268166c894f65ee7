//! C declarations and their layouts, and nothing else.

#![allow(non_camel_case_types)]

pub mod driver;
pub mod kernel;

pub use efa_abi::{efadv, verbs};
