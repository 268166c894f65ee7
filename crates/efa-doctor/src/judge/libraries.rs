// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges the libraries that programs on a host would load.

use super::advice::{ONE_INSTALLATION, REINSTALL};
use super::failure::is_absence;
use super::finding::{Finding, Id};
use crate::gather::libraries::{Libraries, Survey, Surveys};
use crate::gather::library_file::Implementation;

/// The findings for libraries that loaded far enough to be surveyed.
pub fn judge(libraries: &Libraries, surveys: &Surveys) -> Vec<Finding> {
    let Surveys { linked, plugin } = surveys;
    let abi = libraries.libibverbs.as_ref().and_then(|library| library.private_abi.as_deref());
    let plugin_name = format!("libefa-rdmav{}.so", abi.unwrap_or("N"));
    let mut findings: Vec<_> = linked.link_error.as_deref().map(unlinkable).into_iter().collect();

    if libraries.providers.len() > 1 && providers_conflict(surveys) {
        let paths: Vec<_> = libraries.providers.iter().map(|found| found.path.as_str()).collect();
        findings.push(Finding::problem(
            Id::SecondProvider,
            format!(
                "there is more than one EFA provider: {}. Programs differ in which they use, and efadv calls into one \
                 fail on a device that the other drives",
                paths.join(" and ")
            ),
            format!("libefa.so.1 and {plugin_name} must be links to one file. {ONE_INSTALLATION}"),
        ));
    } else {
        findings.extend([linked, plugin].into_iter().find_map(stood_aside));
    }

    let only_when_linked = linked.devices.iter().any(|device| !plugin.devices.contains(device));
    if only_when_linked && plugin.providers.is_empty() {
        let finding = Finding::problem(
            Id::ProviderNotConfigured,
            "libibverbs does not load the provider itself, so only programs that link libefa see the devices",
            format!(
                "Restore efa.driver in libibverbs.d, and the link {plugin_name} in the libibverbs folder, by \
                 reinstalling the provider's package."
            ),
        );
        findings.push(finding.with_log(&plugin.log));
    }
    findings
}

/// A second provider does no harm if every program maps the first one too, and its `efadv_` functions work. That is so
/// when libefa-rs stands aside, and when it is installed beside a stock plugin that then finds no device left.
fn providers_conflict(Surveys { linked, plugin }: &Surveys) -> bool {
    let is_linked_file = |path| linked.libefa.as_ref() == Some(path);
    let plugin_is_another =
        !plugin.providers.is_empty() && !plugin.providers.iter().any(|found| is_linked_file(&found.path));
    plugin_is_another || linked.refuses_efadv
}

/// The warning for a libefa-rs that is loaded while another provider serves the devices.
fn stood_aside(survey: &Survey) -> Option<Finding> {
    let server = survey.providers.iter().find(|found| found.serves == Some(true))?;
    let is_ours = |implementation| implementation == Implementation::LibefaRs;
    if is_ours(server.implementation) || !survey.providers.iter().any(|found| is_ours(found.implementation)) {
        return None;
    }
    let fix = match survey.disabled {
        true => "LIBEFA_DISABLE is set. Unset it to use libefa-rs.",
        false => {
            "Programs work as they do without libefa-rs. To use it, update it to a version that knows this \
            libibverbs, or have it loaded before the other provider."
        }
    };
    let summary = format!("libefa-rs is loaded but stands aside, and {} serves the devices", server.path);
    Some(Finding::warning(Id::ProviderStoodAside, summary, fix).with_log(&survey.log))
}

fn unlinkable(error: &str) -> Finding {
    let summary = format!("libefa.so.1 does not load: {error}");
    if error.contains("IBVERBS_") {
        let fix = format!("It was built for another release of libibverbs. {ONE_INSTALLATION}");
        Finding::problem(Id::ProviderMismatch, summary, fix)
    } else if is_absence(error, "libefa.so.1") {
        let fix = "Install libefa-rs, or rdma-core's providers (ibverbs-providers on Debian and Ubuntu, libibverbs on \
            Amazon Linux), then run `ldconfig`.";
        Finding::problem(Id::ProviderMissing, summary, fix)
    } else {
        Finding::problem(Id::ProviderBroken, summary, REINSTALL)
    }
}
