// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the device tells its front end as it works: events, and the trace.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::io::Write;
use std::time::Instant;

use crate::fabric::{Fabric, NicId};
use crate::hazard::{Hazard, Kind, Subject};
use crate::owner::Owner;

/// How many violations the statistics list, and how many hazards.
const MOST_LISTED: usize = 10_000;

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
    /// Software has done something that is usually wrong. One that fails the run comes as a `Violation`.
    Hazard {
        /// Who did it.
        owner: Owner,
        /// Sentences for the user.
        message: String,
    },
}

pub(crate) struct Log {
    trace: Option<(Box<dyn Write>, Instant)>,
    pub events: VecDeque<Event>,
    pub violations: Vec<String>,
    pub hazards: Vec<Hazard>,
    /// The kinds of hazard that each owner's QPs have had.
    reported: BTreeSet<(Kind, i32, NicId, u16)>,
    /// Whether a hazard is also a violation.
    strict: bool,
}

impl Log {
    /// Makes an empty log, which writes a trace if it is given somewhere to.
    pub fn new(trace: Option<Box<dyn Write>>, strict: bool) -> Self {
        Self {
            trace: trace.map(|sink| (sink, Instant::now())),
            events: VecDeque::new(),
            violations: Vec::new(),
            hazards: Vec::new(),
            reported: BTreeSet::new(),
            strict,
        }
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
        if self.violations.len() < MOST_LISTED {
            self.violations.push(message.clone());
        }
        self.events.push_back(Event::Violation { owner, message });
    }

    /// Records a hazard and tells the front end, unless the QP has had one of this kind.
    pub fn hazard(&mut self, fabric: &Fabric, kind: Kind, subject: Subject, address: u64, deed: &str) {
        let owner = subject.owner;
        if !self.reported.insert((kind, owner.id, subject.nic, subject.qp)) {
            return;
        }
        let hazard = Hazard::new(fabric, kind, subject, address, deed);
        // After a stale registration the run is no longer what it would be on EFA.
        if self.strict || kind == Kind::StaleRegistration {
            self.violation(owner, hazard.message.clone());
        } else {
            self.events.push_back(Event::Hazard { owner, message: hazard.message.clone() });
        }
        if self.hazards.len() < MOST_LISTED {
            self.hazards.push(hazard);
        }
    }
}
