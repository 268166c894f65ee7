// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Links the library as the provider is linked, but without libibverbs.

fn main() -> libefa_link::Result<()> {
    // Unlike a `DT_RUNPATH`, a `DT_RPATH` is searched before any path of the program's. See `take_development_name`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--disable-new-dtags,-rpath,$ORIGIN");
    libefa_link::as_libefa("../../../libefa.map", &[])
}
