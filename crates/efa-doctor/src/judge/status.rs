// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor explain`: the device's completion statuses, and what to do about each.

use anyhow::{Context, Result};
use efa_abi::status;
use serde::Serialize;

use super::advice::SECURITY_GROUP;

/// A completion status, explained.
#[derive(Serialize)]
pub struct Status {
    pub status: u8,
    pub name: &'static str,
    pub cause: &'static str,
    pub fix: &'static str,
}

impl Status {
    /// Explains a status, if it is a known one.
    pub fn of(status: u8) -> Option<Self> {
        let (name, cause) = status::describe(status)?;
        Some(Self { status, name, cause, fix: fix(status) })
    }

    fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).filter_map(Self::of)
    }
}

fn fix(status: u8) -> &'static str {
    match status {
        0 => "Nothing to do.",
        1 => {
            "Look for an earlier error, and keep a QP and an address handle until their requests \
              have completed."
        }
        3 => "Check the capabilities from efadv_query_device, and use an SRD QP for RDMA.",
        4 => {
            "Create the address handle in the QP's protection domain, and keep it until the \
              request has completed."
        }
        5 => {
            "Register the whole buffer in the QP's protection domain, with IBV_ACCESS_LOCAL_WRITE \
              if the device writes to it."
        }
        6 => "Keep a send within the port's max_msg_sz and an RDMA request within max_rdma_size.",
        7 => {
            "Have the peer register the whole range with IBV_ACCESS_REMOTE_READ or \
              IBV_ACCESS_REMOTE_WRITE, and keep it registered."
        }
        8 => "Find out from the peer's log why it went away.",
        9 => {
            "Check that the peer is still running, and that the QP number and qkey are its \
              current ones."
        }
        10 => "Post receives before the peer sends, or send again later.",
        11 => "Post receives as long as the longest message.",
        13 => "Check the peer's process and host, then the network between the two.",
        14 => "Have the target create an address handle for the initiator before any RDMA.",
        15 => SECURITY_GROUP,
        18 => "Create both QPs with the same EFA flags, on devices that both have the feature.",
        _ => {
            "Look for messages from efa in dmesg. If it persists, report it to AWS with the \
              instance's id."
        }
    }
}

/// Parses a status, which is a number, or a name with or without the prefix that libfabric's messages give it.
pub fn parse(text: &str) -> Result<u8, &'static str> {
    let text = text.to_ascii_uppercase();
    let name = text.strip_prefix("EFA_IO_COMP_STATUS_").unwrap_or(&text);
    let number = match text.strip_prefix("0X") {
        Some(digits) => u8::from_str_radix(digits, 16),
        None => text.parse(),
    };
    number
        .ok()
        .or_else(|| Some(Status::all().find(|known| known.name == name)?.status))
        .ok_or("expected a number from 0 to 255, or a name that `efa-doctor explain` lists")
}

/// What `efa-doctor explain` prints.
#[derive(Serialize)]
pub struct Glossary {
    pub statuses: Vec<Status>,
}

impl Glossary {
    /// Explains one status, or all of them.
    pub fn of(status: Option<u8>) -> Result<Self> {
        let statuses =
            match status {
                None => Status::all().collect(),
                Some(status) => vec![Status::of(status).with_context(|| {
                    format!("status {status} is not known; `efa-doctor explain` lists those that are")
                })?],
            };
        Ok(Self { statuses })
    }
}
