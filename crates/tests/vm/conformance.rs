// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The conformance cases that need no passive device, on both kernels and both providers.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use libtest_mimic::{Completion, Trial};
use testbed::vm::{self, Kernel};
use testbed::{Provider, RdmaCore, describe};
use tests::{Case, Suite};

use crate::lab::{OLD_KERNEL_LIMITS, on_shared_device};

/// The keys of a profile that describe the kernel, which a device cannot change.
const KERNEL_KEYS: [&str; 7] =
    ["netlink", "ah_udata", "query_device_udata", "port_speed", "dmabuf", "cq_sgid", "cq_external_memory"];

/// Cases that cannot hold in a guest: the start of their names, the kernels, and the reason.
const LEFT_OUT: &[(&str, &[Kernel], &str)] = &[
    ("page::", &Kernel::BOTH, "it pretends that pages are larger"),
    ("device::the_driver_id_matches_any_part", &Kernel::BOTH, "the driver does not take that part"),
    ("events::arming_carries_the_number_of_events_received", &Kernel::BOTH, "it reads a doorbell back"),
    ("counter::a_kernel_without_them", &[Kernel::New], "it needs an earlier kernel"),
    ("memory::query_mr", &[Kernel::Old], "it needs a later kernel"),
    ("qp::service_level", &[Kernel::Old], "it needs a later kernel"),
];

pub fn trials(rdma: &RdmaCore) -> Result<Vec<Trial>> {
    let suite = Suite::with_stock_header(rdma)?;
    let mut runs = Vec::new();
    for provider in Provider::BOTH {
        for case in suite.cases(provider)?.into_iter().filter(|case| !case.passive) {
            for kernel in Kernel::BOTH {
                runs.push(Run {
                    suite: suite.clone(),
                    rdma: rdma.clone(),
                    kernel,
                    provider,
                    options: options(&case)?,
                    case: case.clone(),
                });
            }
        }
    }
    // Changing the device takes longer than a case.
    runs.sort_by_key(|run| (run.kernel as u8, run.options.clone()));
    Ok(runs.into_iter().map(Run::into_trial).collect())
}

fn options(case: &Case) -> Result<Vec<OsString>> {
    let mut options = vec!["--trap-send-rings".into(), "--profile".into(), case.profile.file()?.into()];
    options.extend(case.fault.iter().map(|fault| format!("--fault={fault}").into()));
    Ok(options)
}

struct Run {
    suite: Suite,
    rdma: RdmaCore,
    kernel: Kernel,
    provider: Provider,
    options: Vec<OsString>,
    case: Case,
}

impl Run {
    fn into_trial(self) -> Trial {
        let name = format!("conformance::{}::{}::{}", self.kernel, self.provider, self.case);
        let is_sample = self.case.name.starts_with("traffic::") && name.ends_with("[id16]");
        let is_quick = is_sample || (self.kernel, self.provider) == (Kernel::New, Provider::Ours);
        Trial::ignorable_test(name, move || self.run().map_err(|error| format!("{error:#}").into()))
            .with_ignored_flag(!is_quick)
    }

    fn run(mut self) -> Result<Completion> {
        let settings = self.case.profile.settings()?;
        if let Some(key) = KERNEL_KEYS.iter().find(|&&key| settings[key] == "false") {
            return Ok(Completion::ignored_with(format!("it needs a kernel without `{key}`")));
        }
        let mut left_out = LEFT_OUT.iter().filter(|(_, kernels, _)| kernels.contains(&self.kernel));
        if let Some((.., reason)) = left_out.find(|(name, ..)| self.case.name.starts_with(name)) {
            return Ok(Completion::ignored_with(reason));
        }
        if self.kernel == Kernel::Old {
            // The stand-in can be made as limited as this kernel, and so shows which cases need more.
            self.case.profile = self.case.profile.with(OLD_KERNEL_LIMITS);
            if self.case.run(&self.suite, self.provider).is_err() {
                return Ok(Completion::ignored_with("it needs a later kernel"));
            }
        }
        let settings = self.case.profile.settings()?.into_iter().chain(self.case.settings.clone());
        let mut command = vm::command(&self.rdma, self.provider, self.suite.program())?;
        command.arg(&self.case.name).envs(settings.map(|(key, value)| (format!("EFA_TEST_{key}"), value)));
        let expected = self.case.expected_on(self.provider);
        on_shared_device(self.kernel, self.options, |guest| {
            let output = guest.output(&command)?;
            ensure!(expected.matches(&output), "expected: {expected:?}, got: {}", describe(&output));
            Ok(())
        })?;
        Ok(Completion::Completed)
    }
}
