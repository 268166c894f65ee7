//! What a process has mapped.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};

use crate::{Errno, Result};

/// Reads a file without libc, whose functions the program around us may have replaced.
pub fn read_file(path: impl rustix::path::Arg) -> Result<Vec<u8>> {
    read_to_end(&open(path)?)
}

fn open(path: impl rustix::path::Arg) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

fn read_to_end(file: &OwnedFd) -> Result<Vec<u8>> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
    loop {
        match rustix::io::read(file, &mut chunk)? {
            0 => return Ok(bytes),
            length => bytes.extend_from_slice(&chunk[..length]),
        }
    }
}

#[derive(Clone)]
struct Area {
    addresses: Range<u64>,
    readable: bool,
    writable: bool,
}

/// One line of `/proc/PID/maps`.
struct Line<'a> {
    area: Area,
    offset: u64,
    inode: u64,
    path: &'a [u8],
}

fn parse(line: &[u8]) -> Option<Line<'_>> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || std::str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    let rights = text()?;
    let area =
        Area { addresses: hex(start)?..hex(end)?, readable: rights.contains('r'), writable: rights.contains('w') };
    let (offset, _device, inode) = (hex(text()?)?, text()?, text()?.parse().ok()?);
    Some(Line { area, offset, inode, path: fields.next().unwrap_or_default().trim_ascii() })
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}

/// The files that a process has mapped.
pub fn files(pid: i32) -> Result<Vec<PathBuf>> {
    let text = read_file(format!("/proc/{pid}/maps"))?;
    let paths = lines(&text).filter_map(parse).map(|line| line.path).filter(|path| path.starts_with(b"/"));
    let mut files: Vec<PathBuf> =
        paths.map(|path| OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()).collect();
    files.sort();
    files.dedup();
    Ok(files)
}

/// Whether the process maps this part of a file and has never touched it.
pub(crate) fn never_touched(pid: i32, inode: u64, offset: u64) -> bool {
    let Ok(text) = read_file(format!("/proc/{pid}/smaps")) else {
        return false;
    };
    let (mut inside, mut found) = (false, false);
    for line in lines(&text) {
        if let Some(header) = parse(line) {
            inside = (header.inode, header.offset) == (inode, offset);
            found |= inside;
        } else if inside && (line.starts_with(b"Rss:") || line.starts_with(b"Swap:")) && !line.ends_with(b" 0 kB") {
            return false;
        }
    }
    found
}

/// Fails as pinning would, unless all of `addresses` is mapped with the rights needed.
pub(crate) fn check_pinnable(pid: i32, addresses: Range<u64>, write: bool) -> Result<()> {
    let maps = open(format!("/proc/{pid}/maps"))?;
    let mut listed: Option<Vec<Area>> = None;
    let mut next = addresses.start;
    while next < addresses.end {
        let area = match query(&maps, next) {
            Some(area) => area,
            None => {
                if listed.is_none() {
                    listed = Some(lines(&read_to_end(&maps)?).filter_map(parse).map(|line| line.area).collect());
                }
                listed.iter().flatten().find(|area| area.addresses.contains(&next)).ok_or(Errno::FAULT)?.clone()
            }
        };
        if !(area.writable || (area.readable && !write)) {
            return Err(Errno::FAULT);
        }
        next = area.addresses.end;
    }
    Ok(())
}

/// `PROCMAP_QUERY` (Linux 6.11), which is far quicker than reading the whole list.
#[allow(unsafe_code)]
fn query(maps: &OwnedFd, address: u64) -> Option<Area> {
    const PROCMAP_QUERY: libc::c_ulong = 0xc068_6611;
    let mut words = [0_u64; 13];
    (words[0], words[2]) = (size_of_val(&words) as u64, address);
    // SAFETY: `words` has the size of `struct procmap_query`, and names no further buffer.
    let result = unsafe { libc::syscall(libc::SYS_ioctl, maps.as_raw_fd(), PROCMAP_QUERY, words.as_mut_ptr()) };
    let [_, _, _, start, end, rights, ..] = words;
    (result == 0).then_some(Area { addresses: start..end, readable: rights & 1 != 0, writable: rights & 2 != 0 })
}
