//! Every case with the one `libefa.so` on each layout of libibverbs, built against our header.

use std::process::ExitCode;
use std::thread;

use anyhow::Result;
use conformance::Suite;
use libtest_mimic::{Arguments, Trial};
use testbed::{Provider, RdmaCore, or_skip};

/// One of each layout. With the system's and the latest, these are all that can be installed.
const FROM_CONDA: [u32; 5] = [56, 57, 59, 63, 64];

fn trials(name: &str, rdma: Result<RdmaCore>) -> Result<Vec<Trial>> {
    let Some(rdma) = or_skip(&format!("the suite on {name}"), rdma)? else {
        return Ok(Vec::new());
    };
    Suite::with_our_header(&rdma)?.trials(Provider::Ours, &format!("rdma-core-{}", rdma.release))
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let trials = thread::scope(|scope| {
        let mut builds =
            vec![scope.spawn(|| trials("the system's libibverbs", RdmaCore::system()))];
        builds.extend(FROM_CONDA.map(|release| {
            scope.spawn(move || trials(&format!("rdma-core {release}"), RdmaCore::conda(release)))
        }));
        builds.push(scope.spawn(|| trials("rdma-core 65", RdmaCore::latest())));
        builds
            .into_iter()
            .map(|build| build.join().expect("a build panicked"))
            .collect::<Result<Vec<_>>>()
    })?;
    Ok(libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit_code())
}
