// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Links the library without libc.

fn main() {
    // No libc, and a link error rather than a silent failure to load should anything need one.
    for argument in ["-nostdlib", "-Wl,-z,defs"] {
        println!("cargo::rustc-link-arg-cdylib={argument}");
    }
}
