// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Measures libibverbs' private layouts by using it on a scratch context, with no device behind it.

use alloc::boxed::Box;
use core::cell::Cell;
use core::ffi::{c_int, c_void};
use core::{fmt, ptr, slice};

use memoffset::offset_of;

use super::dynamic::SharedObject;
use super::imports::{Contexts, resolve};
use super::release::{Op, Release};
use crate::sys::driver::{VERBS_QP_EX, verbs_device};
use crate::sys::kernel::RDMA_DRIVER_EFA;
use crate::sys::verbs::{IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES, ibv_context, ibv_qp_ex};
use efa_core::mem::try_slice;

/// Words given to each struct that libibverbs is to write or read: several times what any release needs.
const ROOM: usize = 512;
const WORD: usize = size_of::<usize>();

/// The operations that `verbs_set_ops` copies to a place that the public ABI fixes, with that place in words from
/// the `ibv_context`. The table is sorted by name, so a new member moves every later one, and these span it.
#[rustfmt::skip]
const LANDMARKS: [(Op, isize); 22] = [
    (Op::AllocParentDomain, -26), (Op::DeallocTd, -25), (Op::AllocTd, -24), (Op::QueryDeviceEx, -13),
    (Op::CreateQpEx, -7), (Op::AllocPd, 3), (Op::DeallocPd, 4), (Op::RegMr, 5), (Op::DeregMr, 7), (Op::CreateCq, 11),
    (Op::PollCq, 12), (Op::ReqNotifyCq, 13), (Op::CqEvent, 14), (Op::DestroyCq, 16), (Op::CreateQp, 22),
    (Op::QueryQp, 23), (Op::ModifyQp, 24), (Op::DestroyQp, 25), (Op::PostSend, 26), (Op::PostRecv, 27),
    (Op::CreateAh, 28), (Op::DestroyAh, 29),
];

/// The place of `verbs_context.priv`, in words from the `ibv_context`. It leads to a copy of the whole table.
const PRIVATE_PART: isize = -14;

/// The words of the private part among which that copy starts. Only a bitmap and two small members come before it.
const TABLE_WINDOW: usize = 16;

/// What slot 0 holds while the table is measured; slot `n` holds `n` more. A marker is no function, so all are
/// replaced before libibverbs is called again.
const MARKER: usize = 0xefa0_0000;

/// What the probe saw of the layouts that differ between releases.
#[derive(Clone, Copy)]
pub struct Layout {
    context_front: usize,
    slots: usize,
    landmark_slots: [u8; LANDMARKS.len()],
    later_qp_ops: Option<usize>,
}

impl Layout {
    /// Whether every measurement agrees with `release`.
    pub fn is_of(&self, release: &Release) -> bool {
        self.context_front == release.context_front
            && self.slots == release.slots
            && self.later_qp_ops == Some(release.later_qp_ops)
            && LANDMARKS.iter().zip(&self.landmark_slots).all(|(&(op, _), &slot)| release.slot(op) == Some(slot.into()))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let context = self.context_front + size_of::<ibv_context>();
        let qp = self.later_qp_ops.map_or(0, |ops| size_of::<ibv_qp_ex>() + ops * WORD);
        write!(f, "{} operations, verbs_context of {context} bytes, ibv_qp_ex of {qp}", self.slots)?;
        match LANDMARKS.iter().zip(self.landmark_slots).find(|((op, _), _)| *op == Op::PostSend) {
            Some((_, slot)) if slot != u8::MAX => write!(f, ", post_send in slot {slot}"),
            _ => Ok(()),
        }
    }
}

/// A context that exists only to be measured. Its device is a block of zeroes, and it has no descriptor.
///
/// # Invariants
/// `words` is an allocation of `ROOM` words that starts with a live `verbs_context` of `libibverbs`, to which
/// `functions` belong. No slot of its table holds a marker, except during [`Self::measure`].
pub(super) struct Scratch<'a> {
    libibverbs: &'a SharedObject,
    functions: &'a Contexts,
    device: Box<[Cell<usize>]>,
    words: *mut usize,
    /// Holds the table or the QP that libibverbs is shown. It is on the heap, since a thread's stack may be 16 KiB.
    argument: Box<[usize]>,
}

impl<'a> Scratch<'a> {
    /// `None` if there is no memory.
    pub fn new(libibverbs: &'a SharedObject, functions: &'a Contexts) -> Option<Self> {
        let device = try_slice(ROOM, |_| Cell::new(0)).ok()?;
        let argument = try_slice(ROOM, |_| 0).ok()?;
        // A reference of our own, or releasing the context would free the device.
        device.get(offset_of!(verbs_device, refcount) / WORD)?.set(1);
        let init = functions._verbs_init_and_alloc_context;
        // SAFETY: the device and the context have room to spare, and -1 is no descriptor.
        let words = unsafe { init(device.as_ptr().cast_mut().cast(), -1, ROOM * WORD, 0, RDMA_DRIVER_EFA) };
        (!words.is_null()).then(|| Self { libibverbs, functions, device, words: words.cast(), argument })
    }

    /// Fills the table of operations with markers, and sees where libibverbs puts them.
    pub fn measure(&mut self) -> Layout {
        extern "C" fn unsupported() -> c_int {
            libc::EOPNOTSUPP
        }
        self.set_ops(|slot| MARKER + slot);
        let layout = self.find_markers();
        self.set_ops(|_| unsupported as *const () as usize);
        Layout { later_qp_ops: self.later_qp_ops(), ..layout }
    }

    fn find_markers(&self) -> Layout {
        // SAFETY: the allocation has this many words, and libibverbs is not called while they are borrowed.
        let words = unsafe { slice::from_raw_parts(self.words, ROOM) };
        // The `ibv_context` starts with its device.
        let context = words.iter().position(|&word| word == self.device.as_ptr().addr()).unwrap_or(0);
        let word = |place| context.checked_add_signed(place).and_then(|index| words.get(index)).copied().unwrap_or(0);
        let private_part = ptr::with_exposed_provenance::<usize>(word(PRIVATE_PART));
        // SAFETY: the public ABI fixes the place of this pointer. The struct is longer than `TABLE_WINDOW`, and has a
        // member after its table, where the count of markers stops.
        let private_word = |index| if private_part.is_null() { 0 } else { unsafe { private_part.add(index).read() } };
        let table = (0..TABLE_WINDOW).find(|&index| private_word(index) == MARKER).unwrap_or(0);
        let slots = (0..ROOM).take_while(|slot| private_word(table + slot) == MARKER + slot).count();
        Layout {
            context_front: context * WORD,
            slots,
            landmark_slots: LANDMARKS
                .map(|(_, place)| u8::try_from(word(place).wrapping_sub(MARKER)).unwrap_or(u8::MAX)),
            later_qp_ops: None,
        }
    }

    /// Finds `verbs_qp.comp_mask` as the word that makes `ibv_qp_to_qp_ex` accept a QP.
    fn later_qp_ops(&mut self) -> Option<usize> {
        const KNOWN: usize = size_of::<ibv_qp_ex>() / WORD;
        type ToExtended = unsafe extern "C" fn(*mut usize) -> *mut c_void;
        // SAFETY: this is its signature.
        let to_extended = unsafe { resolve::<ToExtended>(self.libibverbs, c"ibv_qp_to_qp_ex", None) }?;
        (0..16).find(|later_ops| {
            let qp = self.argument(|index| if index == KNOWN + later_ops { VERBS_QP_EX as usize } else { 0 });
            // SAFETY: it reads one word of the QP, which has room to spare.
            !unsafe { to_extended(qp) }.is_null()
        })
    }

    /// Release 46 changed what `query_qp_data_in_order` returns, and no layout with it. So libibverbs is given the
    /// new answer, to see whether it takes that for the old.
    pub fn understands_ordering_caps(&mut self, release: &Release) -> bool {
        type Query = unsafe extern "C" fn(*mut c_void, c_int, u32) -> c_int;
        extern "C" fn in_order_by_128_bytes(_: *mut c_void, _: c_int, _: u32) -> c_int {
            IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES
        }
        // SAFETY: this is its signature.
        let Some(query) = (unsafe { resolve::<Query>(self.libibverbs, c"ibv_query_qp_data_in_order", None) }) else {
            return false;
        };
        let slot = release.slot(Op::QueryQpDataInOrder);
        let op = in_order_by_128_bytes as *const () as usize;
        self.set_ops(|index| if Some(index) == slot { op } else { 0 });

        let context = self.words.wrapping_byte_add(release.context_front).expose_provenance();
        let qp = self.argument(|_| context);
        // SAFETY: of the QP it reads only the context, which is the first member.
        let whole_message_in_order = unsafe { query(qp.cast(), 0, 0) };
        whole_message_in_order == 0
    }

    fn argument(&mut self, word_at: impl Fn(usize) -> usize) -> *mut usize {
        self.argument.iter_mut().enumerate().for_each(|(index, word)| *word = word_at(index));
        self.argument.as_mut_ptr()
    }

    /// A slot for which `function_in` gives 0 stays as it is.
    fn set_ops(&mut self, function_in: impl Fn(usize) -> usize) {
        let table = self.argument(function_in);
        // SAFETY: the context is live, and the table is longer than libibverbs'.
        unsafe { (self.functions.verbs_set_ops)(self.words.cast(), table) }
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is live and came from `calloc`, and nothing else knows of it.
        unsafe {
            (self.functions.verbs_uninit_context)(self.words.cast());
            libc::free(self.words.cast());
        }
    }
}
