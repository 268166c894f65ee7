// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The encoders against the formats spelled out byte by byte.

use proptest::collection::vec;
use proptest::prelude::*;

use super::Buffer;
use super::cqe::{self, Cqe, Head, Signature};
use super::receive::Descriptor;
use super::wqe::{Laps, Operation, Wqe, seal, word_just_built};

#[derive(Clone, Debug)]
enum Data {
    Buffers(Vec<(u64, u32, u32)>),
    Inline(Vec<Vec<u8>>),
}

fn data() -> impl Strategy<Value = Data> {
    prop_oneof![
        vec(any::<(u64, u32, u32)>(), 0..=2).prop_map(Data::Buffers),
        vec(any::<u8>(), 0..=80).prop_map(|bytes| Data::Inline(vec![bytes])),
        vec(vec(any::<u8>(), 0..=20), 0..=4).prop_map(Data::Inline),
    ]
}

fn buffer_bytes(length: u32, key: u32, address: u64) -> Vec<u8> {
    [&length.to_le_bytes()[..], &key.to_le_bytes(), &address.to_le_bytes()].concat()
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn a_wqe_is_its_fields_and_zeroes(
        operation in prop::sample::select(&[Operation::Send, Operation::RdmaRead, Operation::RdmaWrite]),
        (wr_id, id, lap, immediate, burst) in any::<(u64, u64, u8, Option<u32>, bool)>(),
        (ah, qp, qkey, rkey, remote) in any::<(u16, u32, u32, u32, u64)>(),
        mut data in data(),
    ) {
        let rdma = operation != Operation::Send;
        let mut wqe = Wqe::<2>::ZEROED;
        let mut draft = wqe.draft();
        draft.begin(operation, wr_id, immediate);
        draft.set_destination(ah, qp, qkey);
        draft.set_burst_hint(burst);
        if rdma {
            draft.set_remote(rkey, remote);
        }
        let (count, length, payload) = match &mut data {
            Data::Buffers(buffers) => {
                buffers.truncate(if rdma { 1 } else { 2 });
                let sges: Vec<_> = buffers.iter().map(|&(addr, length, lkey)| Buffer { addr, length, lkey }).collect();
                match &sges[..] {
                    _ if rdma => draft.set_rdma_buffer(sges.first()),
                    _ => draft.set_send_buffers(&sges),
                }
                let payload = sges.iter().flat_map(|sge| buffer_bytes(sge.length, sge.lkey % (1 << 24), sge.addr));
                (sges.len(), sges.iter().fold(0, |sum, sge| sge.length.wrapping_add(sum)), payload.collect())
            }
            Data::Inline(pieces) => {
                let payload = pieces.concat();
                pieces.iter().fold(0, |offset, piece| {
                    draft.copy_inline(rdma, offset, piece);
                    offset + piece.len()
                });
                draft.set_inline_length(rdma, payload.len() as u8);
                (payload.len(), payload.len() as u32, payload)
            }
        };
        prop_assert_eq!((draft.operation(), draft.data_length()), (operation, length));
        prop_assert_eq!(wqe.wr_id(), wr_id);

        let inline = matches!(data, Data::Inline(_));
        let kind = 0x80 + operation as u8 + 0x10 * u8::from(immediate.is_some()) + 0x20 * u8::from(inline);
        let mut expected = [
            &id.to_le_bytes()[..2], &[kind, 0x1c + lap % 2], &qp.to_le_bytes()[..2], &[count as u8, 0],
            &immediate.unwrap_or(0).to_le_bytes(), &ah.to_le_bytes(), &[burst.into(), 0],
            &qkey.to_le_bytes(), &[0; 6], &id.to_le_bytes()[2..],
            &if rdma { buffer_bytes(length, rkey, remote) } else { vec![] },
            &payload,
        ].concat();
        expected.resize(128, 0);
        let phase = Laps::of(8).phase(u64::from(lap) * 8 + 7);
        for word in [|wqe: &Wqe<2>, index| wqe.word(index), |wqe: &Wqe<2>, index| word_just_built(&wqe.0, index)] {
            let sealed = (0..16).flat_map(|index| seal::<true>(word(&wqe, index), index, id, phase).to_le_bytes());
            prop_assert_eq!(&sealed.collect::<Vec<_>>(), &expected);
        }
    }

    #[test]
    fn a_receive_descriptor_is_its_fields(addr: u64, length in 0..200_000_u32, lkey: u32, id: u16) {
        let middle = Descriptor::new(&Buffer { addr, length, lkey });
        let fields = |Descriptor([address, rest])| (address, rest as u16, rest as u32 / 65536, (rest / (1 << 32)) as u32);
        let (length, key) = (length.min(65535), lkey % (1 << 24));
        prop_assert_eq!(fields(middle), (addr, 0, length, key));
        prop_assert_eq!(fields(middle.first(id.into())), (addr, id, length, key + 0x4000_0000));
        prop_assert_eq!(fields(middle.first(id.into()).last()), (addr, id, length, key + 0xc000_0000));
    }

    #[test]
    fn any_bytes_decode_as_a_completion(mut bytes: [u8; 32], unknown_sender: bool, succeeded: bool) {
        if unknown_sender {
            bytes[8..10].fill(0xff);
        }
        if succeeded {
            bytes[2] = 0;
        }
        let number = |at: usize, len: usize| bytes[at..at + len].iter().rfold(0, |sum, &byte| sum * 256 + u64::from(byte));
        let (entry, flags) = (Cqe(bytes), Cqe(bytes).flags());
        let head = Head(number(0, 8));
        let (queue, operation, unsolicited) = (bytes[3] / 2 % 4, bytes[3] / 16 % 8, bytes[3] >= 128);

        let halves = [head.id(), entry.qp_number(), entry.source_ah(), entry.source_qp()];
        prop_assert_eq!(halves.map(u64::from), [0, 4, 8, 10].map(|at| number(at, 2)));
        prop_assert_eq!((entry.status(), head.flags().0, u64::from(entry.immediate())), (bytes[2], bytes[3], number(12, 4)));
        prop_assert_eq!(entry.id64(), number(0, 2) + number(6, 6) * 65536);
        prop_assert_eq!(u64::from(entry.length()), number(6, 2) + if operation == 2 { number(16, 2) * 65536 } else { 0 });
        prop_assert_eq!(
            [flags.is_send(), flags.names_receive_queue(), flags.is_rdma_write()],
            [queue == 1, queue == 2, operation == 2]
        );
        prop_assert_eq!([flags.is_bare_message(), head.may_be_send()], [bytes[3] / 8 % 16 == 0, queue % 2 == 1]);
        prop_assert_eq!([flags.has_immediate(), flags.is_unsolicited()], [bytes[3] / 8 % 2 == 1, unsolicited]);
        prop_assert_eq!(entry.source_gid().map(Vec::from), (number(8, 2) == 0xffff).then(|| bytes[16..].to_vec()));

        let signature = head.signature();
        prop_assert_eq!(signature.0 >> 48, 0);
        for (send, queue_code) in [(true, 1), (false, 2)] {
            let success = Signature::of_success(entry.qp_number(), send, head.id());
            prop_assert_eq!(success.0 == signature.0, queue == queue_code && bytes[2] == 0 && !unsolicited);
        }
    }
}

#[test]
fn the_last_data_setter_decides_the_length() {
    let mut wqe = Wqe::<1>::ZEROED;
    let mut draft = wqe.draft();
    draft.set_send_buffers(&[Buffer { addr: 1, length: 9, lkey: 2 }]);
    draft.set_send_buffers(&[]);
    assert_eq!(draft.data_length(), 0);
    for length in [7, 5] {
        draft.set_inline_length(false, length);
        assert_eq!(draft.data_length(), length.into());
    }
}

#[test]
fn the_cq_doorbell_has_three_fields() {
    let events = |count| (0..count).fold(0, |events, _| cqe::one_more_event(events));
    assert_eq!(cqe::doorbell(0xabcd, 0, false), 0x0000_abcd);
    assert_eq!(cqe::doorbell(1, events(7), false), 0x6000_0001);
    assert_eq!(cqe::doorbell(0, events(5), true), 0xa000_0000);
}
