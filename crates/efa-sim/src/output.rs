// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Writing to files and streams whose readers may stall or go away.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::signals;

/// How long a reader may stall before we look whether we have been told to end.
const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Prints one of `efa-sim`'s own messages on standard error. If that fails, there is nobody to tell.
pub fn say(message: fmt::Arguments<'_>) {
    static GIVEN_UP: AtomicBool = AtomicBool::new(false);
    if !GIVEN_UP.load(Relaxed) {
        // Programs choose the names and paths in a message, and must not work the terminal with them.
        let escape =
            |letter: char| if letter.is_control() { letter.escape_debug().collect() } else { letter.to_string() };
        let text: String = message.to_string().chars().map(escape).collect();
        let written = write_all(io::stderr().as_fd(), format!("efa-sim: {text}\n").as_bytes());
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

/// Whether two paths lead to one file, or would once it is made. A terminal can take both.
pub fn is_one_file(one: &Path, other: &Path) -> bool {
    let place = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => {
            (one.dev(), one.ino()) == (other.dev(), other.ino()) && !one.file_type().is_char_device()
        }
        _ => place(one).is_some_and(|one| Some(one) == place(other)),
    }
}

/// Creates a file. A named pipe waits for its reader, unless a signal tells us to end.
fn create(path: &Path) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let is_pipe = path.metadata().is_ok_and(|status| status.file_type().is_fifo());
    loop {
        match rustix::fs::open(path, flags, Mode::from(0o666)) {
            Err(Errno::NXIO) if is_pipe && !signals::told_to_end() => std::thread::sleep(Duration::from_millis(10)),
            result => return Ok(result?.into()),
        }
    }
}

/// A report's file. After a failed write it takes nothing more, and every clone remembers why.
#[derive(Clone)]
pub struct Sink(Rc<(File, Cell<Option<Errno>>)>);

impl Sink {
    /// Creates the file, or with no path uses standard error.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let file = match path {
            Some(path) => create(path).with_context(|| format!("cannot write {}", path.display()))?,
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
