// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The commands for completion counters.

use core::ffi::{c_int, c_void};

use efa_abi::records;

use super::ioctl::{self, Attribute};
use super::{CStruct, Dmabuf, Object, Pending, Uverbs, buffer, command};
use crate::error::{Error, Result};
use crate::sys::attr::ibv_comp_cntr_caps;
use crate::sys::kernel::*;
use crate::sys::verbs::ibv_comp_cntr;
use efa_core::hw::CounterWord;

/// The C struct of a completion counter. Its arrays are indexed by [`CounterValue`].
///
/// # Invariants
/// Each of `words` is in `own_words`, or in memory that the application keeps until it destroys the counter.
#[repr(C)]
pub struct CounterStruct {
    counter: ibv_comp_cntr,
    /// Where the CPU reads each value, if it can.
    words: [Option<CounterWord>; 2],
    /// Where the device counts, unless the application says where.
    own_words: [u64; 2],
    record: records::Counter,
}

/// One of a counter's two values.
#[derive(Clone, Copy)]
pub enum CounterValue {
    /// The number of requests that succeeded.
    Completions,
    /// The number that failed.
    Errors,
}

/// Where the device is to keep one of a counter's values.
#[derive(Clone, Copy)]
pub enum CounterPlace {
    /// Inside the counter.
    Provider,
    /// In the application's memory.
    Address(*mut u64),
    /// In a dmabuf, which the CPU sees at this address unless that is null or misaligned.
    Dmabuf(Dmabuf, *mut u64),
}

/// As [`command`], but gives the errno of the manual if the kernel does not know the command.
fn command_if_known(name: &'static str, run: impl FnOnce() -> c_int) -> Result<()> {
    command(name, run).map_err(|error| match error.errno() {
        libc::EPROTONOSUPPORT => Error::unsupported("this kernel has no completion counters"),
        _ => error,
    })
}

// SAFETY: the struct is integers and pointers, where null is `None`, and starts with its context.
unsafe impl CStruct for CounterStruct {
    unsafe fn destroy(this: *mut Self, uverbs: &Uverbs) -> Result<()> {
        let destroy = uverbs.library().counters()?.ibv_cmd_destroy_comp_cntr;
        // SAFETY: the caller says that the counter is live, and its record is on no list but its context's.
        unsafe {
            command("the destroy-counter command", || destroy(this.cast()))?;
            uverbs.registry().remove(&uverbs.registry().record.counters, &(*this).record.link);
        }
        Ok(())
    }
}

impl Uverbs {
    /// `ibv_query_comp_cntr_caps`.
    ///
    /// # Safety
    /// `caps` is writable for `size` bytes.
    pub unsafe fn query_counter_caps_into(&self, caps: *mut c_void, size: usize) -> Result<()> {
        let query = self.library().counters()?.ibv_cmd_query_comp_cntr_caps;
        // SAFETY: the caller vouches for `caps`.
        command_if_known("the query-counter-caps command", || unsafe { query(self.raw(), caps, size) })
    }

    /// The limits of the device's counters.
    pub fn query_counter_caps(&self) -> Result<ibv_comp_cntr_caps> {
        let mut caps = ibv_comp_cntr_caps::default();
        let (place, size) = buffer(&mut caps);
        // SAFETY: the place is a local of that size.
        unsafe { self.query_counter_caps_into(place, size) }.map(|()| caps)
    }

    /// Creates a counter, with the completions in the first of `places` and the errors in the second.
    ///
    /// # Safety
    /// Until the counter is destroyed, the device may write each place, and an address is readable whenever the
    /// counter is read.
    pub unsafe fn create_counter<T>(&self, places: [CounterPlace; 2]) -> Result<Pending<'_, CounterStruct, T>> {
        let create = self.library().counters()?.ibv_cmd_create_comp_cntr;
        Pending::create(self, |counter: *mut CounterStruct| {
            let own = counter.wrapping_byte_add(memoffset::offset_of!(CounterStruct, own_words)).cast::<u64>();
            let [completions, errors] = places;
            let [(mut completions, first), (mut errors, second)] =
                [completions.describe(own), errors.describe(own.wrapping_add(1))];
            let attributes = [Attribute::pointer(&raw mut completions), Attribute::pointer(&raw mut errors)];
            // SAFETY: the C struct is new and the attributes are locals. The caller vouches for the places. The
            // counter is freed only after the destroy command, which removes the record.
            unsafe {
                command_if_known("the create-counter command", || {
                    let method = (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_CREATE);
                    ioctl::with_buffer(method, attributes, |request| create(self.raw(), counter.cast(), request))
                })?;
                (*counter).words = [CounterWord::at(first), CounterWord::at(second)];
                let [completions, errors] =
                    [first, second].map(|word| if word.is_aligned() { word.addr() as u64 } else { 0 });
                let handle = (*counter).counter.handle;
                (*counter).record = records::Counter { completions, errors, handle, ..Default::default() };
                self.registry().insert(&self.registry().record.counters, &(*counter).record.link);
            }
            Ok(())
        })
    }
}

impl CounterPlace {
    /// What the kernel is told of the place, and where the CPU sees it. `own` is the counter's own word.
    fn describe(self, own: *mut u64) -> (ib_uverbs_buffer_desc, *mut u64) {
        let in_memory = |word: *mut u64| (IB_UVERBS_BUFFER_TYPE_VA, 0, word.expose_provenance() as u64, word);
        let (type_, fd, addr, word) = match self {
            Self::Provider => in_memory(own),
            Self::Address(word) => in_memory(word),
            Self::Dmabuf(Dmabuf { fd, offset }, word) => (IB_UVERBS_BUFFER_TYPE_DMABUF, fd, offset, word),
        };
        (ib_uverbs_buffer_desc { type_, fd, addr, length: size_of::<u64>() as u64, flags: [0; 2] }, word)
    }
}

impl<T> Object<CounterStruct, T> {
    /// Loads a value. `None` if it is in a dmabuf that the CPU cannot see.
    ///
    /// # Safety
    /// The counter has not been destroyed, after which the application may free its memory.
    #[inline(always)]
    pub unsafe fn read(&self, value: CounterValue) -> Option<u64> {
        // SAFETY: C does not know of the words, which were set at creation.
        let [completions, errors] = unsafe { &(*self.c_struct()).words };
        match value {
            CounterValue::Completions => completions.as_ref().map(CounterWord::read),
            CounterValue::Errors => errors.as_ref().map(CounterWord::read),
        }
    }

    /// Has the device set a value.
    pub fn set(&self, value: CounterValue, count: u64) -> Result<()> {
        let functions = self.uverbs().library().counters()?;
        let set = match value {
            CounterValue::Completions => functions.ibv_cmd_set_comp_cntr,
            CounterValue::Errors => functions.ibv_cmd_set_err_comp_cntr,
        };
        // SAFETY: the function reads only the C struct's context and handle.
        command("the modify-counter command", || unsafe { set(self.c_struct().cast(), count) })
    }

    /// Has the device add to a value.
    pub fn add(&self, value: CounterValue, amount: u64) -> Result<()> {
        let functions = self.uverbs().library().counters()?;
        let add = match value {
            CounterValue::Completions => functions.ibv_cmd_inc_comp_cntr,
            CounterValue::Errors => functions.ibv_cmd_inc_err_comp_cntr,
        };
        // SAFETY: the function reads only the C struct's context and handle.
        command("the modify-counter command", || unsafe { add(self.c_struct().cast(), amount) })
    }
}
