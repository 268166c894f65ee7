// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How a host's devices are named and numbered in `/sys` and `/dev`.

use efa_sim_model::fabric::MAX_DEVICES;

/// Amazon's PCI vendor id.
pub const VENDOR_ID: u16 = 0x1d0f;
/// `RDMA_DRIVER_EFA`, which every ioctl's header must carry.
pub const DRIVER_ID: u32 = 17;
/// The version of the EFA driver's interface to its provider.
pub const DRIVER_ABI: u32 = 1;
/// `RDMA_NODE_UNSPECIFIED`, the node type of every EFA.
pub const NODE_TYPE: u8 = 7;
/// The major number of uverbs nodes.
pub const CHAR_MAJOR: u32 = 231;

const FIRST_MINOR: u32 = 192;
/// Large enough for every ring, and odd enough to mark a file as ours. The file is sparse.
const CONTEXT_FILE_SIZE: u64 = (1 << 36) + 0xefa_5100;

/// One of a host's NICs, by its place among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceIndex(pub usize);

impl DeviceIndex {
    /// The name of its node in `/dev/infiniband`.
    pub fn node_name(self) -> String {
        format!("uverbs{}", self.0)
    }

    /// The minor number of its node.
    pub fn char_minor(self) -> u32 {
        FIRST_MINOR + self.0 as u32
    }

    /// The size of the memfd that stands for an open device. The size says which device it is, so a
    /// descriptor is recognised with no table, however it was duplicated or inherited.
    pub fn context_file_size(self) -> u64 {
        CONTEXT_FILE_SIZE + self.0 as u64
    }

    /// The device that a memfd of this size stands for.
    pub fn from_context_file_size(size: u64) -> Option<Self> {
        let index = size.checked_sub(CONTEXT_FILE_SIZE)?;
        (index < MAX_DEVICES as u64).then_some(Self(index as usize))
    }
}
