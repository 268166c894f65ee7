// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! rdma-core's own Python tests, as the distribution ships them.

use std::collections::BTreeSet;
use std::process::Command;

use crate::job::{DEVICE, Job, debian_stack, with};
use anyhow::{Result, ensure};
use testbed::{CommandExt, Provider, debian};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// What passes in release 44 on the C provider. The rest skip themselves on an EFA.
const LEAST_PASSED: usize = 61;

/// Seeded, because some tests skip at random. Prints each test's name once it has passed.
const RUNNER: &str = "
import random, sys, unittest
folder = sys.argv.pop(1)
sys.path[:0] = [folder, folder + '/tests']
from args_parser import parser
parser.parse_args()
class Result(unittest.TextTestResult):
    def startTest(self, test):
        random.seed(0)
        super().startTest(test)
    def addSuccess(self, test):
        print('passed', test.id())
        super().addSuccess(test)
unittest.main(module='tests', testRunner=unittest.TextTestRunner(resultclass=Result))
";

#[test]
fn what_passes_on_the_c_provider_passes_on_ours() -> Result<()> {
    with(debian_stack(&["python3-pyverbs"]), |rdma| {
        let copy = tempfile::tempdir()?;
        Command::new("cp").arg("-R").arg(debian::path(SUITE)).arg(copy.path()).run()?;
        Command::new("gunzip").arg("-r").arg(copy.path()).run()?;
        let job = Job::new(debian::path("/usr/bin/python3"), "-c")
            .env("PYTHONPATH", debian::path("/usr/lib/python3/dist-packages"))
            .arg(RUNNER)
            .arg(copy.path())
            .arg("--dev")
            .arg(DEVICE);
        let [stock, ours] = Provider::BOTH.map(|provider| -> Result<BTreeSet<String>> {
            let outcome = job.run(rdma, provider)?;
            outcome.carried("ud", &["recv"], 1)?;
            outcome.carried("srd", &["read"], 1)?;
            Ok(outcome.text.lines().filter_map(|line| line.strip_prefix("passed ")).map(str::to_owned).collect())
        });
        let (stock, ours) = (stock?, ours?);
        ensure!(stock.len() >= LEAST_PASSED, "only {} tests passed on the C provider: {stock:#?}", stock.len());
        let missing: Vec<_> = stock.difference(&ours).collect();
        ensure!(missing.is_empty(), "passed on the C provider alone: {missing:#?}");
        Ok(())
    })
}
