// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the device tells its front end as it works: events, and the trace.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::time::Instant;

use crate::fabric::NicId;

/// How many violations are kept. It is enough to diagnose a run, however many a runaway program causes.
pub const MAX_VIOLATIONS: usize = 100;

/// A front end's label for whoever made a queue, such as `pid 812`. The device only repeats it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// What the number counts.
    pub kind: &'static str,
    /// The number, which the statistics give as `pid`.
    pub id: i32,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.id)
    }
}

/// Something that the front end must act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed CQ has an entry.
    Completion {
        /// The NIC that has the CQ.
        nic: NicId,
        /// The CQ's number.
        cq: u16,
    },
    /// Software has broken a rule of the device.
    Violation {
        /// Who broke it.
        owner: Owner,
        /// A sentence for the user, which names the queue and the rule.
        message: String,
    },
}

pub(crate) struct Log {
    trace: Option<(Box<dyn Write>, Instant)>,
    pub events: VecDeque<Event>,
    pub violations: Vec<String>,
}

impl Log {
    /// Makes an empty log, which writes a trace if it is given somewhere to.
    pub fn new(trace: Option<Box<dyn Write>>) -> Self {
        Self { trace: trace.map(|sink| (sink, Instant::now())), events: VecDeque::new(), violations: Vec::new() }
    }

    /// Whether lines given to `trace` go anywhere.
    pub fn is_tracing(&self) -> bool {
        self.trace.is_some()
    }

    /// Writes one line of the trace, after the time since the start.
    pub fn trace(&mut self, line: fmt::Arguments<'_>) {
        if let Some((sink, start)) = &mut self.trace {
            // One write keeps the program's own output from splitting the line. Reporting a failure
            // is up to the sink.
            let _ = sink.write_all(format!("{:.6} {line}\n", start.elapsed().as_secs_f64()).as_bytes());
        }
    }

    /// Records that `owner` has broken a rule of the device, and tells the front end.
    pub fn violation(&mut self, owner: Owner, message: String) {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(message.clone());
        }
        self.events.push_back(Event::Violation { owner, message });
    }
}
