// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a well-behaved Linux never shows: the rarer paths, and each rule of the PCI function.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use efa_sim_model::memory::Memory;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::admin_queue::AdminApi;
use super::bars::{DOORBELL_BAR, PAGE, REGISTER_BAR, SEND_RING_BAR};
use super::commands::{self, BUFFER_IS_INDIRECT, Buffer, FLAGS_AT, HAS_BUFFER, MALFORMED, Opcode, packed};
use super::function::register;
use super::mapping::Mapping;
use super::test_driver::{Driver, FREE, Qp, RAM, RAM_SIZE, qp_at, region, write_wqe};
use super::{page_list, vfio_user};

const OUT_OF_RESOURCES: u8 = 1;
const ILLEGAL: u8 = 5;

fn driver(changes: &str) -> Driver {
    Driver::new(changes, AdminApi::CheckedCommands, true)
}

#[track_caller]
fn assert_broke(driver: &mut Driver, rule: &str) {
    let violations = driver.violations();
    assert!(violations.first().is_some_and(|first| first.contains(rule)), "`{rule}` is not first in {violations:?}");
}

/// Gives a vector an event file, and returns a function that takes the count of its interrupts.
fn listen(driver: &mut Driver, vector: usize) -> impl Fn() -> u64 + use<> {
    let file = File::from(eventfd(0, EventfdFlags::NONBLOCK).unwrap());
    driver.function.interrupts.0[vector] = Some(file.try_clone().unwrap().into());
    move || {
        let mut count = [0; 8];
        (&file).read(&mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }
}

/// Stores `count` WQEs that write nothing, from the slot `first`.
fn store_empty_writes(driver: &mut Driver, qp: Qp, first: u64, count: u64) {
    (first..first + count).for_each(|slot| driver.store_wqe(qp, slot, &write_wqe((0, 0), (0, 0), 0)));
}

#[test]
fn the_checksum_is_crc_16_usb() {
    // The fifth and sixth bytes are the checksum's own place, and count as zero.
    assert_eq!(u16::from_le_bytes(commands::checksum(b"123456789")), 0x384b);
}

#[test]
fn every_version_of_the_admin_queue_wraps() {
    for api in [AdminApi::Plain, AdminApi::CheckedCompletions, AdminApi::CheckedCommands] {
        let mut driver = Driver::new("", api, false);
        (0..20_u16).for_each(|pd| assert_eq!(driver.command::<u16>(Opcode::AllocPd, &[]), pd));
        assert_eq!(driver.violations(), [""; 0]);
    }
}

#[test]
fn a_garbled_command_does_nothing() {
    let mut driver = driver("");
    for (at, rule) in [(100, "wrong checksum"), (FLAGS_AT, "wrong phase")] {
        assert_eq!(driver.submit(Opcode::AllocPd as u8, 0, &[], |entry| entry[at] ^= 1)[2], MALFORMED);
        assert_broke(&mut driver, rule);
    }
    assert_eq!(driver.command::<u16>(Opcode::AllocPd, &[]), 0);
}

#[test]
fn stray_stores_break_rules() {
    let mut driver = driver("");
    let qp = driver.start_qp();
    let doorbell = u64::from(qp.send_doorbell);
    for (bar, offset, bytes, rule) in [
        (REGISTER_BAR, 0x100, &[0; 4][..], "no register"),
        (REGISTER_BAR, register::COMMANDS_PRODUCED, &[99, 0, 0, 0], "overruns a ring of 8"),
        (DOORBELL_BAR, doorbell + 4, &[0; 4], "no doorbell"),
        (DOORBELL_BAR, doorbell, &[0; 2], "not one 32-bit word"),
        (SEND_RING_BAR, 1 << 20, &[0; 8], "in no ring"),
    ] {
        driver.store(bar, offset, bytes);
        assert_broke(&mut driver, rule);
    }
    driver.set(register::CONTROL, 1);
    driver.set(register::COMMANDS_PRODUCED, 1);
    assert_broke(&mut driver, "before both of its rings were set up");
}

#[test]
fn a_trapped_send_ring_wants_whole_words_in_order() {
    for (offset, width, rule) in [(64, 4, "not of 8-byte words"), (72, 8, "out of order"), (0, 8, "out of order")] {
        let mut driver = driver("");
        let qp = driver.start_qp();
        store_empty_writes(&mut driver, qp, 0, 1);
        driver.ring(qp.send_doorbell, 1);
        assert_eq!(driver.violations(), [""; 0]);
        driver.store(SEND_RING_BAR, u64::from(qp.send_ring) + offset, &vec![0; width]);
        assert_broke(&mut driver, rule);
    }
}

#[test]
fn a_doorbell_must_follow_the_last_word_of_its_wqe() {
    let mut driver = driver("");
    let qp = driver.start_qp();
    driver.store_wqe(qp, 0, &write_wqe((0, 0), (0, 0), 0)[..56]);
    driver.ring(qp.send_doorbell, 1);
    assert_broke(&mut driver, "announces 1 WQEs when 0 have been stored");
}

#[test]
fn the_batch_limit_is_exact() {
    let mut driver = driver("max_tx_batch=4");
    let qp = driver.start_qp();
    store_empty_writes(&mut driver, qp, 0, 9);
    driver.ring(qp.send_doorbell, 4);
    assert_eq!(driver.violations(), [""; 0]);
    driver.ring(qp.send_doorbell, 9);
    assert_broke(&mut driver, "batch");
}

#[test]
fn data_follows_each_kind_of_page_list() {
    let (list, chunk, source) = (FREE + 2 * PAGE, FREE + 3 * PAGE, FREE + 4 * PAGE);
    // Backwards, and one on each side of the seam between the memory's two areas.
    let pages = [RAM + RAM_SIZE / 2, RAM + RAM_SIZE / 2 - PAGE];
    for (flags, field) in [
        (0, packed![pages]),
        (HAS_BUFFER, packed![Buffer { length: 16, address: list }]),
        (HAS_BUFFER | BUFFER_IS_INDIRECT, packed![Buffer { length: 20, address: chunk }]),
    ] {
        let mut driver = driver("");
        let qp = driver.start_qp();
        driver.poke(list, pages.as_bytes());
        driver.poke(chunk, list.as_bytes());
        driver.poke(source, b"12345678");
        let from: u32 = driver.command(Opcode::RegMr, region(0, 8, source.as_bytes()).as_bytes());
        let to = driver.command_with_flags(Opcode::RegMr, flags, region(0x7ffd, 8, &field).as_bytes()).unwrap();
        let to = u32::from_le_bytes(to[..4].try_into().unwrap());
        driver.store_wqe(qp, 0, &write_wqe((from, 0), (to, 0x7ffd), 8));
        driver.ring(qp.send_doorbell, 1);
        assert_eq!([driver.peek(pages[0] + PAGE - 3, 3), driver.peek(pages[1], 6)].concat(), b"12345678\0");
    }
}

#[test]
fn an_indirect_list_follows_its_chain() {
    let driver = driver("");
    let page = |index: u64| FREE + index * PAGE;
    let numbers: Vec<u64> = (0..1025).collect();
    numbers.chunks(512).zip([5, 3, 4]).for_each(|(part, index)| driver.poke(page(index), part.as_bytes()));
    driver.poke(page(0), &packed![page(5), page(3), Buffer { length: 20, address: page(1) }]);
    driver.poke(page(1), &packed![page(4), Buffer::default()]);
    let first = Buffer { length: 28, address: page(0) };
    let read =
        |count| page_list::read(driver.function.memory(), HAS_BUFFER | BUFFER_IS_INDIRECT, first.as_bytes(), count);
    assert_eq!(read(1025), Some(numbers));
    assert_eq!(read(1537), None);
}

#[test]
fn bad_page_lists_are_refused() {
    let mut driver = driver("max_mr_size=0x100000000000");
    driver.start_qp();
    for (flags, command, status) in [
        (0, region(0, 5 * PAGE, &[]), ILLEGAL),
        (0, region(0, 8, (FREE + 8).as_bytes()), ILLEGAL),
        (HAS_BUFFER, region(0, 2 * PAGE, Buffer { length: 8, address: FREE }.as_bytes()), ILLEGAL),
        (HAS_BUFFER, region(0, 2 * PAGE, Buffer { length: 16, address: RAM + RAM_SIZE - 8 }.as_bytes()), ILLEGAL),
        (HAS_BUFFER, region(0, 1 << 40, Buffer { length: u32::MAX, address: FREE }.as_bytes()), OUT_OF_RESOURCES),
    ] {
        assert_eq!(driver.command_with_flags(Opcode::RegMr, flags, command.as_bytes()), Err(status));
    }
}

#[test]
fn a_full_bar_refuses_a_qp_until_one_is_destroyed() {
    let mut driver = driver("max_sq_depth=32768 max_llq_size=0x1000000");
    driver.start_qp();
    let large = commands::CreateQp { sq_depth: 1 << 15, sq_bytes: 1 << 22, ..qp_at(FREE) };
    let made = std::iter::from_fn(|| driver.command_with_flags(Opcode::CreateQp, 0, large.as_bytes()).ok()).count();
    assert_eq!(made, 63);
    driver.command::<()>(Opcode::DestroyQp, 7_u32.as_bytes());
    assert_eq!(driver.command::<Qp>(Opcode::CreateQp, large.as_bytes()).handle, 7);
    assert_eq!(driver.command_with_flags(Opcode::CreateQp, 0, large.as_bytes()), Err(OUT_OF_RESOURCES));
}

#[test]
fn an_event_needs_an_armed_cq_and_its_interrupt_an_armed_queue() {
    let mut driver = driver("");
    let (interrupts, events) = (listen(&mut driver, 1), FREE + 8 * PAGE);
    driver.start_qp();
    let queue = commands::CreateEq { depth: 4, vector: 1, entry_words: 4, address: events, events: 1 };
    let eq: u16 = driver.command(Opcode::CreateEq, queue.as_bytes());
    let cq = commands::CreateCq { flags: 1 << 5, eq, ..driver.cq_at(FREE + 4 * PAGE) };
    let [_, doorbell]: [u32; 2] = driver.command(Opcode::CreateCq, cq.as_bytes());
    let qp: Qp = driver.command(Opcode::CreateQp, commands::CreateQp { send_cq: 1, ..qp_at(FREE) }.as_bytes());
    let ready = commands::ModifyQp { mask: 1, qp: qp.handle, state: 3, ..Default::default() };
    driver.command::<()>(Opcode::ModifyQp, ready.as_bytes());
    store_empty_writes(&mut driver, qp, 0, 2);

    // A store that does not arm must not undo the one before it.
    driver.ring(doorbell, 1 << 31);
    driver.ring(doorbell, 0);
    driver.ring(qp.send_doorbell, 2);
    assert_eq!(driver.violations(), [""; 0]);
    assert_eq!(driver.peek(events, 32), packed![1_u64, 1_u64, [0_u64; 2]]);
    assert_eq!(interrupts(), 0);
    for expected in [1, 0] {
        driver.set(register::EVENT_QUEUE_DOORBELL, (1 << 31) | u32::from(eq));
        assert_eq!(interrupts(), expected);
    }
}

#[test]
fn keep_alives_wait_for_their_group_for_room_and_for_the_mask() {
    let mut driver = driver("");
    driver.set_address(register::ASYNC_EVENTS_ADDRESS, FREE);
    driver.set(register::ASYNC_EVENTS_SHAPE, (1 << 24) | (64 << 16) | 2);
    let interrupts = listen(&mut driver, 1);
    let post_three = |driver: &mut Driver| (0..3).for_each(|_| driver.function.post_keep_alive(&driver.cluster));
    post_three(&mut driver);
    assert_eq!(interrupts(), 0);

    let groups = commands::Feature { id: 2, enabled_groups: 1 << 4, ..Default::default() };
    driver.command::<()>(Opcode::SetFeature, groups.as_bytes());
    post_three(&mut driver);
    assert_eq!((interrupts(), driver.peek(FREE, 5)), (2, vec![4, 0, 0, 0, 1]));

    driver.set(register::INTERRUPT_MASK, 1);
    driver.set(register::ASYNC_EVENTS_CONSUMED, 1);
    post_three(&mut driver);
    assert_eq!((interrupts(), driver.peek(FREE, 5)), (0, vec![4, 0, 0, 0, 0]));
    driver.set(register::INTERRUPT_MASK, 0);
    assert_eq!(interrupts(), 1);
}

#[test]
fn maps_keep_their_bounds_and_rights() {
    let (driver, file) = (driver(""), tempfile::tempfile().unwrap());
    file.set_len(PAGE).unwrap();
    let memory = driver.function.memory();
    assert!(Mapping::new(&file, 0, 2 * PAGE, true).is_err());
    assert_eq!(memory.map(RAM - PAGE, 2 * PAGE, None), Err(Errno::EXIST));
    memory.map(0, PAGE, Mapping::new(&file, 0, PAGE, false).ok()).unwrap();
    assert!(memory.read(0, &mut [0; 8]).is_ok() && memory.write(0, &[0; 8]).is_err());
    memory.unmap(0, PAGE);
    assert!(memory.read(0, &mut [0; 8]).is_err() && memory.read(RAM, &mut [0; 8]).is_ok());
}

#[test]
fn a_client_of_another_protocol_is_dropped() {
    let mut driver = driver("");
    let (mut client, server) = UnixStream::pair().unwrap();
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let error = vfio_user::serve_one(&server, &mut driver.function, &mut driver.cluster).unwrap_err();
    assert_eq!(error.to_string(), "the client does not speak vfio-user");
}
