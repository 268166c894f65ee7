// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! An event file. The program reads it as it would the kernel's; underneath it is a pipe.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::pipe::PipeFlags;

use crate::Result;
use crate::arena::reopen;

/// The kernel's end of a completion channel, or of a file of asynchronous events.
pub struct Channel {
    writer: OwnedFd,
    pub inode: u64,
}

impl Channel {
    /// Makes the pipe, and also returns the program's end of it.
    pub fn new() -> Result<(Rc<Self>, OwnedFd)> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        let inode = rustix::fs::fstat(&writer)?.st_ino;
        Ok((Rc::new(Self { writer, inode }), reader))
    }

    /// Queues an event, and returns whether there was room and a reader for it.
    pub fn post(&self, event: &[u8]) -> bool {
        rustix::io::write(&self.writer, event).is_ok()
    }

    /// Takes back the unread completion events of one CQ, and returns how many there were.
    pub fn withdraw(&self, user_handle: u64) -> u32 {
        let Ok(reader) = reopen(&self.writer, OFlags::RDONLY | OFlags::NONBLOCK) else { return 0 };
        let (mut event, mut others, mut withdrawn) = ([0; 8], Vec::new(), 0);
        while rustix::io::read(&reader, &mut event) == Ok(8) {
            if event == user_handle.to_ne_bytes() {
                withdrawn += 1;
            } else {
                others.push(event);
            }
        }
        for event in others {
            self.post(&event);
        }
        withdrawn
    }

    /// Whether the program has closed its end.
    pub fn is_closed(&self) -> bool {
        let mut watched = [PollFd::new(&self.writer, PollFlags::empty())];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }
}
