// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The three ways in which a registration lists its pages: in the command, in one buffer, or in a
//! scattered buffer whose own pages are listed in a chain of chunks.

use efa_sim_model::memory::Memory;
use zerocopy::{FromBytes, IntoBytes};

use super::bars::PAGE;
use super::commands::{BUFFER_IS_INDIRECT, Buffer, HAS_BUFFER};

const ADDRESS: usize = size_of::<u64>();

/// Returns the addresses of `count` pages, given a command's flags and its `pages` field, or `None`
/// if the list is too short or not in the guest's memory.
pub fn read(memory: &impl Memory, flags: u8, field: &[u8], count: usize) -> Option<Vec<u64>> {
    let mut pages = vec![0_u64; count];
    let list = pages.as_mut_bytes();
    let (buffer, _) = Buffer::read_from_prefix(field).ok()?;
    match flags & (HAS_BUFFER | BUFFER_IS_INDIRECT) {
        0 => list.copy_from_slice(field.get(..list.len())?),
        HAS_BUFFER if buffer.length as usize >= list.len() => memory.read(buffer.address, list).ok()?,
        HAS_BUFFER | BUFFER_IS_INDIRECT => return None,
        _ => read_scattered(memory, buffer, list)?,
    }
    Some(pages)
}

/// A chunk holds addresses of the list's pages, and then a [`Buffer`] for the next chunk.
fn read_scattered(memory: &impl Memory, mut chunk: Buffer, list: &mut [u8]) -> Option<()> {
    let mut parts = list.chunks_mut(PAGE as usize).peekable();
    // Every chunk must give at least one page, so even a chain that loops comes to an end.
    while parts.peek().is_some() {
        let mut bytes = [0; PAGE as usize];
        let bytes = bytes.get_mut(..chunk.length as usize)?;
        memory.read(chunk.address, bytes).ok()?;
        let (addresses, next) = Buffer::read_from_suffix(bytes).ok()?;
        if addresses.is_empty() || addresses.len() % ADDRESS != 0 {
            return None;
        }
        for (address, part) in addresses.chunks_exact(ADDRESS).zip(&mut parts) {
            memory.read(u64::read_from_bytes(address).ok()?, part).ok()?;
        }
        chunk = next;
    }
    Some(())
}
