// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The layout of admin commands and their completions.

use efa_sim_model::admin::Refusal;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The size of a command before version 0.3 of the admin API, and of every completion.
pub const SHORT_ENTRY: usize = 64;
/// The size of a command that carries a checksum.
pub const LONG_ENTRY: usize = 128;
/// Where the checksum is, in a long command and in a completion.
pub const CHECKSUM_AT: usize = 4;
/// Where the flags are, in a command and in a completion.
pub const FLAGS_AT: usize = 3;

/// The flag that flips on each lap of the queue.
pub const PHASE: u8 = 1 << 0;
/// The command's page list is in a buffer, and not in the command.
pub const HAS_BUFFER: u8 = 1 << 1;
/// That buffer is scattered, and the command points to a list of its pages.
pub const BUFFER_IS_INDIRECT: u8 = 1 << 2;

/// Declares each opcode once, with its name in `--trace` and `--fault`.
macro_rules! opcodes {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        /// The admin commands that the device knows.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Opcode {
            $($variant = $code,)*
        }

        impl Opcode {
            /// Every command that the device knows.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The command's name in traces and faults.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

opcodes! {
    CreateQp = 1 "create-qp",
    ModifyQp = 2 "modify-qp",
    QueryQp = 3 "query-qp",
    DestroyQp = 4 "destroy-qp",
    CreateAh = 5 "create-ah",
    DestroyAh = 6 "destroy-ah",
    RegMr = 7 "reg-mr",
    DeregMr = 8 "dereg-mr",
    CreateCq = 9 "create-cq",
    DestroyCq = 10 "destroy-cq",
    GetFeature = 11 "get-feature",
    SetFeature = 12 "set-feature",
    GetStats = 13 "get-stats",
    AllocPd = 14 "alloc-pd",
    DeallocPd = 15 "dealloc-pd",
    AllocUar = 16 "alloc-uar",
    DeallocUar = 17 "dealloc-uar",
    CreateEq = 18 "create-eq",
    DestroyEq = 19 "destroy-eq",
    CreateCounter = 25 "create-counter",
    DestroyCounter = 26 "destroy-counter",
    AttachCounter = 27 "attach-counter",
    ModifyCounter = 28 "modify-counter",
    DetachCounter = 29 "detach-counter",
}

impl Opcode {
    /// The command with this number, if the device knows it.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|&opcode| opcode as u8 == code)
    }

    /// Whether a program causes it. Faults spare the others, which the driver sends on its own account.
    pub fn is_for_a_program(self) -> bool {
        !matches!(self, Self::GetFeature | Self::SetFeature | Self::GetStats | Self::CreateEq | Self::DestroyEq)
    }
}

/// The completion status of a command that is garbled.
pub const MALFORMED: u8 = 4;

/// The completion status for a refusal, or `None` if the device does not answer.
pub fn status_of(refusal: Refusal) -> Option<u8> {
    match refusal {
        Refusal::OutOfResources => Some(1),
        Refusal::Unsupported => Some(3),
        Refusal::IllegalParameter => Some(5),
        Refusal::Busy => Some(7),
        Refusal::NoAnswer => None,
    }
}

/// The checksum of an entry, whose own checksum counts as zero. It is CRC-16/USB.
pub fn checksum(entry: &[u8]) -> [u8; 2] {
    const REFLECTED_POLYNOMIAL: u16 = 0xa001;
    let bytes = entry[..CHECKSUM_AT].iter().chain(&[0; 2]).chain(&entry[CHECKSUM_AT + 2..]);
    let shift = |crc: u16, _| (crc >> 1) ^ ((crc & 1) * REFLECTED_POLYNOMIAL);
    (!bytes.fold(u16::MAX, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), shift))).to_le_bytes()
}

/// The bytes of some values, one after another with no padding.
macro_rules! packed {
    ($($value:expr),* $(,)?) => {
        [$(zerocopy::IntoBytes::as_bytes(&{ $value })),*].concat()
    };
}
pub(super) use packed;

/// Declares payloads, which have no padding.
macro_rules! payloads {
    ($($(#[$comment:meta])* $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$comment])*
        #[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
        #[repr(C, packed)]
        pub struct $name {
            $(pub $field: $type,)*
        }
    )*};
}

payloads! {
    /// Memory of the guest's that holds more than fits in a command.
    Buffer {
        length: u32,
        address: u64,
    }
    CreateQp {
        pd: u16,
        transport: u8,
        flags: u8,
        sq_address: u64,
        rq_address: u64,
        send_cq: u32,
        receive_cq: u32,
        ring_keys: [u32; 2],
        sq_bytes: u32,
        sq_depth: u32,
        rq_bytes: u32,
        rq_depth: u32,
        uar: u16,
        service_level: u8,
    }
    ModifyQp {
        mask: u32,
        qp: u32,
        state: u32,
        current_state: u32,
        qkey: u32,
        sq_psn: u32,
        notify_when_drained: u8,
        rnr_retry: u8,
    }
    CreateAh {
        gid: [u8; 16],
        pd: u16,
    }
    DestroyAh {
        ah: u16,
        pd: u16,
    }
    /// `pages` holds up to four addresses, or else a [`Buffer`]. The driver leaves `page_count` zero.
    RegMr {
        pd: u16,
        reserved: u16,
        pages: [u8; 32],
        length: u64,
        page_shift: u8,
        access: u8,
        reserved_2: u16,
        page_count: u32,
        iova: u64,
    }
    CreateCq {
        flags: u8,
        entry_format: u8,
        depth: u16,
        eq: u16,
        reserved: u16,
        address: u64,
        ring_key: u32,
        sub_cqs: u16,
        uar: u16,
    }
    /// For getting a feature and for setting one.
    Feature {
        buffer: Buffer,
        reserved: u8,
        id: u8,
        reserved_2: u16,
        supported_groups: u32,
        enabled_groups: u32,
    }
    GetStats {
        buffer: Buffer,
        kind: u8,
        scope: u8,
    }
    CreateEq {
        depth: u16,
        vector: u8,
        entry_words: u8,
        address: u64,
        events: u32,
    }
    CreateCounter {
        uar: u16,
        reserved: u16,
        address: u64,
    }
    /// For attaching a counter and for detaching one.
    AttachCounter {
        counter: u32,
        kind: u8,
        reserved: [u8; 3],
        qp: u32,
        events: u32,
    }
    ModifyCounter {
        counter: u32,
        operation: u8,
        reserved: [u8; 7],
        value: u64,
    }
}
