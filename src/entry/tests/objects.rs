// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Creating, describing and destroying.

use super::*;
use crate::verbs::cq::Cq;
use crate::verbs::qp::Qp;

const CHANNEL: *mut std::ffi::c_void = ptr::dangling_mut();

#[test]
fn an_old_kernel_is_refused_or_offers_less() {
    kernel(|kernel| kernel.greeting.cmds_supp_udata_mask = 0b01);
    assert_eq!(Device::try_open().err(), Some(EOPNOTSUPP));
    for (mask, caps, in_order) in [(0b10, 0, 0), (0b11, 0x1ff, 2)] {
        kernel(|kernel| kernel.greeting.cmds_supp_udata_mask = mask);
        let context = unsafe { Context::from_c(Device::open().context) };
        assert_eq!((context.limits.caps, context.data_in_order_caps()), (caps, in_order));
        assert_eq!([7, 0x107, 0xff].map(|qp| context.next_generation(qp)), [1, 2, 1]);
    }
}

#[test]
fn depth_queries_check_their_arguments() {
    let device = Device::open();
    let send = |flags, max_inline_data| unsafe {
        let mut attr = efadv_sq_depth_attr { flags, max_inline_data, ..zeroed() };
        context::efadv_get_max_sq_depth(device.context, &mut attr, 24)
    };
    assert_eq!([send(0, 32), send(2, 0), send(0, 33), send(1, 0), send(0, 81)], [64, 64, 32, 32, -EINVAL]);
    let receive = |max_recv_sge| unsafe {
        context::efadv_get_max_rq_depth(device.context, &mut efadv_rq_depth_attr { comp_mask: 0, max_recv_sge }, 16)
    };
    assert_eq!([0, 3, 4].map(receive), [64, 21, -EINVAL]);
    assert_logged("ERROR e: efadv_get_max_rq_depth: max_recv_sge: asked 4, the device allows 3 [Invalid argument]");
}

#[test]
fn domains_are_freed_from_the_top_down() {
    let device = Device::open();
    let td = device.td();
    let parent = device.parent(td);
    unsafe {
        let nested = domain::alloc_parent_domain(
            device.context,
            &mut ibv_parent_domain_init_attr { pd: parent, td, comp_mask: 0 },
        );
        assert_eq!(made(nested), Err(EINVAL));
        let mr = made(domain::reg_mr(parent, null_mut(), 1, 0, 0)).unwrap();
        let mut attr = zeroed();
        assert_eq!((domain::efadv_query_mr(mr, &mut attr, 16), attr.rdma_recv_ic_id), (0, 3));
        let cq = device.cq(|attr, _| (attr.comp_mask, attr.parent_domain) = (2, parent)).unwrap();
        assert_eq!([domain::dealloc_pd(parent), domain::dealloc_pd(device.pd), domain::dealloc_td(td)], [EBUSY; 3]);
        assert_eq!([cq::destroy_cq(cq.cast()), domain::dealloc_pd(parent), domain::dealloc_td(td)], [0; 3]);
        assert_eq!(((*parent).context, domain::dereg_mr(mr.cast())), (device.context, 0));
        assert_eq!(kernel(|kernel| kernel.objects), 1);
        assert_eq!(domain::dealloc_pd(device.pd), 0);
    }
    assert_eq!(kernel(|kernel| kernel.objects), 0);
}

#[test]
fn only_what_the_application_promises_loses_its_lock() {
    let device = Device::open();
    let (in_td, other_td, no_td) = (device.parent(device.td()), device.parent(device.td()), device.parent(null_mut()));
    let cq = |comp_mask, flags, parent| {
        device.cq(|attr, _| (attr.comp_mask, attr.flags, attr.parent_domain) = (comp_mask, flags, parent)).unwrap()
    };
    let cq_locks = |cq| !unsafe { Cq::from_c(cq) }.queue.state().is_elided();
    assert_eq!([cq(0, 1, in_td), cq(1, 0, in_td), cq(2, 0, no_td)].map(cq_locks), [true; 3]);
    assert_eq!([cq(1, 1, no_td), cq(2, 0, in_td)].map(cq_locks), [false; 2]);

    let qp_locks = |(pd, cq_domain)| {
        let qp = device.qp(cq(2, 0, cq_domain), |attr, _| attr.pd = pd).unwrap();
        !unsafe { Qp::from_c(qp) }.send.state().is_elided()
    };
    let domains = [(in_td, in_td), (in_td, other_td), (no_td, no_td), (device.pd, in_td)];
    assert_eq!(domains.map(qp_locks), [false, true, true, true]);
}

#[test]
fn a_cq_tells_the_kernel_what_it_needs() {
    kernel(|kernel| (kernel.caps, kernel.greeting.sub_cqs_per_cq) = (0x3ff, 2));
    let device = Device::open();
    for (channel, wc_flags, flags) in [(null_mut(), 2, 0b100), (CHANNEL, 0, 0b101), (null_mut(), 3, 0b110)] {
        let cq = device.cq(|attr, efa| (attr.channel, efa.wc_flags, attr.comp_mask) = (channel, wc_flags, 1)).unwrap();
        assert_eq!(kernel(|kernel| (kernel.last_cq, kernel.last_cq_entries)), ((flags, None), (32, 2)));
        let attr = unsafe { Cq::from_c(cq) }.describe();
        assert_eq!((attr.num_entries, attr.buffer.is_null(), attr.doorbell.is_null()), (64, false, channel.is_null()));
        let armed = if channel.is_null() { EOPNOTSUPP } else { 0 };
        assert_eq!([0, 1].map(|solicited| unsafe { cq::req_notify_cq(cq.cast(), solicited) }), [armed, EOPNOTSUPP]);
    }
}

#[test]
fn bad_cqs_are_refused() {
    kernel(|kernel| kernel.caps = 0);
    let device = Device::open();
    assert_eq!(device.cq(|attr, _| attr.channel = CHANNEL), Err(EOPNOTSUPP));
    assert_eq!(device.cq(|_, efa| efa.wc_flags = 1), Err(EOPNOTSUPP));
    assert_eq!(device.cq(|attr, _| attr.comp_mask = 4), Err(EOPNOTSUPP));
    assert_eq!(device.cq(|attr, _| attr.comp_mask = 2), Err(EINVAL));
    assert_eq!(device.cq(|attr, _| (attr.comp_mask, attr.parent_domain) = (2, device.pd)), Err(EINVAL));
    kernel(|kernel| kernel.errno = libc::EPERM);
    assert_eq!(device.cq(|attr, _| attr.cqe = 1025), Err(libc::EPERM));
    assert_logged("cqe: asked 1025, the device allows 1024");
}

#[test]
fn a_dmabuf_ring_is_the_callers_memory_or_none() {
    let device = Device::open();
    let mut ring = [0_u64; 256];
    let ring = ring.as_mut_ptr().cast::<u8>();
    let cq = |flags, buffer| {
        device.cq(|_, efa| {
            (efa.flags, efa.ext_mem_dmabuf.buffer, efa.ext_mem_dmabuf.fd, efa.ext_mem_dmabuf.length) =
                (flags, buffer, 9, 2048)
        })
    };
    for (buffer, polled) in [(ring, ENOENT), (null_mut(), EOPNOTSUPP), (ring.wrapping_add(1), EOPNOTSUPP)] {
        let cq = cq(1, buffer).unwrap();
        assert_eq!((kernel(|kernel| kernel.last_cq.1), unsafe { Cq::from_c(cq) }.describe().buffer), (Some(9), buffer));
        assert_eq!(unsafe { (*cq).start_poll.unwrap()(cq, &mut zeroed()) }, polled);
    }
    assert!(cq(2, ring.wrapping_add(1)).is_ok());
}

#[test]
fn a_qp_tells_the_kernel_what_it_needs() {
    for (caps, efa_flags, sent) in
        [(0x1ff, 1, (0b01, 8, 256, 128)), (0x3ff, 2, (0b10, 8, 512, 128)), (0x1ff, 3, (0b01, 8, 512, 128))]
    {
        kernel(|kernel| kernel.caps = caps);
        let device = Device::open();
        let qp = device
            .qp(device.cq(|_, _| ()).unwrap(), |_, efa| (efa.flags, efa.sl, efa.wr_flags) = (efa_flags, 8, 1))
            .unwrap();
        assert_eq!(kernel(|kernel| kernel.last_qp), sent);
        let (mut send, mut receive) = unsafe { zeroed() };
        assert_eq!(unsafe { qp::efadv_query_qp_wqs(qp.cast(), &mut send, &mut receive, 40) }, 0);
        assert_eq!((send.entry_size * send.num_entries, send.caps, receive.num_entries), (sent.2, sent.0 / 2, 8));
    }
}

#[test]
fn a_qp_gets_only_the_features_of_its_device_and_type() {
    for (caps, operations, efa_flags) in [(0, 0b01100, 0), (0x01, 0b11100, 0), (0x20, 0b01111, 2), (0x40, 0b01100, 1)] {
        kernel(|kernel| kernel.caps = caps);
        let device = Device::open();
        let cq = device.cq(|_, _| ()).unwrap();
        let allowed = |qp_type, send_ops_flags, flags| {
            device
                .qp(cq, |attr, efa| (attr.qp_type, attr.send_ops_flags, efa.flags) = (qp_type, send_ops_flags, flags))
                .is_ok()
        };
        let all = |allowed: &dyn Fn(u16) -> bool| (0..8).map(|bit| 1 << bit).filter(|&bit| allowed(bit)).sum::<u16>();
        assert_eq!(all(&|bit| allowed(IBV_QPT_DRIVER, bit.into(), 0)), operations);
        assert_eq!(all(&|bit| allowed(IBV_QPT_UD, bit.into(), 0)), 0b01100);
        assert_eq!(all(&|bit| allowed(IBV_QPT_DRIVER, 0, bit)), efa_flags);
    }
}

#[test]
fn bad_qps_are_refused() {
    let device = Device::open();
    let cq = device.cq(|_, _| ()).unwrap();
    assert_eq!(device.qp(cq, |_, efa| efa.driver_qp_type = 1), Err(EOPNOTSUPP));
    assert_eq!(device.qp(cq, |attr, _| attr.comp_mask |= 2), Err(EOPNOTSUPP));
    assert_eq!(device.qp(cq, |attr, _| attr.comp_mask = 0), Err(EINVAL));
    assert_eq!(device.qp(cq, |attr, _| attr.srq = CHANNEL), Err(EINVAL));
    assert_eq!(device.qp(cq, |attr, _| attr.recv_cq = null_mut()), Err(EINVAL));
    assert_eq!(kernel(|kernel| kernel.objects), 2);
}

#[test]
fn each_counter_value_lives_where_it_is_asked_to() {
    let device = Device::open();
    let mut words = [11_u64, 22];
    let [first, second] = words.each_mut().map(|word| ptr::from_mut(word).cast::<u8>());
    let create = |type_, flags, [(first_type, first), (second_type, second)]: [(u8, *mut u8); 2]| unsafe {
        let dmabuf = || efadv_dmabuf_location { offset: 16, fd: 9, reserved: 0 };
        let location = |r#type, ptr| efadv_memory_location { ptr, dmabuf: dmabuf(), r#type, reserved: [0; 7] };
        let mut efa = efadv_comp_cntr_init_attr {
            flags,
            comp_cntr_ext_mem: location(first_type, first),
            err_cntr_ext_mem: location(second_type, second),
            ..zeroed()
        };
        let counter = made(counter::efadv_create_comp_cntr(
            device.context,
            &mut ibv_comp_cntr_init_attr { type_, ..zeroed() },
            &mut efa,
            80,
        ))?;
        Ok([counter::read, counter::read_errors].map(|read| {
            let mut value = 99;
            (read(counter, &mut value) == 0).then_some(value)
        }))
    };
    let (va, dmabuf) = (0, 1);
    assert_eq!(create(0, 3, [(va, first), (dmabuf, second)]), Ok([Some(11), Some(22)]));
    assert_eq!(kernel(|kernel| kernel.last_counter), [(1, 0, first as u64), (0, 9, 16)]);
    assert_eq!(create(0, 1, [(dmabuf, null_mut()), (va, second)]), Ok([None, Some(0)]));
    assert_eq!(create(0, 2, [(dmabuf, first), (va, second)]), Ok([Some(0), Some(22)]));
    assert_eq!(create(0, 1, [(dmabuf, first.wrapping_add(4)), (va, second)]), Ok([None, Some(0)]));
    for (type_, flags, location) in [(1, 0, va), (0, 4, va), (0, 0, 2)] {
        assert_eq!(create(type_, flags, [(va, first), (location, second)]), Err(EOPNOTSUPP));
    }
}
