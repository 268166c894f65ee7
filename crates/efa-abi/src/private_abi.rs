// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The name of libibverbs' private ABI, which is its interface to providers.
//!
//! rdma-core's build puts one name in three places: the symbol version `IBVERBS_PRIVATE_<name>`, the function
//! `verbs_register_driver_<name>`, and each provider's file, such as `libefa-rdmav<name>.so`. Upstream's names are
//! numbers. A vendor adds a suffix, as in `64amzn0`.

use core::ffi::CStr;
use core::fmt;

const VERSION_PREFIX: &str = "IBVERBS_PRIVATE_";

/// What comes before the ABI's name in the name of the function that registers a provider.
pub const REGISTER_PREFIX: &str = "verbs_register_driver_";

/// The numbers of the ABIs that the provider can serve.
pub const SUPPORTED: [u32; 5] = [34, 57, 59, 64, 65];

/// One private ABI. It borrows from the bytes in which it was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateAbi<'a> {
    version: &'a CStr,
    name: &'a str,
    number: u32,
}

impl<'a> PrivateAbi<'a> {
    /// The ABI that a symbol version such as `IBVERBS_PRIVATE_65` stands for, or `None` for any other version.
    pub fn from_version(version: &'a CStr) -> Option<Self> {
        let name = version.to_str().ok()?.strip_prefix(VERSION_PREFIX)?;
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte)) {
            return None;
        }
        let digits = name.bytes().take_while(u8::is_ascii_digit).count();
        Some(Self { version, name, number: name.get(..digits)?.parse().ok()? })
    }

    /// Each ABI whose version and whose registering function are both among the C strings in `bytes`.
    ///
    /// `bytes` is the file, or the dynamic string table, of a libibverbs or of a C provider. A file may name its ABI
    /// several times.
    pub fn all_in(bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        let strings = move || {
            bytes.split_inclusive(|&byte| byte == 0).filter_map(|string| CStr::from_bytes_with_nul(string).ok())
        };
        strings().filter_map(Self::from_version).filter(move |abi| {
            strings()
                .any(|string| string.to_bytes().strip_prefix(REGISTER_PREFIX.as_bytes()) == Some(abi.name.as_bytes()))
        })
    }

    /// The version of the private symbols, such as `IBVERBS_PRIVATE_64amzn0`.
    pub fn version(&self) -> &'a CStr {
        self.version
    }

    /// The name, such as `64amzn0`.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// The upstream number with which the name starts.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether a vendor has added a suffix to the number.
    pub fn is_vendors(&self) -> bool {
        !self.name.bytes().all(|byte| byte.is_ascii_digit())
    }

    /// The name of the file that a libibverbs with this ABI loads as its EFA provider.
    pub fn plugin_name(&self) -> impl fmt::Display + 'a {
        PluginName(self.name)
    }
}

/// Shows the symbol version.
impl fmt::Display for PrivateAbi<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{VERSION_PREFIX}{}", self.name)
    }
}

struct PluginName<'a>(&'a str);

impl fmt::Display for PluginName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "libefa-rdmav{}.so", self.0)
    }
}
