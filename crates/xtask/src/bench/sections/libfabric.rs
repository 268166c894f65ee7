//! Instructions per message of libfabric: on each provider, and on its own direct path.

use std::path::Path;

use anyhow::{Result, ensure};
use testbed::{Provider, RdmaCore, Sim, conda, debian};

use crate::bench::callgrind::{Count, Counter};
use crate::bench::statistics::mean;
use crate::bench::worker::TIME_LIMIT;
use crate::bench::{Bench, Report, Table, measuring_program};

/// Messages in flight.
const WINDOWS: [u32; 2] = [1, 16];
/// Enough to take in the work that libfabric does only every few messages.
const WINDOWS_COUNTED: usize = 32;

/// What drives the rings.
#[derive(Clone, Copy, PartialEq)]
enum DataPath {
    Verbs(Provider),
    Direct,
}

pub fn instructions(bench: &Bench) -> Result<Report> {
    let fabrics: Vec<&str> = ["efa-direct", "efa"].into_iter().filter(|name| bench.selects(name)).collect();
    if fabrics.is_empty() {
        return Ok(Report::default());
    }
    let rdma_core = format!("rdma-core={}", RdmaCore::LATEST);
    let rdma = RdmaCore::at(&conda::environment(&[&rdma_core, "libfabric1=2.6"])?)?;
    // conda-forge ships no headers. Older ones serve, as libfabric keeps its ABI.
    debian::ensure(&["libfabric-dev"])?;
    let program = measuring_program("bench-fabric")
        .source("crates/xtask/bench/c/fabric.c")
        .library(rdma.lib_dir.join("libfabric.so.1"))
        .build(&rdma)?;

    let mut table = Table::new(["Fabric", "Window", "On C", "On Rust", "Own direct path"]);
    for fabric in fabrics {
        let count = |path| count_messages(&rdma, &program, fabric, path);
        let columns = [
            count(DataPath::Verbs(Provider::Stock))?,
            count(DataPath::Verbs(Provider::Ours))?,
            count(DataPath::Direct)?,
        ];
        for (row, window) in WINDOWS.iter().enumerate() {
            let cells = columns.iter().map(|column| format!("{:.0}", column[row]));
            table.row([fabric.to_owned(), window.to_string()].into_iter().chain(cells));
        }
    }
    Ok(Report::new(table, Vec::new()))
}

/// Instructions per message for each of the [`WINDOWS`].
fn count_messages(rdma: &RdmaCore, program: &Path, fabric: &str, path: DataPath) -> Result<Vec<f64>> {
    let (provider, direct) = match path {
        DataPath::Verbs(provider) => (provider, "0"),
        DataPath::Direct => (Provider::Stock, "1"),
    };
    let mut counter = Counter::start(|wrapper| {
        let mut command = Sim::new(rdma, provider).time_limit(TIME_LIMIT).command(wrapper[0])?;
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
        let (mut clean, mut microseconds) = (0, 2000);
        while clean < WINDOWS_COUNTED {
            if counter.ask(&format!("{window} {microseconds}"))?.figure == 1.0 {
                clean += 1;
            } else {
                microseconds += microseconds / 2;
                ensure!(microseconds < 2_000_000, "libfabric needs more than one read for a window");
            }
        }
    }

    let clean: Vec<Count> = counter
        .finish(&provider.path(rdma)?)?
        .into_iter()
        .filter_map(|(answer, count)| (answer.figure == 1.0).then_some(count))
        .collect();
    ensure!(
        clean.iter().all(|count| count.in_provider.is_empty() == (path == DataPath::Direct)),
        "libfabric ignored FI_EFA_USE_DATA_PATH_DIRECT={direct}"
    );
    Ok(clean.chunks(WINDOWS_COUNTED).map(|counts| mean(counts.iter().map(|count| count.total))).collect())
}
