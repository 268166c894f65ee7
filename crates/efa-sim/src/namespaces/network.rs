// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The hosts' IP network: a bridge, and a veth pair from it to each host. It has no gateway, and
//! the bridge's namespace has no other interface, so no packet can leave it.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use efa_sim_model::fabric::HostId;
use libc::{IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MASTER, IFLA_NET_NS_FD};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, IntoBytes};

/// The name of each host's interface.
pub const INTERFACE: &str = "eth0";

const PREFIX_LENGTH: u8 = 24;
const LOOPBACK_INDEX: u32 = 1;
/// The bridge's interface index, which those of its ports follow. Linux is up to a second late
/// to notice the carrier of a veth pair whose two ends have the same index.
const BRIDGE_INDEX: u32 = 1000;
const VETH_INFO_PEER: u16 = 1;

/// A host's IP address.
pub fn address(host: HostId) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, host.0 as u8 + 1)
}

/// A host's Ethernet address. It outlasts a restart, so that its peers' ARP caches stay right.
pub fn ethernet_address(host: HostId) -> [u8; 6] {
    let [a, b, c, d] = address(host).octets();
    [0x02, 0, a, b, c, d]
}

/// The bridge that joins the hosts.
pub struct Bridge(Netlink);

impl Bridge {
    /// Makes a bridge in this process's network namespace.
    pub fn create() -> io::Result<Self> {
        let netlink = Netlink::open()?;
        let kind = attribute(IFLA_LINKINFO, &attribute(IFLA_INFO_KIND, b"bridge"));
        netlink.request(libc::RTM_NEWLINK, CREATE, &[link(BRIDGE_INDEX, true), kind].concat())?;
        Ok(Self(netlink))
    }

    /// Gives a host its interface, and brings that and loopback up. This process must be in the
    /// host's network namespace, which is `namespace`. Returns the interface's index.
    pub fn plug(&self, host: HostId, namespace: BorrowedFd<'_>) -> io::Result<u32> {
        let peer = [
            link(0, false),
            attribute(IFLA_IFNAME, INTERFACE.as_bytes()),
            attribute(IFLA_ADDRESS, &ethernet_address(host)),
            attribute(IFLA_NET_NS_FD, namespace.as_raw_fd().as_bytes()),
        ];
        let peer = attribute(IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer.concat()));
        let kind = attribute(IFLA_LINKINFO, &[attribute(IFLA_INFO_KIND, b"veth"), peer].concat());
        let port = [link(port_index(host), true), attribute(IFLA_MASTER, BRIDGE_INDEX.as_bytes()), kind];
        self.0.request(libc::RTM_NEWLINK, CREATE, &port.concat())?;

        let inside = Netlink::open()?;
        let index = net::netdevice::name_to_index(&inside.0, INTERFACE)?;
        let ifaddrmsg = [[libc::AF_INET as u8, PREFIX_LENGTH, 0, 0], index.to_ne_bytes()].concat();
        let local = attribute(libc::IFA_LOCAL, &address(host).octets());
        inside.request(libc::RTM_NEWADDR, CREATE, &[ifaddrmsg, local].concat())?;
        inside.request(libc::RTM_SETLINK, 0, &link(LOOPBACK_INDEX, true))?;
        inside.request(libc::RTM_SETLINK, 0, &link(index, true))?;
        Ok(index)
    }

    /// Takes a host's interface away.
    pub fn unplug(&self, host: HostId) -> io::Result<()> {
        self.0.request(libc::RTM_DELLINK, 0, &link(port_index(host), false))
    }
}

fn port_index(host: HostId) -> u32 {
    BRIDGE_INDEX + 1 + host.0 as u32
}

/// The flags of a request that makes something new.
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// A routing socket. It stays in the network namespace in which it was opened.
struct Netlink(OwnedFd);

impl Netlink {
    fn open() -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    /// Sends a request, and waits for its acknowledgement.
    fn request(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        const HEADER: usize = size_of::<libc::nlmsghdr>();
        let (length, flags) = ((HEADER + body.len()) as u32, (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16);
        net::send(&self.0, &[length.as_bytes(), [kind, flags].as_bytes(), &[0; 8], body].concat(), SendFlags::empty())?;
        let mut reply = [0; HEADER + size_of::<i32>()];
        net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        match i32::read_from_suffix(&reply).map_or(0, |(_, error)| -error) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

/// A `struct ifinfomsg` for the interface with this index, which may also bring it up.
fn link(index: u32, up: bool) -> Vec<u8> {
    let flags = if up { libc::IFF_UP as u32 } else { 0 };
    [0, index, flags, flags].as_bytes().into()
}

/// A `struct rtattr` with its payload and padding.
fn attribute(kind: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [[4 + payload.len() as u16, kind].as_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
