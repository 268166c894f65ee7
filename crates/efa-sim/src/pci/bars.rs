// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The function's memory regions (BARs), and who has which part of them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use efa_sim_model::Doorbell;
use efa_sim_model::admin::Refusal;
use efa_sim_model::memory::{Memory, Window};
use efa_sim_model::profile::Profile;
use rustix::fs::{MemfdFlags, SealFlags};

use super::mapping::Mapping;

/// The driver expects the registers and the send rings in these two, and is told of the others.
pub const REGISTER_BAR: u32 = 0;
pub const SEND_RING_BAR: u32 = 2;
pub const MSIX_BAR: u32 = 1;
pub const DOORBELL_BAR: u32 = 4;

/// The device's page size, in which the BARs are laid out.
pub const PAGE: u64 = 4096;
/// A guest must find room for a BAR among its addresses. Creation fails once a BAR is full.
const LARGEST_BAR: u64 = 1 << 28;

/// The size of each of the six BARs, or 0 for one that is absent.
pub fn sizes(profile: &Profile) -> [u64; 6] {
    let (qps, cqs) = (u64::from(profile.max_qp), u64::from(profile.max_cq));
    let largest_ring = u64::from(profile.max_llq_size + profile.llq_offset).next_multiple_of(PAGE);
    let mut sizes = [0; 6];
    for (bar, needed) in [
        (REGISTER_BAR, PAGE),
        (MSIX_BAR, 2 * PAGE),
        (SEND_RING_BAR, qps * largest_ring),
        (DOORBELL_BAR, (2 * qps + cqs) * PAGE),
    ] {
        sizes[bar as usize] = needed.next_power_of_two().min(LARGEST_BAR);
    }
    sizes
}

/// The doorbells. Each has a page to itself, because the profile chooses its place in the page.
pub struct Doorbells {
    pages: Vec<Option<(u32, Doorbell)>>,
}

impl Doorbells {
    /// A BAR of this size, with no doorbells in it.
    pub fn new(bar_size: u64) -> Self {
        Self { pages: vec![None; (bar_size / PAGE) as usize] }
    }

    /// Places a doorbell, and returns its offset in the BAR.
    pub fn add(&mut self, doorbell: Doorbell, offset_in_page: u32) -> Result<u32, Refusal> {
        let page = self.pages.iter().position(Option::is_none).ok_or(Refusal::OutOfResources)?;
        let offset = page as u32 * PAGE as u32 + offset_in_page;
        self.pages[page] = Some((offset, doorbell));
        Ok(offset)
    }

    /// Frees a doorbell's page.
    pub fn remove(&mut self, doorbell: Doorbell) {
        if let Some(page) = self.pages.iter_mut().find(|page| page.is_some_and(|(_, placed)| placed == doorbell)) {
            *page = None;
        }
    }

    /// Frees every page, as a reset does.
    pub fn clear(&mut self) {
        self.pages.fill(None);
    }

    /// The doorbell at exactly this offset.
    pub fn at(&self, offset: u64) -> Option<Doorbell> {
        let (placed, doorbell) = (*self.pages.get((offset / PAGE) as usize)?)?;
        (u64::from(placed) == offset).then_some(doorbell)
    }
}

/// One QP's send ring, and how far the guest has written it.
#[derive(Clone, Copy)]
pub struct SendRing {
    /// Its offset in the BAR.
    pub start: u64,
    length: u64,
    depth: u32,
    /// Bytes stored since the QP's last reset. They are counted only when stores are trapped.
    stored: u64,
}

impl SendRing {
    /// The end of its last page. An empty ring has a page too.
    fn end_of_pages(&self) -> u64 {
        (self.start + self.length.max(1)).next_multiple_of(PAGE)
    }
}

/// The device's own memory, in which the send rings lie.
pub struct SendRings {
    file: OwnedFd,
    memory: Rc<Mapping>,
    size: u64,
    /// Whether the guest's stores come as messages, to be checked, and not straight to memory.
    trapped: bool,
    by_qp: BTreeMap<u16, SendRing>,
}

impl SendRings {
    /// Makes the memory of a BAR of this size, with no rings in it.
    pub fn new(bar_size: u64, trapped: bool) -> rustix::io::Result<Self> {
        let file = rustix::fs::memfd_create("efa-send-rings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, bar_size)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let memory = Rc::new(Mapping::new(&file, 0, bar_size, true)?);
        Ok(Self { file, memory, size: bar_size, trapped, by_qp: BTreeMap::new() })
    }

    /// The file that the hypervisor may map into the guest, unless stores are trapped.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        (!self.trapped).then(|| self.file.as_fd())
    }

    /// The whole BAR, as the device sees it.
    pub fn memory(&self) -> &Mapping {
        &self.memory
    }

    /// Finds room for a ring. The room is not taken until [`add`](Self::add).
    pub fn find_room(&self, offset_in_page: u32, length: u32, depth: u32) -> Result<(SendRing, Window), Refusal> {
        let mut ring = SendRing { start: offset_in_page.into(), length: length.into(), depth, stored: 0 };
        let mut taken: Vec<_> = self.by_qp.values().collect();
        taken.sort_by_key(|other| other.start);
        for other in taken {
            if ring.end_of_pages() <= other.start {
                break;
            }
            ring.start = other.end_of_pages() + u64::from(offset_in_page);
        }
        if ring.end_of_pages() > self.size {
            return Err(Refusal::OutOfResources);
        }
        Ok((ring, Window::new(self.memory.clone(), ring.start, ring.length)))
    }

    /// Gives a QP the room that was found for its ring, zeroed.
    pub fn add(&mut self, qp: u16, ring: SendRing) {
        // An earlier QP's requests must not pass for this one's.
        let _ = self.memory.write(ring.start, &vec![0; ring.length as usize]);
        self.by_qp.insert(qp, ring);
    }

    /// Frees the room of a QP's ring.
    pub fn remove(&mut self, qp: u16) {
        self.by_qp.remove(&qp);
    }

    /// Frees the room of every ring, as a reset does.
    pub fn clear(&mut self) {
        self.by_qp.clear();
    }

    /// Notes that a QP has been reset, so that its next request is the ring's first.
    pub fn rewind(&mut self, qp: u16) {
        self.by_qp.entry(qp).and_modify(|ring| ring.stored = 0);
    }

    /// Makes a store that came as a message. An error is the rule that it broke.
    ///
    /// Write combining can be relied on to send whole lines only if they are filled in order, in
    /// aligned words of 8 bytes or more.
    pub fn store(&mut self, offset: u64, bytes: &[u8]) -> Result<(), String> {
        let _ = self.memory.write(offset, bytes);
        if !self.trapped {
            return Ok(());
        }
        let found = self.by_qp.iter_mut().find(|(_, ring)| (ring.start..ring.start + ring.length).contains(&offset));
        let (qp, ring) = found.ok_or_else(|| format!("a store at {offset:#x} of the send rings' BAR is in no ring"))?;
        let (at, due, width) = (offset - ring.start, ring.stored % ring.length, bytes.len() as u64);
        ring.stored += width;
        if width % 8 != 0 || at % 8 != 0 {
            return Err(format!(
                "QP {qp}: a store of {width} bytes at {at:#x} of the send ring is not of 8-byte words"
            ));
        }
        if at != due {
            return Err(format!("QP {qp}: a store at {at:#x} of the send ring is out of order: {due:#x} is next"));
        }
        Ok(())
    }

    /// Checks that the WQEs that a doorbell announces have been stored, if stores are trapped.
    pub fn check_doorbell(&self, qp: u16, announced: u16) -> Result<(), String> {
        let Some(ring) = self.by_qp.get(&qp).filter(|ring| self.trapped && ring.length != 0) else { return Ok(()) };
        let whole = (ring.stored * u64::from(ring.depth) / ring.length) as u16;
        if u32::from(whole.wrapping_sub(announced)) > ring.depth {
            return Err(format!("QP {qp}: the doorbell announces {announced} WQEs when {whole} have been stored"));
        }
        Ok(())
    }
}
