// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The records by which the provider describes its objects to `efa-doctor inspect`, which reads them from another
//! process.
//!
//! ```text
//! Root ── contexts ──> Context ── qps ───────> Qp ──> Qp ──> ...
//!                 └──> Context ── cqs ───────> Cq ──> Cq ──> ...    each with an array of SubCq
//!                      ...     ── counters ──> Counter ──> ...
//! ```
//!
//! A record holds facts that are fixed when its object is created, and the addresses of counts that the data path
//! keeps for its own use. So the data path does no work for a reader.
//!
//! The provider puts a record on its list once the object is complete, and takes it off before it frees anything that
//! the record points to. A reader takes no lock, so it must be ready for any bytes at all.
//!
//! Every address is a `u64` in the provider's process, and 0 means none. No record has padding, and any bytes are a
//! valid value of it.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU16, AtomicU64};

use static_assertions::const_assert_eq;

/// The first bytes of the [`Root`], by which a reader finds it in the library's writable data.
pub const MAGIC: [u8; 16] = *b"libefa-rs\0root\xef\xa0";

/// The version of these records. Appending a member to a record other than [`SubCq`] keeps it, as long as no reader
/// needs that member. Any other change raises it.
pub const VERSION: u32 = 2;

/// The name of the memfd in which `efa-rs` keeps a [`Root`] of its own, for the queues that it drives without the provider.
/// There, `unlisted` counts the endpoints that go through the verbs too.
pub const EFA_RS_FILE: &core::ffi::CStr = c"efa-rs records";

/// The provider's one static record. Its first three members are the same in every version.
#[repr(C)]
pub struct Root {
    /// [`MAGIC`].
    pub magic: [u8; 16],
    /// [`VERSION`].
    pub version: u32,
    /// The provider's release, such as `0.1.0`, padded with zeros.
    pub release: [u8; 28],
    /// How many open devices have found no place in `contexts`.
    pub unlisted: AtomicU64,
    /// Each is 0, or the address of an open device's [`Context`] record.
    pub contexts: [AtomicU64; 505],
}

impl Root {
    /// The root of a provider that has opened no device yet.
    pub const fn new(release: &str) -> Self {
        let mut padded = [0; 28];
        let mut index = 0;
        while index < release.len() && index < padded.len() {
            padded[index] = release.as_bytes()[index];
            index += 1;
        }
        let contexts = [const { AtomicU64::new(0) }; 505];
        Self { magic: MAGIC, version: VERSION, release: padded, unlisted: AtomicU64::new(0), contexts }
    }
}

/// A doubly linked list of records of one type, in any order.
#[repr(C)]
#[derive(Default)]
pub struct List {
    /// The address of the first record.
    pub first: AtomicU64,
    /// Goes up by one before each insertion or removal, and by one after it. A reader that sees the same even value
    /// before and after its walk has seen the list as it was.
    pub changes: AtomicU64,
}

/// The first member of each record that is on a [`List`].
#[repr(C)]
#[derive(Default)]
pub struct Link {
    /// The address of the next record.
    pub next: AtomicU64,
    /// For the provider's own use in removing the record. Readers ignore it.
    pub previous: AtomicU64,
}

/// An open device.
#[repr(C)]
#[derive(Default)]
pub struct Context {
    /// The address of the device's name: 64 bytes that end in zeros, as in `ibv_device`.
    pub device_name: u64,
    /// The [`Qp`] records.
    pub qps: List,
    /// The [`Cq`] records.
    pub cqs: List,
    /// The [`Counter`] records.
    pub counters: List,
}

/// A queue pair.
#[repr(C)]
#[derive(Default)]
pub struct Qp {
    pub link: Link,
    /// The QP number.
    pub number: u32,
    /// It tells this record from an earlier one at the same address. A reset gives the QP a new one.
    pub serial: u32,
    /// The address of `ibv_qp.state`, from which a reader can find the rest of the `ibv_qp`.
    pub state: u64,
    pub send: WorkQueue,
    pub receive: WorkQueue,
    /// The address of the receive ring. The send ring and the doorbells are device memory, and no record names them.
    pub receive_ring: u64,
    /// The address of two `u64`s that say where the drafts of the open `ibv_wr_*` session start and end, or 0 if the QP
    /// never has any.
    pub drafts: u64,
    /// The size of one draft.
    pub draft_bytes: u16,
    /// How many 16-byte descriptors the receive ring holds.
    pub receive_descriptors: u16,
    /// `IBV_QPT_UD`, or `IBV_QPT_DRIVER` for SRD.
    pub qp_type: u16,
    /// Becomes 1 when `efadv_query_qp_wqs` hands out the rings. The program may then post without the provider.
    pub handed_out: AtomicU16,
}

/// The send or receive side of a [`Qp`]. Both counts start again when the QP is reset.
#[repr(C)]
#[derive(Default)]
pub struct WorkQueue {
    /// The address of a `u64` that counts the requests posted through the verbs.
    pub posted: u64,
    /// The address of a `u64` that holds `depth` plus the number of requests whose completions have been polled.
    pub granted: u64,
    /// How many requests may be outstanding.
    pub depth: u32,
    /// The [`Cq::handle`] of the CQ that gets the completions.
    pub cq: u32,
}

/// A completion queue.
#[repr(C)]
#[derive(Default)]
pub struct Cq {
    pub link: Link,
    /// The kernel's handle, as in `ibv_cq`. No other CQ of the context has it.
    pub handle: u32,
    /// How many 32-byte entries each sub-CQ holds.
    pub depth: u32,
    /// The address of an array of `sub_cq_count` [`SubCq`] records, or 0 if the CPU cannot see the rings.
    pub sub_cqs: u64,
    pub sub_cq_count: u16,
    /// Becomes 1 when `efadv_query_cq` hands out the ring. The program may then poll without the provider.
    pub handed_out: AtomicU16,
    /// It tells this record from an earlier one at the same address.
    pub serial: u32,
}

/// One ring of a [`Cq`]. This is no copy, but the state that the data path keeps.
#[repr(C)]
#[derive(Default)]
pub struct SubCq {
    /// The address of the ring.
    pub ring: u64,
    _before: u64,
    /// Divided by 32, this counts the entries polled through the verbs.
    pub consumed: u64,
    _after: u64,
}

/// A completion counter.
#[repr(C)]
#[derive(Default)]
pub struct Counter {
    pub link: Link,
    /// The address of the `u64` in which the device counts completions, or 0 if the CPU cannot see it.
    pub completions: u64,
    /// The same for errors.
    pub errors: u64,
    /// The kernel's handle, as in `ibv_comp_cntr`.
    pub handle: u32,
    /// Always 0.
    pub reserved: u32,
}

// A reader of another build relies on these. Read the comment on `VERSION` before changing one.
const_assert_eq!(offset_of!(Root, version), 16);
const_assert_eq!(offset_of!(Root, release), 20);
const_assert_eq!(size_of::<Root>(), 4096);
const_assert_eq!(size_of::<Context>(), 56);
const_assert_eq!(size_of::<WorkQueue>(), 24);
const_assert_eq!(size_of::<Qp>(), 104);
const_assert_eq!(size_of::<Cq>(), 40);
const_assert_eq!(size_of::<SubCq>(), 32);
const_assert_eq!(size_of::<Counter>(), 40);
