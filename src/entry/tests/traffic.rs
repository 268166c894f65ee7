// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting and polling.

use super::*;
use crate::hw::fake::FakeDevice;
use crate::queue::PollSession;
use crate::verbs::cq::Cq;
use crate::verbs::qp::Qp;
use crate::wire::wqe::Wqe;

static DATA: [u8; 80] = [0x5a; 80];

struct Endpoint {
    device: Device,
    cq: *mut ibv_cq_ex,
    qp: *mut ibv_qp_ex,
    ah: *mut ibv_ah,
    buffers: Box<[ibv_sge; 3]>,
}

fn doorbell(key: u64) -> u32 {
    u32::from_le_bytes(kernel(|kernel| kernel.memory.read(key)))
}

/// The kind byte, the count, and the bytes moved, of a WQE that has the right destination.
fn wqe(at: u64) -> (u8, u8, u32) {
    let bytes: [u8; 64] = kernel(|kernel| kernel.memory.read(SEND_RING + at));
    assert_eq!([bytes[4], bytes[12], bytes[16]], [5, AH_NUMBER as u8, 6]);
    (bytes[2], bytes[6], Wqe([bytes]).draft().data_length())
}

/// Writes entry `index` of the CQ's first lap, for the request whose id is at `id_at`.
fn complete(index: u64, id_at: u64, status: u8, flags: u8) {
    kernel(|kernel| {
        let head = [&kernel.memory.read::<2>(id_at)[..], &[status, flags + 1], &QP_NUMBER.to_le_bytes()[..2], &[9, 0]];
        kernel.memory.write(CQ_RING + index * 32, &[&head.concat()[..], &[0; 8], &[1]].concat());
    });
}

impl Endpoint {
    fn new(change: impl FnOnce(&mut ibv_qp_init_attr_ex, &mut efadv_qp_init_attr)) -> Self {
        let device = Device::open();
        let cq = device.cq(|attr, _| (attr.wc_flags, attr.channel) = (0x7f, ptr::dangling_mut())).unwrap();
        let (qp, ah) = (device.qp(cq, change).unwrap(), unsafe { domain::create_ah(device.pd, null_mut()) });
        let buffers = Box::new([ibv_sge { addr: DATA.as_ptr() as u64, length: 16, lkey: 1 }; 3]);
        let endpoint = Self { device, cq, qp, ah, buffers };
        endpoint.move_to(IBV_QPS_RTS);
        endpoint
    }

    fn move_to(&self, qp_state: u32) {
        unsafe {
            assert_eq!(qp::modify_qp(self.qp.cast(), &mut ibv_qp_attr { qp_state }, IBV_QP_STATE), 0);
            (*self.qp).qp_base.state = qp_state;
        }
    }

    /// Each request is its opcode, flags and number of buffers. Returns the errno and the index of a bad one.
    fn send(&self, list: &[(u32, u32, c_int)]) -> Option<(c_int, usize)> {
        let (sg_list, ah) = (self.buffers.as_ptr().cast_mut(), self.ah);
        let request = |&(opcode, send_flags, num_sge)| ibv_send_wr {
            wr_id: 7,
            next: null_mut(),
            sg_list,
            num_sge,
            opcode,
            send_flags,
            imm_data: 0,
            ah,
            remote_qpn: 5,
            remote_qkey: 6,
        };
        let post_send = post::post_send_for(&unsafe { Context::from_c(self.device.context) }.limits);
        self.post(list.iter().map(request).collect(), |wr| &mut wr.next, post_send)
    }

    fn receive(&self, list: &[c_int]) -> Option<(c_int, usize)> {
        let request =
            |&num_sge| ibv_recv_wr { wr_id: 8, next: null_mut(), sg_list: self.buffers.as_ptr().cast_mut(), num_sge };
        self.post(list.iter().map(request).collect(), |wr| &mut wr.next, post::post_recv)
    }

    fn post<W>(
        &self,
        mut list: Vec<W>,
        next: fn(&mut W) -> &mut *mut W,
        post: unsafe extern "C" fn(*mut ibv_qp, *mut W, *mut *mut W) -> c_int,
    ) -> Option<(c_int, usize)> {
        let (first, mut bad) = (list.as_mut_ptr(), null_mut());
        unsafe {
            (1..list.len()).for_each(|index| *next(&mut *first.add(index - 1)) = first.add(index));
            Some(post(self.qp.cast(), first, &mut bad))
                .filter(|&errno| errno != 0)
                .map(|errno| (errno, bad.offset_from(first) as usize))
        }
    }

    /// Each request is a letter for its builder, and a setter with its count.
    fn session(&self, requests: &[(char, &str, usize)], before_completing: impl FnOnce()) -> c_int {
        let (qp, list) = (self.qp, self.buffers.as_ptr());
        unsafe {
            (*qp).wr_flags = IBV_SEND_SIGNALED;
            (*qp).wr_start.unwrap()(qp);
            for &(builder, setter, count) in requests {
                match builder {
                    's' => (*qp).wr_send.unwrap()(qp),
                    'r' => (*qp).wr_rdma_read.unwrap()(qp, 1, 2),
                    _ => (*qp).wr_rdma_write_imm.unwrap()(qp, 1, 2, 3),
                }
                match setter {
                    "sge" => (*qp).wr_set_sge.unwrap()(qp, 1, 2, count as u32),
                    "pieces" => {
                        let piece = || ibv_data_buf { addr: DATA.as_ptr().cast_mut().cast(), length: count };
                        (*qp).wr_set_inline_data_list.unwrap()(qp, 2, [piece(), piece()].as_ptr());
                    }
                    "list" => (*qp).wr_set_sge_list.unwrap()(qp, count, list),
                    _ => (*qp).wr_set_inline_data.unwrap()(qp, DATA.as_ptr().cast_mut().cast(), count),
                }
                (*qp).wr_set_ud_addr.unwrap()(qp, self.ah, 5, 6);
            }
            before_completing();
            (*qp).wr_complete.unwrap()(qp)
        }
    }

    fn start_poll(&self) -> c_int {
        // It would wait for ever.
        assert_eq!(unsafe { Cq::from_c(self.cq) }.queue.session(), PollSession::Closed);
        unsafe { (*self.cq).start_poll.unwrap()(self.cq, &mut zeroed()) }
    }
}

const SEND: (u32, u32, c_int) = (IBV_WR_SEND, IBV_SEND_SIGNALED, 1);

#[test]
fn a_send_list_is_posted_up_to_its_first_bad_request() {
    let endpoint = Endpoint::new(|attr, _| attr.cap.max_send_wr = 16);
    assert_eq!(endpoint.send(&[SEND]), None);
    assert_eq!(endpoint.send(&[SEND, SEND]), None);
    assert_eq!(doorbell(SEND_DOORBELL), 3);
    assert_eq!(endpoint.send(&[SEND, (IBV_WR_SEND_WITH_IMM, 2, 1), (IBV_WR_SEND, 2, 2), (IBV_WR_SEND, 10, 1)]), None);
    assert_eq!(
        [2, 4, 5, 6].map(|index| wqe(index * 64)),
        [(0x80, 1, 16), (0x90, 1, 16), (0x80, 2, 32), (0xa0, 16, 16)]
    );
    for (bad, why) in [
        ((0, 2, 1), "opcode must be a send"),
        ((IBV_WR_SEND, 0, 1), "send flags"),
        ((IBV_WR_SEND, 8, 1), "send flags"),
        ((IBV_WR_SEND, 6, 1), "(got 6)"),
        ((IBV_WR_SEND, 2, 3), "ERROR e: ibv_post_send on QP 263: num_sge: asked 3, the QP allows 2"),
        ((IBV_WR_SEND, 10, 3), "inline length: asked 48, the QP allows 32"),
    ] {
        assert_eq!(endpoint.send(&[SEND, bad]), Some((EINVAL, 1)));
        assert_logged(why);
    }
    assert_eq!(doorbell(SEND_DOORBELL), 13);
    assert_eq!(endpoint.send(&[SEND; 4]), Some((ENOMEM, 3)));
    assert_logged("DEBUG e: ibv_post_send on QP 263: the send queue is full at 16 requests");
    assert_eq!(doorbell(SEND_DOORBELL), 16);
}

#[test]
fn common_traffic_stays_in_the_fast_forms() {
    for (caps, sub_cqs) in [(0x1ff, 1), (0x3ff, 2)] {
        kernel(|kernel| {
            (kernel.caps, kernel.greeting.sub_cqs_per_cq, kernel.memory) = (caps, sub_cqs, FakeDevice::new())
        });
        let endpoint =
            Endpoint::new(|attr, _| (attr.cap.max_send_wr, attr.sq_sig_all) = (16, c_int::from(sub_cqs == 2)));
        let others = [(IBV_WR_SEND_WITH_IMM, 2, 2), (IBV_WR_SEND, 10, 1), (IBV_WR_SEND, 10, 2)];
        assert_eq!([endpoint.send(&[SEND]), endpoint.send(&others)], [None; 2]);
        assert_eq!([endpoint.receive(&[1]), endpoint.receive(&[1, 2, 1])], [None; 2]);
        // The first builder after a list asks for credit, which then lasts.
        assert_eq!([1, 7].map(|count| endpoint.session(&[('s', "inline", 32); 7][..count], || ())), [0; 2]);
        assert_eq!(SLOW_PATHS.replace(0), 1);
        assert_eq!(endpoint.start_poll(), ENOENT);
        (0..4).for_each(|index| complete(index, SEND_RING + index * 64, 0, 0x02));
        let cq = endpoint.cq;
        unsafe {
            let poll_cq = poll::Functions::for_device(&Context::from_c(endpoint.device.context).limits).poll_cq;
            assert_eq!([endpoint.start_poll(), (*cq).next_poll.unwrap()(cq)], [0; 2]);
            (*cq).end_poll.unwrap()(cq);
            assert_eq!(poll_cq(cq.cast(), 4, zeroed::<[ibv_wc; 4]>().as_mut_ptr()), 2);
        }
        // The first entry of a queue takes the poller to the directory.
        assert_eq!(SLOW_PATHS.replace(0), 1);
    }
}

#[test]
fn a_list_may_be_longer_than_a_batch() {
    kernel(|kernel| kernel.greeting.max_tx_batch = 3);
    let endpoint = Endpoint::new(|attr, _| attr.cap.max_send_wr = 16);
    assert_eq!((endpoint.send(&[SEND; 3]), doorbell(SEND_DOORBELL)), (None, 3));
    assert_eq!((endpoint.send(&[SEND; 7]), doorbell(SEND_DOORBELL), SLOW_PATHS.get()), (None, 10, 0));
}

#[test]
fn ending_no_session_leaves_the_lock_to_its_holder() {
    let endpoint = Endpoint::new(|_, _| ());
    let lock = unsafe { Cq::from_c(endpoint.cq) }.queue.state();
    let _held = lock.try_lock().unwrap();
    unsafe { (*endpoint.cq).end_poll.unwrap()(endpoint.cq) };
    assert!(lock.is_taken());
}

#[test]
fn a_list_can_fill_a_128_byte_wqe() {
    let mut endpoint = Endpoint::new(|attr, _| attr.cap.max_inline_data = 80);
    endpoint.buffers[0].length = 80;
    assert_eq!(endpoint.send(&[(IBV_WR_SEND, 10, 1)]), None);
    assert_eq!(kernel(|kernel| kernel.memory.read(SEND_RING + 32)), DATA);
}

#[test]
fn a_receive_from_before_a_reset_is_stale_even_with_a_live_id() {
    let endpoint = Endpoint::new(|_, _| ());
    complete(0, RECEIVE_RING + 8, 0, 0x04);
    [IBV_QPS_RESET, IBV_QPS_RTS].into_iter().for_each(|state| endpoint.move_to(state));
    assert_eq!(endpoint.receive(&[1]), None);
    // As a queue of another depth could have numbered it.
    complete(0, RECEIVE_RING + 8, 0, 0x04);
    assert_eq!(endpoint.start_poll(), EINVAL);
}

#[test]
fn sessions_hold_their_locks_until_they_end() {
    let endpoint = Endpoint::new(|_, _| ());
    let (qp, cq) = unsafe { (Qp::from_c(endpoint.qp), Cq::from_c(endpoint.cq)) };
    let send_is_free = || qp.send.state().try_lock().is_some();
    assert_eq!((endpoint.session(&[('s', "sge", 1)], || assert!(!send_is_free())), send_is_free()), (0, true));

    complete(0, SEND_RING, 0, 0x02);
    assert_eq!(endpoint.start_poll(), 0);
    let polling = crate::hw::Polling::FOR_A_TEST;
    assert!(
        cq.queue.state().try_lock().is_none()
            && cq.queue.is_empty::<true>(polling)
            && !cq.queue.is_idle::<true>(polling)
    );
    unsafe { (*endpoint.cq).end_poll.unwrap()(endpoint.cq) };
    assert!(cq.queue.state().try_lock().is_some() && cq.queue.is_idle::<true>(polling));
}

#[test]
fn the_qps_own_settings_decide_what_it_sends() {
    let endpoint = Endpoint::new(|attr, _| (attr.sq_sig_all, attr.cap.max_send_sge) = (1, 0));
    assert_eq!(endpoint.send(&[(IBV_WR_SEND, 0, 0), (IBV_WR_SEND, 2, 0)]), None);
    assert_eq!(endpoint.send(&[SEND]), Some((EINVAL, 0)));
}

#[test]
fn a_refused_reset_changes_nothing() {
    let endpoint = Endpoint::new(|_, _| ());
    assert_eq!(endpoint.send(&[SEND]), None);
    kernel(|kernel| kernel.errno = EIO);
    assert_eq!(unsafe { qp::modify_qp(endpoint.qp.cast(), &mut ibv_qp_attr { qp_state: IBV_QPS_RESET }, 1) }, EIO);
    assert_logged("the modify-QP command failed");
    assert_eq!((endpoint.send(&[SEND]), doorbell(SEND_DOORBELL)), (None, 2));
}

#[test]
fn nothing_is_posted_in_the_wrong_state() {
    let endpoint = Endpoint::new(|_, _| ());
    for (state, receives) in [(IBV_QPS_RESET, false), (1, true), (IBV_QPS_ERR, false)] {
        endpoint.move_to(state);
        kernel(|kernel| kernel.memory.write(SEND_DOORBELL, &[0xff]));
        assert_eq!((endpoint.send(&[SEND]), endpoint.session(&[('s', "sge", 1)], || ())), (Some((EINVAL, 0)), EINVAL));
        assert_eq!((endpoint.send(&[SEND; 2]), doorbell(SEND_DOORBELL)), (Some((EINVAL, 0)), 0xff));
        assert_eq!([endpoint.receive(&[1]), endpoint.receive(&[1, 1])], [(!receives).then_some((EINVAL, 0)); 2]);
    }
}

#[test]
fn a_receive_list_is_posted_up_to_its_first_bad_request() {
    let endpoint = Endpoint::new(|attr, _| attr.cap.max_recv_wr = 8);
    kernel(|kernel| kernel.memory.write(RECEIVE_DOORBELL, &[0xff]));
    assert_eq!((endpoint.receive(&[3, 1]), doorbell(RECEIVE_DOORBELL)), (Some((EINVAL, 0)), 0xff));
    assert_eq!((endpoint.receive(&[1]), doorbell(RECEIVE_DOORBELL)), (None, 1));
    assert_eq!((endpoint.receive(&[1, 1]), doorbell(RECEIVE_DOORBELL)), (None, 3));
    assert_eq!((endpoint.receive(&[1, -1]), doorbell(RECEIVE_DOORBELL)), (Some((EINVAL, 1)), 4));
    assert_eq!((endpoint.receive(&[2, 0]), doorbell(RECEIVE_DOORBELL)), (None, 7));
    assert_eq!((endpoint.receive(&[1, 1, 1]), doorbell(RECEIVE_DOORBELL)), (Some((ENOMEM, 2)), 9));
    assert_eq!(endpoint.receive(&[1]), Some((ENOMEM, 0)));
}

#[test]
fn a_session_posts_all_or_nothing() {
    let endpoint = Endpoint::new(|attr, efa| (attr.cap.max_send_wr, attr.cap.max_inline_data, efa.flags) = (8, 64, 2));
    let good = [
        ('s', "sge", 5),
        ('r', "sge", 6),
        ('s', "list", 2),
        ('w', "list", 1),
        ('s', "inline", 32),
        ('s', "pieces", 32),
        ('w', "inline", 7),
    ];
    assert_eq!(endpoint.session(&good, || ()), 0);
    let expected =
        [(0x80, 1, 5), (0x81, 1, 6), (0x80, 2, 32), (0x92, 1, 16), (0xa0, 32, 32), (0xa0, 64, 64), (0xb2, 7, 7)];
    assert_eq!(std::array::from_fn(|index| wqe(index as u64 * 128)), expected);
    assert_eq!(kernel(|kernel| kernel.memory.read(SEND_RING + 32)), [5, 0, 0, 0, 1, 0, 0, 0, 2]);
    assert_eq!(kernel(|kernel| kernel.memory.read(SEND_RING + 5 * 128 + 95)), [0x5a, 0]);
    for bad in [('s', "list", 3), ('r', "list", 2), ('r', "inline", 1), ('s', "inline", 65)] {
        assert_eq!(endpoint.session(&[bad], || ()), EINVAL);
        assert_logged("an ibv_wr_* call on QP 263");
    }
    assert_eq!((endpoint.session(&good[..2], || ()), doorbell(SEND_DOORBELL)), (ENOMEM, 7));
    assert_eq!((endpoint.session(&good[..1], || ()), doorbell(SEND_DOORBELL)), (0, 8));
}

#[test]
fn inline_data_keeps_to_the_qps_limits() {
    let endpoint = Endpoint::new(|attr, _| attr.cap.max_inline_data = 8);
    assert_eq!(
        [('w', "inline", 1), ('s', "inline", 9), ('s', "inline", 8)].map(|request| endpoint.session(&[request], || ())),
        [EINVAL, EINVAL, 0]
    );
}

#[test]
fn a_list_after_a_reset_starts_the_ring_again() {
    let endpoint = Endpoint::new(|_, _| ());
    assert_eq!(endpoint.send(&[SEND]), None);
    [IBV_QPS_RESET, IBV_QPS_RTS].into_iter().for_each(|state| endpoint.move_to(state));
    assert_eq!((endpoint.send(&[SEND; 2]), doorbell(SEND_DOORBELL)), (None, 2));
}

#[test]
fn a_session_that_spans_a_reset_posts_only_if_the_qp_is_ready_again() {
    let endpoint = Endpoint::new(|_, _| ());
    let one = [('s', "sge", 1)];
    assert_eq!(endpoint.session(&one, || endpoint.move_to(IBV_QPS_RESET)), EINVAL);
    assert_eq!(endpoint.session(&[], || endpoint.move_to(IBV_QPS_RESET)), 0);
    endpoint.move_to(IBV_QPS_RTS);
    assert_eq!(endpoint.send(&[SEND, SEND]), None);
    assert_eq!(
        endpoint.session(&one, || [IBV_QPS_RESET, IBV_QPS_RTS].into_iter().for_each(|state| endpoint.move_to(state))),
        0
    );
    assert_eq!(doorbell(SEND_DOORBELL), 1);
    // Any other move leaves it to the device, also on the path that the end of a lap takes.
    assert_eq!(endpoint.session(&[one[0]; 3], || endpoint.move_to(IBV_QPS_ERR)), 0);
    [IBV_QPS_RESET, IBV_QPS_RTS].into_iter().for_each(|state| endpoint.move_to(state));
    assert_eq!((endpoint.send(&[SEND]), doorbell(SEND_DOORBELL)), (None, 1));
}

#[test]
fn a_poll_session_shows_each_entry() {
    let endpoint = Endpoint::new(|_, _| ());
    assert_eq!((endpoint.start_poll(), endpoint.send(&[SEND; 2]), endpoint.receive(&[1; 2])), (ENOENT, None, None));
    complete(0, SEND_RING, 0, 0x02);
    complete(1, SEND_RING + 64, 14, 0x22);
    complete(2, RECEIVE_RING + 8, 0, 0x04);
    complete(3, RECEIVE_RING + 24, 0, 0x2c);
    let cq = endpoint.cq;
    unsafe {
        let seen = || {
            (
                (*cq).wr_id,
                (*cq).status,
                [(*cq).read_opcode, (*cq).read_wc_flags, (*cq).read_byte_len].map(|read| read.unwrap()(cq)),
            )
        };
        let (next, end) = (|| (*cq).next_poll.unwrap()(cq), || (*cq).end_poll.unwrap()(cq));
        assert_eq!((endpoint.start_poll(), seen()), (0, (7, 0, [0, 0, 0])));
        assert_eq!((next(), seen()), (0, (7, 11, [1, 0, 0])));
        assert_logged(
            "QP 263: send queue request 0x7 failed with status 14 (REMOTE_ERROR_UNKNOWN_PEER): the RDMA target",
        );
        end();
        assert_eq!(doorbell(CQ_DOORBELL), 2);
        assert_eq!((endpoint.start_poll(), seen()), (0, (8, 0, [128, 0, 9])));
        assert_eq!((next(), seen()), (0, (8, 0, [129, 2, 0x1_0009])));
        assert_eq!([next(), next()], [ENOENT; 2]);
        end();
        assert_eq!(doorbell(CQ_DOORBELL), 2);

        // An unsolicited receive holds nothing, but still counts for the doorbell.
        complete(4, RECEIVE_RING, 0, 0xac);
        assert_eq!((next(), endpoint.start_poll(), (*cq).wr_id), (ENOENT, 0, 0));
        end();
        assert_eq!(doorbell(CQ_DOORBELL), 5);
    }
}

#[test]
fn entries_of_a_destroyed_qp_are_stale_even_when_its_number_is_reused() {
    kernel(|kernel| kernel.caps = 0x3ff);
    let mut endpoint = Endpoint::new(|_, _| ());
    assert_eq!(endpoint.send(&[SEND; 2]), None);
    (0..2).for_each(|index| complete(index, SEND_RING, 0, 0x02));
    assert_eq!((unsafe { qp::destroy_qp(endpoint.qp.cast()) }, endpoint.start_poll()), (0, EINVAL));
    assert_logged("QP 263: dropped a stale completion");

    endpoint.qp = endpoint.device.qp(endpoint.cq, |_, _| ()).unwrap();
    endpoint.move_to(IBV_QPS_RTS);
    assert_eq!(endpoint.send(&[SEND]), None);
    complete(2, SEND_RING, 0, 0x02);
    assert_eq!(endpoint.start_poll(), EINVAL);
    assert_eq!(endpoint.start_poll(), 0);
}
