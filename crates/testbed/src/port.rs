// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! TCP ports for servers that must be told where to listen.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use anyhow::Result;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// A port of the loopback interface that Linux gives to nobody else while this value lives.
///
/// A server can listen on it if it sets `SO_REUSEADDR`. Until one does, connections are refused.
pub struct Port {
    number: u16,
    _socket: OwnedFd,
}

impl Port {
    /// Takes a free port.
    pub fn reserve() -> Result<Self> {
        let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
        // With this option set earlier, the port could be one that another reservation holds.
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(Self { number: SocketAddrV4::try_from(net::getsockname(&socket)?)?.port(), _socket: socket })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}
