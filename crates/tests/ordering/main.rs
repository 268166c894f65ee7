// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Checks the order of the release library's loads, stores and barriers, which no software device
//! can see. It follows real calls instruction by instruction, so it needs no symbol of the library.

mod aarch64;
mod rules;
mod x86_64;

use std::env;

use anyhow::{Context, Result, bail, ensure};
use testbed::shape::ORDERING;
use testbed::{CProgram, CommandExt, Missing, Provider, RdmaCore, artefacts, or_skip};

use self::rules::{Call, Event, Queue, Rules};

#[test]
fn x86_64() -> Result<()> {
    or_skip("ordering", on_x86_64()).map(drop)
}

#[test]
fn x86_64_efa_rs() -> Result<()> {
    or_skip("ordering", efa_rs_on_x86_64()).map(drop)
}

#[test]
fn aarch64() -> Result<()> {
    or_skip("ordering-aarch64", on_aarch64()).map(drop)
}

/// Checks our provider, and the C one too, since a rule that C breaks would be a wrong rule.
fn on_x86_64() -> Result<()> {
    let rdma = single_stepping()?;
    let program = ordering_program().build(&rdma)?;
    for (provider, devices) in Provider::BOTH.into_iter().zip([1, ORDERING.len()]) {
        let mut calls = Vec::new();
        for shape in &ORDERING[..devices] {
            let mut command = shape.sim(&rdma, provider)?.command(&program)?;
            calls.extend(parse(&command.arg(shape.sub_cqs.to_string()).stdout_text()?)?);
        }
        judge(&calls, &x86_64::RULES, &[]).with_context(|| format!("on {provider}"))?;
        println!("x86-64, {provider}: {} traced calls are in order", calls.len());
    }
    Ok(())
}

/// Checks the direct way of `efa-rs`, as it is inlined into a program.
fn efa_rs_on_x86_64() -> Result<()> {
    let rdma = single_stepping()?;
    let mut command = ORDERING[0].sim(&rdma, Provider::Stock)?.command(artefacts::efa_rs_contender()?)?;
    let calls = parse(&command.arg("trace").env("LD_LIBRARY_PATH", &rdma.lib_dir).stdout_text()?)?;
    // It has no lock, and no CQ in a dmabuf.
    judge(&calls, &x86_64::RULES, &["outside the lock", "before a read barrier"])
}

fn single_stepping() -> Result<RdmaCore> {
    if env::consts::ARCH != "x86_64" {
        bail!(Missing("single-stepping needs an x86-64 machine".into()));
    }
    RdmaCore::latest()
}

/// Checks the cross-built provider under qemu-user.
fn on_aarch64() -> Result<()> {
    let rdma = testbed::aarch64::rdma_core()?;
    let tracer = aarch64::Tracer::new(&rdma, ordering_program().our_efadv().build(&rdma)?)?;
    let mut calls = Vec::new();
    for shape in ORDERING {
        calls.extend(tracer.trace(shape)?);
    }
    judge(&calls, &aarch64::RULES, &[])?;
    println!("aarch64, ours: {} traced calls are in order", calls.len());
    Ok(())
}

fn ordering_program() -> CProgram {
    CProgram::new("ordering").rig().stepper().source("crates/tests/ordering/c/ordering.c").library("-ldl")
}

/// The hexadecimal numbers at the start of `words`.
fn numbers<const COUNT: usize>(words: &str) -> Result<[u64; COUNT]> {
    let parsed = words.split(' ').map_while(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok());
    let parsed: Vec<_> = parsed.take(COUNT).collect();
    parsed.try_into().ok().with_context(|| format!("expected {COUNT} numbers in `{words}`"))
}

/// Reads what `ordering.c` printed.
fn parse(output: &str) -> Result<Vec<Call>> {
    let (mut calls, mut queue) = (Vec::<Call>::new(), None);
    let mut decoder = x86_64::Decoder::default();
    for (kind, rest) in output.lines().filter_map(|line| line.split_once(' ')) {
        match kind {
            "queue" => queue = Some(Queue::new(numbers(rest)?)),
            "call" => {
                let [wqes, descriptors, completions] = numbers(rest)?;
                calls.push(Call {
                    text: rest.splitn(4, ' ').last().unwrap_or(rest).to_owned(),
                    queue: queue.clone().context("a call before any queue")?,
                    wqes,
                    descriptors,
                    completions,
                    events: Vec::new(),
                });
            }
            "step" => {
                let call = calls.last_mut().context("a step before any call")?;
                decoder.decode(numbers(rest)?, &mut call.events)?;
            }
            _ => {}
        }
    }
    ensure!(!calls.is_empty(), "the program traced nothing");
    Ok(calls)
}

/// What a fault does to a call's events, and a part of the complaint that it must draw.
type Fault = (fn(&mut Call), &'static str);

#[rustfmt::skip]
const FAULTS: [Fault; 11] = [
    (|call| remove_fence(call, 0), "before the batch"),
    (|call| remove_fence(call, 1), "between the ring and its doorbell"),
    (|call| remove_fence(call, 2), "before the batch"),
    (|call| call.events.retain(|event| *event != Event::ReadFence), "before a read barrier"),
    (|call| call.events.retain(|event| !matches!(event, Event::Load(_, 1))), "before its phase bit"),
    (|call| call.events.push(Event::Load(call.queue.send_ring.start, 8)), "load from"),
    (|call| call.events.push(Event::Load(call.queue.send_doorbell, 4)), "load from"),
    (|call| call.events.push(Event::Store(call.queue.receive_doorbell, 4)), "outside the lock"),
    (|call| call.events.extend([Event::Atomic(1), Event::Store(call.queue.receive_doorbell, 4)]), "outside the lock"),
    (|call| if let Some(at) = first_ring_store(call) { call.events.insert(at, call.events[at]) }, "not ascending"),
    (|call| if let Some(at) = first_ring_store(call) { call.events[at] = Event::Store(call.queue.send_ring.start, 16) }, "wrong size"),
];

/// Leaves a locked queue alone, since its lock may stand in for the first fence.
fn remove_fence(call: &mut Call, nth: usize) {
    let mut fences = (0..call.events.len()).filter(|&at| call.events[at] == Event::WriteFence);
    if let Some(at) = fences.nth(nth).filter(|_| !call.queue.locked) {
        call.events.remove(at);
    }
}

fn first_ring_store(call: &Call) -> Option<usize> {
    let in_ring = |event: &Event| matches!(event, Event::Store(at, _) if call.queue.send_ring.contains(at));
    call.events.iter().position(in_ring)
}

/// The calls must keep the rules, and must break them once a fault is put in their trace, unless its complaint is `moot`.
fn judge(calls: &[Call], rules: &Rules, moot: &[&str]) -> Result<()> {
    for call in calls {
        rules.check(call).with_context(|| format!("in {} on {:x?}", call.text, call.queue))?;
    }
    for (plant, complaint) in FAULTS.into_iter().filter(|(_, complaint)| !moot.contains(complaint)) {
        let noticed = calls.iter().cloned().any(|mut call| {
            plant(&mut call);
            rules.check(&call).is_err_and(|error| error.to_string().contains(complaint))
        });
        ensure!(noticed, "a planted fault drew no complaint of `{complaint}`");
    }
    Ok(())
}
