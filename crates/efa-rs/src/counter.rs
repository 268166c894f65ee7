// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Completion counters.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use efa_abi::attr::{ibv_comp_cntr_caps, ibv_qp_attach_comp_cntr_attr};
use efa_abi::verbs::*;

use crate::context::{Owned, query};
use crate::device::{Capability, Device};
use crate::error::{Error, Result, at_most, check, offered};
use crate::library::CounterVerbs;
use crate::wait::wait_for;

/// What a counter can count on an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counted {
    /// Its sends.
    Send,
    /// Its receives.
    Receive,
    /// Its RDMA reads.
    Read,
    /// Peers' RDMA reads through it.
    RemoteRead,
    /// Its RDMA writes.
    Write,
    /// Peers' RDMA writes through it.
    RemoteWrite,
}

impl Counted {
    /// Every kind, in the order of the bits of the verbs' masks.
    pub const ALL: [Self; 6] =
        [Self::Send, Self::Receive, Self::Read, Self::RemoteRead, Self::Write, Self::RemoteWrite];

    fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// What a device's counters can do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CounterLimits {
    /// How many there can be.
    pub counters: u32,
    /// The value after which one wraps to 0.
    pub max_value: u64,
    /// What they can count.
    pub operations: Vec<Counted>,
}

impl CounterLimits {
    /// Asks the device. It gives `None` unless the device, the kernel and libibverbs all have counters.
    pub fn of(device: &Device) -> Result<Option<Self>> {
        let context = &device.context;
        let Some(verbs) = context.counter_verbs.as_ref().filter(|_| device.has(Capability::Counters)) else {
            return Ok(None);
        };
        let size = size_of::<ibv_comp_cntr_caps>();
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        match unsafe {
            query("ibv_query_comp_cntr_caps", |to| (verbs._ibv_query_comp_cntr_caps)(context.raw(), to, size))
        } {
            Err(Error::Call { errno: libc::EOPNOTSUPP, .. }) => Ok(None),
            Err(error) => Err(error),
            Ok(caps) => Ok(Some(Self {
                counters: caps.max_counters,
                max_value: caps.max_value,
                operations: Counted::ALL
                    .into_iter()
                    .filter(|it| caps.supported_qp_attach_ops & it.bit() != 0)
                    .collect(),
            })),
        }
    }
}

/// Counts the operations that succeed on some endpoints, and those that fail. [`Options::counters`] attaches it.
///
/// It is the only way to learn of a peer's RDMA without a completion. An endpoint's own requests still have completions,
/// and their room in the queue comes back only when those are polled.
///
/// [`Options::counters`]: crate::Options::counters
pub struct Counter {
    pub(crate) object: Arc<Owned<ibv_comp_cntr>>,
    max_value: u64,
    completions: Total,
    /// The device's count of failures when a wait last reported them.
    reported_errors: u64,
}

/// A count that goes on where the device's wraps.
#[derive(Clone, Copy, Default)]
struct Total {
    last_value: u64,
    total: u64,
}

/// How far a count that wraps after `max_value` has gone from `before` to `now`.
fn rise(before: u64, now: u64, max_value: u64) -> u64 {
    let lap = if now < before { max_value.wrapping_add(1) } else { 0 };
    now.wrapping_sub(before).wrapping_add(lap)
}

impl Counter {
    /// Creates a counter at 0.
    pub fn new(device: &Device) -> Result<Self> {
        const VERB: &str = "ibv_create_comp_cntr";
        let lacking = Error::Unsupported("the device or its driver has no counters, or libibverbs is older than 65");
        let (max_value, context) = (CounterLimits::of(device)?.ok_or(lacking)?.max_value, &device.context);
        let verbs = offered(VERB, context.counter_verbs.as_ref())?;
        let mut attr = ibv_comp_cntr_init_attr { comp_mask: 0, type_: IBV_COMP_CNTR_TYPE_WRS, flags: 0 };
        let destroy = ("ibv_destroy_comp_cntr", verbs.ibv_destroy_comp_cntr);
        // SAFETY: the context is open, and each endpoint that the counter is attached to keeps it.
        let object = unsafe {
            let counter = (verbs.ibv_create_comp_cntr)(context.raw(), &mut attr);
            Owned::new(context, VERB, counter, destroy)
        }?;
        Ok(Self { object: Arc::new(object), max_value, completions: Total::default(), reported_errors: 0 })
    }

    /// Gives the device's own count of successes, which wraps. The data that it covers is visible afterwards.
    pub fn value(&self) -> Result<u64> {
        // SAFETY: the counter is live, and the verb fills an integer.
        unsafe { query("ibv_read_comp_cntr", |to| (self.verbs().ibv_read_comp_cntr)(self.object.raw(), to)) }
    }

    /// Gives the device's count of failures, which wraps.
    pub fn errors(&self) -> Result<u64> {
        // SAFETY: as in `value`.
        unsafe { query("ibv_read_err_comp_cntr", |to| (self.verbs().ibv_read_err_comp_cntr)(self.object.raw(), to)) }
    }

    /// Gives the count of successes, which does not wrap. It is never too high. It is too low only if the device's has
    /// gone a whole lap between two calls of this or of [`Self::wait`].
    pub fn total(&mut self) -> Result<u64> {
        let (Total { last_value, total }, value) = (self.completions, self.value()?);
        self.completions =
            Total { last_value: value, total: total.wrapping_add(rise(last_value, value, self.max_value)) };
        Ok(self.completions.total)
    }

    /// Waits until [`Self::total`] is at least `total`, and gives it. It fails early if a counted request has failed since
    /// a wait last said so.
    pub fn wait(&mut self, total: u64, timeout: Duration) -> Result<u64> {
        let reached = wait_for(timeout, || {
            let (now, errors) = (self.total()?, self.errors()?);
            match rise(std::mem::replace(&mut self.reported_errors, errors), errors, self.max_value) {
                0 => Ok((now >= total).then_some(now)),
                failed => Err(Error::CountedFailures(failed)),
            }
        });
        reached?.ok_or(Error::TimedOut(timeout))
    }

    /// Adds to the count of successes. The count may show it only later.
    pub fn add(&self, amount: u64) -> Result<()> {
        // SAFETY: the counter is live.
        check("ibv_inc_comp_cntr", unsafe { (self.verbs().ibv_inc_comp_cntr)(self.object.raw(), amount) })
    }

    /// Sets the count of successes, and waits until it shows that. Nothing may be counted meanwhile. If the wait fails,
    /// [`Self::total`] means nothing until another succeeds.
    pub fn set(&mut self, value: u64, timeout: Duration) -> Result<()> {
        at_most("the counter's value", value, self.max_value)?;
        // SAFETY: the counter is live.
        check("ibv_set_comp_cntr", unsafe { (self.verbs().ibv_set_comp_cntr)(self.object.raw(), value) })?;
        wait_for(timeout, || self.value().map(|now| (now == value).then_some(())))?.ok_or(Error::TimedOut(timeout))?;
        self.completions = Total { last_value: value, total: value };
        Ok(())
    }

    /// # Safety
    /// The QP is live, and keeps a clone of `object` until it is destroyed.
    pub(crate) unsafe fn attach(&self, qp: &Owned<ibv_qp>, counted: Counted) -> Result<()> {
        if !Arc::ptr_eq(&qp.context, &self.object.context) {
            return Err(Error::Invalid("the counter is of another Device than the endpoint"));
        }
        let mut attr = ibv_qp_attach_comp_cntr_attr { comp_mask: 0, op_mask: counted.bit() };
        // SAFETY: both are live.
        check("ibv_qp_attach_comp_cntr", unsafe {
            (self.verbs().ibv_qp_attach_comp_cntr)(qp.raw(), self.object.raw(), &mut attr)
        })
    }

    fn verbs(&self) -> &CounterVerbs {
        self.object.context.counter_verbs.as_ref().expect("they created the counter")
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter").field("value", &self.value()).field("errors", &self.errors()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::rise;

    #[test]
    fn a_rise_is_measured_across_a_wrap_at_any_value() {
        assert_eq!([rise(5, 5, 255), rise(5, 205, 255), rise(250, 4, 255), rise(999, 0, 999)], [0, 200, 10, 1]);
        assert_eq!([rise(u64::MAX, 2, u64::MAX), rise(1, 0, u64::MAX)], [3, u64::MAX]);
    }
}
