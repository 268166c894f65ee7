// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The statistics of a cluster.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::hazard::Hazard;

/// The document that `--stats=FILE` writes. Members may be added, but never changed or removed.
#[derive(Debug, Serialize)]
pub struct Stats {
    /// The version of this format.
    pub version: u32,
    /// The seed that repeats the run.
    pub seed: u64,
    /// Filled in by a front end that knows of processes.
    pub processes: Vec<ProcessStats>,
    /// The QPs, live or destroyed, in the order of their owners.
    pub qps: Vec<QpStats>,
    /// Every NIC.
    pub nics: Vec<NicStats>,
    /// The messages that failed the run.
    pub violations: Vec<String>,
    /// What was done that is usually wrong.
    pub hazards: Vec<Hazard>,
}

/// A process that has opened a device.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ProcessStats {
    /// The process id.
    pub pid: i32,
    /// The host on which it ran.
    pub host: String,
    /// The program's name.
    pub command: String,
    /// The EFA providers that were mapped when the process opened a device.
    pub providers: Vec<String>,
    /// How many objects of each kind were left for the kernel to clean up.
    pub undestroyed: BTreeMap<&'static str, u64>,
}

/// What one QP has done.
#[derive(Clone, Debug, Default, Serialize)]
pub struct QpStats {
    /// The number of the QP's owner.
    pub pid: i32,
    /// The host that has its NIC.
    pub host: String,
    /// The NIC's name on that host.
    pub device: String,
    /// The QP's number.
    pub qp: u16,
    /// `ud` or `srd`.
    pub transport: &'static str,
    /// Messages sent.
    pub send: Traffic,
    /// Receives completed.
    pub recv: Traffic,
    /// RDMA reads of peers' memory.
    pub read: Traffic,
    /// RDMA reads by peers.
    pub remote_read: Traffic,
    /// RDMA writes to peers' memory.
    pub write: Traffic,
    /// RDMA writes by peers.
    pub remote_write: Traffic,
    /// Datagrams sent that nobody received.
    pub dropped: u64,
    /// Requests that found no receive posted, at least at first.
    pub rnr_waits: u64,
    /// Failed completions, by the name of their status.
    pub errors: BTreeMap<String, u64>,
}

/// The successful operations of one kind.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    /// How many there were.
    pub messages: u64,
    /// How many packets of the largest message size they needed.
    pub packets: u64,
    /// Their payloads' bytes.
    pub bytes: u64,
}

/// One NIC's address, state and counters.
#[derive(Clone, Debug, Serialize)]
pub struct NicStats {
    /// The host that has it.
    pub host: String,
    /// Its name on that host.
    pub device: String,
    /// Its address, written as an IPv6 one.
    pub gid: String,
    /// `up`, `off` or `hung`.
    pub state: &'static str,
    /// Its port's counters.
    pub counters: PortCounters,
}

macro_rules! port_counters {
    ($($name:ident: $meaning:literal,)*) => {
        /// The counters that a NIC keeps for its port, under their names in `hw_counters`.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
        pub struct PortCounters {
            $(#[doc = $meaning] pub $name: u64,)*
        }

        impl PortCounters {
            /// Each counter's name and value.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name),)*].into_iter()
            }
        }
    };
}

port_counters! {
    tx_bytes: "Payload bytes that left the port, in messages, RDMA writes and answers to RDMA reads.",
    tx_pkts: "The packets that carried `tx_bytes`.",
    rx_bytes: "Payload bytes that reached the port.",
    rx_pkts: "The packets that carried `rx_bytes`.",
    rx_drops: "Datagrams that arrived and could not be delivered.",
    send_bytes: "The bytes of successful sends.",
    send_wrs: "Successful sends.",
    recv_bytes: "The bytes of successful receives.",
    recv_wrs: "Successful receives.",
    rdma_read_wrs: "Successful RDMA reads.",
    rdma_read_bytes: "The bytes of successful RDMA reads.",
    rdma_read_wr_err: "Failed RDMA reads.",
    rdma_read_resp_bytes: "Bytes that peers have read.",
    rdma_write_wrs: "Successful RDMA writes.",
    rdma_write_bytes: "The bytes of successful RDMA writes.",
    rdma_write_wr_err: "Failed RDMA writes.",
    rdma_write_recv_bytes: "Bytes that peers have written.",
    retrans_bytes: "The bytes of `retrans_pkts`.",
    retrans_pkts: "Packets sent again because the peer was silent.",
    retrans_timeout_events: "Times that the retransmission timer ran out.",
    unresponsive_remote_events: "Requests given up because the peer stayed silent.",
    impaired_remote_conn_events: "Connections slowed by congestion control, which the model does not have.",
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let several_hosts = self.nics.iter().any(|nic| nic.host != self.nics[0].host);
        for qp in &self.qps {
            let host = if several_hosts { format!("{}/", qp.host) } else { String::new() };
            writeln!(f, "pid {} {host}{} QP {} ({})", qp.pid, qp.device, qp.qp, qp.transport)?;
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
            writeln!(f, "pid {} ({}) left undestroyed: {left}", process.pid, process.command.escape_debug())?;
        }
        Ok(())
    }
}
