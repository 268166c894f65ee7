// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A process's environment, and the rank that its launcher put there.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::gather::stat;

/// Names the folder of a process's host under `efa-sim`.
pub const SIM_FOLDER: &str = "EFA_SIM_FOLDER";

/// The variables of a launcher.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this host.
    local_size: Option<&'static str>,
    /// Those that together tell one job from another.
    job: &'static [&'static str],
}

/// torchrun, Open MPI, MPICH and Slurm. Each may run inside a later one, whose variables it then passes on.
const LAUNCHERS: [Launcher; 4] = [
    Launcher { rank: "RANK", size: "WORLD_SIZE", local_size: Some("LOCAL_WORLD_SIZE"), job: &["MASTER_PORT"] },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        job: &["PMIX_NAMESPACE"],
    },
    Launcher { rank: "PMI_RANK", size: "PMI_SIZE", local_size: Some("MPI_LOCALNRANKS"), job: &["SLURM_JOB_ID"] },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: None,
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A process's place in its job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub number: u32,
    /// How many ranks the job has, and how many of them this host has.
    pub size: Option<u32>,
    pub local_size: Option<u32>,
    /// Is the same for all the ranks of one job.
    pub job: String,
}

/// The environment with which a process started.
pub struct Environment(Vec<u8>);

impl Environment {
    /// Reads that of a process. The main thread may have exited, and shows none then.
    pub fn of(pid: i32) -> Self {
        let mut copies = stat::threads(pid).filter_map(|thread| fs::read(format!("/proc/{thread}/environ")).ok());
        Self(copies.find(|bytes| !bytes.is_empty()).unwrap_or_default())
    }

    /// The value of a variable.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        let mut settings = self.0.split(|&byte| byte == 0);
        settings.find_map(|setting| setting.strip_prefix(name.as_bytes())?.strip_prefix(b"=")).map(OsStr::from_bytes)
    }

    /// The process's rank, if a launcher started it.
    pub fn rank(&self) -> Option<Rank> {
        let number = |name| self.get(name)?.to_str()?.parse().ok();
        let (launcher, rank) = LAUNCHERS.iter().find_map(|launcher| Some((launcher, number(launcher.rank)?)))?;
        let size = number(launcher.size).or_else(|| number("SLURM_NTASKS").filter(|_| launcher.rank == "SLURM_PROCID"));
        let job: Vec<_> = launcher.job.iter().filter_map(|name| self.get(name)).map(OsStr::to_string_lossy).collect();
        let local_size = launcher.local_size.and_then(number).filter(|_| !self.is_in_simulated_cluster());
        Some(Rank { number: rank, size, local_size, job: job.join(".") })
    }

    /// A launcher takes all the hosts of `efa-sim` for one.
    fn is_in_simulated_cluster(&self) -> bool {
        let hosts = self.get(SIM_FOLDER).and_then(|folder| fs::read_dir(Path::new(folder).parent()?).ok());
        hosts.is_some_and(|hosts| hosts.take(2).count() > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let slurm = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=77 SLURM_STEP_ID=0";
        for (inner, number, size, local_size, job) in [
            ("LOCAL_RANK=3", 1, 2, None, "77.0"),
            ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=4", 5, 8, Some(4), "77"),
            ("OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=x@1", 6, 8, None, "x@1"),
            ("RANK=9 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_PORT=29500", 9, 16, Some(8), "29500"),
        ] {
            let environment = Environment(format!("{slurm} {inner}").replace(' ', "\0").into());
            assert_eq!(environment.rank(), Some(Rank { number, size: Some(size), local_size, job: job.into() }));
        }
        assert_eq!(Environment(b"RANK=first\0".into()).rank(), None);
    }
}
