//! Protection domains, thread domains, and the parent domains that pair them.

use super::context::Context;
use crate::error::{Error, Result, supported_bits};
use crate::ibverbs::{Handle, Object};
use crate::mem::Shared;
use crate::sys::verbs::{IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT, ibv_pd, ibv_td};

pub type Td = Object<ibv_td, ()>;
pub type Pd = Object<ibv_pd, PdBody>;
pub type PdHandle = Handle<ibv_pd, PdBody>;

pub enum PdBody {
    Protection,
    /// It has the kernel handle of the PD that it holds.
    Parent {
        _pd: PdHandle,
        td: Option<Shared<Td>>,
    },
}

pub fn alloc_pd(context: &Context) -> Result<PdHandle> {
    Ok(context.kernel().alloc_pd()?.finish(PdBody::Protection))
}

pub fn alloc_td(context: &Context, comp_mask: u32) -> Result<Shared<Td>> {
    supported_bits("comp_mask", comp_mask, 0)?;
    Ok(context.kernel().alloc_td()?.finish(()))
}

pub fn alloc_parent(pd: Option<&PdHandle>, td: Option<&Shared<Td>>, comp_mask: u32) -> Result<PdHandle> {
    let pd = pd.ok_or(Error::invalid("a parent domain needs a PD"))?;
    supported_bits("comp_mask", comp_mask, IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT)?;
    if pd.is_parent() {
        return Err(Error::invalid("parent domains cannot be nested"));
    }
    pd.alias(PdBody::Parent { _pd: pd.clone(), td: td.cloned() })
}

pub fn dealloc_pd(pd: &PdHandle) -> Result<()> {
    if !Shared::is_unique(pd) {
        return Err(Error::busy("other objects still use the domain"));
    }
    if pd.is_parent() { Ok(()) } else { pd.destroy_in_kernel() }
}

pub fn dealloc_td(td: &Shared<Td>) -> Result<()> {
    if !Shared::is_unique(td) {
        return Err(Error::busy("a parent domain still uses the thread domain"));
    }
    td.destroy_in_kernel()
}

impl PdBody {
    pub fn is_parent(&self) -> bool {
        matches!(self, Self::Parent { .. })
    }
}

/// An object's hold on its parent domain, if it has one. The kernel counts the users of a plain PD, but does not
/// know of parent domains.
pub struct ParentHold(Option<PdHandle>);

impl ParentHold {
    pub const NONE: Self = Self(None);

    pub fn on(pd: &PdHandle) -> Self {
        Self(pd.is_parent().then(|| pd.clone()))
    }

    pub fn has_thread_domain(&self) -> bool {
        self.0.as_deref().is_some_and(|pd| matches!(**pd, PdBody::Parent { td: Some(_), .. }))
    }

    pub fn shares_thread_domain_with(&self, other: &Self) -> bool {
        self.has_thread_domain() && self.0.as_ref().map(Shared::as_ptr) == other.0.as_ref().map(Shared::as_ptr)
    }
}
