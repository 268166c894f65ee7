// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! One libibverbs in this process: its release, and its private functions.

use core::fmt;

use efa_abi::private_abi::{PrivateAbi, REGISTER_PREFIX};

use super::dynamic::SharedObject;
use super::imports::{Commands, Contexts, Counters, PortSpeed, resolve};
use super::probe::{Layout, Scratch};
use super::release::{NEWEST, Op, Release};
use crate::error::{Error, Result};
use crate::os::joined;
use crate::os::log::VerbsLog;
use crate::sys::driver::verbs_device_ops;

/// A libibverbs that the provider can serve.
///
/// # Invariants
/// Every function is from the same library, which is never unloaded and has the layouts of `release`.
pub struct Library {
    /// Its layouts and signatures.
    pub release: &'static Release,
    /// The functions that build a context.
    pub contexts: Contexts,
    /// The functions that every release has.
    pub commands: Commands,
    /// Its `verbs_register_driver`.
    pub register_driver: unsafe extern "C" fn(*const verbs_device_ops),
    /// Its `__verbs_log`, from release 37.
    pub log: Option<VerbsLog>,
    /// From release 62.
    pub port_speed: Option<PortSpeed>,
    /// From release 65.
    pub counters: Option<Counters>,
    /// See [`Self::understands_ordering_caps`].
    pub understands_ordering_caps: bool,
}

/// Why the provider cannot serve a libibverbs.
pub enum Unsupported<'a> {
    /// It names no private ABI.
    NoAbi,
    /// The number of its ABI is unknown.
    Abi(PrivateAbi<'a>),
    /// It lacks a function that every known release has.
    Functions(PrivateAbi<'a>),
    /// Its measured layout is none of the known ones.
    Layout(PrivateAbi<'a>, Layout),
    /// There was no memory in which to measure it, or to keep the result.
    OutOfMemory,
}

impl Library {
    /// The private ABI that a libibverbs offers, or that a C provider needs.
    pub fn abi_of(library: &SharedObject) -> Option<PrivateAbi<'_>> {
        PrivateAbi::all_in(library.strings()).next()
    }

    /// Measures a libibverbs, and takes every function from that one library, whatever else the process has.
    ///
    /// # Safety
    /// `libibverbs` is a libibverbs whose own calls of its private functions reach no other copy.
    pub unsafe fn identify(libibverbs: &SharedObject) -> core::result::Result<Self, Unsupported<'_>> {
        let abi = Self::abi_of(libibverbs).ok_or(Unsupported::NoAbi)?;
        if !Release::knows(abi) {
            return Err(Unsupported::Abi(abi));
        }
        let contexts = Contexts::resolve(libibverbs, abi).ok_or(Unsupported::Functions(abi))?;
        let mut scratch = Scratch::new(libibverbs, &contexts).ok_or(Unsupported::OutOfMemory)?;
        let layout = scratch.measure();
        let release = Release::find(abi, |release| layout.is_of(release)).ok_or(Unsupported::Layout(abi, layout))?;
        let understands_ordering_caps = scratch.understands_ordering_caps(release);
        drop(scratch);

        let register_name =
            joined(&[REGISTER_PREFIX.as_bytes(), abi.name().as_bytes()]).ok_or(Unsupported::OutOfMemory)?;
        // SAFETY: the fields that take these two have their types, which are the same in every known ABI.
        let (register_driver, log) = unsafe {
            let version = Some(abi.version());
            (resolve(libibverbs, &register_name, version), resolve(libibverbs, c"__verbs_log", version))
        };
        let library = Self {
            release,
            contexts,
            commands: Commands::resolve(libibverbs, abi).ok_or(Unsupported::Functions(abi))?,
            register_driver: register_driver.ok_or(Unsupported::Functions(abi))?,
            log,
            port_speed: PortSpeed::resolve(libibverbs, abi),
            counters: release.slot(Op::CreateCompCntr).and_then(|_| Counters::resolve(libibverbs, abi)),
            understands_ordering_caps,
        };
        libibverbs.keep_loaded();
        Ok(library)
    }

    /// Whether it has completion counters.
    pub fn has_counters(&self) -> bool {
        self.counters.is_some()
    }

    /// Whether it can create a CQ whose ring is in a dmabuf.
    pub fn has_dmabuf_cqs(&self) -> bool {
        self.release.cq_takes_memory()
    }

    /// Whether it knows that data may be in order within 128 bytes only. Before release 46, any answer to
    /// `query_qp_data_in_order` but 0 promised that a whole message is in order.
    pub fn understands_ordering_caps(&self) -> bool {
        self.understands_ordering_caps
    }

    /// EOPNOTSUPP unless it has completion counters.
    pub fn require_counters(&self) -> Result<()> {
        self.counters().map(drop)
    }

    /// The functions of completion counters, or EOPNOTSUPP.
    pub fn counters(&self) -> Result<&Counters> {
        self.counters.as_ref().ok_or(Error::unsupported("completion counters need libibverbs 65 or later"))
    }

    /// The function that queries a port's speed, or EOPNOTSUPP.
    pub fn port_speed(&self) -> Result<&PortSpeed> {
        self.port_speed.as_ref().ok_or(Error::unsupported("the port speed needs libibverbs 62 or later"))
    }
}

impl fmt::Display for Unsupported<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAbi => f.write_str("libibverbs has no IBVERBS_PRIVATE version"),
            Self::Abi(abi) => write!(f, "libibverbs has the unknown ABI {abi}"),
            Self::Functions(abi) => write!(f, "libibverbs has {abi} but lacks some of its functions"),
            Self::Layout(abi, layout) => write!(f, "libibverbs has {abi} and an unknown layout ({layout})"),
            Self::OutOfMemory => return f.write_str("out of memory"),
        }?;
        write!(f, ", and libefa-rs knows rdma-core up to {}", NEWEST.number)
    }
}
