//! C declarations and their layouts, and nothing else.

#![allow(non_camel_case_types)]

pub mod driver;
pub mod efadv;
pub mod kernel;
pub mod verbs;
