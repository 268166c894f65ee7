// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How the device reaches memory: rings, doorbells, counters and registered regions alike.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;

/// Why an access failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryError {
    /// The pages that the device was given are no longer at the address. The request fails.
    Unmapped,
    /// The whole address space has ended. The request meets silence.
    Gone,
    /// The front end has lost its permission to reach the memory. The run fails.
    Denied,
}

type Result<T = ()> = std::result::Result<T, MemoryError>;

/// An address space that a front end lends to the device. No address or length may crash it.
pub trait Memory {
    /// Fills `bytes` from `address`.
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result;

    /// Stores `bytes` at `address`.
    fn write(&self, address: u64, bytes: &[u8]) -> Result;

    /// Fills `bytes` from one range after another. The ranges add up to the length of `bytes`.
    fn read_ranges(&self, ranges: &[Range<u64>], bytes: &mut [u8]) -> Result {
        pieces(ranges).try_for_each(|(address, piece)| self.read(address, &mut bytes[piece]))
    }

    /// Spreads `bytes` over one range after another. The ranges add up to the length of `bytes`.
    fn write_ranges(&self, ranges: &[Range<u64>], bytes: &[u8]) -> Result {
        pieces(ranges).try_for_each(|(address, piece)| self.write(address, &bytes[piece]))
    }

    /// The aligned word at `address`, if the front end has it mapped. A polled doorbell must be.
    fn word(&self, _address: u64) -> Option<&AtomicU32> {
        None
    }

    /// Whether it is certain that software has never looked at the ring that starts at `address`.
    fn never_read(&self, _address: u64) -> bool {
        false
    }
}

/// Each range's address, and its place in a buffer that holds all the ranges end to end.
pub fn pieces(ranges: &[Range<u64>]) -> impl Iterator<Item = (u64, Range<usize>)> {
    ranges.iter().scan(0, |done, range| {
        let start = std::mem::replace(done, *done + (range.end - range.start) as usize);
        Some((range.start, start..*done))
    })
}

/// A range of a [`Memory`]. No access through it leaves the range.
#[derive(Clone)]
pub struct Window {
    memory: Rc<dyn Memory>,
    start: u64,
    length: u64,
}

impl Window {
    /// The `length` bytes at `start`, cut short if they would pass the end of the address space.
    pub fn new(memory: Rc<dyn Memory>, start: u64, length: u64) -> Self {
        Self { memory, start, length: length.min(u64::MAX - start) }
    }

    /// The `length` bytes that start `offset` bytes into a list of pages, if the list holds them.
    pub fn paged(memory: Rc<dyn Memory>, page_size: u64, pages: Vec<u64>, offset: u64, length: u64) -> Option<Self> {
        let valid = page_size != 0 && pages.iter().all(|page| page.checked_add(page_size).is_some());
        let size = page_size.checked_mul(pages.len() as u64).filter(|_| valid)?;
        Self::new(Rc::new(PageList { memory, page_size, pages }), 0, size).part(offset, length)
    }

    /// The size in bytes.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// A window on part of this one, if it fits.
    pub fn part(&self, offset: u64, length: u64) -> Option<Self> {
        let start = self.locate(offset, length).ok()?;
        Some(Self { memory: Rc::clone(&self.memory), start, length })
    }

    fn locate(&self, offset: u64, length: u64) -> Result<u64> {
        match offset.checked_add(length) {
            Some(end) if end <= self.length => Ok(self.start + offset),
            _ => Err(MemoryError::Unmapped),
        }
    }

    /// Fills `bytes` from `offset` bytes into the window.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result {
        self.memory.read(self.locate(offset, bytes.len() as u64)?, bytes)
    }

    /// Stores `bytes` at `offset` bytes into the window.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result {
        self.memory.write(self.locate(offset, bytes.len() as u64)?, bytes)
    }

    /// How far into an aligned block of `size` bytes the byte at `offset` lies.
    pub(crate) fn offset_in_block(&self, offset: u64, size: u64) -> u64 {
        (self.start + offset) % size
    }

    pub(crate) fn word(&self, offset: u64) -> Option<&AtomicU32> {
        self.memory.word(self.locate(offset, 4).ok()?)
    }

    pub(crate) fn never_read(&self) -> bool {
        self.memory.never_read(self.start)
    }

    /// Reads several windows in one call. Fails unless they are all on the same memory.
    pub(crate) fn read_all(windows: &[Self], bytes: &mut [u8]) -> Result {
        let (memory, ranges) = Self::ranges(windows).ok_or(MemoryError::Unmapped)?;
        memory.read_ranges(&ranges, bytes)
    }

    /// Writes several windows in one call. Fails unless they are all on the same memory.
    pub(crate) fn write_all(windows: &[Self], bytes: &[u8]) -> Result {
        let (memory, ranges) = Self::ranges(windows).ok_or(MemoryError::Unmapped)?;
        memory.write_ranges(&ranges, bytes)
    }

    fn ranges(windows: &[Self]) -> Option<(&dyn Memory, Vec<Range<u64>>)> {
        let memory = &windows.first()?.memory;
        let range =
            |window: &Self| Rc::ptr_eq(&window.memory, memory).then(|| window.start..window.start + window.length);
        Some((&**memory, windows.iter().map(range).collect::<Option<_>>()?))
    }
}

/// Scattered pages of another memory, seen end to end. Only a window on all of it, or less, reaches it.
struct PageList {
    memory: Rc<dyn Memory>,
    page_size: u64,
    pages: Vec<u64>,
}

impl PageList {
    /// Where the bytes of an access really are. Pages that follow each other share a range.
    fn translate(&self, mut address: u64, length: usize) -> Vec<Range<u64>> {
        let (end, mut ranges) = (address + length as u64, Vec::<Range<u64>>::new());
        while address < end {
            let inside = address % self.page_size;
            let start = self.pages[(address / self.page_size) as usize] + inside;
            let length = (self.page_size - inside).min(end - address);
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end += length,
                _ => ranges.push(start..start + length),
            }
            address += length;
        }
        ranges
    }
}

impl Memory for PageList {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result {
        self.memory.read_ranges(&self.translate(address, bytes.len()), bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result {
        self.memory.write_ranges(&self.translate(address, bytes.len()), bytes)
    }

    fn word(&self, address: u64) -> Option<&AtomicU32> {
        match &self.translate(address, 4)[..] {
            [only] => self.memory.word(only.start),
            _ => None,
        }
    }
}
