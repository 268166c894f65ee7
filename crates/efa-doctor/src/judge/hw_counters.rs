// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges a NIC's own statistics, which cover every process that uses it.

use super::advice::SECURITY_GROUP;
use super::finding::{Finding, Id};
use crate::gather::sysfs::HwCounters;
use crate::words::first_few;

/// The statistic for packets that arrived and were dropped.
pub const DROPS: &[&str] = &["rx_drops"];
/// The statistics for peers that answered late or not at all.
pub const TIMEOUTS: &[&str] = &["retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events"];

/// Lists those of the named statistics that are not zero, such as `rx_drops 3`, if there are any.
pub fn nonzero(counters: &HwCounters, names: &[&str]) -> Option<String> {
    let shown = |&name: &&str| counters.get(name).filter(|&&value| value != 0).map(|value| format!("{name} {value}"));
    let found: Vec<_> = names.iter().filter_map(shown).collect();
    (!found.is_empty()).then(|| found.join(", "))
}

/// One warning for the drops and one for the timeouts of all these devices. `period` says when they were counted.
pub fn judge(devices: &[(&str, &HwCounters)], period: &str) -> Vec<Finding> {
    let drops_fix = "A NIC drops a packet when, for one, its QP has no receive posted or no longer exists. Run \
        `efa-doctor inspect PID` on a slow or hung job to see whether the count still rises.";
    let timeouts_fix = format!("A peer died, or the network lost packets. If a peer never answered: {SECURITY_GROUP}");
    let kinds = [
        (Id::PacketsDropped, DROPS, "received packets were dropped", drops_fix),
        (Id::PeerTimeouts, TIMEOUTS, "peers answered late or not at all", &timeouts_fix),
    ];
    let warning = |(id, names, what, fix)| {
        let affected: Vec<_> = devices.iter().filter_map(|(name, all)| Some((name, nonzero(all, names)?))).collect();
        match &affected[..] {
            [] => None,
            [(name, counts)] => Some(Finding::warning(id, format!("{what} {period} ({counts})"), fix).on(name)),
            _ => {
                let devices = first_few(affected.iter().map(|(name, counts)| format!("{name} ({counts})")));
                Some(Finding::warning(id, format!("{what} {period}, on {devices}"), fix))
            }
        }
    };
    kinds.into_iter().filter_map(warning).collect()
}
