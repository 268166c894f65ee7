// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Building and showing C strings.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::fmt::{self, Write};

/// A C string on the stack, of fewer than `N` bytes. What does not fit is left out.
pub struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

/// Room for one line of a message.
pub type Line = Text<768>;

impl<const N: usize> Text<N> {
    /// The formatted text.
    pub fn of(text: fmt::Arguments) -> Self {
        let mut this = Self { bytes: [0; N], len: 0 };
        let _never_fails = this.write_fmt(text);
        this
    }

    /// The text, as far as its first NUL.
    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    /// The text and a newline, which takes the place of the NUL so that it always fits.
    pub fn end_line(&mut self) -> &[u8] {
        let line = self.bytes.get_mut(..=self.len).unwrap_or_default();
        line.last_mut().into_iter().for_each(|end| *end = b'\n');
        line
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for (place, byte) in self.bytes.iter_mut().take(N - 1).skip(self.len).zip(text.bytes()) {
            *place = byte;
            self.len += 1;
        }
        Ok(())
    }
}

/// The parts, one after another, on the heap. `None` if there is no memory, or a part has a NUL.
pub fn joined(parts: &[&[u8]]) -> Option<CString> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(parts.iter().map(|part| part.len()).sum::<usize>() + 1).ok()?;
    parts.iter().for_each(|part| bytes.extend_from_slice(part));
    bytes.push(0);
    CString::from_vec_with_nul(bytes).ok()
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
        assert_eq!(Text::<4>::of(format_args!("abcdef")).as_c_str(), c"abc");
        assert_eq!(Text::<4>::of(format_args!("abcdef")).end_line(), b"abc\n");
        assert_eq!(Text::<4>::of(format_args!("a")).end_line(), b"a\n");
    }

    #[test]
    fn a_strange_path_stays_on_one_line() {
        assert_eq!(Lossy(c"/a b\n\xff").to_string(), "/a b\\x0a\\xff");
    }
}
