//! Sends the `log` crate's records to libibverbs' log, which `VERBS_LOG_LEVEL` and `VERBS_LOG_FILE` control.

use core::ffi::{CStr, c_int};
use core::fmt::{self, Write};
use core::ptr;

use log::{LevelFilter, Log, Metadata, Record};

use super::library::library;

/// A line of text on the stack, cut short if it does not fit.
pub struct Line {
    bytes: [u8; 384],
    len: usize,
}

impl Line {
    pub fn of(text: fmt::Arguments) -> Self {
        let mut line = Self { bytes: [0; 384], len: 0 };
        let _never_fails = line.write_fmt(text);
        line
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let [room @ .., _nul] = &mut self.bytes;
        for (place, byte) in room.iter_mut().skip(self.len).zip(text.bytes()) {
            *place = byte;
            self.len += 1;
        }
        Ok(())
    }
}

/// For what must be said whether or not logging is on.
pub fn to_stderr(text: fmt::Arguments) {
    let line = Line::of(format_args!("libefa: {text}\n"));
    let bytes = line.as_c_str().to_bytes();
    // SAFETY: the bytes are ours to read.
    unsafe { libc::write(libc::STDERR_FILENO, bytes.as_ptr().cast(), bytes.len()) };
}

/// Seconds on a clock that only goes forward.
#[cfg(not(test))]
pub fn seconds() -> u32 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is ours to write.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_sec as u32
}

/// Tests share the log's allowances, so for them a long time passes between any two messages.
#[cfg(test)]
pub fn seconds() -> u32 {
    static NOW: core::sync::atomic::AtomicU32 = core::sync::atomic::AtomicU32::new(0);
    NOW.fetch_add(100, core::sync::atomic::Ordering::Relaxed)
}

/// Takes the level that libibverbs has taken, so that a message that it would drop is never formatted.
pub fn follow_environment() {
    // SAFETY: the name is a C string, and so is a value that is not null.
    let level = unsafe {
        let value = libc::getenv(c"VERBS_LOG_LEVEL".as_ptr());
        if value.is_null() { 0 } else { libc::strtol(value, ptr::null_mut(), 0) as u32 }
    };
    let _already_set = log::set_logger(&VerbsLog);
    log::set_max_level(LevelFilter::iter().nth(level as usize).unwrap_or(LevelFilter::Debug));
}

struct VerbsLog;

impl Log for VerbsLog {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let Some(logging) = library().ok().and_then(|library| library.logging.as_ref()) else { return };
        let line = Line::of(*record.args());
        // Both number their levels from 1, error, to 4, debug.
        // SAFETY: no release uses the context, and the format takes the one string given.
        unsafe {
            (logging.__verbs_log)(ptr::null_mut(), record.level() as u32, c"%s\n".as_ptr(), line.as_c_str().as_ptr())
        }
    }

    fn flush(&self) {}
}

/// The system's words for an errno.
pub struct Strerror(pub c_int);

impl fmt::Display for Strerror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the result is a C string that lasts until this thread's next call.
        f.write_str(unsafe { CStr::from_ptr(libc::strerror(self.0)) }.to_str().unwrap_or_default())
    }
}
