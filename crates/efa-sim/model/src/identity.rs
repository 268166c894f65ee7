//! The names and addresses of the devices.

pub const MAX_DEVICES: usize = 32;
pub const VENDOR_ID: u16 = 0x1d0f;
/// `RDMA_DRIVER_EFA`.
pub const DRIVER_ID: u32 = 17;
pub const DRIVER_ABI: u32 = 1;
/// `RDMA_NODE_UNSPECIFIED`.
pub const NODE_TYPE: u8 = 7;
pub const CHAR_MAJOR: u32 = 231;
/// A PCI domain of their own keeps the devices clear of the host's.
pub const PCI_DOMAIN: &str = "0efa";

const FIRST_BUS: usize = 0x4f;
const FIRST_MINOR: u32 = 192;
/// Large enough for every ring, and odd enough to mark a file as ours. The file is sparse.
const CONTEXT_FILE_SIZE: u64 = (1 << 36) + 0xefa_5100;

pub type Gid = [u8; 16];

/// Which of the machine's devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId(pub usize);

impl DeviceId {
    pub fn name(self) -> String {
        format!("rdmap{}s0", FIRST_BUS + self.0)
    }

    pub fn node_name(self) -> String {
        format!("uverbs{}", self.0)
    }

    pub fn char_minor(self) -> u32 {
        FIRST_MINOR + self.0 as u32
    }

    pub fn pci_bus(self) -> String {
        format!("{PCI_DOMAIN}:{:02x}", FIRST_BUS + self.0)
    }

    pub fn guid(self) -> [u8; 8] {
        [0x02, 0xef, 0xa0, 0xff, 0xfe, 0x00, 0x00, self.0 as u8 + 1]
    }

    pub fn gid(self) -> Gid {
        let mut gid = [0; 16];
        gid[..2].copy_from_slice(&[0xfe, 0x80]);
        gid[8..].copy_from_slice(&self.guid());
        gid
    }

    /// An open device is a memfd, and its size says which device. So a descriptor is recognised
    /// with no table, however it was duplicated or inherited.
    pub fn context_file_size(self) -> u64 {
        CONTEXT_FILE_SIZE + self.0 as u64
    }

    pub fn from_context_file_size(size: u64) -> Option<Self> {
        let index = size.checked_sub(CONTEXT_FILE_SIZE)?;
        (index < MAX_DEVICES as u64).then_some(Self(index as usize))
    }
}
