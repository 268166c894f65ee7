// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What it means when traffic between two hosts fails.

use super::advice::SAME_FEATURES;
use super::finding::{Finding, Id};
use crate::failure::Failure;

/// The end of each piece of advice on a security group's rules.
pub const ALL_TRAFFIC: &str = "must allow all traffic, with the security group itself as its source or destination. \
    A rule for an address range, even 0.0.0.0/0, does not cover EFA.";

/// Whether a request got no answer at all.
pub fn is_silence(failure: &Failure) -> bool {
    matches!(failure, Failure::Status { status: 13 | 15, .. } | Failure::NoCompletion { .. })
}

/// The finding for a failure whose cause is a difference between the two hosts, whose instance types are given.
pub fn mismatch(failure: &Failure, instance_types: [Option<&str>; 2]) -> Option<Finding> {
    let is_address_refused = *failure == Failure::call("ibv_create_ah", libc::EINVAL);
    let is_p4d = |instance_type: &str| instance_type.starts_with("p4d");
    match (instance_types, failure) {
        ([Some(one), Some(other)], _)
            if is_p4d(one) != is_p4d(other) && (is_address_refused || is_silence(failure)) =>
        {
            Some(Finding::problem(
                Id::InstanceMismatch,
                format!("EFA does not work between the instance types {one} and {other}"),
                "A p4d talks only to other p4d instances. Run the job on one type.",
            ))
        }
        _ if is_address_refused => Some(Finding::problem(
            Id::OtherZone,
            "ibv_create_ah refuses the other NIC's address with EINVAL, so the hosts are probably in different \
             Availability Zones",
            "EFA traffic cannot cross Availability Zones or VPCs. Start both instances in one zone, best in one \
             cluster placement group.",
        )),
        (_, Failure::Status { status: 3 | 18, .. }) => {
            Some(Finding::problem(Id::FeatureMismatch, failure.to_string(), SAME_FEATURES))
        }
        _ => None,
    }
}
