// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Takes each direct path once, one instruction at a time, in the words of `crates/tests/ordering/c/ordering.c`.

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, ptr};

use efa_rs::{Access, Domain, Message, Options, Region, Request};
use libc::{REG_EFL, REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP};

use crate::loops::Bed;
use crate::nic::Traffic;

const TRAP_FLAG: i64 = 0x100;

static IS_STEPPING: AtomicBool = AtomicBool::new(false);

/// The traced code prints nothing, so printing here is safe.
extern "C" fn print_step(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the thread's context, whose instruction pointer is at code that more code follows.
    let (registers, [low, high]) = unsafe {
        let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        let code = ptr::with_exposed_provenance::<[u64; 2]>(registers[REG_RIP as usize] as usize).read_unaligned();
        (registers, code)
    };
    print!("step {:x} {low:x} {high:x}", registers[REG_RIP as usize]);
    let numbered =
        [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI].into_iter().chain(REG_R8..REG_R8 + 8);
    numbered.for_each(|register| print!(" {:x}", registers[register as usize]));
    println!();
    if !IS_STEPPING.load(SeqCst) {
        registers[REG_EFL as usize] &= !TRAP_FLAG;
    }
}

/// Announces how many WQEs and descriptors `call` must store and how many completions it must read, and traces it.
fn traced(name: &str, [wqes, descriptors, completions]: [usize; 3], call: impl FnOnce()) {
    println!("call {wqes:x} {descriptors:x} {completions:x} {name}");
    IS_STEPPING.store(true, SeqCst);
    // SAFETY: this only sets the trap flag, whose signal has a handler.
    unsafe { asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    call();
    IS_STEPPING.store(false, SeqCst);
}

pub fn run(domain: &Domain) {
    // SAFETY: the handler has the type that the flag says.
    unsafe {
        let action = libc::sigaction {
            sa_sigaction: print_step as *const () as usize,
            sa_flags: libc::SA_SIGINFO,
            ..mem::zeroed()
        };
        assert_eq!(libc::sigaction(libc::SIGTRAP, &action, ptr::null_mut()), 0);
    }
    let region = Region::new(domain, 64, Access::Local).unwrap();
    for inline_bytes in [32, 80] {
        let options =
            Options { send_depth: 32, receive_depth: 32, inline_bytes: Some(inline_bytes), ..Options::default() };
        let mut bed = Bed::new(domain, &options);
        let (send, rings) =
            (&bed.nic.send, bed.nic.rings().map(|(start, length)| format!("{start:p} {length:x}")).join(" "));
        let doorbells =
            [send.doorbell, bed.nic.receive.doorbell, bed.nic.cq.doorbell].map(|it| format!("{it:p}")).join(" ");
        println!("queue 0 {:x} {:x} {rings} {doorbells} 0", send.entry_size, send.max_batch);
        // Each batch crosses the device's limit, and the second wraps the rings.
        for _ in 0..2 {
            let Bed { endpoint, peer, pool, .. } = &mut bed;
            let (bytes, mut take) = (&[7; 80][..inline_bytes as usize], || pool.pop().unwrap());
            traced("post", [1, 0, 0], || endpoint.post(Request::send(peer, take())).unwrap());
            let request = |index| match index % 4 {
                0 => Request::send(peer, bytes),
                1 => Request::send(peer, Message::WithHeader(take(), take())),
                2 => Request::write(peer, region.part(..), region.remote()).immediate(1),
                _ => Request::read(peer, region.remote(), take()),
            };
            traced("post_all", [19, 0, 0], || endpoint.post_all((0..19).map(request)).unwrap());
            let too_long_last = [&bytes[..1], &[0; 81]].map(|bytes| Request::send(peer, bytes));
            traced("a refused post_all", [1, 0, 0], || assert!(endpoint.post_all(too_long_last).is_err()));
            traced("receive", [0, 1, 0], || endpoint.receive(0, take()).unwrap());
            traced("receive_all", [0, 20, 0], || endpoint.receive_all((0..20).map(|id| (id, take()))).unwrap());
            for traffic in [Traffic::Send, Traffic::Receive].repeat(21) {
                bed.nic.complete(traffic);
            }
            traced("poll of one", [0, 0, 1], || assert!(bed.poll(1) == 1));
            traced("poll of all", [0, 0, 41], || assert!(bed.poll(64) == 41));
        }
    }
}
