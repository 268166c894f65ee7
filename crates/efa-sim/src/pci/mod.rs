// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim pci`: the device model as a PCI function, for a virtual machine with Linux's own driver.
//!
//! From the socket inwards: `server` waits for messages, `vfio_user` decodes them, `function` is the
//! registers, `admin_queue` takes commands, and `firmware` turns them into calls on the model.
//!
//! The layouts are those that Linux's driver uses, in `drivers/infiniband/hw/efa`. The device is
//! little-endian, like every host that has one.

mod admin_queue;
mod bars;
mod commands;
mod config_space;
mod features;
mod firmware;
mod function;
#[cfg(test)]
mod fuzz;
mod guest_memory;
mod mapping;
mod page_list;
mod queues;
mod server;
#[cfg(test)]
mod test_driver;
#[cfg(test)]
mod tests;
mod vfio_user;

pub use server::{Options, run};
