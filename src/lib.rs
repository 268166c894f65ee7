//! The userspace driver of the Elastic Fabric Adapter, as a libibverbs provider.
