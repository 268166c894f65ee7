//! The ways in which work on a device fails, and the finding for each.

use std::io;
use std::time::Duration;

use crate::explain::{SECURITY_GROUP, Status};
use crate::finding::{Finding, Id, REPORT_IT};
use crate::memlock;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Call { verb: &'static str, errno: i32 },
    Status { what: &'static str, status: u32 },
    NoCompletion { what: &'static str, waited: Duration },
    WrongCompletion(String),
    Data { length: usize, offset: usize },
    NoEvent { waited: Duration },
    Counter { what: &'static str, value: u64, expected: u64 },
}

impl Failure {
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Call { errno: libc::EOPNOTSUPP, .. })
    }
}

impl From<Failure> for Finding {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Call { verb, errno } => failed_call(verb, errno),
            Failure::Status { what, status } => failed_completion(what, status),
            Failure::NoCompletion { what, waited } => Self::new(
                Id::CompletionMissing,
                format!("{what} did not complete within {waited:?}"),
                format!("{SECURITY_GROUP} If that is so already, raise --timeout and look in dmesg."),
            ),
            Failure::WrongCompletion(text) => Self::new(Id::CompletionWrong, text, REPORT_IT),
            Failure::Data { length, offset } => Self::new(
                Id::DataCorrupt,
                format!("a transfer of {length} bytes succeeded, but byte {offset} is wrong"),
                REPORT_IT,
            ),
            Failure::NoEvent { waited } => Self::new(
                Id::EventMissing,
                format!("an armed CQ got a completion, but raised no event within {waited:?}"),
                format!("Check that the efa lines of /proc/interrupts count up. {REPORT_IT}"),
            ),
            Failure::Counter { what, value, expected } => {
                Self::new(Id::CounterWrong, format!("{what} is {value}, not {expected}"), REPORT_IT)
            }
        }
    }
}

fn failed_call(verb: &str, errno: i32) -> Finding {
    let summary = format!("{verb} failed: {}", io::Error::from_raw_os_error(errno));
    let fix = match (verb, errno) {
        (_, libc::EIO | libc::ENODEV | libc::ENXIO) => {
            let fix = "The device was removed or reset: see dmesg. Reload the efa module, or stop \
                       and start the instance.";
            return Finding::new(Id::DeviceGone, summary, fix);
        }
        ("ibv_reg_mr", libc::ENOMEM | libc::EPERM) => memlock::RAISE_IT,
        (_, libc::ENOMEM | libc::EAGAIN | libc::ENOSPC) => {
            "The device or the RDMA cgroup has run out of such objects. `rdma resource show` names \
             the processes that hold them: end those that are stale."
        }
        (_, libc::EPERM | libc::EACCES) => {
            "A security policy refused it: check the container's seccomp profile, and SELinux or \
             AppArmor."
        }
        (_, libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => {
            "The kernel driver and the provider disagree on what the device can do: update the efa \
             module and rdma-core together."
        }
        _ => REPORT_IT,
    };
    Finding::new(Id::CallFailed, summary, fix)
}

fn failed_completion(what: &str, status: u32) -> Finding {
    let summary = format!("{what} failed with status {status}");
    let Some(known) = u8::try_from(status).ok().and_then(Status::of) else {
        return Finding::new(Id::CompletionFailed, summary, REPORT_IT);
    };
    // The advice for an application's mistakes does not help someone who ran a self-test.
    let fix = match status {
        13 | 15 => SECURITY_GROUP,
        _ => REPORT_IT,
    };
    let summary = format!("{summary} ({}): {}", known.name, known.cause);
    Finding::new(Id::CompletionFailed, summary, fix)
}
