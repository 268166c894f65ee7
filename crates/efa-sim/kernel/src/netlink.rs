// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! RDMA netlink, by which libibverbs lists the devices and the `rdma` tool describes them.

use efa_sim_model::Cluster;
use efa_sim_model::admin::Transport;
use efa_sim_model::fabric::NicId;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::context::{Context, Object};
use crate::identity::{CHAR_MAJOR, DRIVER_ABI, DRIVER_ID, DeviceIndex, NODE_TYPE};
use crate::{Errno, Result};

/// The commands of the `NLDEV` family, as `rdma_netlink.h` numbers them.
mod command {
    pub const FAMILY: u16 = 5 << 10;
    pub const DEVICES: u16 = FAMILY | 1;
    pub const PORTS: u16 = FAMILY | 5;
    pub const SYSTEM: u16 = FAMILY | 6;
    pub const SUMMARY: u16 = FAMILY | 9;
    pub const QPS: u16 = FAMILY | 10;
    pub const CM_IDS: u16 = FAMILY | 11;
    pub const CQS: u16 = FAMILY | 12;
    pub const MRS: u16 = FAMILY | 13;
    pub const PDS: u16 = FAMILY | 14;
    pub const NODE: u16 = FAMILY | 15;
    pub const STATISTICS: u16 = FAMILY | 17;
    pub const CONTEXTS: u16 = FAMILY | 22;
    pub const SRQS: u16 = FAMILY | 23;
}

/// The attributes. The id of a table's entry is the table's plus one.
mod id {
    pub const DEVICE_INDEX: u16 = 1;
    pub const DEVICE_NAME: u16 = 2;
    pub const PORT_INDEX: u16 = 3;
    pub const CAPABILITIES: u16 = 4;
    pub const NODE_GUID: u16 = 6;
    pub const SYSTEM_GUID: u16 = 7;
    pub const PORT_STATE: u16 = 12;
    pub const PHYSICAL_STATE: u16 = 13;
    pub const NODE_TYPE: u16 = 14;
    pub const SUMMARY_TABLE: u16 = 15;
    pub const SUMMARY_NAME: u16 = 17;
    pub const SUMMARY_COUNT: u16 = 18;
    pub const QP_TABLE: u16 = 19;
    pub const QP_NUMBER: u16 = 21;
    pub const SQ_PSN: u16 = 24;
    pub const QP_TYPE: u16 = 26;
    pub const QP_STATE: u16 = 27;
    pub const PID: u16 = 28;
    pub const CQ_TABLE: u16 = 35;
    pub const CQ_DEPTH: u16 = 37;
    pub const USERS: u16 = 38;
    pub const MR_TABLE: u16 = 40;
    pub const RKEY: u16 = 42;
    pub const LKEY: u16 = 43;
    pub const MR_LENGTH: u16 = 45;
    pub const PD_TABLE: u16 = 46;
    pub const PD_NUMBER: u16 = 60;
    pub const CQ_NUMBER: u16 = 61;
    pub const MR_NUMBER: u16 = 62;
    pub const CONTEXT_NUMBER: u16 = 64;
    pub const SHARED_NAMESPACES: u16 = 66;
    pub const NODE_KIND: u16 = 69;
    pub const NODE_NAME: u16 = 70;
    pub const NODE_ABI: u16 = 71;
    pub const NODE_NUMBERS: u16 = 72;
    pub const DRIVER: u16 = 73;
    pub const COUNTED_RESOURCE: u16 = 75;
    pub const COUNTER_TABLE: u16 = 80;
    pub const COUNTER_NAME: u16 = 82;
    pub const COUNTER_VALUE: u16 = 83;
    pub const CONTEXT_TABLE: u16 = 86;
    pub const COPY_ON_FORK: u16 = 93;
}

/// Few enough entries for a message to fit the 4 KiB buffer of a cautious reader.
const ENTRIES_PER_MESSAGE: usize = 32;

/// The header of every netlink message.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// Encoded attributes, one after another.
#[derive(Clone, Default)]
struct Attributes(Vec<u8>);

impl Attributes {
    fn bytes(mut self, id: u16, value: &[u8]) -> Self {
        self.0.extend_from_slice([4 + value.len() as u16, id].as_bytes());
        self.0.extend_from_slice(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    fn with(self, id: u16, value: impl IntoBytes + Immutable) -> Self {
        self.bytes(id, value.as_bytes())
    }

    fn number(self, id: u16, value: impl Into<u32>) -> Self {
        self.with(id, value.into())
    }

    fn text(self, id: u16, value: &str) -> Self {
        self.bytes(id, format!("{value}\0").as_bytes())
    }

    fn table(self, id: u16, entries: &[Self]) -> Self {
        self.bytes(id, &entries.iter().fold(Self::default(), |table, entry| table.bytes(id + 1, &entry.0)).0)
    }
}

/// The value of one attribute in a list.
fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([length, id], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..length.into())?;
        if id == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..)?;
    }
}

/// What one host's kernel can tell of.
pub struct Host<'a> {
    pub cluster: &'a Cluster,
    /// Its NICs.
    pub nics: Vec<NicId>,
    /// Lists the open contexts of a NIC.
    pub contexts: &'a dyn Fn(NicId) -> Vec<&'a Context>,
}

impl Host<'_> {
    /// The messages that answer a request from the socket `port`, one after another.
    pub fn answer(&self, request: &[u8], port: u32) -> Result<Vec<u8>> {
        let (asked, attributes) = Header::read_from_prefix(request).map_err(|_| Errno::INVAL)?;
        let has = |flags: libc::c_int| asked.flags & flags as u16 != 0;
        let mut messages = Vec::new();
        let mut add = |kind, flags: libc::c_int, payload: &[u8]| {
            let length = (size_of::<Header>() + payload.len()) as u32;
            let header = Header { length, kind, flags: flags as u16, sequence: asked.sequence, port };
            messages.extend_from_slice(&[header.as_bytes(), payload].concat());
        };
        let acknowledgement = |errno: i32| [(-errno).as_bytes(), asked.as_bytes()].concat();
        match self.replies(asked.kind, attributes, has(libc::NLM_F_DUMP)) {
            Ok(replies) if has(libc::NLM_F_DUMP) => {
                replies.iter().for_each(|reply| add(asked.kind, libc::NLM_F_MULTI, &reply.0));
                add(libc::NLMSG_DONE as u16, libc::NLM_F_MULTI, &[0; 4]);
            }
            Ok(replies) => {
                replies.iter().for_each(|reply| add(asked.kind, 0, &reply.0));
                if has(libc::NLM_F_ACK) {
                    add(libc::NLMSG_ERROR as u16, 0, &acknowledgement(0));
                }
            }
            Err(errno) => add(libc::NLMSG_ERROR as u16, 0, &acknowledgement(errno.raw_os_error())),
        }
        Ok(messages)
    }

    fn replies(&self, kind: u16, asked: &[u8], dump: bool) -> Result<Vec<Attributes>> {
        let mut nics = self.nics.iter().copied();
        let named = nics.find(|&nic| find(asked, id::DEVICE_INDEX) == Some((self.index(nic).0 as u32).as_bytes()));
        let one_port = find(asked, id::PORT_INDEX).is_none_or(|port| port == 1_u32.as_bytes());
        let named = named.filter(|_| one_port).ok_or(Errno::INVAL);
        let each = |describe: fn(&Self, NicId) -> Attributes| match dump {
            true => Ok(self.nics.iter().map(|&nic| describe(self, nic)).collect()),
            false => Ok(vec![describe(self, named?)]),
        };
        match kind {
            command::DEVICES => each(Self::device),
            command::SUMMARY => each(Self::summary),
            command::PORTS => Ok(vec![self.port(named?).with(id::PORT_STATE, 4_u8).with(id::PHYSICAL_STATE, 5_u8)]),
            command::SYSTEM => {
                Ok(vec![Attributes::default().with(id::SHARED_NAMESPACES, 1_u8).with(id::COPY_ON_FORK, 1_u8)])
            }
            command::NODE if find(asked, id::NODE_KIND) == Some(b"uverbs\0") => Ok(vec![self.node(named?)]),
            // EFA has none of these objects, and no counters that can be bound to a QP.
            command::CM_IDS | command::SRQS => named.map(|_| Vec::new()),
            command::STATISTICS if dump => named.map(|_| Vec::new()),
            command::STATISTICS if find(asked, id::COUNTED_RESOURCE).is_none() => Ok(vec![self.statistics(named?)]),
            command::QPS => self.resources(named?, id::QP_TABLE, id::QP_NUMBER, asked),
            command::CQS => self.resources(named?, id::CQ_TABLE, id::CQ_NUMBER, asked),
            command::MRS => self.resources(named?, id::MR_TABLE, id::MR_NUMBER, asked),
            command::PDS => self.resources(named?, id::PD_TABLE, id::PD_NUMBER, asked),
            command::CONTEXTS => self.resources(named?, id::CONTEXT_TABLE, id::CONTEXT_NUMBER, asked),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn index(&self, nic: NicId) -> DeviceIndex {
        DeviceIndex(self.cluster.fabric().index(nic))
    }

    /// The attributes that start every message about a device.
    fn heading(&self, nic: NicId) -> Attributes {
        let index = self.index(nic);
        Attributes::default()
            .number(id::DEVICE_INDEX, index.0 as u32)
            .text(id::DEVICE_NAME, &self.cluster.fabric().name(nic))
    }

    /// The heading and a 1, which is both the number of ports and the index of the only one.
    fn port(&self, nic: NicId) -> Attributes {
        self.heading(nic).number(id::PORT_INDEX, 1_u32)
    }

    fn device(&self, nic: NicId) -> Attributes {
        self.port(nic)
            .with(id::CAPABILITIES, 0_u64)
            .with(id::NODE_GUID, u64::from_be_bytes(self.cluster.fabric().guid(nic)))
            .with(id::SYSTEM_GUID, 0_u64)
            .with(id::NODE_TYPE, NODE_TYPE)
    }

    fn node(&self, nic: NicId) -> Attributes {
        let index = self.index(nic);
        Attributes::default()
            .with(id::NODE_NUMBERS, u64::from((CHAR_MAJOR << 8) | index.char_minor()))
            .with(id::NODE_ABI, u64::from(DRIVER_ABI))
            .text(id::NODE_NAME, &index.node_name())
            .number(id::DRIVER, DRIVER_ID)
    }

    fn statistics(&self, nic: NicId) -> Attributes {
        let entry = |(name, value): (&str, u64)| {
            Attributes::default().text(id::COUNTER_NAME, name).with(id::COUNTER_VALUE, value)
        };
        let counters: Vec<_> = self.cluster.port_counters(nic).named().map(entry).collect();
        self.port(nic).table(id::COUNTER_TABLE, &counters)
    }

    fn summary(&self, nic: NicId) -> Attributes {
        let count = |table| self.entries(nic, table).len() as u64;
        let counts = [
            ("pd", count(id::PD_TABLE)),
            ("cq", count(id::CQ_TABLE)),
            ("qp", count(id::QP_TABLE)),
            ("cm_id", 0),
            ("mr", count(id::MR_TABLE)),
            ("ctx", count(id::CONTEXT_TABLE)),
            ("srq", 0),
        ];
        let entry = |(name, count)| Attributes::default().text(id::SUMMARY_NAME, name).with(id::SUMMARY_COUNT, count);
        self.heading(nic).table(id::SUMMARY_TABLE, &counts.map(entry))
    }

    /// All of a table, or the one entry whose attribute `number` has the value that was asked for.
    fn resources(&self, nic: NicId, table: u16, number: u16, asked: &[u8]) -> Result<Vec<Attributes>> {
        let entries = self.entries(nic, table);
        let Some(wanted) = find(asked, number) else {
            return Ok(entries.chunks(ENTRIES_PER_MESSAGE).map(|some| self.heading(nic).table(table, some)).collect());
        };
        let entry = entries.iter().find(|entry| find(&entry.0, number) == Some(wanted)).ok_or(Errno::NOENT)?;
        Ok(vec![Attributes([&self.heading(nic).0[..], &entry.0].concat())])
    }

    fn entries(&self, nic: NicId, table: u16) -> Vec<Attributes> {
        let mut entries = Vec::new();
        for context in (self.contexts)(nic) {
            let Some(uar) = context.uar else { continue };
            let owned = Attributes::default().with(id::PID, context.owner.pid()).number(id::CONTEXT_NUMBER, uar);
            if table == id::CONTEXT_TABLE {
                entries.push(owned);
            } else {
                entries.extend(context.objects.iter().filter_map(|(_, object)| entry(context, object, table, &owned)));
            }
        }
        entries
    }
}

/// An object's entry in a table, if it belongs there. `owned` names its process and context.
fn entry(context: &Context, object: &Object, table: u16, owned: &Attributes) -> Option<Attributes> {
    const UD: u8 = 4;
    const DRIVER_SPECIFIC: u8 = 0xff;
    Some(match (table, *object) {
        (id::PD_TABLE, Object::Pd(number)) => {
            let users = context.objects.iter().filter(|(_, other)| other.pd() == Some(number)).count();
            owned.clone().number(id::PD_NUMBER, number).with(id::USERS, users as u64)
        }
        (id::CQ_TABLE, Object::Cq { number, depth, .. }) => {
            let users = context.qps().flat_map(|qp| qp.cqs).filter(|&cq| cq == number).count();
            owned.clone().number(id::CQ_NUMBER, number).number(id::CQ_DEPTH, depth).with(id::USERS, users as u64)
        }
        (id::MR_TABLE, Object::Mr { key, pd, length }) => {
            let keys = owned.clone().number(id::MR_NUMBER, key).number(id::LKEY, key).number(id::RKEY, key);
            keys.with(id::MR_LENGTH, length).number(id::PD_NUMBER, pd)
        }
        (id::QP_TABLE, Object::Qp(qp)) => Attributes::default()
            .number(id::PORT_INDEX, 1_u32)
            .number(id::QP_NUMBER, qp.number)
            .with(id::QP_TYPE, if qp.transport == Transport::Ud { UD } else { DRIVER_SPECIFIC })
            .with(id::QP_STATE, qp.state as u8)
            .number(id::SQ_PSN, qp.sq_psn)
            .number(id::PD_NUMBER, qp.pd)
            .with(id::PID, qp.pid),
        _ => return None,
    })
}
