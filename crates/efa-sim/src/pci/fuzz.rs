// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A guest that writes anything anywhere. It must not crash the device, or make it leave the guest's memory.
//!
//! Random bytes alone would be refused at the first check, so most of what it sends is valid but for
//! a few fields. `EFA_SIM_FUZZ_SEEDS=FIRST..END` chooses the seeds.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use efa_sim_model::fabric::NicId;
use fastrand::Rng;
use zerocopy::{FromBytes, IntoBytes};

use super::admin_queue::AdminApi;
use super::bars::{DOORBELL_BAR, PAGE, REGISTER_BAR};
use super::commands::{self, Buffer, Opcode, packed};
use super::function::register;
use super::test_driver::{Driver, FREE, Qp, RAM, RAM_SIZE, qp_at, region, write_wqe};
use super::vfio_user;

const STEPS: usize = 4000;
const PROFILES: [&str; 3] = [
    "max_mr_size=0x10000000",
    "max_mr_size=0x10000000 sub_cqs=2 qp_number_reuse=false llq_offset=0xfc0 sq_doorbell_offset=0xffc max_tx_batch=0",
    "max_mr_size=0x10000 max_qp=2 max_cq=2 max_pd=1 max_mr=3 max_counters=1 comp_vectors=1 cq_doorbell=false",
];

struct Fuzzer {
    driver: Driver,
    rng: Rng,
    qp: Qp,
    /// How many WQEs the QP has been given since it was made.
    posted: u32,
    keys: Vec<u32>,
    succeeded: BTreeSet<&'static str>,
    bytes_written: u64,
}

impl Fuzzer {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let api = [AdminApi::Plain, AdminApi::CheckedCompletions, AdminApi::CheckedCommands][rng.usize(..3)];
        let mut driver = Driver::new(PROFILES[seed as usize % PROFILES.len()], api, rng.bool());
        let qp = driver.start_qp();
        Self { driver, rng, qp, posted: 0, keys: Vec::new(), succeeded: BTreeSet::new(), bytes_written: 0 }
    }

    /// Whatever came before, a reset must give a device that works.
    fn start_afresh(&mut self) {
        self.bytes_written += self.driver.cluster.port_counters(NicId(0)).rdma_write_recv_bytes;
        self.driver.restart();
        (self.qp, self.posted) = (self.driver.start_qp(), 0);
        self.keys.clear();
    }

    /// A page's address: mostly inside the guest's memory, and otherwise at an edge.
    fn page(&mut self) -> u64 {
        let edges = [0, RAM - PAGE, RAM, RAM + RAM_SIZE - PAGE, RAM + RAM_SIZE, PAGE.wrapping_neg()];
        let inside = FREE + PAGE * self.rng.u64(..(RAM + RAM_SIZE - FREE) / PAGE);
        if self.rng.u8(..3) == 0 { edges[self.rng.usize(..edges.len())] } else { inside }
    }

    fn number(&mut self) -> u64 {
        match self.rng.u8(..5) {
            0 => self.rng.u64(..4),
            1 => (1_u64 << self.rng.u32(..64)).wrapping_sub(self.rng.u64(..2)),
            2 => u64::MAX - self.rng.u64(..PAGE),
            3 => self.page().wrapping_add(self.rng.u64(..16)).wrapping_sub(8),
            _ => self.rng.u64(..),
        }
    }

    /// Half the time, overwrites a few fields.
    fn mutate(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        while !bytes.is_empty() && self.rng.bool() {
            let width = 1 << self.rng.u32(..4);
            let at = self.rng.usize(..bytes.len()) / width.min(4) * width.min(4);
            let value = self.number().to_le_bytes();
            bytes[at..].iter_mut().zip(&value[..width]).for_each(|(to, from)| *to = *from);
        }
        bytes
    }

    fn key(&mut self) -> u32 {
        self.rng.choice(&self.keys).copied().unwrap_or(0)
    }

    /// The flags and payload of a command that could well be valid.
    fn plausible(&mut self, opcode: Opcode) -> (u8, Vec<u8>) {
        let (address, small) = (self.page(), self.rng.u32(..3));
        let payload = match opcode {
            Opcode::RegMr => return self.registration(),
            Opcode::DeregMr => packed![self.key()],
            Opcode::CreateQp => packed![commands::CreateQp { transport: self.rng.u8(1..3), ..qp_at(address) }],
            Opcode::ModifyQp => packed![self.rng.u32(..64), small, self.rng.u32(..7), [0_u32; 4]],
            Opcode::CreateAh => packed![self.driver.own_address()],
            Opcode::CreateCq => {
                packed![commands::CreateCq { flags: self.rng.u8(..2) << 5, ..self.driver.cq_at(address) }]
            }
            Opcode::GetFeature | Opcode::SetFeature => {
                packed![commands::Feature { id: self.rng.u8(..10), enabled_groups: 1 << 4, ..Default::default() }]
            }
            Opcode::GetStats => packed![commands::GetStats { kind: self.rng.u8(..6), ..Default::default() }],
            Opcode::CreateEq => {
                packed![commands::CreateEq { depth: 512, vector: 1, entry_words: 4, address, events: 1 }]
            }
            Opcode::CreateCounter => packed![0_u32, address],
            Opcode::AttachCounter | Opcode::DetachCounter => packed![0_u32, 0_u32, small, self.rng.u32(..4)],
            Opcode::ModifyCounter => packed![small, self.rng.u64(..2), self.number()],
            _ => packed![small],
        };
        (0, payload)
    }

    /// A region of four pages in any kind of list, the indirect one with a chain that loops.
    fn registration(&mut self) -> (u8, Vec<u8>) {
        let (list, chunk) = (FREE + 2 * PAGE, FREE + 3 * PAGE);
        let (pages, chain) = ([(); 4].map(|()| self.page()), Buffer { length: 20, address: chunk });
        self.driver.poke(list, pages.as_bytes());
        let chunk_bytes = self.mutate(packed![list, chain]);
        self.driver.poke(chunk, &chunk_bytes);
        let (flags, field) = match self.rng.u8(..3) {
            0 => (0, packed![pages]),
            1 => (commands::HAS_BUFFER, packed![Buffer { length: 32, address: list }]),
            _ => (commands::HAS_BUFFER | commands::BUFFER_IS_INDIRECT, packed![chain]),
        };
        (flags, packed![region(0, 4 * PAGE, &field)])
    }

    fn send_command(&mut self, opcode: Opcode) {
        // Registers and DMA may have wrecked the queue since the last command.
        self.driver.restart_admin_queue();
        let (flags, payload) = self.plausible(opcode);
        let payload = self.mutate(payload);
        let completion = self.driver.submit(opcode as u8, flags, &payload, |_| {});
        if completion[2..4] == [0, 1] {
            self.succeeded.insert(opcode.name());
            self.keys.extend((opcode == Opcode::RegMr).then(|| u32::read_from_bytes(&completion[8..12]).unwrap()));
        }
    }

    fn post_request(&mut self) {
        let length = self.rng.u32(..2 * PAGE as u32);
        let [from, to] = [(); 2].map(|()| (self.key(), self.rng.u64(..3 * PAGE)));
        let mut wqe = write_wqe(from, to, length);
        // A send, a read or a write, with the phase of this lap.
        wqe[2] = 0x80 | self.rng.u8(..3);
        wqe[3] |= (self.posted / 16 % 2) as u8;
        let mut receive = packed![to.1, 0_u16, length as u16, to.0 | (3 << 30)];
        // Most changes break a rule, which ends the QP's life.
        if self.rng.u8(..8) == 0 {
            (wqe, receive) = (self.mutate(wqe), self.mutate(receive));
        }
        let slot = u64::from(self.posted % 16);
        self.driver.poke(FREE + PAGE + 16 * slot, &receive);
        self.driver.store_wqe(self.qp, slot, &wqe);
        self.posted += 1;
        self.driver.ring(self.qp.receive_doorbell, self.posted);
        self.driver.ring(self.qp.send_doorbell, self.posted);
    }

    fn access_anywhere(&mut self) {
        let (region, mut bytes) = (self.rng.u32(..10), self.number().to_le_bytes());
        let offset = if self.rng.bool() { self.rng.u64(..0x200) } else { self.number() };
        let (Driver { cluster, function, .. }, bytes) = (&mut self.driver, &mut bytes[..self.rng.usize(..=8)]);
        let is_inside = offset.checked_add(bytes.len() as u64).is_some_and(|end| end <= function.region_size(region));
        assert_eq!(function.write(cluster, region, offset, bytes).is_ok(), is_inside);
        assert_eq!(function.read(region, offset, bytes).is_ok(), is_inside);
    }

    /// A message that is framed properly, and so must get a reply, whatever is in it.
    fn send_message(&mut self) {
        let (mut client, server) = UnixStream::pair().unwrap();
        let fields: Vec<_> = (0..self.rng.usize(..10)).map(|_| self.rng.u32(..10)).collect();
        let body = self.mutate(fields.as_bytes().to_vec());
        client.write_all(&[packed![7_u16, self.rng.u16(..16), 16 + body.len() as u32, 0_u64], body].concat()).unwrap();
        // A long reply would otherwise wait for a reader.
        server.set_nonblocking(true).unwrap();
        let _ = vfio_user::serve_one(&server, &mut self.driver.function, &mut self.driver.cluster);
        let mut id = [0; 2];
        drop(server);
        client.read_exact(&mut id).unwrap();
        assert_eq!(id, [7, 0]);
        self.driver.cluster.poll();
        self.driver.map_memory();
    }

    fn step(&mut self) {
        match self.rng.u8(..100) {
            0..35 => {
                let opcode = *self.rng.choice(Opcode::ALL).unwrap();
                self.send_command(opcode);
            }
            35..42 => self.send_command(Opcode::RegMr),
            42..65 => self.post_request(),
            65..80 => {
                let (offset, value) = (4 * self.rng.u64(..register::COUNT as u64), self.number() as u32);
                // Resets would otherwise be so frequent that few objects lived to be used.
                let value = if offset == register::CONTROL { value & !1 } else { value };
                self.driver.store(REGISTER_BAR, offset, value.as_bytes());
            }
            80..84 => {
                let rings = [register::COMMANDS_ADDRESS, register::COMPLETIONS_ADDRESS, register::ASYNC_EVENTS_ADDRESS];
                let (address, shape) = (self.number(), (64 << 16) | (1 << self.rng.u32(..16)));
                rings.iter().for_each(|&ring| self.driver.set_address(ring, address));
                self.driver.set_address(register::READ_RESPONSE_ADDRESS, address);
                self.driver.set(register::COMMANDS_SHAPE, shape);
                self.driver.set(register::COMPLETIONS_SHAPE, shape);
                self.driver.set(register::ASYNC_EVENTS_SHAPE, shape);
                self.driver.set(register::COMMANDS_PRODUCED, self.rng.u32(..10));
            }
            84..90 => {
                let offset = self.rng.u64(..8) * PAGE + [0x40, 0x80, 0xc0, 0xffc][self.rng.usize(..4)];
                let value = self.number() as u32;
                self.driver.store(DOORBELL_BAR, offset, value.as_bytes());
            }
            90..96 => self.access_anywhere(),
            96..99 => self.send_message(),
            _ => self.start_afresh(),
        }
        self.driver.cluster.poll();
        self.driver.function.post_keep_alive(&self.driver.cluster);
        self.driver.violations();
    }
}

#[test]
fn nothing_that_a_guest_writes_crashes_the_device_or_escapes_its_memory() {
    let chosen = std::env::var("EFA_SIM_FUZZ_SEEDS").ok();
    let seeds = chosen.as_deref().unwrap_or("0..24").split_once("..").expect("the seeds are FIRST..END");
    let (mut succeeded, mut bytes_written) = (BTreeSet::new(), 0);
    for seed in seeds.0.parse().unwrap()..seeds.1.parse().unwrap() {
        println!("seed {seed}");
        let mut fuzzer = Fuzzer::new(seed);
        (0..STEPS).for_each(|_| fuzzer.step());
        fuzzer.start_afresh();
        fuzzer.driver.check_guards();
        succeeded.append(&mut fuzzer.succeeded);
        bytes_written += fuzzer.bytes_written;
    }
    // A fuzzer that never got past the first checks would show nothing.
    if chosen.is_none() {
        assert_eq!(succeeded, Opcode::ALL.iter().map(|opcode| opcode.name()).collect());
        assert!(bytes_written > 100_000, "only {bytes_written} bytes were written by RDMA");
    }
}
