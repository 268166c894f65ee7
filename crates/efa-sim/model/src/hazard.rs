// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Hazards: what a program does that is usually wrong on EFA, though it may work elsewhere.

use serde::Serialize;

use crate::fabric::{Fabric, NicId};
use crate::owner::Owner;

/// The kinds of hazard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    SourceChanged,
    DeregisteredEarly,
    StaleRegistration,
    UnprovenRequest,
}

impl Kind {
    /// The name in the statistics, and what EFA would do.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::SourceChanged => {
                ("source-changed", "EFA may read the buffer at any time until then, and would send the new bytes")
            }
            Self::DeregisteredEarly => {
                ("deregistered-early", "EFA would fail the request if it had not finished, delivered or not")
            }
            Self::StaleRegistration => (
                "stale-registration",
                "EFA would use the pages that were pinned at registration, and report success. \
                 efa-sim cannot reach those, so it fails the request",
            ),
            Self::UnprovenRequest => ("unproven-request", "EFA is not known to accept that"),
        }
    }
}

/// The work request that a hazard is about.
#[derive(Clone, Copy)]
pub(crate) struct Subject {
    pub owner: Owner,
    pub nic: NicId,
    pub qp: u16,
    /// Such as `send` or `receive`.
    pub noun: &'static str,
    /// The id in its descriptor.
    pub id: u64,
}

/// One hazard, as the statistics list it.
#[derive(Clone, Debug, Serialize)]
pub struct Hazard {
    /// Which mistake it is.
    pub kind: &'static str,
    /// The number of the QP's owner.
    pub pid: i32,
    /// The host that has the QP.
    pub host: String,
    /// The NIC's name on that host.
    pub device: String,
    /// The QP's number.
    pub qp: u16,
    /// The id in the request's descriptor, as the trace shows it.
    pub request: u64,
    /// Where in the program's memory it happened.
    pub address: u64,
    /// All of this for people, with what EFA would do.
    pub message: String,
}

impl Hazard {
    /// `deed` completes a sentence that starts with the request.
    pub(crate) fn new(fabric: &Fabric, kind: Kind, subject: Subject, address: u64, deed: &str) -> Self {
        let (Subject { owner, nic, qp, noun, id }, (kind, outcome)) = (subject, kind.words());
        Self {
            kind,
            pid: owner.id,
            host: fabric.host_name(fabric.host_of(nic)).into(),
            device: fabric.name(nic),
            qp,
            request: id,
            address,
            message: format!("{owner} {} QP {qp}: {kind}: {noun} {id:#x} {deed}. {outcome}", fabric.full_name(nic)),
        }
    }
}
