// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the device says about itself: its profile as features, and its traffic as statistics.

use efa_sim_model::Cluster;
use efa_sim_model::admin::{CounterEvents, Refusal};
use efa_sim_model::fabric::NicId;
use efa_sim_model::profile::Profile;
use efa_sim_model::report::PortCounters;

use super::bars::{DOORBELL_BAR, PAGE};
use super::commands::packed;

const DEVICE: u8 = 1;
pub const ASYNC_EVENTS: u8 = 2;
const NETWORK: u8 = 3;
const QUEUES: u8 = 4;
const HINTS: u8 = 5;
pub const HOST_INFO: u8 = 6;
const EVENT_QUEUES: u8 = 7;
const MORE_QUEUES: u8 = 9;

/// Fatal errors, warnings, notifications and keep-alives. The driver wants all four on offer.
pub const ASYNC_GROUPS: u32 = 0b1_1110;
/// Every size of page from 4 KiB to 2 GiB.
pub const PAGE_SIZES: u64 = 0xffff_f000;
pub const ADDRESS_BITS: u8 = 64;
/// The deepest that a command can ask for. An event queue has no consumer index to guard it.
pub const EVENT_QUEUE_DEPTH: u32 = 1 << 15;

/// For each bit of a counter's events: the bit of the operation in verbs' mask, and whether it is its errors.
#[rustfmt::skip]
const COUNTER_EVENTS: [(u32, bool); 10] = [
    (0, false), (0, true), // Send.
    (1, false), (1, true), // Receive.
    (2, false), (2, true), // Read.
    (4, false), (4, true), // Write.
    (3, false),            // Remote read.
    (5, false),            // Remote write.
];

/// Translates the events of a command that attaches or detaches a counter.
pub fn counter_events(mask: u32) -> Result<CounterEvents, Refusal> {
    let operations = |errors: bool| {
        let chosen =
            COUNTER_EVENTS.iter().enumerate().filter(|(bit, event)| (mask >> bit) & 1 != 0 && event.1 == errors);
        chosen.map(|(_, (operation, _))| 1 << operation).sum()
    };
    let events = CounterEvents { completions: operations(false), errors: operations(true) };
    if mask >> COUNTER_EVENTS.len() == 0 { Ok(events) } else { Err(Refusal::IllegalParameter) }
}

/// How many event queues the device has. A command names a queue's vector in one byte.
pub fn event_queues(profile: &Profile) -> u16 {
    if profile.cq_notifications { profile.comp_vectors.min(u8::MAX.into()) as u16 } else { 0 }
}

/// How many MSI-X vectors the device has: one for the admin queue, and one for each event queue.
pub fn vectors(profile: &Profile) -> u16 {
    1 + event_queues(profile)
}

/// The most pages that one region may have.
pub fn max_mr_pages(profile: &Profile) -> u32 {
    profile.max_mr_size.div_ceil(PAGE).try_into().unwrap_or(u32::MAX)
}

fn is_offered(profile: &Profile, id: u8) -> bool {
    match id {
        DEVICE..=HOST_INFO => true,
        EVENT_QUEUES => profile.cq_notifications,
        MORE_QUEUES => profile.inline_size_ex != 0 || profile.counters,
        _ => false,
    }
}

/// The answer to a command that gets the feature `id`.
pub fn feature(cluster: &Cluster, nic: NicId, id: u8, enabled_groups: u32) -> Result<Vec<u8>, Refusal> {
    const COMPLETION_EVENTS: u32 = 1;
    let profile = cluster.profile();
    Ok(match id {
        _ if !is_offered(profile, id) => return Err(Refusal::Unsupported),
        DEVICE => device(profile, cluster.fabric().guid(nic)),
        ASYNC_EVENTS => packed![ASYNC_GROUPS, enabled_groups],
        NETWORK => packed![cluster.fabric().gid(nic), profile.max_message_size],
        QUEUES => queues(profile),
        // Zeros leave the driver with its own timeouts.
        HINTS => Vec::new(),
        EVENT_QUEUES => packed![u32::from(event_queues(profile)), EVENT_QUEUE_DEPTH, COMPLETION_EVENTS],
        MORE_QUEUES => more_queues(profile),
        _ => return Err(Refusal::Unsupported),
    })
}

fn device(profile: &Profile, guid: [u8; 8]) -> Vec<u8> {
    let features: u64 = (0..64).filter(|&id| is_offered(profile, id)).map(|id| 1 << id).sum();
    let [firmware_version, admin_api_version, device_version] = [0_u32, 1, 0];
    let capabilities = [
        (0, profile.rdma_read),
        (1, profile.rnr_retry),
        (2, profile.data_polling_128),
        (3, profile.rdma_write),
        (4, profile.unsolicited_write_recv),
        (5, profile.counters),
        (10, profile.request_id_64),
    ];
    let capabilities: u32 = capabilities.iter().map(|&(bit, present)| u32::from(present) << bit).sum();
    packed![
        features,
        PAGE_SIZES,
        [firmware_version, admin_api_version, device_version],
        DOORBELL_BAR as u16,
        [ADDRESS_BITS; 2],
        capabilities,
        profile.max_rdma_size,
        guid,
        profile.link_gbps,
    ]
}

fn queues(profile: &Profile) -> Vec<u8> {
    packed![
        [profile.max_qp, profile.max_sq_depth, profile.inline_size.into(), profile.max_rq_depth],
        [profile.max_cq, profile.max_cq_depth],
        [profile.sub_cqs, profile.min_sq_wr, profile.max_sq_sge, profile.max_rq_sge],
        [profile.max_mr, max_mr_pages(profile), profile.max_pd, profile.max_ah, profile.max_llq_size],
        [profile.max_rdma_sge, profile.max_tx_batch],
    ]
}

fn more_queues(profile: &Profile) -> Vec<u8> {
    let inline_size = packed![profile.inline_size.max(profile.inline_size_ex), [0_u8; 6]];
    if !profile.counters {
        return inline_size;
    }
    let events = COUNTER_EVENTS.iter().enumerate();
    let events: u32 = events.map(|(bit, (operation, _))| ((profile.counter_ops >> operation) & 1) << bit).sum();
    // The driver makes each counter of verbs from two of the device's.
    [inline_size, packed![events, 2 * profile.max_counters, profile.max_counter_value]].concat()
}

/// The answer to a command that gets one kind of statistics.
pub fn statistics(port: &PortCounters, kind: u8) -> Result<Vec<u8>, Refusal> {
    Ok(match kind {
        0 => packed![port.tx_bytes, port.tx_pkts, port.rx_bytes, port.rx_pkts, port.rx_drops],
        1 => packed![port.send_bytes, port.send_wrs, port.recv_bytes, port.recv_wrs],
        2 => packed![port.rdma_read_wrs, port.rdma_read_bytes, port.rdma_read_wr_err, port.rdma_read_resp_bytes],
        3 => packed![port.rdma_write_wrs, port.rdma_write_bytes, port.rdma_write_wr_err, port.rdma_write_recv_bytes],
        4 => packed![
            port.retrans_bytes,
            port.retrans_pkts,
            port.retrans_timeout_events,
            port.unresponsive_remote_events,
            port.impaired_remote_conn_events,
        ],
        _ => return Err(Refusal::IllegalParameter),
    })
}
