// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The local buffers of a request, which belong to the device from the post until the completion is polled.

use fastrand::Rng;

use super::wire::{Buffer, Wqe};
use crate::hazard::Subject;
use crate::memory::Window;

/// A buffer up to `PIECES * PIECE` bytes long is sampled whole. Of a longer one, this many pieces
/// are: its two ends, and others at even gaps from a random start, so that no byte is always left out.
const PIECES: u64 = 16;
const PIECE: u64 = 1024;

struct Piece {
    address: u64,
    window: Window,
    bytes: Vec<u8>,
}

/// A copy of what a request's source held soon after the post.
#[derive(Default)]
pub struct Sample(Vec<Piece>);

impl Sample {
    /// Adds a buffer, which the program knows by `address`. What cannot be read is left out.
    pub fn add(&mut self, address: u64, buffer: &Window, rng: &mut Rng) {
        let length = buffer.length();
        let (count, size) = if length <= PIECES * PIECE { (1, length) } else { (PIECES, PIECE) };
        let gap = (length - size) / (PIECES - 2);
        let shift = rng.u64(..=gap);
        self.0.extend((0..count).filter_map(|index| {
            let offset = (index * gap + shift).saturating_sub(gap);
            let offset = if index == PIECES - 1 { length - size } else { offset };
            let (window, mut bytes) = (buffer.part(offset, size)?, vec![0; size as usize]);
            window.read(0, &mut bytes).ok()?;
            Some(Piece { address: address + offset, window, bytes })
        }));
    }

    /// The address of a byte that is no longer what it was.
    pub fn first_change(&self) -> Option<u64> {
        self.0.iter().find_map(|Piece { address, window, bytes }| {
            let mut now = vec![0; bytes.len()];
            window.read(0, &mut now).ok().filter(|()| now != *bytes)?;
            Some(address + now.iter().zip(bytes).position(|(now, then)| now != then)? as u64)
        })
    }
}

/// What the device remembers of a request's buffers.
pub struct Loan {
    pub subject: Subject,
    buffers: [Option<Buffer>; 2],
    pub sample: Option<Sample>,
}

impl Loan {
    /// The loan of a WQE's buffers, if it has any bytes in them.
    pub fn of(subject: Subject, wqe: &Wqe, sample: Option<Sample>) -> Option<Self> {
        let mut buffers = wqe.buffers().filter(|buffer| buffer.length != 0);
        Some(Self { subject, buffers: [Some(buffers.next()?), buffers.next()], sample })
    }

    /// The address of its first buffer in the region with this key.
    pub fn address_in(&self, key: u32) -> Option<u64> {
        self.buffers.iter().flatten().find(|buffer| buffer.key == key).map(|buffer| buffer.address)
    }
}
