//! Measures libibverbs' private layouts by using it on a scratch context, with no device behind it.

use alloc::boxed::Box;
use core::cell::Cell;
use core::ffi::{CStr, c_int, c_void};
use core::mem::transmute;
use core::{array, fmt, ptr, slice};

use memoffset::offset_of;

use super::library::Contexts;
use super::release::{MAX_SLOTS, Op, Release};
use crate::mem::try_slice;
use crate::sys::driver::{VERBS_QP_EX, verbs_device};
use crate::sys::kernel::RDMA_DRIVER_EFA;
use crate::sys::verbs::{IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES, ibv_context, ibv_qp_ex};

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

/// `verbs_context.priv`, which holds a copy of the whole table.
const PRIVATE_PART: isize = -14;

/// What slot 0 holds while the table is measured; slot `n` holds `n` more. It is never called.
const MARKER: usize = 0xefa0_0000;

#[derive(Clone, Copy)]
pub struct Layout {
    context_front: usize,
    slots: usize,
    landmark_slots: [u16; LANDMARKS.len()],
    later_qp_ops: Option<usize>,
}

impl Layout {
    pub fn is_of(&self, release: &Release) -> bool {
        self.context_front == release.context_front
            && self.slots == release.slots()
            && self.later_qp_ops == Some(release.later_qp_ops)
            && LANDMARKS.iter().zip(self.landmark_slots).all(|(&(op, _), slot)| release.slot(op) == Some(slot.into()))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let context = self.context_front + size_of::<ibv_context>();
        let qp = self.later_qp_ops.map_or(0, |ops| size_of::<ibv_qp_ex>() + ops * WORD);
        write!(f, "{} operations, verbs_context of {context} bytes, ibv_qp_ex of {qp}", self.slots)?;
        match LANDMARKS.iter().zip(self.landmark_slots).find(|((op, _), _)| *op == Op::PostSend) {
            Some((_, slot)) if slot != u16::MAX => write!(f, ", post_send in slot {slot}"),
            _ => Ok(()),
        }
    }
}

pub struct Scratch<'a> {
    functions: &'a Contexts,
    device: Box<[Cell<usize>]>,
    /// A `verbs_context`, with room to `ROOM` words.
    words: *mut usize,
}

impl<'a> Scratch<'a> {
    pub fn new(functions: &'a Contexts) -> Option<Self> {
        let device = try_slice(ROOM, |_| Cell::new(0)).ok()?;
        // A reference of our own, or releasing the context would free the device.
        device.get(offset_of!(verbs_device, refcount) / WORD)?.set(1);
        let init = functions._verbs_init_and_alloc_context;
        // SAFETY: the device and the context have room to spare, and -1 is no descriptor.
        let words = unsafe { init(device.as_ptr().cast_mut().cast(), -1, ROOM * WORD, 0, RDMA_DRIVER_EFA) };
        (!words.is_null()).then(|| Self { functions, device, words: words.cast() })
    }

    pub fn measure(&self) -> Layout {
        self.set_ops(&array::from_fn::<_, ROOM, _>(|slot| MARKER + slot));
        // SAFETY: the context has this many words, and libibverbs is done with them.
        let words = unsafe { slice::from_raw_parts(self.words, ROOM) };
        // The `ibv_context` starts with its device.
        let context = words.iter().position(|&word| word == self.device.as_ptr().addr()).unwrap_or(0);
        let word = |place| context.checked_add_signed(place).and_then(|index| words.get(index)).copied().unwrap_or(0);
        Layout {
            context_front: context * WORD,
            // SAFETY: that member is null or from `calloc`.
            slots: unsafe { count_markers(ptr::with_exposed_provenance_mut(word(PRIVATE_PART))) },
            landmark_slots: LANDMARKS
                .map(|(_, place)| u16::try_from(word(place).wrapping_sub(MARKER)).unwrap_or(u16::MAX)),
            later_qp_ops: later_qp_ops(),
        }
    }

    /// Release 46 changed what `query_qp_data_in_order` returns, and no layout with it.
    pub fn understands_ordering_caps(&self, release: &Release) -> bool {
        extern "C" fn in_order_by_128_bytes(_: *mut c_void, _: c_int, _: u32) -> c_int {
            IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES
        }
        let Some(query) = public_function(c"ibv_query_qp_data_in_order") else { return false };
        let slot = release.slot(Op::QueryQpDataInOrder);
        let op = in_order_by_128_bytes as *const () as usize;
        self.set_ops(&array::from_fn::<_, MAX_SLOTS, _>(|index| if Some(index) == slot { op } else { 0 }));

        let mut qp = [self.words.wrapping_byte_add(release.context_front); size_of::<ibv_qp_ex>() / WORD];
        // SAFETY: this is its signature, and of the QP it reads only the context, which is the first member.
        let whole_message_in_order = unsafe {
            transmute::<*mut c_void, unsafe extern "C" fn(*mut c_void, c_int, u32) -> c_int>(query)(
                qp.as_mut_ptr().cast(),
                0,
                0,
            )
        };
        whole_message_in_order == 0
    }

    fn set_ops(&self, table: &[usize]) {
        // SAFETY: the context is live, and the table at least as long as libibverbs'.
        unsafe { (self.functions.verbs_set_ops)(self.words.cast(), table.as_ptr()) }
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // SAFETY: this undoes `new`.
        unsafe {
            (self.functions.verbs_uninit_context)(self.words.cast());
            libc::free(self.words.cast());
        }
    }
}

/// # Safety
/// `block` is null or a live, zeroed allocation.
unsafe fn count_markers(block: *mut usize) -> usize {
    if block.is_null() {
        return 0;
    }
    // SAFETY: the allocator says how much there is to read.
    let words = unsafe { slice::from_raw_parts(block, libc::malloc_usable_size(block.cast()) / WORD) };
    // Counting stops with the run of markers: the allocator's slack may hold those of an earlier probe.
    words.iter().skip_while(|&&word| word != MARKER).zip(MARKER..).take_while(|&(&word, marker)| word == marker).count()
}

/// Finds `verbs_qp.comp_mask` as the word that makes `ibv_qp_to_qp_ex` accept a QP.
fn later_qp_ops() -> Option<usize> {
    const KNOWN: usize = size_of::<ibv_qp_ex>() / WORD;
    let to_extended = public_function(c"ibv_qp_to_qp_ex")?;
    // SAFETY: this is its signature.
    let to_extended = unsafe { transmute::<*mut c_void, unsafe extern "C" fn(*mut usize) -> *mut c_void>(to_extended) };
    (0..16).find(|later_ops| {
        let mut qp =
            array::from_fn::<_, { 4 * KNOWN }, _>(
                |index| if index == KNOWN + later_ops { VERBS_QP_EX as usize } else { 0 },
            );
        // SAFETY: it reads one word of the QP.
        !unsafe { to_extended(qp.as_mut_ptr()) }.is_null()
    })
}

fn public_function(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|address| !address.is_null())
}
