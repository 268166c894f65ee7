// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the device does with a front end's memory, which no program can see.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use efa_sim_model::admin::{CqShape, CreateCq, CreateQp, DoorbellSource, ModifyQp, QpState, Transport, WorkQueue};
use efa_sim_model::fabric::NicId;
use efa_sim_model::memory::{Memory, MemoryError, Window};
use efa_sim_model::profile::Profile;
use efa_sim_model::{Cluster, Config, Owner};

const OWNER: Owner = Owner { kind: "test", id: 0 };

/// A signalled send of no bytes, to QP 0 through AH 0.
const SEND: u32 = 0x1c80_0000;

/// Memory in which each WQE is `SEND`, and that counts the looks at its doorbell.
#[derive(Default)]
struct Quiet {
    doorbell: AtomicU32,
    looks: Cell<u128>,
}

impl Memory for Quiet {
    fn read(&self, _address: u64, bytes: &mut [u8]) -> Result<(), MemoryError> {
        bytes.fill(0);
        bytes[..4].copy_from_slice(&SEND.to_le_bytes());
        Ok(())
    }

    fn write(&self, _address: u64, _bytes: &[u8]) -> Result<(), MemoryError> {
        Ok(())
    }

    fn word(&self, _address: u64) -> Option<&AtomicU32> {
        self.looks.set(self.looks.get() + 1);
        Some(&self.doorbell)
    }
}

/// A cluster with this many idle QPs, and the memory of each one's send queue.
fn idle_qps(count: u32) -> (Cluster, Vec<Rc<Quiet>>) {
    let profile = Profile { max_qp: count, ..Profile::built_in("full").unwrap() };
    let mut cluster = Cluster::new(Config::new(profile, 1), None);
    let mut admin = cluster.admin(NicId(0));
    let window = |memory: &Rc<Quiet>, length| Window::new(Rc::clone(memory) as Rc<dyn Memory>, 0, length);
    let shape = CqShape { depth: 16, entry_size: 32, sub_cqs: 1, with_sgid: false, id64: false };
    let ring = window(&Rc::default(), shape.ring_bytes());
    let cq = admin.create_cq(CreateCq { owner: OWNER, shape, ring, doorbell: None, interrupts: false }).unwrap();
    let pd = admin.alloc_pd().unwrap();
    let memories: Vec<Rc<Quiet>> = (0..count).map(|_| Rc::default()).collect();
    for memory in &memories {
        let doorbell = DoorbellSource::Polled(window(memory, 4));
        let send = WorkQueue { cq, depth: 16, ring: window(memory, 16 * 64), doorbell };
        let receive = WorkQueue { cq, depth: 0, ring: window(memory, 0), doorbell: DoorbellSource::Delivered };
        let transport = Transport::Srd;
        let request = CreateQp { owner: OWNER, pd, transport, unsolicited_writes: false, id64: false, send, receive };
        admin.create_qp(request).unwrap();
    }
    (cluster, memories)
}

#[test]
fn with_few_queues_each_pass_looks_at_every_doorbell() {
    let (mut cluster, memories) = idle_qps(256);
    cluster.poll();
    assert!(memories.iter().all(|memory| memory.looks.get() == 1));
}

#[test]
fn with_many_queues_the_looks_follow_the_clock_and_not_the_passes() {
    let (mut cluster, memories) = idle_qps(4000);
    let start = Instant::now();
    // A turn is one look or two, so this ends after everybody's first.
    while memories[3999].looks.get() < 3 {
        cluster.poll();
    }
    // There is a turn every 10 µs.
    let allowed = start.elapsed().as_micros() / 5;
    let looks: u128 = memories.iter().map(|memory| memory.looks.get()).sum();
    assert!(looks <= allowed, "{looks} looks, where the time allows {allowed}");
    assert!(memories.iter().all(|memory| memory.looks.get() >= 1));
}

#[test]
fn qps_that_wait_for_a_receive_are_not_looked_at_in_every_pass() {
    let (mut cluster, memories) = idle_qps(1000);
    let (nic, ready) = (NicId(0), ModifyQp { state: Some(QpState::Rts), ..ModifyQp::default() });
    let gid = cluster.fabric().gid(nic);
    cluster.admin(nic).create_ah(0, gid).unwrap();
    let start = Instant::now();
    for (number, memory) in (0..).zip(&memories) {
        memory.doorbell.store(1, Relaxed);
        cluster.admin(nic).modify_qp(number, ready).unwrap();
        cluster.poll();
    }
    // Each has its own first looks, and there is a turn of two looks every 10 µs.
    let allowed = 4 * 1000 + start.elapsed().as_micros() / 5;
    let looks: u128 = memories.iter().map(|memory| memory.looks.get()).sum();
    assert!(looks <= allowed, "{looks} looks, where the time allows {allowed}");
    assert!(cluster.stats().qps.iter().all(|qp| qp.rnr_waits == 1));
}
