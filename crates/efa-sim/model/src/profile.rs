// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Device profiles: the built-in ones, and TOML files that override them.

use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

/// The one format version so far.
const VERSION: u32 = 1;

/// Each built-in profile's name and source. `full` sets every key, and the others build on it.
pub const BUILT_IN: [(&str, &str); 3] = [
    ("efa0", include_str!("../profiles/efa0.toml")),
    ("efa1", include_str!("../profiles/efa1.toml")),
    ("full", include_str!("../profiles/full.toml")),
];

/// Why a profile was refused.
#[derive(Debug, PartialEq, Eq)]
pub struct Error {
    /// The line of the file, counting from 1.
    pub line: usize,
    /// What is wrong there.
    pub message: String,
}

impl Error {
    fn at(text: &str, span: Option<Range<usize>>, message: impl Into<String>) -> Self {
        let before = text.bytes().take(span.map_or(0, |span| span.start));
        Self { line: 1 + before.filter(|&byte| byte == b'\n').count(), message: message.into() }
    }

    fn from_toml(text: &str, error: &toml::de::Error) -> Self {
        // The full list of keys would bury the point.
        let message = match error.message().split_once(", expected one of") {
            Some((unknown, _)) => {
                format!("{}; `efa-sim profiles full` prints every key", unknown.replace("field", "key"))
            }
            None => error.message().to_owned(),
        };
        Self::at(text, error.span(), message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.message)
    }
}

impl std::error::Error for Error {}

/// Declares each key once: its type, its range, and how it is printed.
macro_rules! keys {
    ($($key:ident: $type:ty $(= $range:expr)? $(=> $format:literal)?,)*) => {
        /// The shape of a device. efa-sim(1) describes the keys.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct Profile {
            /// A line that says what the profile stands for.
            pub description: String,
            $(#[doc = concat!("The value of the key `", stringify!($key), "`.")]
            pub $key: $type,)*
        }

        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Overrides {
            #[serde(rename = "version")]
            _version: u32,
            base: Option<Spanned<String>>,
            description: Option<String>,
            $($key: Option<Spanned<$type>>,)*
        }

        impl Overrides {
            fn apply(&self, text: &str, profile: &mut Profile) -> Result<(), Error> {
                $(if let Some(value) = &self.$key {
                    $(let range = $range;
                    if !range.contains(value.get_ref()) {
                        let (key, least, most) = (stringify!($key), range.start(), range.end());
                        let message = format!("{key} must be from {least} to {most}");
                        return Err(Error::at(text, Some(value.span()), message));
                    })?
                    profile.$key = *value.get_ref();
                })*
                Ok(())
            }

            fn span_of(&self, key: &str) -> Option<Range<usize>> {
                match key {
                    $(stringify!($key) => self.$key.as_ref().map(Spanned::span),)*
                    _ => None,
                }
            }
        }

        /// Prints a complete profile file.
        impl fmt::Display for Profile {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                writeln!(f, "version = {VERSION}")?;
                let description = self.description.replace('\\', "\\\\").replace('"', "\\\"");
                writeln!(f, "description = \"{}\"", description.replace(char::is_control, " "))?;
                $(writeln!(f, concat!(stringify!($key), " = {", $($format,)? "}"), self.$key)?;)*
                Ok(())
            }
        }
    };
}

keys! {
    part_id: u16 => ":#x",
    link_gbps: u16 = 1..=u16::MAX,
    max_qp: u32 = 1..=65536,
    max_cq: u32 = 1..=65536,
    max_pd: u32 = 1..=65536,
    max_ah: u32 = 1..=65535,
    max_mr: u32 = 1..=1 << 23,
    max_counters: u32 = 0..=65536,
    max_contexts: u32 = 0..=65536,
    page_budget: u64,
    max_cq_depth: u32 = 1..=1 << 22,
    max_sq_depth: u32 = 1..=32768,
    max_rq_depth: u32 = 1..=32768,
    max_sq_sge: u16 = 1..=2,
    max_rq_sge: u16 = 1..=16,
    max_rdma_sge: u16 = 0..=1,
    sub_cqs: u16 = 1..=64,
    comp_vectors: u32 = 1..=1024,
    min_sq_wr: u16,
    max_tx_batch: u16,
    inline_size: u16 = 0..=32,
    inline_size_ex: u16 = 0..=80,
    max_llq_size: u32 = 64..=1 << 24,
    max_message_size: u32 = 256..=65535 - 40,
    max_rdma_size: u32,
    max_mr_size: u64 = 1..=u64::MAX,
    rdma_read: bool,
    rdma_write: bool,
    rnr_retry: bool,
    cq_notifications: bool,
    cq_sgid: bool,
    cq_external_memory: bool,
    data_polling_128: bool,
    unsolicited_write_recv: bool,
    request_id_64: bool,
    counters: bool,
    max_counter_value: u64 = 1..=u64::MAX,
    counter_ops: u32 = 0..=0x3f => ":#x",
    counter_commands: bool,
    memlock: bool,
    port_speed: bool,
    dmabuf: bool,
    netlink: bool,
    ah_udata: bool,
    query_device_udata: bool,
    cq_doorbell: bool,
    sq_doorbell_offset: u32 = 0..=4092 => ":#x",
    rq_doorbell_offset: u32 = 0..=4092 => ":#x",
    cq_doorbell_offset: u32 = 0..=4092 => ":#x",
    llq_offset: u32 = 0..=4032 => ":#x",
    qp_number_reuse: bool,
    rnr_timer_us: u32,
    response_timeout_us: u32,
}

impl Profile {
    /// The built-in profile of this name.
    pub fn built_in(name: &str) -> Option<Self> {
        let (_, text) = BUILT_IN.iter().find(|(known, _)| *known == name)?;
        let root = (name == "full").then(Self::default);
        Some(Self::parse_over(text, root).expect("built-in profiles are valid"))
    }

    /// Reads a profile file.
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::parse_over(text, None)
    }

    fn parse_over(text: &str, root: Option<Self>) -> Result<Self, Error> {
        check_version(text)?;
        let overrides: Overrides = toml::from_str(text).map_err(|error| Error::from_toml(text, &error))?;
        let base = overrides.base.as_ref();
        let base_name = base.map_or("full", |name| name.get_ref());
        let mut profile = root
            .or_else(|| Self::built_in(base_name))
            .ok_or_else(|| Error::at(text, base.map(Spanned::span), "base must be \"efa0\", \"efa1\" or \"full\""))?;
        overrides.apply(text, &mut profile)?;
        profile.description =
            overrides.description.clone().unwrap_or_else(|| format!("Synthetic: based on {base_name}"));
        match profile.broken_rule() {
            Some((keys, rule)) => {
                let span = keys.iter().find_map(|key| overrides.span_of(key));
                Err(Error::at(text, span, format!("{} {rule}", keys[0])))
            }
            None => Ok(profile),
        }
    }

    /// The first broken rule of those that a range cannot express, with the keys that it involves.
    #[rustfmt::skip]
    fn broken_rule(&self) -> Option<(&'static [&'static str], &'static str)> {
        let inline_ex_fits = self.inline_size_ex == 0 || self.inline_size_ex >= self.inline_size;
        let min_sq = u32::from(self.min_sq_wr).next_power_of_two();
        let receive_fits = u32::from(self.max_rq_sge) <= self.max_rq_depth;
        let rules: [(bool, &[&str], &str); 11] = [
            (self.max_cq_depth.is_power_of_two(), &["max_cq_depth"], "must be a power of two"),
            (self.max_sq_depth.is_power_of_two(), &["max_sq_depth"], "must be a power of two"),
            (self.max_rq_depth.is_power_of_two(), &["max_rq_depth"], "must be a power of two"),
            (self.sq_doorbell_offset % 4 == 0, &["sq_doorbell_offset"], "must be a multiple of 4"),
            (self.rq_doorbell_offset % 4 == 0, &["rq_doorbell_offset"], "must be a multiple of 4"),
            (self.cq_doorbell_offset % 4 == 0, &["cq_doorbell_offset"], "must be a multiple of 4"),
            (self.llq_offset % 64 == 0, &["llq_offset"], "must be a multiple of 64"),
            (inline_ex_fits, &["inline_size_ex", "inline_size"], "must be 0, or at least inline_size"),
            (min_sq <= self.max_sq_depth, &["min_sq_wr", "max_sq_depth"], "must not exceed max_sq_depth"),
            (min_sq * 64 <= self.max_llq_size, &["max_llq_size", "min_sq_wr"], "must hold min_sq_wr WQEs"),
            (receive_fits, &["max_rq_sge", "max_rq_depth"], "must not exceed max_rq_depth"),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map(|(_, keys, rule)| (keys, rule))
    }

    /// The most bytes that a WQE of either size can carry inline.
    pub fn max_inline(&self) -> u32 {
        self.inline_size.max(self.inline_size_ex).into()
    }
}

/// The version is checked first and alone, since a later format may have keys that this one would refuse.
fn check_version(text: &str) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Header {
        version: Option<Spanned<u32>>,
    }
    let header: Header = toml::from_str(text).map_err(|error| Error::from_toml(text, &error))?;
    match header.version {
        Some(version) if *version.get_ref() == VERSION => Ok(()),
        Some(version) => {
            let message = format!("this efa-sim reads profile version {VERSION}, not {}", version.get_ref());
            Err(Error::at(text, Some(version.span()), message))
        }
        None => Err(Error::at(text, None, format!("a profile must start with `version = {VERSION}`"))),
    }
}
