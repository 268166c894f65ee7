// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Child processes that do not outlive their owner.

use std::process::Child;

/// A child process that is killed when this value is dropped.
pub(super) struct OwnedChild(pub Child);

impl Drop for OwnedChild {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
