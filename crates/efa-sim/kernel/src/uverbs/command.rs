// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a command's handler works on.

use std::fmt::{self, Write};

use efa_sim_model::Cluster;
use efa_sim_model::admin::{Admin, Refusal};
use efa_sim_model::memory::Window;
use efa_sim_model::profile::Profile;

use super::call::{Call, DRIVER_IN, require};
use crate::context::{Context, Object, QpRecord};
use crate::driver::Driver;
use crate::maps;
use crate::privilege::PinnedPages;
use crate::protocol::news;
use crate::{Errno, Result};

/// All that the handler of a command works on.
pub struct Command<'a> {
    pub call: Call,
    pub context: &'a mut Context,
    pub driver: &'a mut Driver,
    pub cluster: &'a mut Cluster,
    /// The handle that the command made, to undo if the reply cannot be written.
    pub created: Option<u64>,
    /// The memory that the command has pinned, which the object that it makes takes over.
    pub pinned: Vec<PinnedPages>,
    /// The decoded arguments and results, when tracing.
    pub notes: &'a mut Option<String>,
}

impl Command<'_> {
    /// The shape of the device.
    pub fn profile(&self) -> &Profile {
        self.cluster.profile()
    }

    /// Sends the device one admin command.
    pub fn admin<T>(&mut self, command: impl FnOnce(&mut Admin<'_>) -> std::result::Result<T, Refusal>) -> Result<T> {
        self.driver.admin(self.cluster, command)
    }

    /// Adds to the command's line in the trace.
    pub fn note(&mut self, note: fmt::Arguments<'_>) {
        if let Some(notes) = self.notes {
            let _ = write!(notes, " {note}");
        }
    }

    /// A range of the caller's memory, if Linux would pin it for the device.
    pub fn pin(&mut self, start: u64, length: u64, write: bool) -> Result<Window> {
        let (process, arena) = (&self.call.process, &self.context.arena);
        let end = start.checked_add(length).filter(|end| end.checked_next_multiple_of(arena.page_size).is_some());
        let end = end.ok_or(Errno::INVAL)?;
        let pages = end.div_ceil(arena.page_size) - start / arena.page_size;
        require(pages <= u32::MAX.into(), Errno::INVAL)?;
        if self.cluster.profile().memlock {
            self.pinned.push(PinnedPages::charge(process, pages * arena.page_size)?);
        }
        let is_on_the_device = |inode, offsets| inode == arena.inode && arena.is_device_memory(offsets);
        let shared = maps::check_pinnable(&process.maps()?, start..end, write, is_on_the_device)?;
        let (window, serial) = process.pin(start..end, shared);
        self.announce(news::REGISTERED, [start, end, serial]);
        Ok(window)
    }

    /// Gives the preloaded library one piece of [`news`], unless no NIC will look at the rings.
    pub fn announce(&mut self, news: u64, details: [u64; 3]) {
        if !self.cluster.config().passive {
            self.call.reply.announce(news, details);
        }
    }

    /// Whether a user handle is the address of an `ibv_cq` or `ibv_qp` of this context, as libibverbs makes it.
    pub fn is_verbs_object(&self, user_handle: u64) -> bool {
        const CMD_FD_OFFSET: u64 = 264;
        let process = &self.call.process;
        let descriptor = |context: u64| process.read_value(context.saturating_add(CMD_FD_OFFSET));
        !self.cluster.config().passive
            && process.read_value(user_handle).and_then(descriptor) == Ok(self.call.descriptor)
    }

    /// Gives a handle to an object that the device has just made.
    pub fn create(&mut self, object: Object) -> Result<u32> {
        let handle = self.context.objects.insert(|_| object).ok_or(Errno::NOMEM)?;
        self.created = Some(handle.into());
        if !self.pinned.is_empty() {
            self.context.pinned.insert(handle, std::mem::take(&mut self.pinned));
        }
        self.note(format_args!("handle={handle}"));
        Ok(handle)
    }

    /// Destroys the object that attribute 0 names. Returns how many of its events the program has read.
    pub fn destroy(&mut self, kind: &str) -> Result<u32> {
        let handle = self.call.object(0)?;
        self.note(format_args!("handle={handle}"));
        let object = *self.context.object(handle)?;
        require(object.kind() == kind, Errno::INVAL)?;
        if let Object::Cq { user_handle, .. } | Object::Qp(QpRecord { user_handle, .. }) = object {
            self.announce(news::OBJECT_GONE, [user_handle, 0, 0]);
        }
        self.context.destroy(handle, self.driver, self.cluster)
    }

    /// Fails unless the driver's part of the input is absent or all zeros.
    pub fn refuse_driver_input(&self) -> Result<()> {
        self.call.growing_input(DRIVER_IN, 0)
    }
}
