// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The PCI function's own features, as Linux's driver uses them.

use std::{fs, thread};

use anyhow::{Result, anyhow, ensure};
use libtest_mimic::Trial;
use testbed::Provider;
use testbed::vm::{Guest, Kernel};
use tests::trial;

use crate::lab::{self, Devices, Turn, on_new_device};

const BUSY_CASE: &str = "guest::statistics_and_keep_alives_reach_sysfs";

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("device::each_kind_of_page_list".into(), each_kind_of_page_list),
        trial("device::two_guests_talk".into(), two_guests_talk),
        trial("device::a_broken_rule_fails_the_run".into(), a_broken_rule_fails_the_run),
        trial("device::a_reset_starts_afresh".into(), a_reset_starts_afresh),
        trial("device::faults_reach_the_program".into(), faults_reach_the_program),
    ];
    // The old driver knows only the first version, and must work on a device that offers more.
    for (kernel, version) in [(Kernel::New, "0.1"), (Kernel::New, "0.2"), (Kernel::New, "0.3"), (Kernel::Old, "0.3")] {
        trials.push(trial(format!("device::{kernel}::statistics_through_admin_api_{version}"), move || {
            on_new_device(kernel, &["--admin-api", version], |guest| run(guest, BUSY_CASE))?.1.clean().map(drop)
        }));
    }
    trials
}

fn run(guest: &mut Guest, case: &str) -> Result<()> {
    guest.stdout_text(&lab::case(case, Provider::Ours)?).map(drop)
}

fn each_kind_of_page_list() -> Result<()> {
    let trace = tempfile::NamedTempFile::new()?;
    let options = [format!("--trace={}", trace.path().display())];
    on_new_device(Kernel::New, &options, |guest| run(guest, "guest::each_kind_of_page_list"))?.1.clean()?;
    let trace = fs::read_to_string(trace)?;
    for (kind, flags) in [("inline", 0), ("direct", 2), ("indirect", 6)] {
        ensure!(trace.contains(&format!("reg-mr flags={flags:#x} ")), "the driver sent no {kind} list:\n{trace}");
    }
    Ok(())
}

/// One has the old kernel and the stock provider, and the other the new kernel and ours.
fn two_guests_talk() -> Result<()> {
    const READ_BY_EACH: u64 = 1 << 20;
    let turns = [Turn::take(Kernel::Old)?, Turn::take(Kernel::New)?];
    let devices = Devices::start(&["--devices=2".into(), "--reorder".into()])?;
    let ([old, new], sockets) = (turns, devices.sim.sockets());
    old.with(&sockets[..1], |old| {
        new.with(&sockets[1..], |new| {
            let gid = |guest: &mut Guest| guest.shell("cat /sys/class/infiniband/efa_0/ports/1/gids/0");
            let (old_gid, new_gid) = (gid(old)?, gid(new)?);
            let meet = |guest: &mut Guest, provider, peer: &str| {
                let mut command = lab::case("guest::meet_another_guest", provider)?;
                guest.stdout_text(command.env("EFA_TEST_PEER", peer.trim()).env("EFA_TEST_PATIENCE", "300"))
            };
            thread::scope(|scope| {
                let first = scope.spawn(|| meet(old, Provider::Stock, &new_gid));
                meet(new, Provider::Ours, &old_gid).and(first.join().map_err(|_| anyhow!("the thread panicked"))?)
            })
        })
    })?;
    let report = devices.stop()?.clean()?;
    let qps = report.stats["qps"].as_array().map_or(&[][..], Vec::as_slice);
    let both_were_read = qps.len() == 2 && qps.iter().all(|qp| qp["remote_read"]["bytes"] == READ_BY_EACH);
    ensure!(both_were_read && qps[0]["device"] != qps[1]["device"], "{:#}", report.stats);
    Ok(())
}

fn a_broken_rule_fails_the_run() -> Result<()> {
    let profile = testbed::Profile::default().with("max_tx_batch=4").file()?;
    let options = [format!("--profile={}", profile.display())];
    let ((), report) = on_new_device(Kernel::New, &options, |guest| run(guest, "guest::too_large_a_batch"))?;
    ensure!(report.exit_code == Some(123) && report.messages.contains("batch"), "{}", report.messages);
    Ok(())
}

/// The case needs port counters that start from zero, so it passes again only after a reset.
fn a_reset_starts_afresh() -> Result<()> {
    let rebind = "cd /sys/bus/pci/drivers/efa; slot=$(echo 0000:*); echo $slot > unbind; echo $slot > bind";
    let test = |guest: &mut Guest| {
        run(guest, BUSY_CASE).and_then(|()| guest.shell(rebind)).and_then(|_| run(guest, BUSY_CASE))
    };
    on_new_device(Kernel::New, &[""; 0], test)?.1.clean().map(drop)
}

fn faults_reach_the_program() -> Result<()> {
    for (fault, message) in [("command:name=create-cq", "errno 12"), ("status:code=bad-lkey", "vendor_err is 5")] {
        let command = lab::case(BUSY_CASE, Provider::Ours)?;
        let (output, report) = on_new_device(Kernel::New, &["--fault", fault], |guest| guest.output(&command))?;
        ensure!(String::from_utf8_lossy(&output.stderr).contains(message), "{fault}: {}", testbed::describe(&output));
        report.clean()?;
    }
    Ok(())
}
