// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What `efa-sim` has told this process through its environment.

use std::ffi::CStr;
use std::str::FromStr;
use std::sync::OnceLock;

use efa_sim_kernel::protocol::{FOLDER_VARIABLE, IN_PROCESS_VARIABLE, JOB_VARIABLE, PROVIDER_VARIABLE};

/// This process's place in a run.
pub struct Settings {
    /// The host's folder. It is absent outside a run, where this library changes nothing.
    pub folder: Option<&'static CStr>,
    pub job: u64,
    /// Whether `--provider` was given.
    pub forces_provider: bool,
    /// The number of devices, if this process is to run a kernel of its own.
    pub in_process_devices: Option<usize>,
}

/// The settings, as the environment had them at the first call.
pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings {
        folder: variable(FOLDER_VARIABLE),
        job: number(JOB_VARIABLE).unwrap_or(0),
        forces_provider: variable(PROVIDER_VARIABLE).is_some(),
        in_process_devices: number(IN_PROCESS_VARIABLE),
    })
}

/// Looks a variable up without allocating.
fn variable(name: &str) -> Option<&'static CStr> {
    let mut terminated = [0_u8; 32];
    terminated.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
    // SAFETY: the name is terminated, and glibc never frees the strings of the environment.
    unsafe { libc::getenv(terminated.as_ptr().cast()).as_ref().map(|value| CStr::from_ptr(value)) }
}

fn number<T: FromStr>(name: &str) -> Option<T> {
    variable(name)?.to_str().ok()?.parse().ok()
}
