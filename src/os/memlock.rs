// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The limit on locked memory, against which the kernel counts each page that it pins for the device.

use core::mem::MaybeUninit;

/// `RLIMIT_MEMLOCK` in bytes, or `None` if it is unlimited or does not apply to this thread.
pub fn limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the result goes to a local variable.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY && !(has_ipc_lock() && in_first_user_namespace())).then_some(limit.rlim_cur)
}

fn has_ipc_lock() -> bool {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    const CAP_IPC_LOCK: u32 = 14;
    let (mut version_and_pid, mut sets) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: version 3 takes a header of two words and fills six, the effective set's low word first.
    unsafe { libc::syscall(libc::SYS_capget, &mut version_and_pid, &mut sets) };
    let [effective, ..] = sets;
    effective & (1 << CAP_IPC_LOCK) != 0
}

/// The capabilities of a rootless container do not lift the limit.
fn in_first_user_namespace() -> bool {
    const FIRST_NAMESPACE_INODE: u64 = 0xefff_fffd;
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the path is a C string, and a call that succeeds has filled the struct. It fails on a kernel without
    // user namespaces.
    unsafe {
        libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, c"/proc/self/ns/user".as_ptr(), status.as_mut_ptr(), 0) != 0
            || status.assume_init().st_ino == FIRST_NAMESPACE_INODE
    }
}
