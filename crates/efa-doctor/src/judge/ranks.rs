// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Finds the ranks of a job that no host has.

use std::collections::{BTreeMap, BTreeSet};

use super::finding::{Finding, Id};
use crate::gather::process::rank::Rank;
use crate::words::ranges;

/// No job has more ranks, and a damaged variable must not make a long list.
const MOST_RANKS: u32 = 1 << 20;

/// The finding for the ranks of one job that were not found. `hosts` has each host's name with the ranks on it, and
/// `is_held_up` says that some of those stand still.
///
/// A rank is gone if a host has fewer ranks than it should. Otherwise it may be on a host that was not named.
pub fn missing(hosts: &[(&str, Vec<&Rank>)], is_held_up: bool) -> Option<Finding> {
    let all = || hosts.iter().flat_map(|(_, ranks)| ranks);
    let (size, found) = (all().find_map(|rank| rank.size)?, all().map(|rank| rank.number).collect::<BTreeSet<_>>());
    let missing: Vec<_> = (0..size.min(MOST_RANKS)).filter(|number| !found.contains(number)).collect();
    let (&first, names) = (missing.first()?, ranges(missing.iter().copied()));
    let (ranks, are) = if missing.len() == 1 { ("rank", "is") } else { ("ranks", "are") };

    let count = |ranks: &[&Rank]| ranks.iter().map(|rank| rank.number).collect::<BTreeSet<_>>().len();
    let fullest = hosts.iter().map(|(_, ranks)| count(ranks)).max().unwrap_or(0);
    let lack = |ranks: &[&Rank]| {
        ranks.iter().find_map(|rank| rank.local_size).map_or(fullest, |size| size as usize).saturating_sub(count(ranks))
    };
    // A host without any rank may not belong to the job, so it counts only if the others do not explain the gap.
    let lacks = |is_empty: bool| -> BTreeMap<_, _> {
        let hosts = hosts.iter().filter(|(_, ranks)| ranks.is_empty() == is_empty);
        hosts.map(|(name, ranks)| (*name, lack(ranks))).filter(|&(_, lack)| lack > 0).collect()
    };
    let mut short = lacks(false);
    if short.values().sum::<usize>() < missing.len() {
        short.extend(lacks(true));
    }
    let is_explained = short.values().sum::<usize>() >= missing.len();
    let host = short.keys().next().filter(|_| is_explained && short.len() == 1);

    let finding = if is_explained && is_held_up {
        let place = host.map_or(String::new(), |host| format!(" from {host}"));
        Finding::problem(
            Id::RankGone,
            format!("{ranks} {names} {are} gone{place}: of the job's {size} ranks, {} have an EFA open", found.len()),
            "Look in the job's output and in dmesg for why it ended or never opened its device, such as a lack of memory.",
        )
    } else {
        Finding::warning(
            Id::CannotTell,
            format!("{ranks} {names} of {size} {are} not among the processes that have an EFA open"),
            "Name every host of the job with --hosts or --hostfile, and no --device. A rank may also be starting, or have ended.",
        )
    };
    Some(Finding { rank: Some(first), host: host.map(|&host| host.to_owned()), ..finding })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The summary for a job of 8 ranks, whose hosts `a`, `b` and so on have these.
    fn summary(layout: &[&[u32]], local_size: Option<u32>, is_held_up: bool) -> String {
        let rank = |&number: &u32| Rank { number, size: Some(8), local_size, job: String::new() };
        let ranks: Vec<Vec<_>> = layout.iter().map(|numbers| numbers.iter().map(rank).collect()).collect();
        let hosts: Vec<_> = ["a", "b", "c"].into_iter().zip(ranks.iter().map(|ranks| ranks.iter().collect())).collect();
        missing(&hosts, is_held_up).map_or(String::new(), |finding| finding.summary)
    }

    #[test]
    fn a_rank_is_gone_only_if_a_named_host_lacks_it_and_the_job_stands_still() {
        assert_eq!(summary(&[&[0, 1, 2, 3], &[4, 5, 6, 7]], None, true), "");
        assert!(summary(&[&[0, 1, 2, 3], &[4, 6, 7], &[]], None, true).starts_with("rank 5 is gone from b:"));
        assert!(summary(&[&[0, 1, 2, 3], &[]], Some(4), true).starts_with("ranks 4-7 are gone from b:"));
        assert!(summary(&[&[1, 2, 3, 4, 5, 6, 7]], Some(8), true).starts_with("rank 0 is gone from a:"));
        assert!(summary(&[&[0, 1, 2, 3], &[4, 6, 7]], None, false).starts_with("rank 5 of 8 is not among"));
        assert!(summary(&[&[0, 1, 2, 3]], Some(4), true).starts_with("ranks 4-7 of 8 are not among"));
    }
}
