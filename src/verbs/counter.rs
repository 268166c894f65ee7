// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Completion counters. The device writes their two values to memory, so a read is a load. Setting and adding are
//! commands, and the memory may lag them: the provider never writes it.

use crate::error::{Error, Result, supported_bits};
use crate::ibverbs::{CounterStruct, Object};
use crate::sys::efadv::CounterFlags::*;
use crate::sys::efadv::MemoryLocationType::*;
use crate::sys::efadv::efadv_comp_cntr_init_attr;
use crate::sys::verbs::{IBV_COMP_CNTR_TYPE_WRS, ibv_comp_cntr_init_attr};

/// A completion counter.
pub type Counter = Object<CounterStruct, ()>;

/// The refusal to read a value that the CPU cannot see.
pub const UNREADABLE: Error =
    Error::unsupported("the value is in a dmabuf that was given without an 8-byte aligned CPU pointer");

/// Refuses what the device cannot count, and flags or kinds of memory that the provider does not know.
pub fn check(attr: &ibv_comp_cntr_init_attr, efa: &efadv_comp_cntr_init_attr) -> Result<()> {
    supported_bits("comp_mask", attr.comp_mask, 0)?;
    supported_bits("flags", attr.flags, 0)?;
    if attr.type_ != IBV_COMP_CNTR_TYPE_WRS {
        return Err(Error::unsupported("type: EFA counts work requests only").got(attr.type_.into()));
    }
    supported_bits("the EFA comp_mask", efa.comp_mask, 0)?;
    let flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM as u32 + EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM as u32;
    supported_bits("the EFA flags", efa.flags, flags)?;
    for kind in [efa.comp_cntr_ext_mem.r#type, efa.err_cntr_ext_mem.r#type] {
        if kind != EFADV_MEMORY_LOCATION_VA as u8 && kind != EFADV_MEMORY_LOCATION_DMABUF as u8 {
            return Err(Error::unsupported("unknown memory location type").got(kind.into()));
        }
    }
    Ok(())
}
