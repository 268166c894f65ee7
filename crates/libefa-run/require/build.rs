// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Makes an undefined symbol a link error, and not a failure of every process in the job.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,defs");
}
