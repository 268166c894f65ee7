// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Telling the user when a call fails that would have worked on a real device.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use efa_sim_kernel::Errno;

/// A limit of `efa-sim` that the program has run into.
#[derive(Clone, Copy)]
pub enum Obstacle {
    NoDescriptor,
    OtherUser,
    MemoryOutOfReach,
    ServerFull,
    CountersUnwritten,
}

const MESSAGES: [&str; 5] = [
    "efa-sim: each call on a device needs up to two free descriptors, and this process has too few\n",
    "efa-sim: the devices are private to the user who started efa-sim, and this process is now another user\n",
    "efa-sim: cannot reach the memory of this process: process_vm_readv is forbidden here, \
     or the program is not dumpable or is emulated\n",
    "efa-sim: the efa-sim that serves these devices has run out of descriptors: raise its `ulimit -Hn`\n",
    "efa-sim: cannot write hw_counters in the cluster's folder, whose file system may be full\n",
];

/// Describes the obstacle on standard error, the first time that it is met. Returns `errno`.
pub fn once(obstacle: Obstacle, errno: Errno) -> Errno {
    static SAID: [AtomicBool; MESSAGES.len()] = [const { AtomicBool::new(false) }; MESSAGES.len()];
    if !SAID[obstacle as usize].swap(true, Relaxed) {
        let _ = rustix::io::write(rustix::stdio::stderr(), MESSAGES[obstacle as usize].as_bytes());
    }
    errno
}
