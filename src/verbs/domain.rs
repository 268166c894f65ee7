// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Protection domains, thread domains, and the parent domains that pair them.
//!
//! The kernel counts the users of a protection domain, but knows nothing of the other two, so their users are counted
//! here. That count decides EBUSY, and is apart from the references that keep an object's memory.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::context::Context;
use super::refusals;
use crate::error::{Error, Result, names, supported_bits, supported_flags};
use crate::ibverbs::{Created, Kept, Lent, Object, PdStruct};
use crate::sys::verbs::{IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT, ibv_td};

/// A thread domain. Its users are parent domains.
pub type Td = Object<ibv_td, Users>;
/// A protection domain or a parent domain.
pub type Pd = Object<PdStruct, PdBody>;

/// How many objects keep a domain from being freed.
#[derive(Default)]
pub struct Users(AtomicU32);

impl Users {
    fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    fn remove(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    /// EBUSY, for this reason, if there are any.
    pub fn require_none(&self, why: &'static str) -> Result<()> {
        if self.0.load(Relaxed) == 0 { Ok(()) } else { Err(Error::busy(why)) }
    }
}

/// The provider's part of a [`Pd`].
pub struct PdBody {
    /// The parent domains of a protection domain, or the QPs and CQs of a parent domain.
    users: Users,
    parent: Option<Parent>,
}

/// The two domains that a parent domain pairs.
struct Parent {
    pd: Kept<Pd>,
    td: Option<Kept<Td>>,
}

/// `ibv_alloc_pd`.
pub fn alloc_pd(context: &Context) -> Result<Created<'_, Pd>> {
    let pd = context.kernel().alloc_pd().map_err(|error| refusals::alloc_pd(error, context))?;
    Ok(pd.finish(PdBody { users: Users::default(), parent: None }))
}

/// `ibv_alloc_td`.
pub fn alloc_td(context: &Context, comp_mask: u32) -> Result<Created<'_, Td>> {
    supported_bits("comp_mask", comp_mask, 0)?;
    Ok(context.kernel().alloc_td()?.finish(Users::default()))
}

/// `ibv_alloc_parent_domain`.
pub fn alloc_parent<'a>(pd: Option<Lent<'a, Pd>>, td: Option<Lent<Td>>, comp_mask: u32) -> Result<Created<'a, Pd>> {
    let pd = pd.ok_or(Error::invalid("a parent domain needs a PD"))?;
    supported_flags(names::PARENT_DOMAIN_MASK, comp_mask, IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT)?;
    if pd.is_parent() {
        return Err(Error::invalid("parent domains cannot be nested"));
    }
    let (alias, parent) = (pd.get().alias()?, Parent { pd: pd.keep(), td: td.map(Lent::keep) });
    parent.paired().for_each(Users::add);
    Ok(alias.finish(PdBody { users: Users::default(), parent: Some(parent) }))
}

impl Parent {
    fn paired(&self) -> impl Iterator<Item = &Users> {
        [&self.pd.users].into_iter().chain(self.td.as_deref())
    }
}

impl PdBody {
    /// Whether this is a parent domain.
    pub fn is_parent(&self) -> bool {
        self.parent.is_some()
    }

    /// Whether this is a parent domain with a thread domain.
    pub fn has_thread_domain(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.td.is_some())
    }

    /// The provider's part of `ibv_dealloc_pd`: EBUSY if the domain has users, and otherwise a parent domain stops
    /// being a user of the two that it pairs.
    pub fn release(&self) -> Result<()> {
        let Some(parent) = &self.parent else { return self.users.require_none("a parent domain still uses the PD") };
        self.users.require_none("QPs or CQs still use the parent domain")?;
        parent.paired().for_each(Users::remove);
        Ok(())
    }
}

/// The use that a QP or a CQ makes of its parent domain, if it has one.
pub struct ParentHold(Option<Kept<Pd>>);

impl ParentHold {
    /// For an object that has no domain.
    pub const NONE: Self = Self(None);

    /// For an object in `pd`, which may be either kind of domain.
    pub fn on(pd: Lent<Pd>) -> Self {
        Self(pd.is_parent().then(|| pd.keep()).inspect(|parent| parent.users.add()))
    }

    /// Whether `pd` is the object's parent domain.
    pub fn is_on(&self, pd: Lent<Pd>) -> bool {
        self.0.as_ref().is_some_and(|parent| parent.is(pd))
    }
}

impl Drop for ParentHold {
    fn drop(&mut self) {
        self.0.iter().for_each(|parent| parent.users.remove());
    }
}
