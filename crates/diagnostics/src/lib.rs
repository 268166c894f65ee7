//! Set-up for the tests of the provider's logs and tracepoints, which are in `tests/` and `c/`.

use anyhow::Result;
use testbed::{RdmaCore, or_skip};

/// The system's libibverbs, and conda-forge's build of each later private layout.
pub fn every_release() -> Result<Vec<RdmaCore>> {
    let mut releases = Vec::from_iter(or_skip("the system's libibverbs", RdmaCore::system())?);
    for release in [56, 57, 59, 63, 64] {
        releases.extend(or_skip(&format!("rdma-core {release}"), RdmaCore::conda(release))?);
    }
    releases.extend(or_skip("rdma-core 65", RdmaCore::latest())?);
    Ok(releases)
}
