// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Links the library as rdma-core links its own.

fn main() -> libefa_link::Result<()> {
    libefa_link::as_libefa("libefa.map", &["libibverbs.so.1"])
}
