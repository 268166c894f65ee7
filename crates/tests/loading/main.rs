// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How the dynamic loader and libibverbs take the provider.

mod binding;
mod cases;
mod host;
mod launcher;
mod library;
mod nixl;
mod standing_aside;
mod surroundings;
mod unknown_layout;
