// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The system calls on an open device.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::IntoRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use efa_sim_kernel::identity::DeviceIndex;
use efa_sim_kernel::protocol::Call;
use efa_sim_kernel::{Errno, Result};
use rustix::io::FdFlags;

use crate::client::ask;
use crate::descriptor::context_of;
use crate::explain::{self, Obstacle};
use crate::real::{early, fail, next, page_size};
use crate::unmapping::Before;
use crate::{admission, news};

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// Spares `close` a system call in the many processes that never open a device.
static EVER_OPENED: AtomicBool = AtomicBool::new(false);

/// Opens a device, as `open` would its node.
pub fn open(id: DeviceIndex, flags: c_int) -> c_int {
    try_open(id, flags).unwrap_or_else(|errno| fail(errno, -1))
}

/// A descriptor that came with a reply is dropped on the way if there is no room for it.
fn no_descriptor() -> Errno {
    explain::once(Obstacle::NoDescriptor, Errno::MFILE)
}

fn try_open(id: DeviceIndex, flags: c_int) -> Result<c_int> {
    admission::introduce()?;
    let file = ask(Call::Open, 0, [id.0 as u64, page_size() as u64])?.descriptor.ok_or_else(no_descriptor)?;
    if flags & libc::O_CLOEXEC == 0 {
        rustix::io::fcntl_setfd(&file, FdFlags::empty())?;
    }
    EVER_OPENED.store(true, Relaxed);
    Ok(file.into_raw_fd())
}

/// libc's `close`, which also tells the kernel when the descriptor is a device's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    let context = EVER_OPENED.load(Relaxed).then(|| context_of(descriptor)).flatten();
    // SAFETY: the argument goes to the function that the caller meant it for.
    let result = unsafe { next!(close: fn(c_int) -> c_int)(descriptor) };
    if let Some(context) = context {
        // This is only a hint: the kernel also notices on its own.
        let _ = ask(Call::Closed, context, [0; 2]);
    }
    result
}

/// libc's `ioctl`, but a verbs command on a device goes to the stand-in kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    match (request as u32 == RDMA_VERBS_IOCTL).then(|| context_of(descriptor)).flatten() {
        Some(context) => command(context, descriptor, argument).map_or_else(|errno| fail(errno, -1), |()| 0),
        // SAFETY: the arguments go to the function that the caller meant them for.
        None => unsafe { next!(ioctl: fn(c_int, c_ulong, *mut c_void) -> c_int)(descriptor, request, argument) },
    }
}

fn command(context: u64, descriptor: c_int, header: *mut c_void) -> Result<()> {
    let answer = ask(Call::Ioctl, context, [header as u64, descriptor as u64])?;
    let outcome = answer.outcome;
    if outcome.descriptor_width != 0 {
        let number = answer.descriptor.ok_or_else(no_descriptor)?.into_raw_fd();
        // SAFETY: the program named this word as an output, and the kernel has just written it.
        unsafe {
            match outcome.descriptor_width {
                4 => (outcome.descriptor_address as *mut i32).write_unaligned(number),
                _ => (outcome.descriptor_address as *mut i64).write_unaligned(number.into()),
            }
        }
    }
    if outcome.set_up != 0 {
        admission::name_callers()?;
    }
    // SAFETY: the outcome is the kernel's.
    unsafe { news::follow(&outcome) };
    Ok(())
}

early! {
    pub fn resolve_mmap {
        real_mmap = mmap or SYS_mmap(
            address: *mut c_void, length: usize, rights: c_int, flags: c_int, descriptor: c_int, offset: i64
        ) -> *mut c_void;
    }
}

unsafe extern "C" fn map(
    address: *mut c_void,
    length: usize,
    rights: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> *mut c_void {
    if let Some(context) = (flags & libc::MAP_ANONYMOUS == 0).then(|| context_of(descriptor)).flatten() {
        if flags & libc::MAP_SHARED == 0 {
            return fail(Errno::INVAL, libc::MAP_FAILED);
        }
        if let Err(errno) = ask(Call::Mmap, context, [offset as u64, length as u64]) {
            return fail(errno, libc::MAP_FAILED);
        }
    }
    // SAFETY: the arguments go to the function that the caller meant them for.
    let (before, mapping) = (Before::now(), unsafe { real_mmap(address, length, rights, flags, descriptor, offset) });
    if mapping != libc::MAP_FAILED {
        // Whatever was registered there has been replaced, or was unmapped in some way that went unseen.
        before.unmapped(mapping, length);
    }
    mapping
}

macro_rules! mmap {
    ($($name:ident)*) => {$(
        /// libc's `mmap`, but the stand-in kernel first checks a mapping of a device.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            address: *mut c_void, length: usize, rights: c_int, flags: c_int, file: c_int, offset: i64,
        ) -> *mut c_void {
            // SAFETY: `map` has the contract of `mmap`.
            unsafe { map(address, length, rights, flags, file, offset) }
        }
    )*};
}

mmap!(mmap mmap64);
