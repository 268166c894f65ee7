// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Records the data-path calls that real clients make, and checks that the client cases time them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use testbed::job::{DEVICE, Job, conda_stack};
use testbed::{CProgram, Provider, RdmaCore, debian, progress, python, root};

use super::Table;

const PAGE: &str = "docs/performance-calls.md";

const INTRODUCTION: &str = "\
# The calls that clients make

`cargo xtask bench --record-calls` wrote this page, so do not edit it. It runs real programs under `efa-sim`, with a
preloaded library that counts their calls to the provider. The command fails if it meets a shape that none of the
[benchmark](performance.md)'s client cases times. The shapes repeat from run to run. The counts, and the number of
completions that a poll finds, depend on the scheduler.

NCCL's plug-in and NIXL's libfabric backend need CUDA, so they are not here. No program here uses RDMA on `efa-direct`, or
immediate data; the core cases have the calls that libfabric's source makes for those.
";

/// The topics of `record/tally.h`, each with the heading of its table.
const TOPICS: [(&str, &str); 5] = [
    ("queue", "Queues created"),
    ("request", "Work requests"),
    ("batch", "Requests in one call"),
    ("poll", "Polls"),
    ("completion", "Completions, and the `ibv_wc_read_*` and `efadv_wc_*` calls made for each"),
];

/// Each known shape, and the client operations that time it. A failed completion is not worth timing.
#[rustfmt::skip]
const TIMED_BY: &[(&str, &[&str])] = &[
    ("ibv_post_recv, list of 1", &["post_recv/1", "post_recv/16"]),
    ("ibv_post_send, inline list of 1", &["post_send_inline/1"]),
    ("ibv_post_send, inline list of 2", &["post_send_inline2/1"]),
    ("ibv_post_send, list of 1", &["post_send/1"]),
    ("ibv_post_send, list of 2", &["post_send_sge2/1"]),
    ("ibv_wr_rdma_read, list of 1", &["wr_read_list/1"]),
    ("ibv_wr_rdma_write, list of 1", &["wr_write_list/1"]),
    ("ibv_wr_rdma_write_imm, list of 1", &["wr_write_imm_list/1"]),
    ("ibv_wr_send, inline list of 1", &["wr_inline_list/1"]),
    ("ibv_wr_send, inline list of 2", &["wr_inline_list2/1"]),
    ("ibv_wr_send, list of 1", &["wr_send_list/1"]),
    ("ibv_wr_send, list of 2", &["wr_send_list2/1"]),
    ("ibv_post_recv of 1", &["post_recv/1"]),
    ("ibv_post_recv of several", &["post_recv/16"]),
    ("ibv_post_send of 1", &["post_send/1"]),
    ("ibv_wr_complete of 1", &["wr_send_list/1"]),
    ("ibv_wr_complete of several", &["wr_send_list/16", "wr_send_list2/16"]),
    ("ibv_poll_cq finds none", &["poll_cq_empty"]),
    ("ibv_poll_cq finds 1", &["poll_cq_lone", "poll_cq_send_lone"]),
    ("ibv_poll_cq finds several", &["poll_cq_recv/16", "poll_cq_send/16"]),
    ("ibv_start_poll finds none", &["poll_ex_empty"]),
    ("ibv_start_poll finds 1", &["poll_ex_efa_lone", "poll_ex_direct_lone"]),
    ("ibv_start_poll finds several", &["poll_ex_efa_mixed/16"]),
    ("receive, by ibv_poll_cq", &["poll_cq_lone", "poll_cq_recv/16"]),
    ("send, by ibv_poll_cq", &["poll_cq_send_lone", "poll_cq_send/16"]),
    ("receive: opcode is_unsolicited", &["poll_ex_direct_lone"]),
    ("send: opcode is_unsolicited", &["poll_ex_direct_lone"]),
    ("receive: qp_num opcode is_unsolicited byte_len slid src_qp", &["poll_ex_efa_lone", "poll_ex_efa_mixed/16"]),
    ("send: qp_num opcode is_unsolicited", &["poll_ex_efa_mixed/16"]),
    ("failure", &[]),
];

/// A library whose calls fill one column.
struct Client {
    name: &'static str,
    /// What runs, for the page.
    description: &'static str,
    rdma: RdmaCore,
    provider: Provider,
    jobs: Vec<Job>,
}

/// How often each topic and shape occurred.
type Counts = BTreeMap<(String, String), u64>;

fn clients() -> Result<Vec<Client>> {
    debian::ensure(&["iproute2", "libfabric-bin"])?;
    let rdma = conda_stack()?;
    let mpi_program = CProgram::new("mpi-exchange")
        .standalone()
        .source("crates/tests/applications/c/mpi.c")
        .library(rdma.lib_dir.join("libmpi.so"))
        .library(format!("-Wl,-rpath,{}", rdma.lib_dir.display()))
        .build(&rdma)?;
    let mpi = |options: &str| {
        let options = format!("--allow-run-as-root --oversubscribe -n 2 --mca btl self {options}");
        Job::new(rdma.program("mpirun"), &options).arg(&mpi_program)
    };
    let libfabric = |job: Job| {
        job.env("FI_EFA_USE_DATA_PATH_DIRECT", "0")
            .env("FI_EFA_ENABLE_SHM_TRANSFER", "0")
            .env("FI_EFA_USE_DEVICE_RDMA", "1")
    };
    // Debian's tool runs on conda-forge's library, which has no tools of its own.
    let pingpong = |mode: &str| {
        libfabric(Job::pair("fi_pingpong", &format!("-p efa -e rdm -m {mode} -I 20")))
            .env("LD_LIBRARY_PATH", &rdma.lib_dir)
    };
    let ucx = |job: Job| job.env("UCX_TLS", "srd,self").env("UCX_NET_DEVICES", format!("{DEVICE}:1"));
    let perftest = |test: &str| ucx(Job::pair(rdma.program("ucx_perftest"), &format!("-t {test} -n 200 -w 10")));
    let on_stock =
        |name, description, jobs| Client { name, description, rdma: rdma.clone(), provider: Provider::Stock, jobs };

    let python = python::environment(&["--no-deps", "nixl-cu12==1.5.2", "numpy==2.2.6"])?.join("bin/python");
    let nixl =
        |bytes: &str| ucx(Job::new(&python, "").arg(root().join("crates/tests/loading/nixl_transfer.py")).arg(bytes));

    Ok(vec![
        on_stock(
            "efa-direct",
            "libfabric 2.6 with its direct data path off: `fi_pingpong` with plain messages",
            vec![pingpong("msg")],
        ),
        on_stock(
            "efa",
            "The same library's other fabric: `fi_pingpong` with tagged messages, and Open MPI 5",
            vec![
                pingpong("tagged"),
                libfabric(mpi("--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include efa --mca osc ^ucx")),
            ],
        ),
        on_stock(
            "UCX",
            "UCX 1.22 over SRD: `ucx_perftest` with tagged messages, puts and gets, and Open MPI 5",
            vec![
                perftest("tag_bw -s 8"),
                perftest("ucp_put_bw -s 8192"),
                perftest("ucp_get -s 8192"),
                ucx(mpi("--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any")),
            ],
        ),
        Client {
            name: "NIXL",
            description: "NIXL 1.5 over the UCX in its wheel: a write and a read of 4 KiB and of 4 MiB, with notifications",
            // The wheel brings an old libibverbs. Unlike the C provider, this one serves it on any host.
            rdma: RdmaCore::system()?,
            provider: Provider::Ours,
            jobs: vec![nixl("4096"), nixl("4194304")],
        },
    ])
}

/// Runs every client, and writes the page.
pub fn record() -> Result<()> {
    let clients = clients()?;
    let recorder = CProgram::new("record-calls.so")
        .standalone()
        .sources_in("crates/xtask/bench/c/record")?
        .flag("-fPIC")
        .library("-shared")
        .build(&RdmaCore::latest()?)?;
    let count = |client: &Client| client.count_calls(&recorder).with_context(|| format!("recording {}", client.name));
    let columns = clients.iter().map(count).collect::<Result<Vec<_>>>()?;

    let mut programs = Table::new(["Client", "What ran"]).text_columns(2);
    clients.iter().for_each(|client| programs.row([client.name, client.description]));
    let mut page = format!("{INTRODUCTION}\n{programs}");
    let mut untimed = Vec::new();
    for (topic, heading) in TOPICS {
        let headings = ["Shape", "Timed by"].into_iter().chain(clients.iter().map(|client| client.name));
        let mut table = Table::new(headings).text_columns(2);
        let keys: BTreeSet<_> = columns.iter().flat_map(Counts::keys).filter(|key| key.0 == topic).collect();
        for key @ (_, shape) in keys {
            let operations = TIMED_BY.iter().find(|known| known.0 == shape).map(|known| known.1);
            if operations.is_none() && topic != "queue" {
                untimed.push(shape.as_str());
            }
            let names: Vec<_> = operations.unwrap_or_default().iter().map(|name| format!("`{name}`")).collect();
            let counts = columns.iter().map(|counts| counts.get(key).map(u64::to_string).unwrap_or_default());
            table.row([shape.clone(), names.join(", ")].into_iter().chain(counts));
        }
        page += &format!("\n## {heading}\n\n{table}");
    }
    fs::write(root().join(PAGE), page).context(PAGE)?;
    eprintln!("Wrote {PAGE}");
    ensure!(untimed.is_empty(), "add a client case, and a line in TIMED_BY, for each of:\n{}", untimed.join("\n"));
    Ok(())
}

impl Client {
    fn count_calls(&self, recorder: &Path) -> Result<Counts> {
        progress(&format!("Recording {}", self.name));
        let mut counts = Counts::new();
        for job in &self.jobs {
            let folder = tempfile::tempdir()?;
            let job = job.clone().env("LD_PRELOAD", recorder).env("EFA_RECORD_DIR", folder.path());
            job.run(&self.rdma, self.provider)?;
            let mut text = String::new();
            for file in fs::read_dir(folder.path())? {
                text += &fs::read_to_string(file?.path())?;
            }
            ensure!(text.contains("\trequest\t") && text.contains("\tcompletion\t"), "a program bypassed the provider");
            add_counts(&mut counts, &text)?;
        }
        Ok(counts)
    }
}

fn add_counts(counts: &mut Counts, text: &str) -> Result<()> {
    for line in text.lines() {
        let [times, topic, shape] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("the recorder wrote `{line}`");
        };
        *counts.entry((topic.to_owned(), shape.to_owned())).or_default() += times.parse::<u64>()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::cases::{Case, Set};

    #[test]
    fn every_shape_is_timed_by_client_cases() {
        for name in TIMED_BY.iter().flat_map(|known| known.1) {
            assert!(Case::all(1).any(|case| case.operation.name == *name && case.is_in(Set::CLIENT)), "{name}");
        }
    }

    #[test]
    fn the_counts_of_several_processes_add_up() {
        let mut counts = Counts::new();
        add_counts(&mut counts, "2\tpoll\ta\n1\tbatch\ta\n3\tpoll\ta\n").unwrap();
        assert_eq!(counts.into_values().collect::<Vec<_>>(), [1, 5]);
        assert!(add_counts(&mut Counts::new(), "2\tpoll\n").is_err());
    }
}
