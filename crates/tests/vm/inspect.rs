// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor inspect` on rings that the real driver has mapped. The jobs are those of the doctor's own tests.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::vm::{self, Kernel};
use testbed::{CProgram, Provider, RdmaCore, artefacts, describe};
use tests::trial;

use crate::lab::on_new_device;

/// A case of `job.c`, and members of its report, by JSON pointer, with their values.
type Expectation = (&'static str, Value);

pub fn trials() -> Vec<Trial> {
    let each = |kernel| Provider::BOTH.map(|provider| (kernel, provider));
    let named = |(kernel, provider)| {
        let is_long = (kernel, provider) != (Kernel::New, Provider::Ours);
        trial(format!("inspect::{kernel}::{provider}"), move || inspect(kernel, provider)).with_ignored_flag(is_long)
    };
    Kernel::BOTH.into_iter().flat_map(each).map(named).collect()
}

fn expectations(kernel: Kernel, provider: Provider) -> Vec<Expectation> {
    let completion = ("idle", json!({"/cqs/0/recent/15/vendor_err": 0, "/devices/0/name": "efa_0", "/healthy": null}));
    let missing_receive = json!({
        "/qps/0/send/outstanding": 3, "/qps/1/receive/outstanding": 0, "/cqs/1/recent/0/length": 8,
        "/findings/0/id": "sends-stuck", "/findings/1/id": "no-receives",
    });
    // Its receives are counted in a ring that is mapped for writing only, which the new kernel lets nobody read.
    let direct = json!({"/qps/0/receive/direct": true, "/qps/0/receive/posted": 2, "/qps/0/receive/in_device": 0});
    let unpolled = json!({"/counters/0/completions": 6, "/cqs/0/unpolled": 6, "/findings/0/id": "cq-not-polled"});
    match (provider, kernel) {
        (Provider::Stock, _) => vec![completion],
        (Provider::Ours, Kernel::Old) => vec![("missing_receive", missing_receive), ("direct", direct)],
        (Provider::Ours, Kernel::New) => vec![("missing_receive", missing_receive), ("unpolled", unpolled)],
    }
}

fn inspect(kernel: Kernel, provider: Provider) -> Result<()> {
    let rdma = RdmaCore::latest()?;
    let job = CProgram::new("job").rig().cases().source("crates/tests/doctor/c/job.c").build(&rdma)?;
    let ((), device) = on_new_device(kernel, &["--profile=full"], |guest| {
        for (case, members) in expectations(kernel, provider) {
            let mut command = vm::command(&rdma, provider, &job)?;
            command.arg(format!("job::{case}")).env("EFA_TEST_doctor", artefacts::efa_doctor()?);
            command.env("EFA_TEST_command", r#""$EFA_TEST_doctor" inspect --json --interval=0.2 --timeout=5 $JOB"#);
            let output = guest.output(&command)?;
            let report: Value = serde_json::from_slice(&output.stdout).with_context(|| describe(&output))?;
            for (pointer, expected) in members.as_object().into_iter().flatten() {
                ensure!(report.pointer(pointer) == Some(expected), "{case}: {pointer} is not {expected} in {report:#}");
            }
            ensure!(report["devices"][0]["hw_counters"]["tx_pkts"].as_u64() > Some(0), "{case}: {report:#}");
        }
        Ok(())
    })?;
    device.clean().map(drop)
}
