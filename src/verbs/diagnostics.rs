//! The log's explanations of refused calls and failed completions. They change no result.

use core::fmt;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use log::{Level, log, log_enabled};

use super::qp::Qp;
use crate::error::Error;
use crate::ibverbs::Uverbs;
use crate::ibverbs::log::{Strerror, seconds};
use crate::wire::cqe::Cqe;
use crate::wire::status;

// Each kind has its own allowance, so that a storm of one does not hide the others.
static REFUSALS: Throttle = Throttle::new();
static FULL_QUEUES: Throttle = Throttle::new();
static FAILURES: Throttle = Throttle::new();
static STALE: Throttle = Throttle::new();

#[cold]
pub fn refused(device: &str, verb: &str, error: &Error) {
    say(&REFUSALS, Level::Error, device, format_args!("{verb}: {error} [{}]", Strerror(error.errno())));
}

#[cold]
pub fn refused_on_qp(qp: &Qp, verb: &str, error: &Error) {
    let (throttle, level) =
        if error.is_back_pressure() { (&FULL_QUEUES, Level::Debug) } else { (&REFUSALS, Level::Error) };
    if log_enabled!(level) {
        let (number, errno) = (qp.number(), Strerror(error.errno()));
        say(throttle, level, qp.uverbs().name(), format_args!("{verb} on QP {number}: {error} [{errno}]"));
    }
}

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
    if !log_enabled!(level) {
        return;
    }
    let Verdict { dropped, speak, first_dropped } = throttle.admit(seconds());
    if dropped != 0 {
        log!(level, "{device}: {dropped} similar messages were suppressed");
    }
    if speak {
        log!(level, "{device}: {text}");
    }
    if first_dropped {
        log!(level, "{device}: suppressing similar messages for up to {WINDOW_SECONDS} seconds");
    }
}

const WINDOW_SECONDS: u32 = 5;
const MESSAGES_A_WINDOW: u32 = 100;

struct Throttle {
    window_start: AtomicU32,
    messages: AtomicU32,
}

#[derive(Debug, PartialEq)]
struct Verdict {
    /// Messages of the window that has just ended.
    dropped: u32,
    speak: bool,
    first_dropped: bool,
}

impl Throttle {
    const fn new() -> Self {
        Self { window_start: AtomicU32::new(0), messages: AtomicU32::new(0) }
    }

    fn admit(&self, now: u32) -> Verdict {
        let due = |start: u32| (now.saturating_sub(start) >= WINDOW_SECONDS).then_some(now);
        let dropped = match self.window_start.fetch_update(Relaxed, Relaxed, due) {
            Ok(_) => self.messages.swap(0, Relaxed).saturating_sub(MESSAGES_A_WINDOW),
            Err(_) => 0,
        };
        let earlier = self.messages.fetch_add(1, Relaxed);
        Verdict { dropped, speak: earlier < MESSAGES_A_WINDOW, first_dropped: earlier == MESSAGES_A_WINDOW }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_is_cut_short_and_then_counted() {
        let throttle = Throttle::new();
        for _ in 0..100 {
            assert_eq!(throttle.admit(1000), Verdict { dropped: 0, speak: true, first_dropped: false });
        }
        assert_eq!(throttle.admit(1000), Verdict { dropped: 0, speak: false, first_dropped: true });
        assert_eq!(throttle.admit(1004), Verdict { dropped: 0, speak: false, first_dropped: false });
        assert_eq!(throttle.admit(1005), Verdict { dropped: 2, speak: true, first_dropped: false });
    }
}
