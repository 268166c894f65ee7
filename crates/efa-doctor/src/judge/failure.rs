// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The finding for each way in which work on a device fails.

use super::advice::{RAISE_MEMLOCK, REINSTALL, REPORT_IT, SECURITY_GROUP};
use super::finding::{Finding, Id};
use super::memlock;
use crate::failure::Failure;
use crate::gather::memlock::Memlock;

const PAGE_BUDGET: &str = "The device's own budget of registered pages is used up. `rdma resource show mr` names the \
    processes that hold it: end those that are stale. Memory in huge pages takes less of it.";

/// Names the cause of a failure and its fix. `memlock` is the limit of the process that met it.
pub fn judge(failure: &Failure, memlock: &Memlock) -> Finding {
    let (id, fix): (_, String) = match failure {
        Failure::Libibverbs(error) if is_absence(error, "libibverbs.so.1") => (
            Id::LibibverbsMissing,
            "Install rdma-core's library (libibverbs1 on Debian and Ubuntu, libibverbs on Amazon Linux), or name its \
             folder in LD_LIBRARY_PATH."
                .into(),
        ),
        Failure::Libibverbs(_) => (Id::LibibverbsBroken, REINSTALL.into()),
        Failure::Libefa(_) => (Id::ProviderBroken, REINSTALL.into()),
        Failure::Call { .. } if failure.is_device_gone() => (
            Id::DeviceGone,
            "The device was removed or reset, or its firmware has stopped: see dmesg. Reload the efa module, or stop \
             and start the instance."
                .into(),
        ),
        Failure::Call { verb, errno } => (Id::CallFailed, fix_for_call(verb, *errno, memlock)),
        Failure::Status { status: 13 | 15, .. } => (Id::CompletionFailed, SECURITY_GROUP.into()),
        // The advice of `explain` is for an application's mistakes, and would not help someone who ran a test.
        Failure::Status { .. } => (Id::CompletionFailed, REPORT_IT.into()),
        Failure::NoCompletion { .. } => (
            Id::CompletionMissing,
            format!("{SECURITY_GROUP} If the group is right, raise --timeout and look in dmesg."),
        ),
        Failure::WrongCompletion(_) => (Id::CompletionWrong, REPORT_IT.into()),
        Failure::Data { .. } => (Id::DataCorrupt, REPORT_IT.into()),
        Failure::NoEvent { .. } => {
            (Id::EventMissing, format!("Check that the efa lines of /proc/interrupts count up. {REPORT_IT}"))
        }
        Failure::Counter { .. } => (Id::CounterWrong, REPORT_IT.into()),
        Failure::Crash { .. } => (Id::Crash, REPORT_IT.into()),
        Failure::Hang { .. } => (Id::Hang, REPORT_IT.into()),
    };
    Finding::problem(id, failure.to_string(), fix)
}

/// Whether the dynamic linker's message says that it found no `library` at all, rather than one that it cannot use.
pub fn is_absence(error: &str, library: &str) -> bool {
    error.starts_with(&format!("{library}: cannot open shared object file"))
}

fn fix_for_call(verb: &str, errno: i32, limit: &Memlock) -> String {
    let is_low = memlock::is_low(limit);
    match (verb, errno) {
        // The kernel gives EPERM when the limit is 0.
        ("ibv_reg_mr", libc::ENOMEM | libc::EPERM) if is_low => RAISE_MEMLOCK.into(),
        ("ibv_create_comp_cntr", libc::ENOMEM | libc::EPERM) if is_low => {
            format!("Each counter locks two pages of memory. {RAISE_MEMLOCK}")
        }
        ("ibv_reg_mr", libc::ENOMEM) => PAGE_BUDGET.into(),
        (_, libc::ENOMEM | libc::EAGAIN | libc::ENOSPC) => "The device or the RDMA cgroup has run out of such \
            objects. `rdma resource show` names the processes that hold them: end those that are stale."
            .into(),
        (_, libc::EPERM | libc::EACCES) => {
            "A security policy refused it: check the container's seccomp profile, and SELinux or AppArmor.".into()
        }
        (_, libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => "The kernel driver and the provider disagree on what the \
            device can do: update the efa module and rdma-core together."
            .into(),
        _ => REPORT_IT.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memlock_is_blamed_only_where_it_can_be_the_cause() {
        let (low, workable) = (Some(64 << 10), Some(8 << 20));
        for (verb, soft, exempt, expected) in [
            ("ibv_reg_mr", low, false, "Raise the limit"),
            ("ibv_reg_mr", low, true, "The device's own budget"),
            ("ibv_reg_mr", None, false, "The device's own budget"),
            ("ibv_reg_mr", workable, false, "The device's own budget"),
            ("ibv_create_comp_cntr", low, false, "Each counter locks two pages"),
            ("ibv_create_comp_cntr", low, true, "The device or the RDMA cgroup"),
            ("ibv_create_qp", low, false, "The device or the RDMA cgroup"),
        ] {
            let fix = fix_for_call(verb, libc::ENOMEM, &Memlock { soft, hard: None, exempt });
            assert!(fix.starts_with(expected), "{verb} with {soft:?}, exempt {exempt}: {fix}");
        }
    }
}
