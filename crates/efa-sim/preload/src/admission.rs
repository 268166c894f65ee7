// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What `efa-sim` must know of a process before it may use a device: that its memory can be reached,
//! and which provider it runs.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use efa_sim_kernel::protocol::Call;
use efa_sim_kernel::{Errno, Result, maps};
use zerocopy::IntoBytes;

use crate::client::{self, ask, ask_with};
use crate::explain::{self, Obstacle};
use crate::settings::settings;

/// Has `efa-sim` look this process over, unless nothing has changed since it last did. Looking
/// takes longer with each queue that the process has mapped.
pub fn introduce() -> Result<()> {
    static INTRODUCED: AtomicU64 = AtomicU64::new(0);
    let this = (u64::from(std::process::id()) << 32) | u64::from(libraries_ever_loaded());
    if INTRODUCED.load(Relaxed) == this {
        return Ok(());
    }
    let mut probe = 0_u64;
    let address = &raw mut probe;
    // SAFETY: the address is that of a local. The write is volatile because another process reads it.
    unsafe { address.write_volatile(address as u64) };
    let attempt = || ask(Call::Introduce, 0, [address as u64, 0]).map(drop);
    // An invitation replaces any that the program has given, so it is the last resort.
    match attempt() {
        Err(Errno::ACCESS) if client::invite_server().is_ok() => attempt(),
        result => result,
    }
    .map_err(|errno| {
        if errno == Errno::ACCESS { explain::once(Obstacle::MemoryOutOfReach, Errno::PERM) } else { errno }
    })?;
    INTRODUCED.store(this, Relaxed);
    Ok(())
}

fn libraries_ever_loaded() -> u32 {
    unsafe extern "C" fn first(library: *mut libc::dl_phdr_info, _size: usize, _data: *mut c_void) -> c_int {
        // SAFETY: glibc passes a whole record.
        unsafe { (*library).dlpi_adds as c_int }
    }
    // SAFETY: the callback takes no data. Its result is never zero, which ends the walk at once.
    unsafe { libc::dl_iterate_phdr(Some(first), std::ptr::null_mut()) as u32 }
}

/// The innermost return addresses of a stack.
#[repr(C)]
struct Stack {
    addresses: [u64; 64],
    depth: usize,
}

unsafe extern "C" {
    // glibc's `backtrace` would load a library, and allocate.
    fn _Unwind_Backtrace(visit: unsafe extern "C" fn(*mut c_void, *mut Stack) -> c_int, stack: *mut Stack) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Tells `efa-sim` what code is setting up a context. That code is the provider, whatever its file
/// is called, and even if it was linked into the program.
pub fn name_callers() -> Result<()> {
    unsafe extern "C" fn visit(frame: *mut c_void, stack: *mut Stack) -> c_int {
        // SAFETY: the unwinder passes a live frame, and the pointer that it was given.
        let (address, stack) = unsafe { (_Unwind_GetIP(frame), &mut *stack) };
        stack.addresses[stack.depth] = address as u64;
        stack.depth += 1;
        (stack.depth == stack.addresses.len()).into()
    }
    if !settings().forces_provider {
        return Ok(());
    }
    let mut stack = Stack { addresses: [0; 64], depth: 0 };
    // SAFETY: `visit` has the type that the unwinder calls, and stops it once `stack` is full.
    unsafe { _Unwind_Backtrace(visit, &mut stack) };
    ask_with(Call::Callers, 0, [0; 2], stack.addresses[..stack.depth].as_bytes()).map(drop)
}

/// A libibverbs that binds straight to libc finds no devices, and nothing here gets to see it fail.
/// All that can be noticed is that it was loaded and never heard from.
pub extern "C" fn report_if_unreached() {
    const NAME: &[u8] = b"libibverbs";
    let has_libibverbs = |text: Vec<u8>| text.split(|&byte| byte == b'/').any(|file_name| file_name.starts_with(NAME));
    if settings().folder.is_some()
        && !client::ever_asked()
        && maps::read_file("/proc/self/maps").is_ok_and(has_libibverbs)
    {
        let _ = ask(Call::Unreached, 0, [0; 2]);
    }
}
