// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a process has mapped.

use std::ffi::OsString;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};

use crate::pins::Backing;
use crate::{Errno, Result};

/// Reads a file without libc, whose functions the program around us may have replaced.
pub fn read_file(path: impl rustix::path::Arg) -> Result<Vec<u8>> {
    read_all(&open(path, OFlags::RDONLY)?)
}

/// Opens an existing file, to be closed on `exec`.
pub(crate) fn open(path: impl rustix::path::Arg, access: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty())
}

/// Reads an open file from its start.
pub fn read_all(file: &OwnedFd) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(4096);
        let offset = bytes.len() as u64;
        if rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), offset)? == 0 {
            return Ok(bytes);
        }
    }
}

#[derive(Clone)]
struct Area {
    addresses: Range<u64>,
    readable: bool,
    writable: bool,
    shared: bool,
    /// Which file is mapped, and from where in it.
    inode: u64,
    offset: u64,
}

impl Area {
    fn backing(&self) -> Option<Backing> {
        self.shared.then_some((self.inode, self.offset.wrapping_sub(self.addresses.start)))
    }
}

/// One line of `/proc/PID/maps`.
struct Line<'a> {
    area: Area,
    path: &'a [u8],
}

fn parse(line: &[u8]) -> Option<Line<'_>> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || std::str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    let rights = text()?;
    let [readable, writable, shared] = ['r', 'w', 's'].map(|right| rights.contains(right));
    let (offset, _device, inode) = (hex(text()?)?, text()?, text()?.parse().ok()?);
    let area = Area { addresses: hex(start)?..hex(end)?, readable, writable, shared, inode, offset };
    Some(Line { area, path: fields.next().unwrap_or_default().trim_ascii() })
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}

/// A part of a file that a process has mapped.
#[derive(Clone, Debug)]
pub struct Mapping {
    /// Where it is mapped.
    pub addresses: Range<u64>,
    /// The file's inode number.
    pub inode: u64,
    /// The file's real path.
    pub path: PathBuf,
}

/// The files in a process's list of mappings.
pub fn files(maps: &OwnedFd) -> Result<Vec<Mapping>> {
    let text = read_all(maps)?;
    let files = lines(&text).filter_map(parse).filter(|line| line.path.starts_with(b"/"));
    let files = files.filter(|line| !line.path.starts_with(b"/memfd:efa-sim-"));
    Ok(files
        .map(|line| Mapping { addresses: line.area.addresses, inode: line.area.inode, path: path(line.path) })
        .collect())
}

/// The path that the list shows like this. It marks a file that is gone, and escapes only newlines.
fn path(shown: &[u8]) -> PathBuf {
    let (mut rest, mut path) = (shown.strip_suffix(b" (deleted)").unwrap_or(shown), Vec::new());
    while let [first, tail @ ..] = rest {
        let (byte, tail) = rest.strip_prefix(b"\\012").map_or((*first, tail), |tail| (b'\n', tail));
        path.push(byte);
        rest = tail;
    }
    OsString::from_vec(path).into()
}

/// Whether a process's `smaps` show that it maps this part of a file and has never touched it.
pub(crate) fn never_touched(smaps: &[u8], inode: u64, offset: u64) -> bool {
    let (mut inside, mut found) = (false, false);
    for line in lines(smaps) {
        if let Some(header) = parse(line) {
            inside = (header.area.inode, header.area.offset) == (inode, offset);
            found |= inside;
        } else if inside && (line.starts_with(b"Rss:") || line.starts_with(b"Swap:")) && !line.ends_with(b" 0 kB") {
            return false;
        }
    }
    found
}

/// The size of the pages that a process's `smaps` show for all of `addresses`, if those are huge ones.
///
/// Pinning would fault them in, so a range that has asked for transparent huge pages counts as having them.
pub(crate) fn huge_page_size(smaps: &[u8], addresses: &Range<u64>) -> Option<u64> {
    const TRANSPARENT: u64 = 2 << 20;
    // For each area in the range: the size of its pages, how much of it is in the range, and whether it is eligible.
    let (mut areas, mut inside) = (Vec::new(), false);
    for line in lines(smaps) {
        if let Some(Line { area, .. }) = parse(line) {
            let length =
                area.addresses.end.min(addresses.end).saturating_sub(area.addresses.start.max(addresses.start));
            inside = length != 0;
            areas.extend(inside.then_some((None, length, false)));
        } else if let (Some((size, length, eligible)), Ok(text)) =
            (areas.last_mut().filter(|_| inside), std::str::from_utf8(line))
        {
            let mut words = text.split_whitespace();
            let (label, number) = (words.next(), words.clone().next().and_then(|word| word.parse::<u64>().ok()));
            match (label, number) {
                (Some("KernelPageSize:"), Some(kib)) if kib > 64 => *size = Some(kib << 10),
                (Some("AnonHugePages:"), Some(kib)) if kib << 10 >= *length => *size = Some(TRANSPARENT),
                (Some("THPeligible:"), Some(1)) => *eligible = true,
                (Some("VmFlags:"), _) if *eligible && words.any(|flag| flag == "hg") => *size = Some(TRANSPARENT),
                _ => {}
            }
        }
    }
    areas.into_iter().map(|(size, ..)| size).min()?
}

/// Finds a process's mappings by address.
struct Finder<'a> {
    maps: &'a OwnedFd,
    /// The whole list, once it has had to be read.
    listed: Option<Vec<Area>>,
}

impl Finder<'_> {
    fn area_at(&mut self, address: u64) -> Result<Area> {
        if let Some(area) = query(self.maps, address) {
            return Ok(area);
        }
        if self.listed.is_none() {
            self.listed = Some(lines(&read_all(self.maps)?).filter_map(parse).map(|line| line.area).collect());
        }
        self.listed.iter().flatten().find(|area| area.addresses.contains(&address)).cloned().ok_or(Errno::FAULT)
    }
}

/// The shared file that is mapped at an address, if any.
pub(crate) fn backing_at(maps: &OwnedFd, address: u64) -> Option<Backing> {
    Finder { maps, listed: None }.area_at(address).ok()?.backing()
}

/// Fails as pinning would, unless all of `addresses` is mapped with the rights needed. Returns the
/// shared file that is mapped there, if any.
///
/// `has_no_pages` says whether part of a file, given by its inode and offsets, stands for a device's own memory.
pub(crate) fn check_pinnable(
    maps: &OwnedFd,
    addresses: Range<u64>,
    write: bool,
    has_no_pages: impl Fn(u64, Range<u64>) -> bool,
) -> Result<Option<Backing>> {
    let (mut finder, mut next, mut backing) = (Finder { maps, listed: None }, addresses.start, None);
    while next < addresses.end {
        let area = finder.area_at(next)?;
        backing = backing.or(area.backing());
        let [first, end] =
            [next, addresses.end.min(area.addresses.end)].map(|at| at - area.addresses.start + area.offset);
        if !(area.writable || (area.readable && !write)) || has_no_pages(area.inode, first..end) {
            return Err(Errno::FAULT);
        }
        next = area.addresses.end;
    }
    Ok(backing)
}

/// Finds the mapping at an address with `PROCMAP_QUERY` (Linux 6.11), which is far quicker than reading the whole list.
#[allow(unsafe_code)]
fn query(maps: &OwnedFd, address: u64) -> Option<Area> {
    const PROCMAP_QUERY: libc::c_ulong = 0xc068_6611;
    let mut words = [0_u64; 13];
    (words[0], words[2]) = (size_of_val(&words) as u64, address);
    // SAFETY: `words` has the size of `struct procmap_query`, and names no further buffer.
    let result = unsafe { libc::syscall(libc::SYS_ioctl, maps.as_raw_fd(), PROCMAP_QUERY, words.as_mut_ptr()) };
    let [_, _, _, start, end, rights, _page_size, offset, inode, ..] = words;
    (result == 0).then_some(Area {
        addresses: start..end,
        readable: rights & 1 != 0,
        writable: rights & 2 != 0,
        shared: rights & 8 != 0,
        inode,
        offset,
    })
}
