// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Standing aside: leaving the devices to the stock provider, and saying why.

use core::fmt;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::dynamic::SharedObject;
use super::library::Unsupported;
use super::stock;
use crate::os::{Lossy, log, with_variable};

/// Why the provider leaves the devices to the stock one.
pub enum Reason<'a> {
    /// `LIBEFA_DISABLE` is set.
    Asked,
    /// It cannot serve this libibverbs.
    Unsupported(Unsupported<'a>),
    /// The stock provider registered first.
    CameFirst,
}

impl fmt::Display for Reason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Asked => f.write_str("LIBEFA_DISABLE is set"),
            Self::Unsupported(why) => why.fmt(f),
            Self::CameFirst => f.write_str("it was loaded first"),
        }
    }
}

/// Whether the user has asked for the stock provider.
pub fn is_disabled() -> bool {
    with_variable(c"LIBEFA_DISABLE", |value| !value.is_empty() && value != c"0").unwrap_or(false)
}

/// Loads the stock provider, because libibverbs may have loaded us in its place and then looks no further.
pub fn stand_aside(libibverbs: &SharedObject, why: &Reason) {
    match stock::loaded_for(libibverbs).or_else(|| stock::load_for(libibverbs)) {
        Some(provider) => announce(&provider, why),
        None => log::to_stderr(format_args!("EFA devices are disabled: {why}; found no stock provider")),
    }
}

/// Says once that `provider` has the devices, unless the user asked for that.
pub fn announce(provider: &SharedObject, why: &Reason) {
    static ANNOUNCED: AtomicBool = AtomicBool::new(false);
    if !is_disabled() && !ANNOUNCED.swap(true, Relaxed) {
        log::to_stderr(format_args!("standing aside for the stock provider {}: {why}", Lossy(provider.path())));
    }
}
