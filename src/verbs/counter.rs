//! Completion counters. The device writes their two values to memory, so a read is a load. Setting and adding are
//! commands, and the memory may lag them: the provider never writes it.

use super::context::Context;
use crate::error::{Error, Result, supported_bits};
use crate::hw::CounterWord;
use crate::ibverbs::{CounterPlace, CounterStruct, Dmabuf, Object};
use crate::mem::Shared;
use crate::sys::efadv::CounterFlags::*;
use crate::sys::efadv::MemoryLocationType::*;
use crate::sys::efadv::{efadv_comp_cntr_init_attr, efadv_memory_location};
use crate::sys::verbs::{IBV_COMP_CNTR_TYPE_WRS, ibv_comp_cntr_init_attr};

pub type Counter = Object<CounterStruct, CounterBody>;

/// A value is `None` if it is in a dmabuf that the CPU cannot see.
pub struct CounterBody {
    pub completions: Option<CounterWord>,
    pub errors: Option<CounterWord>,
}

pub const UNREADABLE: Error = Error::unsupported("the value is in a dmabuf that was given without a CPU pointer");

/// `words` are the two `ptr` members of `efa`, where they can be read through.
pub fn create(
    context: &Context,
    attr: &ibv_comp_cntr_init_attr,
    efa: &efadv_comp_cntr_init_attr,
    [completions, errors]: [Option<CounterWord>; 2],
) -> Result<Shared<Counter>> {
    let places = places(attr, efa)?;
    let pending = context.kernel().create_counter(places)?;
    let choose = |place, own, external| if let CounterPlace::Provider = place { own } else { external };
    let ([completions_place, errors_place], [own_completions, own_errors]) = (places, pending.own_words());
    Ok(pending.finish(CounterBody {
        completions: choose(completions_place, own_completions, completions),
        errors: choose(errors_place, own_errors, errors),
    }))
}

fn places(attr: &ibv_comp_cntr_init_attr, efa: &efadv_comp_cntr_init_attr) -> Result<[CounterPlace; 2]> {
    const COMPLETIONS: u32 = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM as u32;
    const ERRORS: u32 = EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM as u32;
    supported_bits("comp_mask", attr.comp_mask, 0)?;
    supported_bits("flags", attr.flags, 0)?;
    if attr.type_ != IBV_COMP_CNTR_TYPE_WRS {
        return Err(Error::unsupported("type: EFA counts work requests only").got(attr.type_.into()));
    }
    supported_bits("the EFA comp_mask", efa.comp_mask, 0)?;
    supported_bits("the EFA flags", efa.flags, COMPLETIONS + ERRORS)?;
    Ok([
        place(&efa.comp_cntr_ext_mem, efa.flags & COMPLETIONS != 0)?,
        place(&efa.err_cntr_ext_mem, efa.flags & ERRORS != 0)?,
    ])
}

fn place(location: &efadv_memory_location, external: bool) -> Result<CounterPlace> {
    const VA: u8 = EFADV_MEMORY_LOCATION_VA as u8;
    const DMABUF: u8 = EFADV_MEMORY_LOCATION_DMABUF as u8;
    match location.r#type {
        VA | DMABUF if !external => Ok(CounterPlace::Provider),
        // The kernel checks this address, but never sees the CPU's pointer into a dmabuf.
        VA => Ok(CounterPlace::Address(location.ptr.expose_provenance() as u64)),
        DMABUF if !location.ptr.cast::<u64>().is_aligned() => Err(Error::invalid("ptr must be 8-byte aligned")),
        DMABUF => Ok(CounterPlace::Dmabuf(Dmabuf { fd: location.dmabuf.fd, offset: location.dmabuf.offset })),
        other => Err(Error::unsupported("unknown memory location type").got(other.into())),
    }
}
