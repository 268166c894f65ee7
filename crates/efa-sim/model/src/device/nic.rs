// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One NIC's tables of objects.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::Shared;
use super::counter::Counter;
use super::cq::Cq;
use super::domain::Domains;
use super::qp::Qp;
use super::refusal::{Refusal, Result};
use crate::profile::Profile;
use crate::report::PortCounters;
use crate::table::Table;

/// Whether a NIC works. One that does not is silent on the fabric, and answers no admin command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It works.
    Up,
    /// Its host is down.
    Off,
    /// Its firmware has stopped.
    Hung,
}

impl Health {
    /// The word for it in the trace and the statistics.
    pub fn name(self) -> &'static str {
        ["up", "off", "hung"][self as usize]
    }
}

/// A place in the table of QPs. The low bits of a QP's number are its place.
struct QpPlace {
    number: u16,
    /// Absent between `take_qp_number` and `place_qp`.
    qp: Option<Shared<Qp>>,
}

/// One NIC, with every object that software has made on it.
pub struct Nic {
    pub health: Health,
    pub uars: Table<()>,
    pub domains: Domains,
    pub cqs: Table<Shared<Cq>>,
    pub counters: Table<Shared<Counter>>,
    pub port: RefCell<PortCounters>,
    qps: Table<QpPlace>,
    place_mask: u32,
    /// How often each place has been used, if numbers are not to come back exactly.
    generations: BTreeMap<u32, u32>,
}

impl Nic {
    /// Makes a healthy NIC with no objects.
    pub fn new(profile: &Profile) -> Self {
        Self {
            health: Health::Up,
            uars: Table::new(if profile.max_contexts == 0 { 1 << 16 } else { profile.max_contexts }),
            domains: Domains::new(profile),
            cqs: Table::new(profile.max_cq),
            counters: Table::new(2 * profile.max_counters),
            port: RefCell::default(),
            qps: Table::new(profile.max_qp),
            place_mask: profile.max_qp.next_power_of_two() - 1,
            generations: BTreeMap::new(),
        }
    }

    fn place(&self, number: u16) -> Option<&QpPlace> {
        self.qps.get(u32::from(number) & self.place_mask).filter(|place| place.number == number)
    }

    /// The QP with this number, if it exists.
    pub fn qp(&self, number: u16) -> Option<&Shared<Qp>> {
        self.place(number)?.qp.as_ref()
    }

    /// Every QP that has not been destroyed.
    pub fn live_qps(&self) -> impl Iterator<Item = &Shared<Qp>> {
        self.qps.iter().filter_map(|(_, place)| place.qp.as_ref())
    }

    /// Reserves a number for a QP, which `place_qp` must then bring.
    pub fn take_qp_number(&mut self, profile: &Profile) -> Result<u16> {
        let mut number = 0;
        self.qps
            .insert(|place| {
                number = place as u16;
                if !profile.qp_number_reuse {
                    let generation = self.generations.entry(place).or_default();
                    number |= generation.wrapping_mul(self.place_mask + 1) as u16;
                    *generation = generation.wrapping_add(1);
                }
                QpPlace { number, qp: None }
            })
            .ok_or(Refusal::OutOfResources)?;
        Ok(number)
    }

    /// Lists a QP under the number that `take_qp_number` reserved for it.
    pub fn place_qp(&mut self, qp: Shared<Qp>) {
        let number = qp.borrow().number;
        if let Some(place) = self.qps.get_mut(u32::from(number) & self.place_mask) {
            place.qp = Some(qp);
        }
    }

    /// Forgets a QP, and frees its number.
    pub fn remove_qp(&mut self, qp: &Qp) {
        self.qps.remove(u32::from(qp.number) & self.place_mask);
        self.domains.release_pd(qp.pd);
    }
}
