// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the driver keeps for one NIC: its admin queue, its own counters, and who gets its events.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use efa_sim_model::admin::{Admin, Refusal};
use efa_sim_model::fabric::NicId;
use efa_sim_model::{Cluster, Health};

use crate::channel::Channel;
use crate::{Errno, Result};

/// The counters of failed commands, each with the command that moves it.
const ERROR_COUNTERS: [(&str, &[&str]); 7] = [
    ("alloc_pd_err", &["alloc-pd"]),
    ("create_qp_err", &["create-qp"]),
    ("create_cq_err", &["create-cq"]),
    ("reg_mr_err", &["reg-mr", "reg-dmabuf-mr"]),
    ("alloc_ucontext_err", &["get-context"]),
    ("create_ah_err", &["create-ah"]),
    ("mmap_err", &["mmap"]),
];

/// Where the events of one CQ go.
pub struct Subscriber {
    pub channel: Rc<Channel>,
    /// What the program gets as the event.
    pub user_handle: u64,
    /// How many events have been queued.
    pub events: u32,
}

/// The driver's state for one NIC.
pub struct Driver {
    pub nic: NicId,
    /// By CQ number.
    pub subscribers: BTreeMap<u16, Subscriber>,
    submitted: u64,
    refused: u64,
    /// Once an admin command has timed out, the driver sends no more.
    timed_out: bool,
    failures: [u64; ERROR_COUNTERS.len()],
    loaded: Instant,
    keep_alives: u64,
}

impl Driver {
    /// A driver that has just been loaded.
    pub fn new(nic: NicId) -> Self {
        Self {
            nic,
            subscribers: BTreeMap::new(),
            submitted: 0,
            refused: 0,
            timed_out: false,
            failures: [0; ERROR_COUNTERS.len()],
            loaded: Instant::now(),
            keep_alives: 0,
        }
    }

    /// Sends one admin command, and turns a refusal into the error that a program would see.
    pub fn admin<T>(
        &mut self,
        cluster: &mut Cluster,
        command: impl FnOnce(&mut Admin<'_>) -> std::result::Result<T, Refusal>,
    ) -> Result<T> {
        if self.timed_out {
            return Err(Errno::NODEV);
        }
        self.submitted += 1;
        command(&mut cluster.admin(self.nic)).map_err(|refusal| {
            self.timed_out = refusal == Refusal::NoAnswer;
            self.refused += u64::from(!self.timed_out);
            match refusal {
                Refusal::IllegalParameter => Errno::INVAL,
                Refusal::OutOfResources => Errno::NOMEM,
                Refusal::Unsupported => Errno::OPNOTSUPP,
                // Linux's core knows which objects are in use, and says this before the device is asked.
                Refusal::Busy => Errno::BUSY,
                Refusal::NoAnswer => Errno::TIME,
            }
        })
    }

    /// Queues the event of an armed CQ for its program.
    pub fn notify(&mut self, cq: u16) {
        if let Some(subscriber) = self.subscribers.get_mut(&cq) {
            let queued = subscriber.channel.post(&subscriber.user_handle.to_ne_bytes());
            subscriber.events = subscriber.events.wrapping_add(queued.into());
        }
    }

    /// Counts a program's command that has failed, if the driver has a counter for it.
    pub fn count_failure(&mut self, command: &str) {
        if let Some(place) = ERROR_COUNTERS.iter().position(|(_, commands)| commands.contains(&command)) {
            self.failures[place] += 1;
        }
    }

    /// The device's own `hw_counters`, by name. A working device sends a keep-alive each second.
    pub fn counters(&mut self, health: Health) -> Vec<(&'static str, u64)> {
        if health == Health::Up {
            self.keep_alives = self.loaded.elapsed().as_secs();
        }
        let lost = u64::from(self.timed_out);
        let queue = [
            ("submitted_cmds", self.submitted),
            ("completed_cmds", self.submitted - lost),
            ("cmds_err", self.refused),
            ("no_completion_cmds", lost),
            ("keep_alive_rcvd", self.keep_alives),
        ];
        queue.into_iter().chain(ERROR_COUNTERS.map(|(name, _)| name).into_iter().zip(self.failures)).collect()
    }
}
