// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The fixes that more than one finding gives.

/// For a fault that no setting explains.
pub const REPORT_IT: &str = "Run efa-doctor with the other provider (libefa-rs or rdma-core's). If only one fails, \
    report it to that project with the output of `efa-doctor --json`. If both do, look for messages from efa in dmesg.";

/// For a library that does not load.
pub const REINSTALL: &str = "Reinstall the package of the file that the message names, or remove the file if it is a \
    stray copy, then run `ldconfig`.";

/// For libraries that do not belong together.
pub const ONE_INSTALLATION: &str = "Take libibverbs and libefa from one installation: remove the other from the \
    image, or from LD_LIBRARY_PATH and LD_PRELOAD, then run `ldconfig`.";

/// For a peer that never answers.
pub const SECURITY_GROUP: &str = "Give the interface a security group that allows all traffic to and from that same \
    group, in both its inbound and its outbound rules. `efa-doctor peer` tests the path between two hosts.";

/// For a limit on locked memory.
pub const RAISE_MEMLOCK: &str = "Raise the limit on locked memory: `ulimit -l unlimited` in a shell, \
    `* - memlock unlimited` in /etc/security/limits.conf, `LimitMEMLOCK=infinity` in a systemd unit, or \
    `--ulimit memlock=-1` for Docker.";

/// For NICs that differ in what they can do.
pub const SAME_FEATURES: &str = "Use the same instance type, kernel driver and rdma-core on both hosts. Otherwise keep \
    programs from using the feature; for RDMA in libfabric, set FI_EFA_USE_DEVICE_RDMA=0.";

/// For a NIC that is slower than others.
pub const SLOW_NIC: &str = "Run the test again while no job uses the NIC or keeps the processors busy. If the same NIC \
    is still slow, look at its hw_counters and in dmesg, and replace the instance or report it to AWS.";
