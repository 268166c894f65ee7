// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Drives the direct way under `efa-sim run --passive`, and plays the device itself.
//!
//! With no argument it answers the benchmark's requests, as `crates/xtask/bench/c/verbs/main.c` does. With `trace` it prints
//! each instruction of some posts and polls, as `crates/tests/ordering/c/ordering.c` does.

mod loops;
mod nic;
#[cfg(target_arch = "x86_64")]
mod trace;

use std::{env, io, mem};

use efa_rs::{Device, Domain, library};

fn main() -> efa_rs::Result<()> {
    let domain = Domain::new(&Device::first()?)?;
    assert_eq!(library::libefa_file(), env::var_os("EFA_TEST_PROVIDER").map(Into::into));
    #[cfg(target_arch = "x86_64")]
    if env::args().nth(1).is_some_and(|mode| mode == "trace") {
        trace::run(&domain);
        return Ok(());
    }
    pin_to_last_cpu();
    for request in io::stdin().lines().map_while(Result::ok) {
        let ["warm", name, _, "1", _, rounds] = request.split(' ').collect::<Vec<_>>()[..] else {
            panic!("bad request: {request}");
        };
        let rounds = rounds.parse().expect("a number of rounds");
        println!("{} {}", loops::time(&domain, name, rounds), rounds * loops::ROUND);
    }
    Ok(())
}

/// The C programs do the same.
fn pin_to_last_cpu() {
    // SAFETY: zeroes are an empty set, its size is passed, and each number is inside it.
    unsafe {
        let (mut allowed, mut only, size) = (mem::zeroed(), mem::zeroed(), size_of::<libc::cpu_set_t>());
        assert_eq!(libc::sched_getaffinity(0, size, &mut allowed), 0);
        libc::CPU_SET((0..size * 8).rfind(|&cpu| libc::CPU_ISSET(cpu, &allowed)).expect("a CPU"), &mut only);
        assert_eq!(libc::sched_setaffinity(0, size, &only), 0);
    }
}
