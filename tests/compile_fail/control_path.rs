// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Attempts to make a promise for the application, to give libibverbs or the device a pointer, and to free an object
//! that the kernel still knows.

use core::cell::Cell;
use core::ptr::null_mut;

use efa_core::mem::Shared;

use super::counter::Counter;
use super::cq::Cq;
use super::domain::Pd;
use super::qp::Qp;
use crate::error::Result;
use crate::ibverbs::*;
use crate::os::DeviceFile;
use crate::sys::verbs::*;

fn promise_one_thread(qp: &mut Created<Qp>, cq: &mut Created<Cq>) {
    qp.body_mut().queues.set_elided([true; 2]); // error E0133
    cq.body_mut().queue.set_elided(true); // error E0133
    qp.queues.send().state().is_elided();
}

fn use_an_object_after_its_context_has_closed<'call>(pd: Lent<'call, Pd>, created: Created<'call, Pd>) {
    let _: Lent<'static, Pd> = pd; // error
    let _: Created<'static, Pd> = created; // error
    pd.keep().uverbs(); // error E0599
    pd.keep().alias::<()>(); // error E0599
    pd.keep().0; // error E0616
    pd.keep().is_parent();
}

fn give_c_a_body_that_it_cannot_share_or_keep<'call>(kernel: &Uverbs, borrowed: &'call u8) {
    kernel.alloc_pd().map(|pending| pending.finish(Cell::new(0))); // error E0277
    kernel.alloc_pd().map(|pending| pending.finish(borrowed)); // error E0521
    kernel.alloc_pd().map(|pending| pending.finish(*borrowed));
}

fn keep_a_counters_memory(pending: Pending<CounterStruct, ()>, counter: &Counter) {
    pending.own_words(); // error E0599
    counter.read(CounterValue::Errors); // error E0133
    let _ = pending.finish(());
}

fn create_a_qp_with_any_pointer(kernel: &Uverbs, forged: ibv_qp_init_attr_ex, mut attr: QpAttr) {
    kernel.create_qp::<()>(forged, attr.cap, Default::default()); // error E0308
    QpAttr::new(forged); // error E0133
    attr.pd = null_mut(); // error E0594
    let cap = attr.cap;
    kernel.create_qp::<()>(attr, cap, Default::default());
}

fn create_a_cq_with_any_pointer(kernel: &Uverbs, forged: ibv_cq_init_attr_ex, mut attr: CqAttr) {
    kernel.create_cq::<()>(forged, 8, Default::default()); // error E0308
    CqAttr::new(forged, None); // error E0133
    attr.channel = null_mut(); // error E0594
    kernel.create_cq::<()>(attr, 8, Default::default());
}

fn keep_the_attributes_after_the_call<'call>(attr: QpAttr<'call>) {
    let _: QpAttr<'static> = attr; // error
    let _: QpAttr<'call> = attr;
}

fn let_the_device_write_anywhere(kernel: &Uverbs, pd: &Pd, word: &mut u64) {
    pd.register_memory::<()>(null_mut(), usize::MAX, 0, 1); // error E0133
    pd.register_dmabuf::<()>(Dmabuf { fd: 3, offset: 0 }, 4096, 0, 1); // error E0133
    kernel.create_counter::<()>([CounterPlace::Address(word), CounterPlace::Provider]); // error E0133
    pd.alias::<()>();
}

fn destroy_twice_or_free_without_destroying(qp: &Qp, created: Created<Cq>) {
    qp.destroy_in_kernel(); // error E0599
    Qp::destroy(qp.c_struct()); // error E0133
    drop(created.0); // error E0616
    Shared::from_raw(qp.c_struct()); // error E0133
    created.into_c();
}

fn undo_a_command_after_its_context_has_closed<'open>(kernel: &'open Uverbs) {
    let _: Result<Pending<'static, PdStruct, ()>> = kernel.alloc_pd(); // error
    let _: Result<Pending<'open, PdStruct, ()>> = kernel.alloc_pd();
}

fn reach_past_the_commands(kernel: &Uverbs) {
    DeviceFile(3); // error E0423
    DeviceFile::new(3); // error E0133
    kernel.raw(); // error E0624
    (kernel.library().commands.ibv_cmd_dealloc_pd)(null_mut()); // error E0133
    use crate::ibverbs::ioctl::Attribute; // error E0603
    kernel.file();
}
