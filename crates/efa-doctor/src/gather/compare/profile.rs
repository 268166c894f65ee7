// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Reads a device's limits and capabilities as the keys of a profile of `efa-sim`.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use efa_rs::{Access, Capability, CounterLimits, Domain, Endpoint, Options, Region};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::link;
use super::trouble::Result;
use crate::gather::sysfs::Sysfs;

/// The bytes of a request of the ordinary size.
const REQUEST_BYTES: u32 = 64;
/// A profile places rings and doorbells within this many bytes.
const PAGE: usize = 4096;
/// The keys that no verb shows, or only by filling the device or timing its failures.
const UNREADABLE: [&str; 5] =
    ["max_contexts", "page_budget", "counter_commands", "rnr_timer_us", "response_timeout_us"];

/// The value of each key, which is null if it could not be read.
#[derive(Serialize, Deserialize)]
pub struct Profile(pub BTreeMap<String, Value>);

/// Queries the domain's device, and a few idle QPs on it. `libibverbs` is the release, such as `56.1`.
pub fn read(domain: &Domain, libibverbs: Option<&str>) -> Result<Profile> {
    let (device, limits) = (domain.device(), domain.device().limits());
    let shallow = Endpoint::new(domain, &link::options(1))?;
    let traits = shallow.traits();
    // A deep send queue shows the limit on a batch, and a deep CQ how many rings it has.
    let send_depth = limits.send_depth.min(traits.send_ring_requests.unwrap_or(256)).min(limits.cq_depth / 2).min(1024);
    let receive_depth = (limits.receive_depth / limits.receive_sges.max(1)).min(limits.cq_depth / 2).min(1024);
    let deep = Endpoint::new(domain, &Options { send_depth, receive_depth, ..link::options(1) })?;
    let (shallow, deep) = (shallow.layout().ok(), deep.layout().ok());
    let deep = deep.as_ref();
    let counters = CounterLimits::of(device)?;
    let counters = counters.as_ref();
    let rate = Sysfs::locate().attribute(device.name(), "ports/1/rate");
    // The send queue's own limit on its depth can hide room that only wide requests use.
    let ring_units = traits.send_ring_requests.max(traits.wide_send_ring_requests.map(|requests| 2 * requests));
    let has = |capability| json!(device.has(capability));
    // An older libibverbs hides a capability, so its absence there says nothing of the device.
    let release = libibverbs.and_then(|release| release.split('.').next()?.parse::<u32>().ok());
    let since = |first: u32, is_shown: bool| json!((is_shown || release >= Some(first)).then_some(is_shown));
    let keys = [
        ("part_id", json!(device.part())),
        ("link_gbps", json!(rate.and_then(|rate| rate.split([' ', '.']).next()?.parse::<u16>().ok()))),
        ("max_qp", json!(limits.qps)),
        ("max_cq", json!(limits.cqs)),
        ("max_pd", json!(limits.pds)),
        ("max_ah", json!(limits.ahs)),
        ("max_mr", json!(limits.mrs)),
        ("max_cq_depth", json!(limits.cq_depth)),
        ("max_sq_depth", json!(limits.send_depth)),
        ("max_rq_depth", json!(limits.receive_depth)),
        ("max_sq_sge", json!(limits.send_sges)),
        ("max_rq_sge", json!(limits.receive_sges)),
        ("max_rdma_sge", json!(limits.rdma_sges)),
        ("inline_size", json!(limits.inline_bytes)),
        (
            "inline_size_ex",
            json!(if limits.wide_inline_bytes > limits.inline_bytes { limits.wide_inline_bytes } else { 0 }),
        ),
        ("max_message_size", json!(limits.message_bytes)),
        ("max_rdma_size", json!(limits.rdma_bytes)),
        // TOML's integers are signed.
        ("max_mr_size", json!(limits.mr_bytes.min(i64::MAX as u64))),
        ("rdma_read", has(Capability::RdmaRead)),
        ("rdma_write", has(Capability::RdmaWrite)),
        ("rnr_retry", has(Capability::RnrRetry)),
        ("cq_sgid", has(Capability::SourceGid)),
        ("cq_external_memory", since(59, device.has(Capability::CqInDmabuf))),
        ("unsolicited_write_recv", has(Capability::UnsolicitedWriteReceive)),
        ("cq_notifications", json!(device.has_events()?)),
        ("counters", since(65, counters.is_some())),
        ("max_counters", json!(counters.map(|it| it.counters))),
        ("max_counter_value", json!(counters.map(|it| it.max_value.min(i64::MAX as u64)))),
        ("counter_ops", json!(counters.map(|it| it.operations.iter().map(|&kind| 1 << kind as u32).sum::<u32>()))),
        ("comp_vectors", json!(traits.completion_vectors)),
        ("max_llq_size", json!(ring_units.map(|units| units * REQUEST_BYTES))),
        ("data_polling_128", since(46, traits.has_whole_128_byte_blocks == Some(true))),
        ("port_speed", json!(traits.reports_port_speed)),
        ("dmabuf", json!(traits.has_dmabuf)),
        ("netlink", json!(traits.has_netlink)),
        // Without either reply from the kernel, the two ends could not have been connected.
        ("ah_udata", json!(true)),
        ("query_device_udata", json!(true)),
        ("memlock", json!(counts_locked_memory(domain))),
        ("qp_number_reuse", json!(reuses_qp_numbers(domain)?)),
        ("min_sq_wr", json!(shallow.map(|it| if it.send_requests > 1 { it.send_requests } else { 0 }))),
        // The provider also keeps a batch below the ring's size, which is no limit of the device's.
        ("max_tx_batch", json!(deep.map(|it| if it.batch + 1 < it.send_requests { it.batch } else { 0 }))),
        ("sub_cqs", json!(deep.and_then(|it| it.cq_rings))),
        ("request_id_64", json!(deep.map(|it| it.has_64_bit_ids))),
        ("llq_offset", json!(deep.map(|it| it.send_ring % PAGE))),
        ("sq_doorbell_offset", json!(deep.map(|it| it.send_doorbell % PAGE))),
        ("rq_doorbell_offset", json!(deep.map(|it| it.receive_doorbell % PAGE))),
        ("cq_doorbell", json!(deep.map(|it| it.cq_doorbell.is_some()))),
        ("cq_doorbell_offset", json!(deep.and_then(|it| it.cq_doorbell).map(|address| address % PAGE))),
    ];
    let keys = keys.into_iter().chain(UNREADABLE.map(|key| (key, Value::Null)));
    Ok(Profile(keys.map(|(key, value)| (key.to_owned(), value)).collect()))
}

/// Whether a freed number comes back exactly, or with other high bits. Any other number decides nothing.
fn reuses_qp_numbers(domain: &Domain) -> Result<Option<bool>> {
    let number = || Endpoint::new(domain, &link::options(1)).map(|endpoint| u32::from(endpoint.address().qp));
    let changed = number()? ^ number()?;
    Ok((changed % domain.device().limits().qps.next_power_of_two() == 0).then_some(changed == 0))
}

/// Registers a byte while this process may lock no page. Root's exemption is set aside meanwhile.
fn counts_locked_memory(domain: &Domain) -> Option<bool> {
    let (limit, rights) = (getrlimit(Resource::Memlock), capabilities(None).ok()?);
    let registered =
        set_capabilities(None, CapabilitySets { effective: rights.effective - CapabilitySet::IPC_LOCK, ..rights })
            .and_then(|()| setrlimit(Resource::Memlock, Rlimit { current: Some(1), ..limit }))
            .map(|()| Region::new(domain, 1, Access::Local));
    setrlimit(Resource::Memlock, limit).and(set_capabilities(None, rights)).ok()?;
    match registered.ok()? {
        Ok(_) => Some(false),
        Err(error) => matches!(error, efa_rs::Error::Call { errno: libc::ENOMEM, .. }).then_some(true),
    }
}

impl Profile {
    /// The keys that could not be read.
    pub fn unread(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, value)| value.is_null()).map(|(key, _)| key.as_str())
    }
}

/// Writes the file that `efa-sim run --profile` takes.
impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "version = 1\nbase = \"efa1\"\ndescription = \"Read from a device by efa-doctor compare\"\n")?;
        for (key, value) in self.0.iter().filter(|(_, value)| !value.is_null()) {
            match value.as_u64() {
                Some(part) if key == "part_id" => writeln!(f, "{key} = {part:#x}")?,
                _ => writeln!(f, "{key} = {value}")?,
            }
        }
        writeln!(f, "\n# These could not be read, and keep the values of the base:")?;
        self.unread().try_for_each(|key| writeln!(f, "# {key}"))
    }
}
