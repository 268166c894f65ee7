// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The committed header is what cbindgen makes of the Rust definitions.

use std::path::Path;
use std::{env, fs};

/// The types, and the files with exported functions.
const SOURCES: [&str; 6] = [
    "crates/efa-abi/src/efadv.rs",
    "src/entry/context.rs",
    "src/entry/domain.rs",
    "src/entry/cq.rs",
    "src/entry/qp.rs",
    "src/entry/counter.rs",
];

#[test]
fn the_header_has_not_drifted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let config = cbindgen::Config::from_file(root.join("include/cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let builder = SOURCES.iter().fold(builder, |builder, source| builder.with_src(root.join(source)));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let generated = String::from_utf8(generated).unwrap().replace("enum  {", "enum {");

    let header = root.join("include/infiniband/efadv.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(&header).unwrap() == generated,
        "efadv.h is out of date: run this test again with UPDATE_HEADER=1"
    );
}
