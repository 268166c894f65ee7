// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The files and stacks that a process has mapped, from `/proc`.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io, str};

/// What `/proc` appends to the path of a file that has been removed.
pub const DELETED: &[u8] = b" (deleted)";

/// One mapping of a file.
#[derive(Debug, PartialEq)]
pub struct Mapping {
    pub start: u64,
    pub length: u64,
    /// As `/proc` shows them, such as `r--s`.
    pub permissions: String,
    pub path: PathBuf,
    /// Whether the file has been removed or replaced since it was mapped.
    pub deleted: bool,
}

/// Lists the mappings of the process whose folder in `/proc` is given.
pub fn read(process: &Path) -> io::Result<Vec<Mapping>> {
    Ok(fs::read(process.join("maps"))?.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// Lists the stacks: the main thread's, and each anonymous mapping that lies right above a small guard.
pub fn stacks(process: &Path) -> Vec<Range<u64>> {
    const LARGEST_GUARD: u64 = 64 << 10;
    let (mut stacks, mut guard_end) = (Vec::new(), None);
    for line in String::from_utf8_lossy(&fs::read(process.join("maps")).unwrap_or_default()).lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let Some(range) = fields.first().and_then(|text| range(text)) else { continue };
        match fields[1..] {
            ["---p", _, _, _] if range.end.saturating_sub(range.start) <= LARGEST_GUARD => guard_end = Some(range.end),
            ["rw-p", _, _, _] if guard_end == Some(range.start) => stacks.push(range),
            [_, _, _, _, "[stack]"] => stacks.insert(0, range),
            _ => {}
        }
    }
    stacks
}

fn range(text: &str) -> Option<Range<u64>> {
    let (start, end) = text.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

fn parse(line: &[u8]) -> Option<Mapping> {
    let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    let mut fields = str::from_utf8(fields).ok()?.split(' ');
    let Range { start, end } = range(fields.next()?)?;
    let former_path = path.strip_suffix(DELETED);
    Some(Mapping {
        start,
        length: end.checked_sub(start)?,
        permissions: fields.next()?.to_owned(),
        path: with_newlines(former_path.unwrap_or(path)),
        deleted: former_path.is_some(),
    })
}

/// The kernel writes a newline in a path as `\012`. It leaves a backslash alone, so a file of that very name wins.
fn with_newlines(written: &[u8]) -> PathBuf {
    let (mut path, mut rest) = (Vec::new(), written);
    while let Some(at) = rest.windows(4).position(|bytes| bytes == br"\012") {
        path.extend([&rest[..at], b"\n"].concat());
        rest = &rest[at + 4..];
    }
    let literal = Path::new(OsStr::from_bytes(written));
    if path.is_empty() || literal.exists() { literal.into() } else { OsStr::from_bytes(&[&path, rest].concat()).into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_hold_any_bytes() {
        let found = parse(b"7f00-8f00 r--s 00000000 08:01 42     /a b\\012/\xff.so (deleted)");
        let path = OsStr::from_bytes(b"/a b\n/\xff.so").into();
        let expected = Mapping { start: 0x7f00, length: 0x1000, permissions: "r--s".into(), path, deleted: true };
        assert_eq!(found, Some(expected));
        assert_eq!(parse(b"7f00-8f00 rw-p 00000000 00:00 0     [heap]"), None);
    }
}
