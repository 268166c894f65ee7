// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The table of commands: how each is addressed, and which attributes it takes.

use efa_sim_model::profile::Profile;

use super::abi::{CreateAh, DeviceAttributes, Header, ModifyQp, QpAttributes, QueryQp, RegisterMr};
use super::call::Shape::{AtLeast, Exactly, Extensible, Flags, Object};
use super::call::{CORE_IN, CORE_OUT, Call, DRIVER_IN, DRIVER_OUT, Shape, Spec, require};
use super::command::Command;
use super::{counter, cq, domain, qp, query};
use crate::{Errno, Result};

const WRITE_COMMAND: u16 = 2;
const EXTENDED: u32 = 0x8000_0000;
const COMMAND_NUMBER: u32 = 0xff;

const DEVICE: u16 = 0;
const PD: u16 = 1;
const CQ: u16 = 3;
const QP: u16 = 4;
const AH: u16 = 6;
const MR: u16 = 7;
const ASYNC_EVENT: u16 = 16;
const COUNTER: u16 = 19;

type Handler = fn(&mut Command<'_>) -> Result<()>;

/// One command: its name in traces and faults, its handler, and how an ioctl selects it.
pub struct Entry {
    pub name: &'static str,
    pub handler: Handler,
    address: Address,
}

enum Address {
    Method {
        object: u16,
        method: u16,
        specs: &'static [Spec],
    },
    /// A command of the older `write()` interface, with the least sizes of its two halves.
    Write {
        number: u32,
        request: usize,
        response: usize,
    },
}

const fn method(name: &'static str, handler: Handler, object: u16, method: u16, specs: &'static [Spec]) -> Entry {
    Entry { name, handler, address: Address::Method { object, method, specs } }
}

const fn write(name: &'static str, handler: Handler, number: u32, request: usize, response: usize) -> Entry {
    Entry { name, handler, address: Address::Write { number, request, response } }
}

const fn must(id: u16, shape: Shape) -> Spec {
    Spec { id, shape, required: true }
}

const fn may(id: u16, shape: Shape) -> Spec {
    Spec { id, shape, required: false }
}

const U16: Shape = Exactly(2);
const U32: Shape = Exactly(4);
const U64: Shape = Exactly(8);
const HANDLE: Spec = must(0, Object);
const UDATA_IN: Spec = may(DRIVER_IN, AtLeast(0));
const UDATA_OUT: Spec = may(DRIVER_OUT, AtLeast(0));

const INVOKE_WRITE: &[Spec] =
    &[may(CORE_IN, AtLeast(4)), may(CORE_OUT, AtLeast(0)), must(WRITE_COMMAND, U64), UDATA_IN, UDATA_OUT];

// The handlers name the attributes; here they go by number, in the kernel's order.
#[rustfmt::skip]
static COMMANDS: &[Entry] = &[
    method("get-context", query::get_context, DEVICE, 3, &[may(0, U32), may(1, U64), UDATA_IN, UDATA_OUT]),
    method("alloc-async-event", cq::alloc_async_event, ASYNC_EVENT, 0, &[HANDLE]),
    write("query-device", query::device, 1, 8, size_of::<DeviceAttributes>()),
    write("query-device-ex", query::device_ex, EXTENDED | 1, 0, 0),
    method("query-port", query::port, DEVICE, 2, &[must(0, U64), must(1, AtLeast(48))]),
    method("query-gid-table", query::gid_table, DEVICE, 5, &[
        must(0, U64), may(1, Flags), must(2, AtLeast(0)), must(3, U64),
    ]),
    method("query-gid", query::gid, DEVICE, 6, &[
        must(0, U64), must(1, U64), must(2, Flags), must(3, AtLeast(32)),
    ]),
    method("query-port-speed", query::port_speed, DEVICE, 7, &[must(0, U64), must(1, U64)]),

    write("alloc-pd", domain::alloc_pd, 3, 8, 4),
    method("dealloc-pd", |command| command.destroy("pd").map(drop), PD, 0, &[HANDLE]),
    write("create-ah", domain::create_ah, 5, size_of::<CreateAh>(), 4),
    method("destroy-ah", |command| command.destroy("ah").map(drop), AH, 0, &[HANDLE]),
    write("reg-mr", domain::register, 9, size_of::<RegisterMr>(), 12),
    method("reg-dmabuf-mr", domain::register_dmabuf, MR, 4, &[
        HANDLE, must(1, Object), must(2, U64), must(3, U64), must(4, U64), must(5, U32),
        may(6, Flags), must(7, U32), must(8, U32),
    ]),
    method("query-mr", domain::query_mr, MR, 0x1000, &[
        must(0x1000, Object), must(0x1001, U16), must(0x1002, U16), must(0x1003, U16),
        must(0x1004, U16),
    ]),
    method("dereg-mr", |command| command.destroy("mr").map(drop), MR, 1, &[HANDLE]),

    write("create-comp-channel", cq::create_channel, 17, 8, 4),
    method("create-cq", cq::create, CQ, 0, &[
        HANDLE, must(1, U32), must(2, U64), may(3, Object), must(4, U32), may(5, Flags),
        must(6, U32), may(7, Object), may(8, U64), may(9, U64), may(10, Object), may(11, U64),
        UDATA_IN, UDATA_OUT,
    ]),
    method("destroy-cq", cq::destroy, CQ, 1, &[HANDLE, must(1, U64)]),

    method("create-qp", qp::create, QP, 0, &[
        HANDLE, may(1, Object), may(2, Object), may(3, Object), may(4, Object), may(5, Object),
        may(6, Object), must(7, U64), must(8, Extensible(20)), must(9, U64), may(10, Flags),
        may(11, U32), may(12, Object), must(13, AtLeast(20)), must(14, U32), UDATA_IN, UDATA_OUT,
    ]),
    write("query-qp", qp::query, 25, size_of::<QueryQp>(), size_of::<QpAttributes>()),
    write("modify-qp", qp::modify, 26, size_of::<ModifyQp>(), 0),
    method("destroy-qp", qp::destroy, QP, 1, &[HANDLE, must(1, U32)]),

    method("query-counter-caps", counter::query_caps, DEVICE, 8, &[may(0, U32), may(1, U64), may(2, U32)]),
    method("create-counter", counter::create, COUNTER, 0, &[
        HANDLE, must(0x1000, Extensible(32)), must(0x1001, Extensible(32)),
    ]),
    method("destroy-counter", |command| command.destroy("counter").map(drop), COUNTER, 1, &[HANDLE]),
    method("modify-counter", counter::modify, COUNTER, 2, &[HANDLE, must(1, U64), must(2, U64), must(3, U64)]),
    method("read-counter", counter::read, COUNTER, 3, &[HANDLE, must(1, U64), must(2, U64)]),
    method("attach-counter", counter::attach, QP, 2, &[HANDLE, must(1, Object), must(2, Flags)]),
];

/// The name of every command, as the trace and the `command` fault have it.
pub fn names() -> Vec<&'static str> {
    COMMANDS.iter().map(|entry| entry.name).collect()
}

/// A profile without a feature also has a kernel from before it, unless it says otherwise.
fn is_known(profile: &Profile, name: &str) -> bool {
    match name {
        "query-port-speed" => profile.port_speed,
        _ => profile.counters || profile.counter_commands || !name.contains("counter"),
    }
}

/// Finds the command that a header names, and has `read` fetch its attributes.
pub fn decode(
    profile: &Profile,
    header: &Header,
    read: impl FnOnce(&[Spec]) -> Result<Call>,
) -> Result<(&'static Entry, Call)> {
    if (header.object, header.method) == (DEVICE, 0) {
        return decode_write(read(INVOKE_WRITE)?);
    }
    for entry in COMMANDS {
        if let Address::Method { object, method, specs } = entry.address {
            if (object, method) == (header.object, header.method) && is_known(profile, entry.name) {
                return Ok((entry, read(specs)?));
            }
        }
    }
    Err(Errno::PROTONOSUPPORT)
}

fn decode_write(call: Call) -> Result<(&'static Entry, Call)> {
    let wanted = call.flags(WRITE_COMMAND, EXTENDED | COMMAND_NUMBER)?;
    for entry in COMMANDS {
        match entry.address {
            Address::Write { number, request, response } if number == wanted => {
                require(call.length(CORE_IN) >= request && call.length(CORE_OUT) >= response, Errno::NOSPC)?;
                return Ok((entry, call));
            }
            _ => {}
        }
    }
    Err(Errno::OPNOTSUPP)
}
