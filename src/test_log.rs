// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Collects what each unit test logs.

use std::cell::RefCell;

thread_local! {
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Capture;

impl log::Log for Capture {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        LINES.with_borrow_mut(|lines| lines.push(format!("{} {}", record.level(), record.args())));
    }

    fn flush(&self) {}
}

/// Turns the log on, and gives what this thread has logged since the last call.
pub fn logged() -> Vec<String> {
    let _already_set = log::set_logger(&Capture);
    log::set_max_level(log::LevelFilter::Debug);
    LINES.take()
}
