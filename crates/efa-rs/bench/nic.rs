// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The device's side of one endpoint.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{transmute, zeroed};

use efa_abi::efadv::{efadv_cq_attr, efadv_wq_attr};
use efa_abi::verbs::ibv_qp;
use efa_rs::{Endpoint, Way};

/// The length of each message that arrives.
pub const MESSAGE_BYTES: usize = 1024;
pub const IMMEDIATE: u32 = 0x0a0b_0c0d;

/// What a completion is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Send,
    Receive,
    Unsolicited,
}

pub struct Nic {
    pub send: efadv_wq_attr,
    pub receive: efadv_wq_attr,
    pub cq: efadv_cq_attr,
    qp: u16,
    /// How many sends and receives it has taken, and how many completions it has written.
    counts: [usize; 3],
}

impl Nic {
    pub fn new(endpoint: &Endpoint) -> Self {
        type QueryQp = unsafe extern "C" fn(*mut ibv_qp, *mut efadv_wq_attr, *mut efadv_wq_attr, u32) -> c_int;
        type QueryCq = unsafe extern "C" fn(*mut c_void, *mut efadv_cq_attr, u32) -> c_int;
        assert_eq!(endpoint.way(), Way::Direct);
        // SAFETY: the direct way shows that the provider has these functions. An `ibv_qp`'s fourth pointer is its CQ. The
        // rings are mapped, and `efa-sim` lets a program read and write them all.
        unsafe {
            let find = |name: &CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let (qp, mut this) = (endpoint.as_raw(), Self { qp: endpoint.address().qp, ..zeroed() });
            let query_qp = transmute::<*mut c_void, QueryQp>(find(c"efadv_query_qp_wqs"));
            let query_cq = transmute::<*mut c_void, QueryCq>(find(c"efadv_query_cq"));
            assert_eq!(query_qp(qp.cast(), &mut this.send, &mut this.receive, size_of::<efadv_wq_attr>() as u32), 0);
            assert_eq!(query_cq(*qp.cast::<*mut c_void>().add(3), &mut this.cq, size_of::<efadv_cq_attr>() as u32), 0);
            let doorbells = [this.send.doorbell, this.receive.doorbell].map(|doorbell| (doorbell.cast(), 4));
            for (start, length) in this.rings().into_iter().chain(doorbells) {
                let in_page = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
                assert_eq!(
                    libc::mprotect(start.sub(in_page).cast(), in_page + length, libc::PROT_READ | libc::PROT_WRITE),
                    0
                );
            }
            this
        }
    }

    /// The start and the length of the send ring, the receive ring and the CQ.
    pub fn rings(&self) -> [(*mut u8, usize); 3] {
        let Self { send, receive, cq, .. } = self;
        [
            (send.buffer, send.num_entries * send.entry_size),
            (receive.buffer, receive.num_entries * receive.entry_size),
            (cq.buffer, cq.num_entries * cq.entry_size),
        ]
        .map(|(start, length)| (start, length as usize))
    }

    /// Takes the next request, which a doorbell must have announced, and gives the 16-bit id at `offset` in it.
    fn take(queue: &efadv_wq_attr, taken: &mut usize, offset: usize) -> u64 {
        let place = *taken % queue.num_entries as usize * queue.entry_size as usize + offset;
        // SAFETY: `new` has made the doorbell and the ring readable, and the place is inside the ring.
        let (announced, id) =
            unsafe { (queue.doorbell.read_volatile(), queue.buffer.add(place).cast::<u16>().read_volatile()) };
        assert_ne!(announced as u16, *taken as u16, "no doorbell has announced the request");
        *taken += 1;
        id.into()
    }

    /// Writes a completion, and gives the byte that has its phase bit.
    pub fn complete(&mut self, traffic: Traffic) -> *mut u8 {
        let [sends, receives, written] = &mut self.counts;
        let (id, flags) = match traffic {
            Traffic::Send => (Self::take(&self.send, sends, 0), 0x02),
            Traffic::Receive => (Self::take(&self.receive, receives, 8), 0x04),
            Traffic::Unsolicited => (0, 0xac),
        };
        let (depth, length) =
            (self.cq.num_entries as usize, if traffic == Traffic::Send { 0 } else { MESSAGE_BYTES as u64 });
        let phase = u64::from(*written / depth % 2 == 0);
        let head = id | ((flags | phase) << 24) | (u64::from(self.qp) << 32) | (length << 48);
        let sender = if traffic == Traffic::Send { 0 } else { 0x0123_0045 | (u64::from(IMMEDIATE) << 32) };
        let entry = self.cq.buffer.wrapping_add(*written % depth * 32);
        *written += 1;
        // SAFETY: `new` has made the ring writable, and the entry is inside it.
        unsafe { entry.cast::<[u64; 4]>().write_volatile([head, sender, 0, 0]) };
        entry.wrapping_add(3)
    }
}
