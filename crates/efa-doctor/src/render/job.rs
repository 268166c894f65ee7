// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The report on a job, which has the cause first.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use super::text::{Text, findings, row, table};
use crate::judge::job::{Member, Overview, names};
use crate::words::{first_few, name};

impl Display for Text<'_, Overview> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Overview { hosts, processes, links_tested, links_failed } = &self.report.facts;
        findings(f, &self.report.findings)?;
        let mut states: BTreeMap<_, Vec<_>> = BTreeMap::new();
        processes.iter().for_each(|member| states.entry((member.state, member.activity)).or_default().push(member));
        for ((state, activity), members) in states {
            let mut seen = BTreeSet::new();
            let ranks = members.iter().filter(|member| member.rank.is_some());
            let hosts = first_few(ranks.map(|member| &member.host).filter(|&host| seen.insert(host)));
            let place = if hosts.is_empty() { hosts } else { format!(", on {hosts}") };
            let doing = activity.map_or(String::new(), |activity| format!(" ({})", name(activity)));
            row(f, &name(state).replace('-', " "), format!("{}{place}{doing}", names(members.iter().copied())))?;
        }
        let answered = hosts.iter().filter(|host| host.error.is_none()).count();
        row(f, "hosts", format!("{answered} of {} answered", hosts.len()))?;
        if *links_tested > 0 {
            row(f, "links", format!("{} of {links_tested} carried a message each way", links_tested - links_failed))?;
        }
        writeln!(f)?;
        if self.verbose {
            table(f, ["Rank", "Host", "Process", "Command", "State", "Devices"], processes.iter().map(cells))?;
            writeln!(f)?;
        }
        self.verdict(f)
    }
}

fn cells(Member { host, pid, command, rank, devices, state, .. }: &Member) -> [String; 6] {
    let rank = rank.map_or("-".to_owned(), |rank| rank.to_string());
    [rank, host.clone(), pid.to_string(), command.clone(), name(state), devices.join(" ")]
}
