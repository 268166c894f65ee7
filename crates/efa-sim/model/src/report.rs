//! What a run reports: statistics, the trace, and broken rules.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::time::Instant;

use serde::Serialize;

/// The document that `--stats=FILE` writes.
#[derive(Debug, Serialize)]
pub struct Stats {
    pub version: u32,
    pub processes: Vec<ProcessStats>,
    pub qps: Vec<QpStats>,
    pub violations: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct ProcessStats {
    pub pid: i32,
    pub command: String,
    /// The EFA providers that were mapped when the process opened a device.
    pub providers: Vec<String>,
    /// How many objects of each kind were left for the kernel to clean up.
    pub undestroyed: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct QpStats {
    pub pid: i32,
    pub device: String,
    pub qp: u16,
    pub transport: &'static str,
    pub send: Traffic,
    pub recv: Traffic,
    pub read: Traffic,
    pub remote_read: Traffic,
    pub write: Traffic,
    pub remote_write: Traffic,
    /// Datagrams sent that nobody received.
    pub dropped: u64,
    /// Requests that found no receive posted, at least at first.
    pub rnr_waits: u64,
    /// Failed completions, by the name of their status.
    pub errors: BTreeMap<String, u64>,
}

/// Successful operations of one kind.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    pub messages: u64,
    pub packets: u64,
    pub bytes: u64,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for qp in &self.qps {
            writeln!(f, "pid {} {} QP {} ({})", qp.pid, qp.device, qp.qp, qp.transport)?;
            let kinds = [
                ("send", qp.send),
                ("recv", qp.recv),
                ("read", qp.read),
                ("remote read", qp.remote_read),
                ("write", qp.write),
                ("remote write", qp.remote_write),
            ];
            for (name, Traffic { messages, packets, bytes }) in
                kinds.into_iter().filter(|(_, traffic)| traffic.messages > 0)
            {
                writeln!(f, "  {name:<13}{messages:>10} messages {packets:>10} packets {bytes:>14} bytes")?;
            }
            for (name, count) in [("dropped", qp.dropped), ("RNR waits", qp.rnr_waits)] {
                if count > 0 {
                    writeln!(f, "  {name:<13}{count:>10}")?;
                }
            }
            for (status, count) in &qp.errors {
                writeln!(f, "  {:<13}{count:>10} {status}", "errors")?;
            }
        }
        for process in &self.processes {
            let left: Vec<_> = process.undestroyed.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
            let left = if left.is_empty() { "nothing".to_owned() } else { left.join(", ") };
            writeln!(f, "pid {} ({}) left undestroyed: {left}", process.pid, process.command)?;
        }
        Ok(())
    }
}

/// Enough to diagnose a run, however many rules a runaway program breaks.
const MAX_VIOLATIONS: usize = 100;

pub(crate) struct Log {
    trace: Option<(Box<dyn Write>, Instant)>,
    pub violations: Vec<String>,
}

impl Log {
    pub fn new(trace: Option<Box<dyn Write>>) -> Self {
        Self { trace: trace.map(|sink| (sink, Instant::now())), violations: Vec::new() }
    }

    pub fn is_tracing(&self) -> bool {
        self.trace.is_some()
    }

    pub fn trace(&mut self, line: fmt::Arguments<'_>) {
        if let Some((sink, start)) = &mut self.trace {
            // One write, so that the program's own output cannot split the line.
            let _ = sink.write_all(format!("{:.6} {line}\n", start.elapsed().as_secs_f64()).as_bytes());
        }
    }

    pub fn violation(&mut self, message: String) {
        if self.violations.len() < MAX_VIOLATIONS {
            let _ = std::io::stderr().write_all(format!("efa-sim: violation: {message}\n").as_bytes());
            self.violations.push(message);
        }
    }
}
