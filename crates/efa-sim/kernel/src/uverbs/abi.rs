// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The structures of the uverbs and EFA kernel interfaces. Runs of fields that EFA never uses are
//! folded into one.

use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! structures {
    ($($name:ident: $size:literal { $($field:ident: $type:ty),* $(,)? })*) => {$(
        /// A structure of the kernel's interface, laid out as Linux's headers have it.
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

structures! {
    Header: 24 {
        length: u16, object: u16, method: u16, attributes: u16, reserved1: u64, driver: u32,
        reserved2: u32,
    }
    Attribute: 16 { id: u16, length: u16, flags: u16, reserved: u16, data: u64 }

    DeviceAttributes: 176 {
        firmware: [u8; 8], node_guid: [u8; 8], system_guid: [u8; 8], max_mr_size: u64,
        page_sizes: u64, vendor: u32, part: u32, hardware: u32, max_qp: u32, max_qp_wr: u32,
        flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32,
        max_pd: u32, atomics_to_multicast: [u32; 14], max_ah: u32, fmr_and_srq: [u32; 5],
        max_pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
    }
    DeviceAttributesEx: 304 {
        base: DeviceAttributes, comp_mask: u32, response_length: u32, unused: [u64; 15],
    }
    PortAttributes: 48 {
        capabilities: u32, max_message_size: u32, violations: [u32; 2], gids: u32, pkeys: u16,
        lids: [u16; 2], state: u8, max_mtu: u8, active_mtu: u8, lmc: u8, virtual_lanes: u8,
        subnet_manager: [u8; 3], width: u8, speed: u8, physical_state: u8, link_layer: u8,
        flags: [u8; 6], speed_ex: u32,
    }
    GidEntry: 32 { gid: [u8; 16], index: u32, port: u32, kind: u32, interface: u32 }
    RegisterMr: 40 { response: u64, start: u64, length: u64, iova: u64, pd: u32, access: u32 }
    CreateAh: 56 {
        response: u64, user_handle: u64, pd: u32, reserved: u32, gid: [u8; 16], flow_label: u32,
        source_gid_index: u8, route: [u8; 8], is_global: u8, port: u8, padding: u8,
    }
    QpCaps: 20 { send_wr: u32, recv_wr: u32, send_sge: u32, recv_sge: u32, inline: u32 }
    QueryQp: 16 { response: u64, qp: u32, mask: u32 }
    QpAttributes: 128 {
        paths: [[u8; 32]; 2], caps: QpCaps, qkey: u32, rq_psn: u32, sq_psn: u32, connection: [u32; 3],
        state: u8, current_state: u8, path: [u8; 6], port: u8, retries: [u8; 2], rnr_retry: u8,
        alternate: [u8; 2], signal_all: u8, reserved: [u8; 5],
    }
    ModifyQp: 112 {
        paths: [[u8; 32]; 2], qp: u32, mask: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        connection: [u32; 2], pkey_index: u16, alternate_pkey_index: u16, state: u8,
        current_state: u8, path: [u8; 6], port: u8, retries: [u8; 2], rnr_retry: u8,
        alternate_port: u8, reserved: [u8; 3],
    }
    BufferDescriptor: 32 {
        kind: u32, descriptor: i32, flags: u32, optional_flags: u32, address: u64, length: u64,
    }

    EfaContextReply: 24 {
        comp_mask: u32, udata_commands: u32, sub_cqs: u16, inline_size: u16, max_llq_size: u32,
        max_tx_batch: u16, min_sq_wr: u16, inline_size_ex: u16, reserved: u16,
    }
    EfaDeviceReply: 24 {
        comp_mask: u32, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16,
        max_rdma_size: u32, capabilities: u32,
    }
    EfaNumberReply: 8 { comp_mask: u32, number: u16, reserved: u16 }
    EfaCreateCq: 16 { comp_mask: u32, entry_size: u32, sub_cqs: u16, flags: u8, reserved: [u8; 5] }
    EfaCqReply: 40 {
        comp_mask: u32, reserved1: u32, ring_key: u64, ring_size: u64, number: u16, reserved2: u16,
        doorbell_offset: u32, doorbell_key: u64,
    }
    EfaCreateQp: 24 {
        comp_mask: u32, rq_ring_size: u32, sq_ring_size: u32, driver_type: u32, flags: u16,
        service_level: u8, reserved: [u8; 5],
    }
    EfaQpReply: 64 {
        comp_mask: u32, rq_doorbell_offset: u32, sq_doorbell_offset: u32, llq_offset: u32,
        rq_key: u64, rq_size: u64, rq_doorbell_key: u64, sq_doorbell_key: u64, llq_key: u64,
        send_sub_cq: u16, recv_sub_cq: u16, reserved: u32,
    }
}

/// Packs booleans into a mask, the first as bit 0.
pub fn mask<const N: usize>(bits: [bool; N]) -> u32 {
    bits.iter().rev().fold(0, |mask, &bit| (mask << 1) | u32::from(bit))
}
