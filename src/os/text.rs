// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! C strings that are built on the stack.

use core::ffi::CStr;
use core::fmt::{self, Write};

/// A C string of fewer than `N` bytes. What does not fit is left out.
pub struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

/// Room for one line of a message.
pub type Line = Text<768>;

/// Room for any path that the system accepts.
pub type Path = Text<{ libc::PATH_MAX as usize }>;

impl<const N: usize> Text<N> {
    /// The formatted text.
    #[inline(never)]
    pub fn of(text: fmt::Arguments) -> Self {
        let mut this = Self { bytes: [0; N], len: 0 };
        let _never_fails = this.write_fmt(text);
        this
    }

    /// The parts, one after another. They need not be UTF-8.
    #[inline(never)]
    pub fn joined(parts: &[&[u8]]) -> Self {
        let mut this = Self { bytes: [0; N], len: 0 };
        parts.iter().for_each(|part| this.push(part));
        this
    }

    /// The text, as far as its first NUL.
    #[inline(never)]
    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    /// The text and a newline, which takes the place of the NUL so that it always fits.
    pub fn end_line(&mut self) -> &[u8] {
        let line = self.bytes.get_mut(..=self.len).unwrap_or_default();
        line.last_mut().into_iter().for_each(|end| *end = b'\n');
        line
    }

    #[inline(never)]
    fn push(&mut self, bytes: &[u8]) {
        for (place, &byte) in self.bytes.iter_mut().take(N - 1).skip(self.len).zip(bytes) {
            *place = byte;
            self.len += 1;
        }
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text.as_bytes());
        Ok(())
    }
}

/// Shows a C string within a line: any byte but printable ASCII is escaped.
pub struct Lossy<'a>(pub &'a CStr);

impl fmt::Display for Lossy<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_bytes().iter().try_for_each(|&byte| match byte {
            b' '..=b'~' => f.write_char(byte.into()),
            _ => write!(f, "\\x{byte:02x}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_is_cut_short_still_ends() {
        assert_eq!(Text::<4>::joined(&[b"ab", b"cdef"]).as_c_str(), c"abc");
        assert_eq!(Text::<4>::of(format_args!("abcdef")).end_line(), b"abc\n");
        assert_eq!(Text::<4>::of(format_args!("a")).end_line(), b"a\n");
    }

    #[test]
    fn a_strange_path_stays_on_one_line() {
        assert_eq!(Lossy(c"/a b\n\xff").to_string(), "/a b\\x0a\\xff");
    }
}
