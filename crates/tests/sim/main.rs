// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim` as its users meet it. The provider is always the C one, which the device was not
//! written to suit.

mod cases;
mod cluster;
mod command;
mod endings;
mod gallery;
mod hazards;
mod hosts;
mod instances;
mod limits;
mod profiles;
mod provider;
mod reports;
mod support;
mod surroundings;
