// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Writing to files and streams whose readers may stall or go away.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::signals;

/// How long a reader may stall before we look whether we have been told to end.
const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Prints one of `efa-sim`'s own messages on standard error. If that fails, there is nobody to tell.
pub fn say(message: fmt::Arguments<'_>) {
    static GIVEN_UP: AtomicBool = AtomicBool::new(false);
    if !GIVEN_UP.load(Relaxed) {
        let written = write_all(io::stderr().as_fd(), format!("efa-sim: {message}\n").as_bytes());
        GIVEN_UP.store(written == Err(Errno::TIMEDOUT), Relaxed);
    }
}

/// Prints a result on standard output. A reader that has had enough is no failure.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).or_else(|error| match error.kind() {
        ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    })
}

/// Waits for a slow reader for as long as it takes, unless a signal has told us to end. Signals are
/// blocked, so a plain write to a stalled reader would never notice one.
fn write_all(file: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        let mut watched = [PollFd::new(&file, PollFlags::OUT)];
        // A pipe that has any room takes this much without blocking.
        let piece = &bytes[..bytes.len().min(libc::PIPE_BUF)];
        let ready = rustix::event::poll(&mut watched, Some(&PATIENCE));
        match ready.and_then(|ready| if ready == 0 { Ok(0) } else { rustix::io::write(file, piece) }) {
            Ok(0) if signals::told_to_end() => return Err(Errno::TIMEDOUT),
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR | Errno::AGAIN) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// A report's file. After a failed write it takes nothing more, and every clone remembers why.
#[derive(Clone)]
pub struct Sink(Rc<(File, Cell<Option<Errno>>)>);

impl Sink {
    /// Creates the file, or with no path uses standard error.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let file = match path {
            Some(path) => File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
            None => io::stderr().as_fd().try_clone_to_owned()?.into(),
        };
        Ok(Self(Rc::new((file, Cell::new(None)))))
    }

    /// Fails if any write has failed.
    pub fn check(&self) -> io::Result<()> {
        match self.0.1.get() {
            None => Ok(()),
            Some(Errno::TIMEDOUT) => Err(io::Error::other("its reader had stalled when a signal came")),
            Some(errno) => Err(errno.into()),
        }
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check()?;
        let (file, failure) = &*self.0;
        failure.set(write_all(file.as_fd(), bytes).err());
        self.check().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
