// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Random use of a QP, against a model that is nothing but lists.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::rig::*;
use crate::queue::Side;

#[derive(Clone, Debug)]
enum Step {
    List(usize),
    Session(usize, bool),
    Receive(usize),
    /// Any request that the device holds, with this status.
    Complete(Index, u8),
    Poll,
    /// One step of a poll session, which a reset then finds open.
    PollAndReset,
    Reset,
}

fn kind() -> impl Strategy<Value = Kind> {
    (prop_oneof![4 => 0..4_u32, 1 => Just(7)], 1..8_u16, 1..10_u16, 1..4_u16, any::<bool>(), any::<bool>()).prop_map(
        |(bits, receive_depth, max_batch, sub_cqs, wqe128, id64)| Kind {
            send_depth: 1 << bits,
            receive_depth,
            max_batch,
            sub_cqs,
            wqe128,
            id64,
            ..SMALL
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (1..6_usize).prop_map(Step::List),
        1 => (30..90_usize).prop_map(Step::List),
        1 => (30..90_usize, any::<bool>()).prop_map(|(count, commit)| Step::Session(count, commit)),
        8 => (0..6_usize, prop::bool::weighted(0.8)).prop_map(|(count, commit)| Step::Session(count, commit)),
        8 => (0..4_usize).prop_map(Step::Receive),
        30 => (any::<Index>(), prop_oneof![4 => Just(0), 1 => any::<u8>()]).prop_map(|(which, status)| Step::Complete(which, status)),
        30 => Just(Step::Poll),
        1 => Just(Step::Reset),
        1 => Just(Step::PollAndReset),
    ]
}

#[derive(Clone, Copy)]
struct Request {
    side: Side,
    wr_id: u64,
    id: u64,
    /// From before a reset.
    stale: bool,
}

#[derive(Default)]
struct Model {
    wr_ids: u64,
    at_device: Vec<Request>,
    sub_cqs: Vec<VecDeque<Request>>,
    turn: usize,
}

impl Model {
    fn in_flight(&self, side: Side) -> impl Iterator<Item = &Request> {
        self.at_device
            .iter()
            .chain(self.sub_cqs.iter().flatten())
            .filter(move |request| request.side == side && !request.stale)
    }

    fn fresh_wr_ids(&mut self, count: usize) -> Vec<u64> {
        let mut next = || {
            self.wr_ids += 1;
            self.wr_ids.wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        (0..count).map(|_| next()).collect()
    }

    fn accept(&mut self, side: Side, wr_id: u64, id: u64) {
        assert!(self.in_flight(side).all(|other| other.id != id), "two requests share an id");
        self.at_device.push(Request { side, wr_id, id, stale: false });
    }

    fn accept_sends(&mut self, rig: &mut Rig, wr_ids: &[u64]) {
        let wqes = rig.read_wqes();
        assert_eq!(wqes.len(), wr_ids.len());
        for (&wr_id, (id, mark)) in wr_ids.iter().zip(wqes) {
            assert_eq!(mark, wr_id as u32);
            assert!(if rig.kind.id64 { id == wr_id } else { id <= 0xffff });
            self.accept(Side::Send, wr_id, id);
        }
    }

    fn poll(&mut self) -> Polled {
        let found = (0..self.sub_cqs.len()).find_map(|_| {
            let sub_cq = self.turn;
            self.turn = (sub_cq + 1) % self.sub_cqs.len();
            self.sub_cqs[sub_cq].pop_front()
        });
        match found {
            None => Err(Nothing::Empty),
            Some(Request { stale: true, .. }) => Err(Nothing::Stale { qp_number: QP }),
            Some(Request { wr_id, .. }) => Ok(wr_id),
        }
    }

    fn run(&mut self, rig: &mut Rig, step: Step) {
        let room = usize::from(rig.kind.send_depth) - self.in_flight(Side::Send).count();
        match step {
            Step::List(count) => {
                let wr_ids = self.fresh_wr_ids(count);
                assert_eq!(rig.post_list(&wr_ids), count.min(room));
                self.accept_sends(rig, &wr_ids[..count.min(room)]);
            }
            Step::Session(count, commit) => {
                let wr_ids = self.fresh_wr_ids(count);
                assert_eq!(rig.post_session(&wr_ids, commit), count <= room);
                self.accept_sends(rig, if commit && count <= room { &wr_ids } else { &[] });
            }
            Step::Receive(buffers) => {
                let (wr_id, fits) =
                    (self.fresh_wr_ids(1)[0], self.in_flight(Side::Receive).count() < rig.kind.receive_depth.into());
                assert_eq!(rig.post_receive(wr_id, buffers), fits);
                if fits {
                    let (id, descriptors) = rig.read_receive();
                    assert_eq!(descriptors, buffers.max(1));
                    self.accept(Side::Receive, wr_id, id);
                }
            }
            Step::Complete(which, status) => {
                let sub_cq = which.index(997) % self.sub_cqs.len();
                if !self.at_device.is_empty() && self.sub_cqs[sub_cq].len() < CQ_DEPTH as usize {
                    let request = self.at_device.swap_remove(which.index(self.at_device.len()));
                    rig.complete(sub_cq, request.side, request.id, status);
                    self.sub_cqs[sub_cq].push_back(request);
                }
            }
            Step::Poll => assert_eq!(rig.poll(), self.poll()),
            Step::PollAndReset => {
                assert_eq!(rig.step(), self.poll());
                self.run(rig, Step::Reset);
                rig.end_session();
            }
            Step::Reset => {
                rig.reset();
                self.at_device.clear();
                self.sub_cqs.iter_mut().flatten().for_each(|request| request.stale = true);
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(32))]

    #[test]
    fn ids_are_unique_credit_is_exact_and_old_entries_are_stale(kind in kind(), steps in vec(step(), 0..400)) {
        let mut rig = Rig::new(kind);
        let mut model = Model { sub_cqs: vec![VecDeque::new(); kind.sub_cqs.into()], ..Model::default() };
        steps.into_iter().for_each(|step| model.run(&mut rig, step));
    }

    #[test]
    fn arbitrary_entries_earn_no_more_credit_than_is_in_flight(
        kind in kind(),
        entries in vec((any::<[u8; 32]>(), 0..24_u8, any::<bool>()), 0..100),
    ) {
        let mut rig = Rig::new(kind);
        let in_flight = rig.post_list(&[1, 2, 3]);
        let mut completed = 0;
        for (mut bytes, id, successful_send) in entries {
            // Random bytes would almost never name the QP, or an id near a real one.
            bytes[4..6].copy_from_slice(&QP.to_le_bytes());
            bytes[..2].copy_from_slice(&[id, 0]);
            if successful_send {
                bytes[2..4].copy_from_slice(&[0, 2]);
            }
            rig.write_entry(0, bytes);
            let is_send = bytes[3] / 2 % 4 == 1;
            match rig.poll() {
                Ok(_) if is_send => completed += 1,
                Ok(wr_id) => prop_assert!(wr_id == 0 && bytes[3] >= 128, "only an unsolicited receive can be genuine"),
                Err(miss) => prop_assert_eq!(miss, Nothing::Stale { qp_number: QP }),
            }
        }
        // A 64-bit id cannot be checked, so every such entry is delivered.
        prop_assert!(kind.id64 || completed <= in_flight);
        prop_assert_eq!(rig.post_list(&[0; 200]), usize::from(kind.send_depth) - in_flight + completed.min(in_flight));
    }
}
