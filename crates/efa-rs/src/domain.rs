// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Protection domains, and the addresses of the peers that they talk to.

use std::collections::HashMap;
use std::fmt;
use std::mem::zeroed;
use std::net::Ipv6Addr;
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use efa_abi::attr::ibv_ah_attr;
use efa_abi::efadv::efadv_ah_attr;
use efa_abi::verbs::{ibv_ah, ibv_pd};

use crate::context::{Owned, query};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::PORT;

/// A protection domain. Endpoints can use only the memory and the peers of their own. A clone is another handle to it.
#[derive(Clone)]
pub struct Domain(Arc<Shared>);

/// Tells domains apart. It is the address of the `ibv_pd`, so it is unique for as long as its holder keeps that alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DomainId(usize);

struct Shared {
    handles: Mutex<HashMap<Ipv6Addr, Arc<Handle>>>,
    pd: Arc<Owned<ibv_pd>>,
    device: Device,
}

/// An address handle, by which a domain knows another device.
struct Handle {
    ah: Owned<ibv_ah>,
    number: u16,
    _pd: Arc<Owned<ibv_pd>>,
}

impl Domain {
    /// Creates a domain on the device.
    pub fn new(device: &Device) -> Result<Self> {
        let (context, verbs) = (&device.context, &device.context.verbs);
        let destroy = ("ibv_dealloc_pd", verbs.ibv_dealloc_pd);
        // SAFETY: the context is open, and whatever uses the PD holds a reference to it.
        let pd = unsafe { Owned::new(context, "ibv_alloc_pd", (verbs.ibv_alloc_pd)(context.raw()), destroy) }?;
        Ok(Self(Arc::new(Shared { handles: Mutex::default(), pd: Arc::new(pd), device: device.clone() })))
    }

    pub(crate) fn id(&self) -> DomainId {
        DomainId(self.pd().raw().addr())
    }

    /// Gives the domain's device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Frees the address handle of the device at `gid`, once its last [`Peer`] is dropped. Requests that are in flight
    /// then, to or from that device, may fail. This is for programs that meet more devices than [`Limits::ahs`].
    ///
    /// [`Limits::ahs`]: crate::Limits::ahs
    pub fn forget(&self, gid: Ipv6Addr) {
        self.handles().remove(&gid);
    }

    pub(crate) fn pd(&self) -> &Owned<ibv_pd> {
        &self.0.pd
    }

    fn handles(&self) -> MutexGuard<'_, HashMap<Ipv6Addr, Arc<Handle>>> {
        self.0.handles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn handle(&self, gid: Ipv6Addr) -> Result<Arc<Handle>> {
        let mut handles = self.handles();
        if let Some(handle) = handles.get(&gid) {
            return Ok(handle.clone());
        }
        let (context, verbs) = (&self.pd().context, &self.pd().context.verbs);
        // SAFETY: zeroes are valid attributes of both kinds, and the handle keeps the PD.
        let handle = unsafe {
            let mut attr: ibv_ah_attr = zeroed();
            (attr.dgid, attr.is_global, attr.port_num) = (gid.octets(), 1, PORT);
            let raw = (verbs.ibv_create_ah)(self.pd().raw(), &mut attr);
            let ah = Owned::new(context, "ibv_create_ah", raw, ("ibv_destroy_ah", verbs.ibv_destroy_ah))?;
            let size = size_of::<efadv_ah_attr>() as u32;
            let number = query("efadv_query_ah", |attr| (context.efadv.efadv_query_ah)(raw, attr, size))?.ahn;
            Arc::new(Handle { ah, number, _pd: self.0.pd.clone() })
        };
        handles.insert(gid, handle.clone());
        Ok(handle)
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(self.device()).finish()
    }
}

/// Where an endpoint is. Send it to a peer by any means, as bytes or as text.
///
/// ```
/// # use efa_rs::Address;
/// let address: Address = "fe80::1/17/4660".parse()?;
/// assert_eq!((address.qp, address.to_string().as_str()), (17, "fe80::1/17/4660"));
/// assert_eq!(Address::from_bytes(address.to_bytes()), address);
/// assert!("fe80::1/17".parse::<Address>().is_err());
/// # Ok::<(), efa_rs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// The address of its device.
    pub gid: Ipv6Addr,
    /// The number of its queue pair.
    pub qp: u16,
    /// The key that a request to it must carry.
    pub qkey: u32,
}

impl Address {
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = 22;

    /// Gives the three fields in turn, in network byte order.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..16].copy_from_slice(&self.gid.octets());
        bytes[16..18].copy_from_slice(&self.qp.to_be_bytes());
        bytes[18..].copy_from_slice(&self.qkey.to_be_bytes());
        bytes
    }

    /// Undoes [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let [gid @ .., q0, q1, k0, k1, k2, k3] = bytes;
        Self { gid: gid.into(), qp: u16::from_be_bytes([q0, q1]), qkey: u32::from_be_bytes([k0, k1, k2, k3]) }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.gid, self.qp, self.qkey)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (gid, rest) = text.trim().split_once('/')?;
            let (qp, qkey) = rest.split_once('/')?;
            Some(Self { gid: gid.parse().ok()?, qp: qp.parse().ok()?, qkey: qkey.parse().ok()? })
        };
        parse().ok_or(Error::Invalid("an address is GID/QP/QKEY, such as fe80::1/17/4660"))
    }
}

/// An endpoint that a domain's endpoints can send to.
///
/// RDMA needs one on each side: a target refuses a device that its domain has made no `Peer` for. The domain goes on
/// knowing the device after the `Peer` is dropped, until [`Domain::forget`].
#[derive(Clone)]
pub struct Peer {
    pub(crate) domain: DomainId,
    pub(crate) id: PeerId,
    pub(crate) qkey: u32,
    gid: Ipv6Addr,
    handle: Arc<Handle>,
}

/// How a completion names the sender of a message. It is unique within a domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId {
    /// The number by which the domain knows the sender's device, or [`Self::UNKNOWN_DEVICE`].
    pub device: u16,
    /// The number of the sender's queue pair.
    pub qp: u16,
}

impl PeerId {
    /// Stands for a device that the domain has no [`Peer`] on, or has only just met.
    pub const UNKNOWN_DEVICE: u16 = 0xffff;
}

impl Peer {
    /// Makes an address usable in `domain`. Nothing is sent.
    pub fn new(domain: &Domain, address: Address) -> Result<Self> {
        let Address { gid, qp, qkey } = address;
        let handle = domain.handle(gid)?;
        Ok(Self { domain: domain.id(), id: PeerId { device: handle.number, qp }, qkey, gid, handle })
    }

    /// Gives the peer's address.
    pub fn address(&self) -> Address {
        Address { gid: self.gid, qp: self.id.qp, qkey: self.qkey }
    }

    /// Gives what [`Completion::source`](crate::Completion::source) says of the peer's messages.
    #[inline]
    pub fn id(&self) -> PeerId {
        self.id
    }

    pub(crate) fn ah(&self) -> *mut ibv_ah {
        self.handle.ah.raw()
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({})", self.address())
    }
}
