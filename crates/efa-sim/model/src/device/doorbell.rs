// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The two ways in which the device learns of a doorbell.

use std::sync::atomic::AtomicU32;

use crate::memory::Window;

/// How the device learns of the stores to one doorbell.
pub enum DoorbellSource {
    /// The front end passes each store to [`Cluster::ring`](crate::Cluster::ring), as a bus would.
    Delivered,
    /// Software stores to the window's first word, and the device looks at it in its passes. It
    /// sees only the latest store, so it cannot enforce the batch limit.
    Polled(Window),
}

impl DoorbellSource {
    /// The memory to poll, if there is any.
    pub(crate) fn window(&self) -> Option<&Window> {
        match self {
            Self::Delivered => None,
            Self::Polled(window) => Some(window),
        }
    }

    /// The word to poll, if there is one.
    pub(crate) fn word(&self) -> Option<&AtomicU32> {
        self.window()?.word(0)
    }
}
