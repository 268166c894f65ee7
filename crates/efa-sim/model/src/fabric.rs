// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The fabric: which hosts there are, the addresses of their NICs, and the links between them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

/// The most NICs that a host can have.
pub const MAX_DEVICES: usize = 32;
/// The most hosts that a fabric can have.
pub const MAX_HOSTS: usize = 1024;
/// The PCI bus of a host's first NIC, unless an instance type says otherwise. udev names a NIC after its bus.
pub const FIRST_BUS: usize = 0x4f;

/// The address of a NIC.
pub type Gid = [u8; 16];

/// One NIC of the whole fabric. Those of a host have consecutive numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NicId(pub usize);

/// One host, by its place in the fabric's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostId(pub usize);

/// How an instance type presents one of its NICs. It is the same on every host.
#[derive(Clone, Debug)]
pub struct NicIdentity {
    /// The name by which the verbs know it.
    pub name: String,
    /// The bus of its Nitro card and its function on that card, for its GUID. Without them, the GUID is zero.
    pub card: Option<(u8, u8)>,
}

/// A host, written `NAME` or `NAME@ZONE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// What users call it. It is safe as a file name.
    pub name: String,
    /// Its Availability Zone. Hosts that name none share one.
    pub zone: Option<String>,
}

impl Default for Host {
    fn default() -> Self {
        Self { name: "local".into(), zone: None }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, zone) = text.split_once('@').map_or((text, None), |(name, zone)| (name, Some(zone)));
        let is_name = |word: &str| {
            word.len() <= 63
                && word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        if !is_name(name) || !zone.is_none_or(is_name) {
            let rule = "each of up to 63 letters, digits and `-_.`, starting with a letter or digit";
            return Err(format!("a host is NAME or NAME@ZONE, {rule}"));
        }
        Ok(Self { name: name.into(), zone: zone.map(Into::into) })
    }
}

/// Some NICs: one, those of a host, or all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicSet(Range<usize>);

impl NicSet {
    /// Whether the NIC is one of them.
    pub fn contains(&self, nic: NicId) -> bool {
        self.0.contains(&nic.0)
    }

    /// The NICs, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = NicId> + use<> {
        self.0.clone().map(NicId)
    }
}

/// The way from one NIC to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// Nothing gets through.
    pub cut: bool,
    /// How long a request takes to get through.
    pub delay: Duration,
}

/// The hosts, their NICs' addresses, and the state of the links.
pub struct Fabric {
    hosts: Vec<Host>,
    nics_per_host: usize,
    identities: Vec<NicIdentity>,
    id: u32,
    /// The links that have been cut or slowed, by their starts and ends.
    impaired: BTreeMap<(NicId, NicId), Link>,
}

impl Fabric {
    /// A fabric on which every link works. `id` goes into every address. `identities` may be empty.
    pub fn new(hosts: Vec<Host>, nics_per_host: usize, identities: Vec<NicIdentity>, id: u32) -> Self {
        Self { hosts, nics_per_host, identities, id, impaired: BTreeMap::new() }
    }

    /// Every host.
    pub fn hosts(&self) -> impl Iterator<Item = HostId> + use<> {
        (0..self.hosts.len()).map(HostId)
    }

    /// What users call the host.
    pub fn host_name(&self, host: HostId) -> &str {
        &self.hosts[host.0].name
    }

    /// Every NIC.
    pub fn nics(&self) -> impl ExactSizeIterator<Item = NicId> + use<> {
        self.all().iter()
    }

    /// Every NIC, as a set.
    pub fn all(&self) -> NicSet {
        NicSet(0..self.hosts.len() * self.nics_per_host)
    }

    /// The NICs of one host.
    pub fn nics_of(&self, host: HostId) -> NicSet {
        NicSet(host.0 * self.nics_per_host..(host.0 + 1) * self.nics_per_host)
    }

    /// The host that has the NIC.
    pub fn host_of(&self, nic: NicId) -> HostId {
        HostId(nic.0 / self.nics_per_host)
    }

    /// The NIC's place among those of its host.
    pub fn index(&self, nic: NicId) -> usize {
        nic.0 % self.nics_per_host
    }

    /// The NIC's name on its host.
    pub fn name(&self, nic: NicId) -> String {
        let index = self.index(nic);
        self.identities.get(index).map_or_else(|| format!("rdmap{}s0", FIRST_BUS + index), |given| given.name.clone())
    }

    /// The NIC's name in messages, which has the host's in front if there are several hosts.
    pub fn full_name(&self, nic: NicId) -> String {
        match self.hosts.len() {
            1 => self.name(nic),
            _ => format!("{}/{}", self.host_name(self.host_of(nic)), self.name(nic)),
        }
    }

    /// The NIC's node GUID. On an instance, its upper half stands for the low bytes of a MAC address.
    pub fn guid(&self, nic: NicId) -> [u8; 8] {
        let Some(identity) = self.identities.get(self.index(nic)) else { return self.interface_id(nic) };
        let [a, b, c, d] = (self.id ^ nic.0 as u32).to_be_bytes();
        identity.card.map_or([0; 8], |(bus, function)| [a, b, c, d, 0, 0, bus, function])
    }

    /// A locally administered prefix, the fabric's id, the host and the index.
    fn interface_id(&self, nic: NicId) -> [u8; 8] {
        let fabric = u64::from(0xefa0_fffe ^ self.id);
        let place = ((self.host_of(nic).0 as u64) << 8) | (self.index(nic) as u64 + 1);
        ((0x02 << 56) | (fabric << 24) | place).to_be_bytes()
    }

    /// The NIC's address, which is link-local.
    pub fn gid(&self, nic: NicId) -> Gid {
        ((0xfe80 << 112) | u128::from(u64::from_be_bytes(self.interface_id(nic)))).to_be_bytes()
    }

    /// The NIC that has this address.
    pub fn nic_at(&self, gid: &Gid) -> Option<NicId> {
        let host = usize::from(u16::from_be_bytes([gid[13], gid[14]]));
        let nic = NicId(host * self.nics_per_host + usize::from(gid[15]).checked_sub(1)?);
        (self.all().contains(nic) && self.gid(nic) == *gid).then_some(nic)
    }

    /// Whether the two NICs are in one Availability Zone, as they must be to address each other.
    pub fn share_a_zone(&self, one: NicId, other: NicId) -> bool {
        self.hosts[self.host_of(one).0].zone == self.hosts[self.host_of(other).0].zone
    }

    /// The host with this name, or a message that lists the hosts.
    pub fn find_host(&self, name: &str) -> Result<HostId, String> {
        self.hosts().find(|&host| self.host_name(host) == name).ok_or_else(|| {
            let names: Vec<_> = self.hosts().map(|host| self.host_name(host)).collect();
            format!("there is no host `{name}`: the hosts are {}", names.join(", "))
        })
    }

    /// The NICs that `HOST`, `HOST/NAME` or `HOST/INDEX` stands for.
    pub fn find(&self, text: &str) -> Result<NicSet, String> {
        let Some((host, device)) = text.split_once('/') else {
            return Ok(self.nics_of(self.find_host(text)?));
        };
        let mut nics = self.nics_of(self.find_host(host)?).iter();
        let found = nics.find(|&nic| self.name(nic) == device || self.index(nic).to_string() == device);
        found.map(|nic| NicSet(nic.0..nic.0 + 1)).ok_or_else(|| {
            let names: Vec<_> = self.nics_of(HostId(0)).iter().map(|nic| self.name(nic)).collect();
            format!("host `{host}` has no NIC `{device}`: give an index from 0, or one of {}", names.join(", "))
        })
    }

    /// The state of the link from one NIC to another.
    pub fn link(&self, from: NicId, to: NicId) -> Link {
        self.impaired.get(&(from, to)).copied().unwrap_or_default()
    }

    /// Changes every link from a NIC of `these` to a NIC of `those`. A NIC's way to itself
    /// is not a link.
    pub fn change_links(&mut self, these: &NicSet, those: &NicSet, change: impl Fn(&mut Link)) {
        for one in these.iter() {
            for other in those.iter().filter(|&other| other != one) {
                change(self.impaired.entry((one, other)).or_default());
            }
        }
        self.impaired.retain(|_, link| *link != Link::default());
    }

    /// Ends every partition and delay.
    pub fn heal(&mut self) {
        self.impaired.clear();
    }
}
