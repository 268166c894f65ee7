// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Setting up a context, and questions about the device and its port.

use super::abi::{
    DeviceAttributes, DeviceAttributesEx, EfaContextReply, EfaDeviceReply, GidEntry, PortAttributes, mask,
};
use super::call::{CORE_OUT, DRIVER_IN, DRIVER_OUT, require};
use super::command::Command;
use crate::identity::VENDOR_ID;
use crate::{Errno, Result};

/// The command behind `ibv_open_device`.
pub fn get_context(command: &mut Command<'_>) -> Result<()> {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    let [vectors, core_support] = [0, 1];
    let profile = command.cluster.profile();
    let acknowledged: u32 = command.call.input(DRIVER_IN)?;
    let needed = mask([profile.max_tx_batch != 0, profile.min_sq_wr != 0]);
    require(acknowledged & needed == needed, Errno::OPNOTSUPP)?;
    command.call.output(vectors, profile.comp_vectors);
    command.call.output(core_support, OPTIONAL_MR_ACCESS);
    let reply = EfaContextReply {
        udata_commands: mask([profile.query_device_udata, profile.ah_udata]),
        sub_cqs: profile.sub_cqs,
        inline_size: profile.inline_size,
        max_llq_size: profile.max_llq_size,
        max_tx_batch: profile.max_tx_batch,
        min_sq_wr: profile.min_sq_wr,
        inline_size_ex: profile.inline_size_ex,
        ..EfaContextReply::default()
    };
    command.call.output(DRIVER_OUT, reply);
    command.context.uar = Some(command.admin(|admin| admin.alloc_uar())?);
    Ok(())
}

fn device_attributes(command: &Command<'_>) -> DeviceAttributes {
    let profile = command.cluster.profile();
    DeviceAttributes {
        node_guid: command.cluster.fabric().guid(command.context.nic),
        max_mr_size: profile.max_mr_size,
        page_sizes: 0xffff_f000,
        vendor: VENDOR_ID.into(),
        part: profile.part_id.into(),
        hardware: profile.part_id.into(),
        max_qp: profile.max_qp,
        max_qp_wr: profile.max_sq_depth.min(profile.max_rq_depth),
        max_sge: profile.max_sq_sge.min(profile.max_rq_sge).into(),
        max_sge_rd: profile.max_rdma_sge.into(),
        max_cq: profile.max_cq,
        max_cqe: profile.max_cq_depth,
        max_mr: profile.max_mr,
        max_pd: profile.max_pd,
        max_ah: profile.max_ah,
        max_pkeys: 1,
        ports: 1,
        ..DeviceAttributes::default()
    }
}

/// The command behind `ibv_query_device`.
pub fn device(command: &mut Command<'_>) -> Result<()> {
    command.call.output_padded(CORE_OUT, device_attributes(command));
    Ok(())
}

/// The command behind `ibv_query_device_ex`.
pub fn device_ex(command: &mut Command<'_>) -> Result<()> {
    let profile = command.cluster.profile();
    require(command.call.request::<u64>()? == 0, Errno::INVAL)?;
    command.refuse_driver_input()?;
    let response_length = command.call.length(CORE_OUT).min(size_of::<DeviceAttributesEx>()) as u32;
    let attributes =
        DeviceAttributesEx { base: device_attributes(command), response_length, ..DeviceAttributesEx::default() };
    command.call.output_padded(CORE_OUT, attributes);
    let reply = EfaDeviceReply {
        comp_mask: 0,
        max_sq_wr: profile.max_sq_depth,
        max_rq_wr: profile.max_rq_depth,
        max_sq_sge: profile.max_sq_sge,
        max_rq_sge: profile.max_rq_sge,
        max_rdma_size: profile.max_rdma_size,
        capabilities: mask([
            profile.rdma_read,
            profile.rnr_retry,
            profile.cq_notifications,
            profile.cq_sgid,
            profile.data_polling_128,
            profile.rdma_write,
            profile.unsolicited_write_recv,
            profile.cq_external_memory,
            profile.counters,
            profile.request_id_64,
        ]),
    };
    if profile.query_device_udata {
        command.call.output(DRIVER_OUT, reply);
    }
    Ok(())
}

/// The port commands all take the port's number as attribute 0.
fn check_port(command: &Command<'_>) -> Result<()> {
    require(command.call.input::<u64>(0)? == 1, Errno::INVAL)
}

/// The InfiniBand width and speed codes that the driver gives a link.
fn width_and_speed(gbps: u16) -> (u8, u8) {
    let [x1, x4, x8, x12] = [1, 2, 4, 8];
    let [ddr, fdr10, edr, hdr] = [2, 8, 32, 64];
    match gbps {
        400.. => (x8, hdr),
        200.. => (x4, hdr),
        120.. => (x12, fdr10),
        100.. => (x4, edr),
        60.. => (x12, ddr),
        50.. => (x1, hdr),
        40.. => (x4, fdr10),
        _ => (x1, edr),
    }
}

/// The command behind `ibv_query_port`.
pub fn port(command: &mut Command<'_>) -> Result<()> {
    const RESPONSE: u16 = 1;
    const ACTIVE: u8 = 4;
    const LINK_UP: u8 = 5;
    check_port(command)?;
    let (width, speed) = width_and_speed(command.cluster.profile().link_gbps);
    // 1 stands for 256 bytes, and 5 for 4096.
    let mtu = (command.cluster.profile().max_message_size.ilog2() - 7).min(5) as u8;
    let attributes = PortAttributes {
        max_message_size: command.cluster.profile().max_message_size,
        gids: 1,
        pkeys: 1,
        state: ACTIVE,
        max_mtu: mtu,
        active_mtu: mtu,
        lmc: 1,
        virtual_lanes: 1,
        width,
        speed,
        physical_state: LINK_UP,
        speed_ex: speed.into(),
        ..PortAttributes::default()
    };
    command.call.output_padded(RESPONSE, attributes);
    Ok(())
}

/// The command behind `ibv_query_port_speed`.
pub fn port_speed(command: &mut Command<'_>) -> Result<()> {
    const HUNDREDS_OF_MEGABITS: u16 = 1;
    check_port(command)?;
    command.call.output(HUNDREDS_OF_MEGABITS, u64::from(command.cluster.profile().link_gbps) * 10);
    Ok(())
}

fn gid_entry(command: &Command<'_>) -> GidEntry {
    GidEntry { gid: command.cluster.fabric().gid(command.context.nic), port: 1, ..GidEntry::default() }
}

/// The command behind `ibv_query_gid_ex`.
pub fn gid(command: &mut Command<'_>) -> Result<()> {
    let [index, flags, entry] = [1, 2, 3];
    check_port(command)?;
    require(command.call.input::<u64>(index)? == 0 && command.call.input::<u64>(flags)? == 0, Errno::INVAL)?;
    command.call.output_padded(entry, gid_entry(command));
    Ok(())
}

/// The command behind `ibv_query_gid_table`.
pub fn gid_table(command: &mut Command<'_>) -> Result<()> {
    let [entry_size, flags, entries, count] = [0, 1, 2, 3];
    let (entry_size, room) = (command.call.input::<u64>(entry_size)?, command.call.length(entries) as u64);
    require(command.call.input::<u64>(flags)? == 0, Errno::INVAL)?;
    require(room != 0 && room.checked_rem(entry_size) == Some(0), Errno::INVAL)?;
    command.call.output_padded(entries, gid_entry(command));
    command.call.output(count, 1_u64);
    Ok(())
}
