// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How the dynamic loader and libibverbs take the provider.

mod library;
mod unknown_layout;
