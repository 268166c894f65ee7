// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The commands for queue pairs.

use core::ffi::{c_int, c_uint, c_void};
use core::marker::PhantomData;
use core::ops::Deref;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use efa_abi::records;
use efa_abi::registry::next_serial;

use super::{CStruct, Created, Object, Pending, QpStruct, Uverbs, buffer, command};
use crate::error::{Error, Result};
use crate::sys::attr::ibv_qp_attach_comp_cntr_attr;
use crate::sys::driver::VERBS_QP_EX;
use crate::sys::kernel::*;
use crate::sys::verbs::*;

/// The application's attributes for a new QP. Safe code can read them, but cannot change a pointer in them.
///
/// # Invariants
/// The PD, the CQs and the SRQ in `attr` are null or live during `'a`, and those members are zero that EFA lacks.
pub struct QpAttr<'a> {
    attr: ibv_qp_init_attr_ex,
    call: PhantomData<&'a ()>,
}

impl QpAttr<'_> {
    /// Wraps the attributes.
    ///
    /// # Safety
    /// The caller keeps the type's invariants. Members of `attr` whose mask bit is clear are zero.
    pub unsafe fn new(attr: ibv_qp_init_attr_ex) -> Self {
        Self { attr, call: PhantomData }
    }

    /// Whether the QP is to have the `ibv_wr_*` interface.
    pub fn is_extended(&self) -> bool {
        self.attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0
    }

    /// libibverbs follows the pointers without a test, and those of other features if their mask bits are set.
    fn is_complete(&self) -> bool {
        let ibv_qp_init_attr_ex { pd, send_cq, recv_cq, comp_mask, qp_type, .. } = self.attr;
        !(pd.is_null() || send_cq.is_null() || recv_cq.is_null())
            && comp_mask & !IBV_QP_INIT_ATTR_SEND_OPS_FLAGS == IBV_QP_INIT_ATTR_PD
            && matches!(qp_type, IBV_QPT_UD | IBV_QPT_DRIVER)
    }
}

impl Deref for QpAttr<'_> {
    type Target = ibv_qp_init_attr_ex;

    fn deref(&self) -> &Self::Target {
        &self.attr
    }
}

// SAFETY: the struct is integers and pointers, where null is `None`, and starts with its context.
unsafe impl CStruct for QpStruct {
    /// libibverbs then waits for the QP's asynchronous events to be acknowledged, but EFA raises none.
    unsafe fn destroy(this: *mut Self, uverbs: &Uverbs) -> Result<()> {
        // SAFETY: the caller says that the QP is live, and its record is on no list but its context's.
        unsafe {
            command("the destroy-QP command", || (uverbs.library().commands.ibv_cmd_destroy_qp)(this.cast()))?;
            uverbs.registry().remove(&uverbs.registry().record.qps, &(*this).record.link);
        }
        Ok(())
    }
}

impl Uverbs {
    /// Creates a QP with the capacities `cap`. Also returns the driver's reply, and the QP's number.
    pub fn create_qp<T>(
        &self,
        mut attr: QpAttr,
        cap: ibv_qp_cap,
        mut driver: efa_create_qp,
    ) -> Result<(Pending<'_, QpStruct, T>, efa_create_qp_resp, u32)> {
        if !attr.is_complete() {
            return Err(Error::invalid("the attributes are not those of a UD or SRD QP"));
        }
        attr.attr.cap = cap;
        let (library, is_extended) = (self.library(), attr.is_extended());
        let mut created = efa_create_qp_resp::default();
        let ((driver, size), (reply, reply_size)) = (buffer(&mut driver), buffer(&mut created));
        let (create, attr) = (library.commands.ibv_cmd_create_qp_ex, (&raw mut attr.attr).cast());
        let qp = Pending::create(self, |qp: *mut QpStruct| {
            // SAFETY: the C struct is new, the buffers are locals, and `QpAttr` vouches for the objects that it names.
            command("the create-QP command", || unsafe {
                create(self.raw(), qp.cast(), attr, driver, size, reply, reply_size)
            })
        })?;
        // SAFETY: nothing else knows of the C struct yet.
        let (rest, number) = unsafe { (&mut (*qp.c_struct()).rest, (*qp.c_struct()).qp.qp_base.qp_num) };
        if let Some(comp_mask) = rest.get_mut(library.release.later_qp_ops).filter(|_| is_extended) {
            *comp_mask |= u64::from(VERBS_QP_EX);
        }
        Ok((qp, created, number))
    }
}

impl<T> Created<'_, Object<QpStruct, T>> {
    /// Shows the QP to `efa-doctor inspect`. `record` describes its queues, and this adds what libibverbs knows.
    pub fn publish(&mut self, record: records::Qp) {
        let (this, registry) = (self.c_struct(), self.uverbs().registry());
        // SAFETY: nothing else refers to a `Created` object, and the record is off the list while it is written. The
        // QP is freed only after the destroy command, which removes the record.
        unsafe {
            registry.remove(&registry.record.qps, &(*this).record.link);
            (*this).record = records::Qp {
                serial: next_serial(),
                number: self.number(),
                qp_type: self.qp_type() as u16,
                state: (&raw const (*this).qp.qp_base.state).addr() as u64,
                ..record
            };
            registry.insert(&registry.record.qps, &(*this).record.link);
        }
    }
}

impl<T> Object<QpStruct, T> {
    /// Shows `efa-doctor inspect` the send queue and the receive queue as they are after a reset.
    pub fn republish(&self, queues: impl FnOnce() -> [records::WorkQueue; 2]) {
        let (this, registry) = (self.c_struct(), self.uverbs().registry());
        registry.changing(&registry.record.qps, || {
            let [send, receive] = queues();
            // SAFETY: in this process these members are only written, and only under the registry's lock.
            unsafe {
                ((*this).record.send, (*this).record.receive, (*this).record.serial) = (send, receive, next_serial())
            }
        });
    }

    /// Tells `efa-doctor inspect` that the application may post to the rings by itself.
    pub fn note_handed_out(&self) {
        // SAFETY: C does not know of the member, which is atomic.
        unsafe { &(*self.c_struct()).record.handed_out }.store(1, Relaxed);
    }

    /// `IBV_QPT_UD`, or `IBV_QPT_DRIVER` for SRD.
    pub fn qp_type(&self) -> c_uint {
        // SAFETY: the create command set the type, which never changes.
        unsafe { (*self.c_struct()).qp.qp_base.qp_type }
    }

    /// `ibv_modify_qp`. libibverbs stores the new state afterwards.
    ///
    /// # Safety
    /// The members of `attr` that `mask` names are readable.
    pub unsafe fn modify(&self, attr: *mut ibv_qp_attr, mask: c_int) -> Result<()> {
        let mut request = ibv_modify_qp::default();
        let ((request, size), modify) = (buffer(&mut request), self.uverbs().library().commands.ibv_cmd_modify_qp);
        // SAFETY: the request is a local, and the caller vouches for `attr`.
        command("the modify-QP command", || unsafe { modify(self.c_struct().cast(), attr.cast(), mask, request, size) })
    }

    /// `ibv_query_qp`.
    ///
    /// # Safety
    /// `attr` is a writable `ibv_qp_attr`, and `init_attr` a writable `ibv_qp_init_attr`.
    pub unsafe fn query(&self, attr: *mut c_void, mask: c_int, init_attr: *mut c_void) -> Result<()> {
        let mut request = ibv_query_qp::default();
        let ((request, size), query) = (buffer(&mut request), self.uverbs().library().commands.ibv_cmd_query_qp);
        // SAFETY: the request is a local, and the caller vouches for both outputs.
        command("the query-QP command", || unsafe {
            query(self.c_struct().cast(), attr, mask, init_attr, request, size)
        })
    }

    /// `ibv_qp_attach_comp_cntr`.
    ///
    /// # Safety
    /// `counter` is a live counter, and `attr` is readable.
    pub unsafe fn attach_counter(
        &self,
        counter: *mut ibv_comp_cntr,
        attr: *mut ibv_qp_attach_comp_cntr_attr,
    ) -> Result<()> {
        let attach = self.uverbs().library().counters()?.ibv_cmd_qp_attach_comp_cntr;
        // SAFETY: the caller vouches for both arguments.
        unsafe {
            command("the attach-counter command", || attach(self.c_struct().cast(), counter, attr.cast()))?;
            self.counted().fetch_or((*attr).op_mask, Relaxed);
        }
        Ok(())
    }

    /// The `IBV_QP_ATTACH_COMP_CNTR_OP_*` that have a counter attached.
    pub fn counted_ops(&self) -> u32 {
        self.counted().load(Relaxed)
    }

    fn counted(&self) -> &AtomicU32 {
        // SAFETY: C does not know of the member, which is atomic.
        unsafe { &(*self.c_struct()).counted_ops }
    }
}
