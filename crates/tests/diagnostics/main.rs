// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The provider's logs and tracepoints.

mod logs;
mod tracepoints;
