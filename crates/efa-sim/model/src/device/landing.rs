// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Moving a request's bytes, in an order as unkind as EFA's may be.
//!
//! EFA keeps only aligned blocks of 128 bytes in order, and only with `data_polling_128`. So the last
//! block lands first, then the first, then the rest from the end down. A short pause after each of the
//! first pieces lets a spinning reader see that. The pauses hold up every NIC, so they have an allowance.

use std::ops::Range;
use std::time::Duration;

use super::pass::{CHUNK, Pass};
use crate::memory::{MemoryError, Window};

const PAUSE: Duration = Duration::from_micros(30);

/// Where a request's bytes come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Inline(&'a [u8]),
    Buffers(&'a [Window]),
}

/// The way of one payload.
pub struct Transfer<'a> {
    pub source: Source<'a>,
    pub target: &'a [Window],
    /// How far into `target` the payload starts.
    pub skip: u32,
    pub length: u32,
}

/// Memory that the device could not reach.
pub struct Miss {
    pub error: MemoryError,
    pub in_target: bool,
    /// How far into the buffers of that side the failed access starts.
    pub offset: u64,
}

/// Calls `copy` for each piece of the range `start..start + length` of a list of windows.
fn for_pieces(
    windows: &[Window],
    (start, length): (u32, usize),
    in_target: bool,
    mut copy: impl FnMut(&Window, u64, Range<usize>) -> Result<(), MemoryError>,
) -> Result<(), Miss> {
    let (mut offset, mut done) = (u64::from(start), 0);
    for window in windows {
        let piece = window.length().saturating_sub(offset).min((length - done) as u64) as usize;
        if piece != 0 {
            let miss = |error| Miss { error, in_target, offset: u64::from(start) + done as u64 };
            copy(window, offset, done..done + piece).map_err(miss)?;
        }
        (offset, done) = (offset.saturating_sub(window.length()), done + piece);
    }
    Ok(())
}

impl Transfer<'_> {
    /// The part of `range` that shares the target's aligned block of `size` bytes with the payload's byte `at`.
    fn block(&self, at: u32, size: u32, range: &Range<u32>) -> Range<u32> {
        let mut offset = u64::from(self.skip + at);
        for window in self.target {
            if offset < window.length() {
                let before = window.offset_in_block(offset, size.into());
                let after = (u64::from(size) - before).min(window.length() - offset);
                let start = at.saturating_sub(before.min(offset) as u32);
                return start.max(range.start)..at.saturating_add(after as u32).min(range.end);
            }
            offset -= window.length();
        }
        range.clone()
    }
}

impl Pass<'_> {
    /// Even without the capability a cache line lands whole, as aws-ofi-nccl assumes of its control messages.
    fn block_size(&self) -> u32 {
        if self.config.profile.data_polling_128 { 128 } else { 64 }
    }

    fn may_pause(&self) -> bool {
        !self.config.reorder.is_zero() && self.engine.pauses.remains()
    }

    /// Whether a payload of this size would now land in pieces, wherever it went.
    pub(super) fn would_tear(&self, length: u64) -> bool {
        length > self.block_size().into() && self.may_pause()
    }

    /// Gives programs time to see what has landed so far, if the allowance has any left.
    fn pause(&self) {
        if self.may_pause() {
            self.engine.pauses.spend(|| std::thread::sleep(PAUSE));
        }
    }

    /// Moves the next part of `unmoved`, and takes it off. A message moves whole. Each byte is written once.
    pub(super) fn land(&mut self, transfer: &Transfer<'_>, unmoved: &mut Range<u32>) -> Result<(), Miss> {
        const MOST: u32 = CHUNK as u32;
        if self.config.reorder.is_zero() {
            return self.copy(transfer, unmoved.start..unmoved.end.min(unmoved.start.saturating_add(MOST)), unmoved);
        }
        let size = self.block_size();
        // The last `bytes` of `rest`, back to the start of a block.
        let last = |rest: &Range<u32>, bytes: u32| {
            let first = rest.end.saturating_sub(bytes.min(MOST - size)).max(rest.start);
            transfer.block(first, size, rest).start..rest.end
        };
        if *unmoved == (0..transfer.length) {
            for turn in 0..3 {
                let piece = match turn {
                    0 => last(unmoved, 1),
                    1 => transfer.block(0, size, unmoved),
                    _ => last(unmoved, (unmoved.len() as u32).div_ceil(2)),
                };
                if piece == *unmoved || !self.may_pause() {
                    break;
                }
                self.copy(transfer, piece, unmoved)?;
                self.pause();
            }
        }
        self.copy(transfer, last(unmoved, MOST), unmoved)
    }

    /// Copies a piece that lies at one end of `unmoved`.
    fn copy(&mut self, transfer: &Transfer<'_>, piece: Range<u32>, unmoved: &mut Range<u32>) -> Result<(), Miss> {
        let bytes = match transfer.source {
            Source::Inline(bytes) => &bytes[piece.start as usize..piece.end as usize],
            Source::Buffers(windows) => {
                let staging = self.engine.staging(piece.len());
                let read = |window: &Window, at, part| window.read(at, &mut staging[part]);
                for_pieces(windows, (piece.start, piece.len()), false, read)?;
                staging
            }
        };
        let write = |window: &Window, at, part| window.write(at, &bytes[part]);
        for_pieces(transfer.target, (transfer.skip + piece.start, piece.len()), true, write)?;
        *unmoved = if piece.start == unmoved.start { piece.end..unmoved.end } else { unmoved.start..piece.start };
        Ok(())
    }
}
