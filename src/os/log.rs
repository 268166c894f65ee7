// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Sends the `log` crate's records to libibverbs' log, which `VERBS_LOG_LEVEL` and `VERBS_LOG_FILE` control.
//!
//! libibverbs keeps its own lines in a stdio buffer, where they are lost if the job hangs or is killed. So the
//! provider opens the file for itself, and appends each line with one `write`. Logging takes no lock, allocates
//! nothing and is no cancellation point, because the data path logs under its locks.

use core::ffi::{c_char, c_int, c_void};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicPtr};
use core::{fmt, mem, ptr};

use log::{LevelFilter, Log, Metadata, Record};

use super::{Line, cancel, keeping_errno, with_variable};

/// libibverbs' `__verbs_log`, which takes a context, a level and a format.
pub type VerbsLog = unsafe extern "C" fn(*mut c_void, u32, *const c_char, ...);

/// The descriptor of the log file, or -1. It is never closed.
static FILE: AtomicI32 = AtomicI32::new(-1);

/// A [`VerbsLog`], or null.
static FALLBACK: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

/// Takes the level and the file that libibverbs has taken. Only the first call does anything.
pub fn follow_environment() {
    if log::set_logger(&Logger).is_err() {
        return;
    }
    // SAFETY: the value is a C string, and the end of the number is not asked for.
    let level = with_variable(c"VERBS_LOG_LEVEL", |value| unsafe { libc::strtol(value.as_ptr(), ptr::null_mut(), 0) });
    // Both number their levels from 1, error, to 4, debug.
    let level = LevelFilter::iter().nth(level.unwrap_or(0) as u32 as usize).unwrap_or(LevelFilter::Debug);
    if level != LevelFilter::Off {
        let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND | libc::O_CLOEXEC;
        // SAFETY: the path is a C string.
        let open = || with_variable(c"VERBS_LOG_FILE", |path| unsafe { libc::open(path.as_ptr(), flags, 0o666) });
        FILE.store(keeping_errno(|| cancel::held_off(open)).unwrap_or(-1), Relaxed);
    }
    log::set_max_level(level);
}

/// Leaves the lines to libibverbs if there is no file. Its debug builds print them on stderr; the others drop them.
///
/// # Safety
/// `function` is the `__verbs_log` of a libibverbs that stays loaded.
pub unsafe fn fall_back_on(function: VerbsLog) {
    FALLBACK.store(function as *mut (), Relaxed);
}

/// Prints a line that the user must see whether or not logging is on.
pub fn to_stderr(text: fmt::Arguments) {
    write_line(libc::STDERR_FILENO, format_args!("libefa: {text}"));
}

fn write_line(fd: c_int, text: fmt::Arguments) {
    let mut line = Line::of(text);
    let bytes = line.end_line();
    // SAFETY: the pointer and the length are those of one slice.
    keeping_errno(|| cancel::held_off(|| unsafe { libc::write(fd, bytes.as_ptr().cast(), bytes.len()) }));
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if let fd @ 0.. = FILE.load(Relaxed) {
            return write_line(fd, *record.args());
        }
        // SAFETY: only `fall_back_on` stores to it, and null is `None`.
        let Some(verbs_log) = (unsafe { mem::transmute::<*mut (), Option<VerbsLog>>(FALLBACK.load(Relaxed)) }) else {
            return;
        };
        let (level, line) = (record.level() as u32, Line::of(*record.args()));
        // SAFETY: no release uses the context, and the format takes the one string given.
        cancel::held_off(|| unsafe { verbs_log(ptr::null_mut(), level, c"%s\n".as_ptr(), line.as_c_str().as_ptr()) });
    }

    fn flush(&self) {}
}

/// Seconds on a clock that only goes forward.
pub fn seconds() -> u32 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the result goes to a local variable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_sec as u32
}
