// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Instructions per message of libfabric: on each provider, and on its own direct path.

use anyhow::{Result, ensure};
use testbed::{Provider, RdmaCore, Sim, conda, debian};

use super::Section;
use crate::bench::callgrind::{Count, Counter};
use crate::bench::report::number;
use crate::bench::worker::TIME_LIMIT;
use crate::bench::{Bench, Finding, Report, Table, measuring_program};

pub const LIBFABRIC: Section = Section {
    name: "libfabric",
    title: "Instructions per libfabric message, end to end",
    method: "\
A message is 64 bytes in libfabric 2.6: one `fi_recv`, one `fi_send`, and the `fi_cq_read` of both completions. Two
endpoints in one process exchange a *window* of messages at a time, with shared memory turned off. The program plays the
NIC between the posts and the one read of each window, so no empty poll is counted and every run gives the same counts.

\"On C\" and \"On Rust\" set `FI_EFA_USE_DATA_PATH_DIRECT=0`. With `=1`, libfabric drives the rings itself and calls no
provider. The benchmark checks in the profile which of the two happened.",
    measure: instructions,
};

/// The numbers of messages in flight.
pub const WINDOWS: [u32; 2] = [1, 16];
/// Enough messages to take in the work that libfabric does only now and then.
const MESSAGES: u32 = 512;

/// What drives the rings.
#[derive(Clone, Copy, PartialEq)]
pub enum DataPath {
    /// A provider, which libfabric calls through libibverbs.
    Verbs(Provider),
    /// libfabric itself.
    Direct,
}

fn instructions(bench: &Bench) -> Result<Report> {
    let mut totals = Table::new(["Fabric", "Window", "On C", "On Rust", "Own direct path"]);
    let mut report = Report::default();
    for fabric in fabrics(bench) {
        let stock = count_messages(fabric, DataPath::Verbs(Provider::Stock))?;
        let ours = count_messages(fabric, DataPath::Verbs(Provider::Ours))?;
        let direct = count_messages(fabric, DataPath::Direct)?;
        for (i, window) in WINDOWS.iter().enumerate() {
            let [on_stock, on_ours, bypassing] = [&stock, &ours, &direct].map(|counts| number(counts[i].total, 0));
            let window = window.to_string();
            totals.row([fabric, &window, &on_stock, &on_ours, &bypassing]);
            report.findings.push(Finding::new(
                format!("Instructions per message on libfabric's `{fabric}`, window {window}"),
                format!("{on_ours}, against {bypassing} on its direct path and {on_stock} on C"),
            ));
        }
    }
    report.add_table("The whole message", &totals);
    Ok(report)
}

/// Those of libfabric's two EFA fabrics that the filters select.
pub fn fabrics(bench: &Bench) -> impl Iterator<Item = &'static str> {
    ["efa-direct", "efa"].into_iter().filter(|name| bench.selects(name))
}

/// The instructions per message for each of the [`WINDOWS`].
pub fn count_messages(fabric: &str, path: DataPath) -> Result<Vec<Count>> {
    let rdma_core = format!("rdma-core={}", RdmaCore::LATEST);
    let rdma = RdmaCore::at(&conda::environment(&[&rdma_core, "libfabric1=2.6"])?)?;
    // conda-forge ships no headers. Older ones serve, as libfabric keeps its ABI.
    debian::ensure(&["libfabric-dev"])?;
    let program = measuring_program("bench-fabric")
        .sources_in("crates/xtask/bench/c/fabric")?
        .library(rdma.lib_dir.join("libfabric.so.1"))
        .library("-ldl")
        .build(&rdma)?;

    let (provider, direct) = match path {
        DataPath::Verbs(provider) => (provider, "0"),
        DataPath::Direct => (Provider::Stock, "1"),
    };
    let mut counter = Counter::start(|wrapper| {
        let mut command = Sim::new(&rdma, provider).passive().time_limit(TIME_LIMIT).command(wrapper[0])?;
        command
            .args(&wrapper[1..])
            .arg(program)
            .arg(fabric)
            .env("FI_PROVIDER", "efa")
            .env("FI_EFA_ENABLE_SHM_TRANSFER", "0")
            .env("FI_EFA_USE_DATA_PATH_DIRECT", direct);
        Ok(command)
    })?;
    for window in WINDOWS {
        counter.ask(&format!("{window} {}", MESSAGES / window))?;
    }
    let counts = counter.finish(&provider.path(&rdma)?)?;
    ensure!(
        counts.iter().all(|count| count.by_address.is_empty() == (path == DataPath::Direct)),
        "libfabric ignored FI_EFA_USE_DATA_PATH_DIRECT={direct}"
    );
    Ok(counts)
}
