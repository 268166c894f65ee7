// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The log's explanations of refused calls and failed completions. They change no result.
//!
//! None of these functions locks, allocates or is a cancellation point, so the data path may call them under its locks.

use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use log::{Level, log, log_enabled};

use super::qp::Qp;
use crate::error::Error;
use crate::error::names::Errno;
use crate::ibverbs::Uverbs;
use crate::os::log::seconds;
use efa_abi::status;
use efa_core::wire::cqe::Cqe;

// Each kind has its own allowance, so that a storm of one does not hide the others.
static REFUSALS: Throttle = Throttle::new();
static FULL_QUEUES: Throttle = Throttle::new();
static FAILURES: Throttle = Throttle::new();
static STALE: Throttle = Throttle::new();

/// Logs that `verb` was refused on the device with this name.
#[cold]
pub fn refused(device: &str, verb: &str, error: &Error) {
    say(&REFUSALS, Level::Error, device, format_args!("{verb}: {error} [{}]", Errno(error.errno())));
}

/// Logs that a request was refused. A full queue is logged only at the debug level.
#[cold]
pub fn refused_on_qp(qp: &Qp, verb: &str, error: &Error) {
    let (throttle, level) =
        if error.is_back_pressure() { (&FULL_QUEUES, Level::Debug) } else { (&REFUSALS, Level::Error) };
    if log_enabled!(level) {
        let (number, errno) = (qp.number(), Errno(error.errno()));
        say(throttle, level, qp.uverbs().name(), format_args!("{verb} on QP {number}: {error} [{errno}]"));
    }
}

/// Logs, once for the process, that a receive has no buffers.
#[cold]
pub fn receive_without_buffers(qp: &Qp) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if log_enabled!(Level::Error) && !SAID.swap(true, Relaxed) {
        let (device, number) = (qp.uverbs().name(), qp.number());
        log!(
            Level::Error,
            "{device}: ibv_post_recv on QP {number}: a receive with no SGEs is posted as an empty buffer; \
             on rdma-core's provider it never completes"
        );
    }
}

/// Logs a completion with an error status, and what that status means.
#[cold]
pub fn failed_completion(device: &Uverbs, wr_id: u64, cqe: &Cqe) {
    if log_enabled!(Level::Error) {
        let (number, status) = (cqe.qp_number(), cqe.status());
        let queue = if cqe.flags().is_send() { "send" } else { "receive" };
        let (name, cause) = status::describe(status).unwrap_or(("UNKNOWN", "the device is newer than this provider"));
        say(
            &FAILURES,
            Level::Error,
            device.name(),
            format_args!("QP {number}: {queue} queue request {wr_id:#x} failed with status {status} ({name}): {cause}"),
        );
    }
}

/// Logs that a completion was dropped because it belongs to no request in flight.
#[cold]
pub fn stale_completion(device: &Uverbs, qp_number: u16) {
    if log_enabled!(Level::Error) {
        say(
            &STALE,
            Level::Error,
            device.name(),
            format_args!(
                "QP {qp_number}: dropped a stale completion: the QP was destroyed or reset, or has no such request in flight"
            ),
        );
    }
}

fn say(throttle: &Throttle, level: Level, device: &str, text: fmt::Arguments) {
    if log_enabled!(level) {
        throttle.say(seconds(), level, device, text);
    }
}

const WINDOW_SECONDS: u32 = 5;
const MESSAGES_A_WINDOW: u32 = 100;

/// Limits one kind of message to so many in each window of time, and counts those that it drops.
struct Throttle {
    window_start: AtomicU32,
    messages: AtomicU32,
}

impl Throttle {
    const fn new() -> Self {
        Self { window_start: AtomicU32::new(0), messages: AtomicU32::new(0) }
    }

    fn say(&self, now: u32, level: Level, device: &str, text: fmt::Arguments) {
        let due = |start: u32| (now.saturating_sub(start) >= WINDOW_SECONDS).then_some(now);
        if self.window_start.fetch_update(Relaxed, Relaxed, due).is_ok() {
            if let dropped @ 1.. = self.messages.swap(0, Relaxed).saturating_sub(MESSAGES_A_WINDOW) {
                log!(level, "{device}: {dropped} similar messages were suppressed");
            }
        }
        match self.messages.fetch_add(1, Relaxed) {
            ..MESSAGES_A_WINDOW => log!(level, "{device}: {text}"),
            MESSAGES_A_WINDOW => {
                log!(level, "{device}: suppressing similar messages for up to {WINDOW_SECONDS} seconds")
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_log::logged;

    #[test]
    fn a_storm_is_cut_short_and_then_counted() {
        let throttle = Throttle::new();
        let said = |now| {
            logged();
            throttle.say(now, Level::Error, "e", format_args!("text"));
            logged()
        };
        for _ in 0..100 {
            assert_eq!(said(1000), ["ERROR e: text"]);
        }
        assert_eq!(said(1000), ["ERROR e: suppressing similar messages for up to 5 seconds"]);
        assert!(said(1004).is_empty());
        assert_eq!(said(1005), ["ERROR e: 2 similar messages were suppressed", "ERROR e: text"]);
    }
}
