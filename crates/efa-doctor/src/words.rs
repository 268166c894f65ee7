// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! How sizes, counts and names are written in text for people.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use serde::Serialize;

/// A size, which is shown in the largest unit that divides it.
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.iter().find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((shift, unit)) => write!(f, "{} {unit}", self.0 >> shift),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

/// A short time, given in microseconds.
pub struct Time(pub f64);

impl Display for Time {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..1000.0 => write!(f, "{:.1} us", self.0),
            _ => write!(f, "{:.1} ms", self.0 / 1000.0),
        }
    }
}

/// A time that a person would count in seconds.
pub struct Seconds(pub Duration);

impl Display for Seconds {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1} s", self.0.as_secs_f64())
    }
}

/// A bandwidth, given in bytes per second. It is shown in bits, as the speeds of NICs are.
pub struct Rate(pub u64);

impl Display for Rate {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 as f64 * 8.0 {
            bits @ ..1e9 => write!(f, "{:.1} Mb/s", bits / 1e6),
            bits => write!(f, "{:.1} Gb/s", bits / 1e9),
        }
    }
}

/// The name that an enum's variant has in JSON, so that the text can use the same word.
pub fn name(variant: impl Serialize) -> String {
    let value = serde_json::to_value(variant).unwrap_or_default();
    value.as_str().unwrap_or_default().to_owned()
}

/// A number with its noun, such as "1 send" or "2 sends".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// One word of a command that a user may copy into a shell.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    // Only a zero byte cannot be quoted, and no argument or path holds one.
    shlex::try_quote(&word.as_ref().to_string_lossy()).unwrap_or_default().into_owned()
}

/// Lists the first few items, and says how many more there are.
pub fn first_few<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(4).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Lists the first few runs of some numbers, such as "0-4, 6, 8-15".
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let sorted: Vec<_> = numbers.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
    let runs: Vec<_> = sorted.chunk_by(|one, next| one + 1 == *next).collect();
    let (shown, rest) = runs.split_at(runs.len().min(8));
    let text = |run: &&[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let shown = shown.iter().map(text).collect::<Vec<_>>().join(", ");
    if rest.is_empty() { shown } else { format!("{shown} and {} more", rest.concat().len()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_never_rounded() {
        let texts = [0, 8928, 4096, 1536 << 10, 96 << 30].map(|size| Bytes(size).to_string());
        assert_eq!(texts, ["0 bytes", "8928 bytes", "4 KiB", "1536 KiB", "96 GiB"]);
    }

    #[test]
    fn a_long_list_is_cut() {
        assert_eq!([first_few(1..=4), first_few(1..=32)], ["1, 2, 3, 4", "1, 2, 3, 4 and 28 more"]);
        assert_eq!(ranges((0..16).rev().filter(|rank| ![5, 7].contains(rank))), "0-4, 6, 8-15");
        assert_eq!(ranges((0..30).filter(|rank| rank % 3 != 2)).rsplit(", ").next(), Some("21-22 and 4 more"));
    }
}
